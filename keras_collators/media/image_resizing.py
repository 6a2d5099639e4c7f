"""Pillow's resize, as products of small matrices.

Pillow filters one axis and then the other, with weights of 22 bits, and rounds to uint8 after
each pass. `tf.image.resize` does none of this, and is off by up to 12 levels with `antialias`.
"""

import math
from typing import Any, NamedTuple

import tensorflow as tf

# Neighbouring outputs read nearly the same inputs, so this many share one dense matrix.
_BLOCK = 8


def _triangle(distance: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(1 - distance)


def _cubic(distance: tf.Tensor) -> tf.Tensor:
    near = (1.5 * distance - 2.5) * tf.square(distance) + 1
    far = 0.5 * (1 - distance) * tf.square(tf.nn.relu(2 - distance))
    return tf.where(distance < 1, near, far)


def _lanczos(distance: tf.Tensor) -> tf.Tensor:
    angle = tf.maximum(distance, 1e-9) * math.pi
    inside = tf.cast(distance < 3, distance.dtype)
    return inside * 3 * tf.sin(angle) * tf.sin(angle / 3) / tf.square(angle)


# Each filter, and how far it reaches.
FILTERS = {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2), "lanczos": (_lanczos, 3)}


class ResizedAxis(NamedTuple):
    """An axis is resized to `size`, of which `count` pixels around the middle are kept."""

    size: Any
    count: Any


def resize(image: tf.Tensor, rows: ResizedAxis, columns: ResizedAxis, resample: str) -> tf.Tensor:
    """uint8 `[height, width, channels]` to `[rows.count, columns.count, channels]`.

    What is cropped away is never computed, and a crop larger than the image is black around it.
    """
    height, width, channels = tf.unstack(tf.shape(image), 3)
    down, across = _bands(height, rows, resample), _bands(width, columns, resample)
    # The order shows, since each pass clips. This is Pillow 13's rule.
    lost_rows = height - tf.cast(rows.size, tf.int32)
    rows_first = lost_rows > tf.maximum(2 * (width - tf.cast(columns.size, tf.int32)), 0)

    def resize_rows(values: tf.Tensor, is_due: tf.Tensor) -> tf.Tensor:
        return tf.cond(is_due, lambda: _apply(down, values, rows, resample), lambda: values)

    by_row = resize_rows(tf.reshape(image, [height, -1]), rows_first)
    by_column = _apply(across, tf.reshape(tf.transpose(by_row), [width, -1]), columns, resample)
    by_row = tf.transpose(tf.reshape(by_column, [-1, tf.shape(by_row)[0]]))
    return tf.reshape(resize_rows(by_row, ~rows_first), [rows.count, columns.count, channels])


def _apply(
    bands: tuple[tf.Tensor, tf.Tensor], values: tf.Tensor, axis: ResizedAxis, resample: str
) -> tf.Tensor:
    """Resizes the first axis of a matrix."""
    sources, weights = bands
    bands_read = tf.cast(tf.gather(values, sources), tf.float32)
    # oneDNN would take over `tf.matmul`, and spread each small product over all the cores.
    sums = tf.raw_ops.BatchMatMulV3(x=weights, y=bands_read, Tout=tf.float32) + 0.5
    if resample != "bilinear":
        sums = tf.raw_ops.ClipByValue(t=sums, clip_value_min=0.0, clip_value_max=255.0)
    return tf.reshape(tf.cast(sums, tf.uint8), [-1, tf.shape(values)[1]])[: axis.count]


def _bands(length: tf.Tensor, axis: ResizedAxis, resample: str) -> tuple[tf.Tensor, tf.Tensor]:
    """What each block reads, `[blocks, span]`, and its weights, `[blocks, _BLOCK, span]`."""
    shape, reach = FILTERS[resample]
    length, size, count = (tf.cast(value, tf.float64) for value in (length, *axis))
    scale = length / size
    stretch = tf.maximum(scale, 1)
    outputs = tf.range(tf.math.ceil(count / _BLOCK) * _BLOCK) + tf.floor((size - count) / 2)
    outputs = tf.reshape(outputs, [-1, _BLOCK, 1])
    centres = (outputs + 0.5) * scale - 0.5
    span = tf.minimum(tf.math.ceil((_BLOCK - 1) * scale + 2 * reach * stretch) + 1, length)
    first = tf.clip_by_value(tf.math.ceil(centres[:, :1] - reach * stretch), 0, length - span)
    sources = first + tf.range(span)
    weights = shape(tf.abs(sources - centres) / stretch)
    exists = tf.cast((outputs >= 0) & (outputs < size), tf.float64)
    factors = tf.math.divide_no_nan(exists * 2**22, tf.reduce_sum(weights, 2, keepdims=True))
    weights = tf.cast(tf.math.rint(weights * factors), tf.float32) * 2**-22
    return tf.cast(sources[:, 0], tf.int32), weights
