"""A vector of files to features, as graphs that are traced once."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_collators import keys
from keras_collators.media import (
    image_decoding,
    image_faults,
    image_headers,
    image_orientation,
    image_resizing,
    image_values,
)
from keras_collators.media.image_graphs import PureFunction, trace
from keras_collators.media.image_headers import ImageHeaders
from keras_collators.media.image_settings import ImageSettings

_FILES = tf.TensorSpec([None], tf.string)
_FILE, _KIND = tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int32)
# The smallest scale at which a JPEG decodes. Every byte is still read.
_CHECKING_RATIO = 8


@functools.cache
def _opener() -> Any:
    def open_files(encoded: tf.Tensor) -> tuple[tf.Tensor, ImageHeaders]:
        files = image_values.without_data_urls(encoded)
        return files, image_headers.read(files)

    return trace(open_files, _FILES)


@functools.cache
def _decoder(ratio: int) -> Any:
    return trace(lambda file, kind: image_decoding.decode(file, kind, ratio), _FILE, _KIND)


class ImagePipeline:
    """Raises for no file. One that has a fault counts no tokens, and its features are zeros.

    Not trackable, so a SavedModel holds only the traces that its own functions call.
    """

    def __init__(self, settings: ImageSettings) -> None:
        self.settings = settings
        self._traced: dict[str, PureFunction] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ImagePipeline, (self.settings,)

    def token_counts(self, encoded: tf.Tensor) -> tf.Tensor:
        return self._run(self._token_counts, encoded)

    def faults(self, encoded: tf.Tensor) -> tf.Tensor:
        return self._run(self._faults, encoded)

    def features(self, encoded: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        return self._run(self._features, encoded)

    def _run(self, method: Callable[..., Any], encoded: tf.Tensor) -> Any:
        if method.__name__ not in self._traced:
            self._traced[method.__name__] = PureFunction(method)
        return self._traced[method.__name__](encoded)

    def _open(self, encoded: tf.Tensor) -> tuple[tf.Tensor, ImageHeaders, tf.Tensor]:
        files, headers = _opener()(encoded)
        faults = image_faults.from_headers(files, headers, self.settings.max_pixels)
        return files, headers, tf.reshape(faults, [-1])

    def _token_counts(self, encoded: tf.Tensor) -> tf.Tensor:
        _, headers, faults = self._open(encoded)
        return tf.reduce_prod(self._grid(headers, faults), 0)

    def _grid(self, headers: ImageHeaders, faults: tf.Tensor) -> tf.Tensor:
        grid = self.settings.token_grid(tf.maximum(headers.height, 1), tf.maximum(headers.width, 1))
        return grid * tf.cast(tf.equal(faults, ""), tf.int32)

    def _faults(self, encoded: tf.Tensor) -> tf.Tensor:
        def attempt(file: tf.Tensor, header: ImageHeaders) -> tf.Tensor:
            return tf.size(_decoder(_CHECKING_RATIO)(file, header.kind))

        return _for_each(attempt, *self._open(encoded))[1]

    def _features(self, encoded: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        files, headers, faults = self._open(encoded)
        images, faults = _for_each(self._pixels, files, headers, faults)
        is_done = tf.equal(faults, "")
        features, is_filled = {}, is_done[:, None]
        if self.settings.patching:
            positions = self._positions(self._grid(headers, faults))
            features[keys.PIXEL_POSITION_IDS], is_filled = positions, positions[..., 0] >= 0
        values = self._normalized(_spread(images, is_done), is_filled)
        return {keys.PIXEL_VALUES: values, **features}, faults

    def _pixels(self, file: tf.Tensor, header: ImageHeaders) -> tf.Tensor:
        """One image in uint8, so that gathering the batch moves a quarter of the bytes."""
        settings = self.settings
        image = image_orientation.upright(_decoder(1)(file, header.kind), header.orientation)
        rows, columns = settings.axes(header.height, header.width)
        image = image_resizing.resize(image, rows, columns, settings.resample)
        is_grey = tf.equal(tf.shape(image)[2], 1)
        coloured = tf.cond(is_grey, lambda: tf.concat([image] * 3, 2), lambda: image)
        if settings.patching:
            side = settings.patching[0]
            grid = tf.reshape(coloured, [-1, side, columns.count // side, side * 3])
            patches = tf.reshape(tf.transpose(grid, [0, 2, 1, 3]), [-1, settings.shape[1]])
            coloured = tf.pad(patches, [[0, settings.shape[0] - tf.shape(patches)[0]], [0, 0]])
        return tf.reshape(coloured, settings.shape)

    def _positions(self, token_grid: tf.Tensor) -> tf.Tensor:
        rows, columns = tf.unstack(token_grid[..., None] * self.settings.pooling_kernel_size, 2)
        patches, across = tf.range(self.settings.shape[0]), tf.maximum(columns, 1)
        positions = tf.stack([patches % across, patches // across], -1)
        return tf.where((patches < rows * columns)[..., None], positions, -1)

    def _normalized(self, images: tf.Tensor, is_filled: tf.Tensor) -> tf.Tensor:
        """`is_filled` is `[images, 1 or rows]`. The rest is black, and must come out as zeros."""
        settings = self.settings
        scale = np.full(3, settings.rescale_factor if settings.do_rescale else 1.0)
        shift = np.zeros(3)
        if settings.do_normalize:
            scale /= settings.image_std
            shift = np.divide(settings.image_mean, settings.image_std)
        # Broadcasting along a last axis of three is several times slower than along a whole row.
        row = int(np.prod(settings.shape[1:]))
        levels = tf.reshape(images, [-1, settings.shape[0], row])
        if np.ptp(scale) == np.ptp(shift) == 0 and scale[0] > 0:  # One pass, in place of three.
            ends = {"min_range": -shift[0], "max_range": 255 * scale[0] - shift[0]}
            shifted = tf.raw_ops.Dequantize(input=tf.bitcast(levels, tf.quint8), **ends)
        else:
            shifted = tf.cast(levels, tf.float32) * _along_row(scale, row) - _along_row(shift, row)
        values = shifted
        if shift.any():
            mask = tf.cast(is_filled, tf.float32)[..., None]
            values = tf.cond(tf.reduce_all(is_filled), lambda: shifted, lambda: shifted * mask)
        return tf.reshape(values, [-1, *settings.shape])


def _along_row(channels: np.ndarray, row: int) -> np.ndarray:
    factors = channels[0] if np.ptp(channels) == 0 else np.tile(channels, row // 3)
    return np.asarray(factors, np.float32)


def _for_each(
    function: Callable[[tf.Tensor, ImageHeaders], tf.Tensor],
    files: tf.Tensor,
    headers: ImageHeaders,
    faults: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Stacks the results for the files that have no fault, and adds a fault for each that fails.

    A graph has no `try`. A dataset can drop the elements whose kernels fail, and those that are
    missing afterwards are the damaged ones. It also spreads the images over the cores.
    """
    count = tf.size(files, tf.int64)
    is_sound = tf.equal(faults, "")
    places = tf.data.Dataset.from_tensor_slices(tf.where(is_sound)[:, 0])

    @tf.autograph.experimental.do_not_convert
    def attempt(place: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        header = ImageHeaders(*(tf.gather(column, place) for column in headers))
        return place, function(tf.gather(files, place), header)

    attempts = places.map(attempt, num_parallel_calls=os.cpu_count() or 1)
    results = _with_one_thread_an_op(attempts).ignore_errors()
    none = tuple(tf.zeros([0, *spec.shape], spec.dtype) for spec in results.element_spec)
    batches = results.batch(tf.maximum(count, 1)).concatenate(tf.data.Dataset.from_tensors(none))
    done, stacked = batches.take(1).get_single_element()
    has_failed = is_sound & tf.equal(tf.scatter_nd(done[:, None], tf.ones_like(done), [count]), 0)
    return stacked, tf.where(has_failed, image_faults.damaged(headers.kind), faults)


def _with_one_thread_an_op(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The images already fill the cores. tf.data's option for this never reaches inner datasets."""
    specs = dataset.element_spec
    limited = tf.raw_ops.MaxIntraOpParallelismDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        max_intra_op_parallelism=1,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.data.experimental.from_variant(limited, specs)


def _spread(images: tf.Tensor, is_done: tf.Tensor) -> tf.Tensor:
    """Puts a black image in each place that has none."""

    def with_gaps() -> tf.Tensor:
        padded = tf.concat([tf.zeros([1, *images.shape[1:]], tf.uint8), images], 0)
        flags = tf.cast(is_done, tf.int32)
        return tf.gather(padded, tf.cumsum(flags) * flags)

    return tf.cond(tf.reduce_all(is_done), lambda: images, with_gaps)
