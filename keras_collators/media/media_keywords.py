"""The arguments that the processors' loaders hand on, for editors and type checkers."""

from collections.abc import Mapping, Sequence

from keras_collators.keywords import LayerOptions


class ImageOptions(LayerOptions, total=False):
    """The arguments of `ImageProcessor`, which overrule what a loader finds."""

    size: int | Sequence[int] | Mapping[str, int] | None
    resample: str | int | None
    crop_size: int | Sequence[int] | Mapping[str, int] | None
    do_center_crop: bool | None
    crop_pct: float | None
    do_rescale: bool
    rescale_factor: float
    do_normalize: bool | None
    image_mean: float | Sequence[float]
    image_std: float | Sequence[float]
    max_pixels: int
    family: str | None
    image_seq_length: int | None
    patch_size: int | None
    pooling_kernel_size: int | None
    max_soft_tokens: int | None


class AudioOptions(LayerOptions, total=False):
    """The arguments of `AudioProcessor`, which overrule what a loader finds."""

    feature_size: int
    sampling_rate: int
    chunk_length: float
    n_fft: int
    hop_length: int
    truncation: bool
    frame_axis: int
