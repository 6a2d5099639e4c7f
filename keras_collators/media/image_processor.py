"""Encoded images to the pixels that a model takes."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators import keys
from keras_collators.base_layer import TensorLayer
from keras_collators.features import conversion
from keras_collators.features.conversion import Feature
from keras_collators.keywords import LayerOptions, spelled_out
from keras_collators.media import image_faults, image_pretrained, image_settings, image_values
from keras_collators.media.image_pipeline import ImagePipeline
from keras_collators.media.image_values import BYTES, PATH
from keras_collators.media.media_keywords import ImageOptions


@keras.saving.register_keras_serializable(package="keras_collators")
class ImageProcessor(TensorLayer):
    """Turns JPEG, PNG, WebP, GIF and BMP files into `pixel_values`, inside the graph.

    It reads the bytes of files with any leading axes, `{"bytes", "path"}` or data: URLs, and from
    Python also PIL images and uint8 arrays. It gives float32 `[..., height, width, 3]`, within one
    grey level of transformers' PIL processors, which put the channels first. For Gemma 4 it gives
    a dict: `pixel_values` `[..., patches, 3 * patch_size**2]`, and `pixel_position_ids`
    `[..., patches, 2]`, which holds x and y, or -1 on padding.

    In a dict of features, `image` or `images` is replaced and the rest passes through. Beside a
    `vision_mask`, an empty string is a free slot, and gives zeros.

    Args:
        size: A square's side, `(height, width)`, or transformers' dict, which may hold a
            `shortest_edge` if the image is then cropped. Gemma 4 has none.
        resample: "bilinear", "bicubic", "lanczos", or Pillow's number for one. By default it is
            bilinear, and bicubic for Gemma 4 and PaliGemma.
        crop_size, do_center_crop: The middle that is kept. Giving the size turns the crop on.
        crop_pct: ConvNeXT's share of the shorter side that is kept, for a size under 384.
        do_rescale, rescale_factor: What multiplies the levels 0 to 255.
        do_normalize, image_mean, image_std: What is then subtracted, and what divides. It is done
            by default, except for Gemma 4.
        max_pixels: A file whose header states more is refused without being decoded.
        family: "gemma3", "gemma4" or "paligemma", for the tokens that stand for an image in a chat.
        image_seq_length: The tokens of each image, and for Gemma 4 the most.
        patch_size, pooling_kernel_size, max_soft_tokens: Gemma 4's, by default 16, 3 and 280.

    >>> red = tf.io.encode_png(np.full((30, 40, 3), [255, 0, 0], np.uint8)).numpy()
    >>> batch = kc.ImageProcessor(8)({"image": [red, red], "label": [3, 5]})
    >>> batch["pixel_values"].shape.as_list(), batch["pixel_values"][0, 0, 0].numpy().tolist()
    ([2, 8, 8, 3], [1.0, -1.0, -1.0])
    """

    family: str | None
    image_seq_length: int | None

    def __init__(
        self,
        size: int | Sequence[int] | Mapping[str, int] | None = None,
        *,
        resample: str | int | None = None,
        crop_size: int | Sequence[int] | Mapping[str, int] | None = None,
        do_center_crop: bool | None = None,
        crop_pct: float | None = None,
        do_rescale: bool = True,
        rescale_factor: float = 1 / 255,
        do_normalize: bool | None = None,
        image_mean: float | Sequence[float] = 0.5,
        image_std: float | Sequence[float] = 0.5,
        max_pixels: int = 89_478_485,
        family: str | None = None,
        image_seq_length: int | None = None,
        patch_size: int | None = None,
        pooling_kernel_size: int | None = None,
        max_soft_tokens: int | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        given = {name: value for name, value in locals().items() if name in image_settings.NAMES}
        kwargs.setdefault("dtype", "string")
        super().__init__(**kwargs)
        self.supports_jit = False
        self._pipeline = ImagePipeline(image_settings.checked(given))
        for name, value in dataclasses.asdict(self._pipeline.settings).items():
            setattr(self, name, value)

    @classmethod
    @spelled_out
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        subfolder: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        **options: Unpack[ImageOptions],
    ) -> "ImageProcessor":
        """Reads transformers' settings from a model hub name or a folder.

        `revision`, `token`, `subfolder`, `cache_dir` and `local_files_only` are the hub's.
        `options` are the class's arguments, and override the files.
        """
        hub = {"revision": revision, "token": token, "cache_dir": cache_dir}
        stated = image_pretrained.from_files(
            name_or_folder, subfolder, local_files_only=local_files_only, **hub
        )
        return cls(**image_pretrained.overridden(stated, options))

    @classmethod
    @spelled_out
    def for_model(cls, model: keras.Model, **options: Unpack[ImageOptions]) -> "ImageProcessor":
        """The processor of a KerasHub Gemma 3, Gemma 4 or PaliGemma backbone, or of its task.

        `options` are the class's arguments, and override what the model gives.
        """
        return cls(**image_pretrained.overridden(image_pretrained.from_model(model), options))

    @tf.autograph.experimental.do_not_convert
    def token_counts(self, encoded: Any) -> tf.Tensor:
        """The int32 tokens of each of a vector of files, from their headers alone.

        It raises for no file. For Gemma 4, one whose header `check` would refuse counts 0.
        """
        if self.image_seq_length is None:
            raise ValueError(
                "ImageProcessor doesn't know how many tokens stand for an image. Make it with "
                "for_model, or give it a `family` and an `image_seq_length`."
            )
        if self.family == "gemma4":
            return self._pipeline.token_counts(_vector(encoded))
        return tf.fill(tf.shape(_vector(encoded)), self.image_seq_length)

    @tf.autograph.experimental.do_not_convert
    def faults(self, encoded: Any) -> tf.Tensor:
        """What is wrong with each of a vector of files, as "is empty...", or "" if nothing is."""
        return self._pipeline.faults(_vector(encoded))

    @tf.autograph.experimental.do_not_convert
    def check(self, encoded: Any, names: Any = None) -> tf.Tensor:
        """Gives back a vector of files, or fails with the first bad one's name and fault."""
        encoded = _vector(encoded)
        with tf.control_dependencies(image_faults.refuse(self.faults(encoded), names)):
            return tf.identity(encoded)

    @tf.autograph.experimental.do_not_convert
    def features(self, encoded: Any, names: Any = None) -> dict[str, tf.Tensor]:
        """`pixel_values` for a vector of files, and for Gemma 4 `pixel_position_ids`."""
        return self._features(_vector(encoded), names, has_slots=False)

    def _features(self, files: tf.Tensor, names: Any, has_slots: bool) -> dict[str, tf.Tensor]:
        features, faults = self._pipeline.features(files)
        if has_slots:
            # A path without bytes is an image that was never read, and no free slot.
            is_free = tf.equal(files, "") & (True if names is None else tf.equal(names, ""))
            faults = tf.where(is_free, "", faults)
        with tf.control_dependencies(image_faults.refuse(faults, names)):
            return {
                name: tf.ensure_shape(value, [files.shape[0], *value.shape[1:]])
                for name, value in features.items()
            }

    def _to_tensors(self, inputs: Any) -> Any:
        rows = inputs if hasattr(inputs, "column_names") else conversion.as_list(inputs)
        first = rows[0] if isinstance(rows, list | tuple) and rows else rows
        is_batch = isinstance(first, Mapping) or hasattr(first, "column_names")
        if not is_batch or image_values.is_struct(first):
            return image_values.to_tensors(inputs)
        columns = conversion.to_columns(rows)
        key = _image_key(columns)
        images = image_values.to_tensors(columns.pop(key))
        return {**conversion.to_batch(columns), key: images}

    def call(self, inputs: Any) -> Any:
        if not isinstance(inputs, Mapping) or image_values.is_struct(inputs):
            features = self._with_leading_axes(inputs, has_slots=False)
            return features if self.family == "gemma4" else features[keys.PIXEL_VALUES]
        others = dict(inputs)
        images = others.pop(_image_key(inputs))
        has_slots = keys.VISION_MASK in inputs or keys.PROMPT_VISION_MASK in inputs
        return others | self._with_leading_axes(images, has_slots)

    def _with_leading_axes(self, images: Any, has_slots: bool) -> dict[str, Feature]:
        files, paths = (
            (images[BYTES], images.get(PATH)) if isinstance(images, Mapping) else (images, None)
        )
        dense = _dense_part(files)
        names = None if paths is None else tf.reshape(_dense_part(paths), [-1])
        features = {}
        for name, value in self._features(tf.reshape(dense, [-1]), names, has_slots).items():
            inner = value.shape[1:]
            value = tf.reshape(value, tf.concat([tf.shape(dense), inner], 0))
            value.set_shape(dense.shape.concatenate(inner))
            features[name] = value if dense is files else files.with_flat_values(value)
        return features

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **dataclasses.asdict(self._pipeline.settings)}


def _dense_part(values: Feature) -> tf.Tensor:
    return values.flat_values if isinstance(values, tf.RaggedTensor) else values


def _vector(encoded: Any) -> tf.Tensor:
    files = tf.convert_to_tensor(encoded, tf.string)
    if files.shape.rank not in (1, None):
        raise ValueError(
            f"ImageProcessor: this method takes a vector of files, not the shape {files.shape}. "
            "Flatten them, or call the layer itself."
        )
    return files


def _image_key(batch: Mapping[str, Any]) -> str:
    found = [key for key in (keys.IMAGE, keys.IMAGES, keys.PIXEL_VALUES) if key in batch]
    if len(found) != 1 or found == [keys.PIXEL_VALUES]:
        raise ValueError(
            f"ImageProcessor needs either `{keys.IMAGE}` or `{keys.IMAGES}`, and no "
            f"`{keys.PIXEL_VALUES}` yet. The batch has {sorted(batch)}. Rename or drop a feature."
        )
    return found[0]
