"""Small pictures of a batch's images, whether it holds their files or their pixels."""

import base64
import functools

import numpy as np
import tensorflow as tf

from keras_collators.keys import IMAGES, PIXEL_POSITION_IDS, PIXEL_VALUES
from keras_collators.media.image_processor import ImageProcessor
from keras_collators.training.batches import Batch

_SIDE = 128


def data_url(batch: Batch, row: int, slot: int) -> str:
    """Of the image in one slot, or "" if the batch has none there."""
    key = PIXEL_VALUES if PIXEL_VALUES in batch else IMAGES
    if key not in batch or slot >= len(batch[key][row]):
        return ""
    image = tf.convert_to_tensor(batch[key][row][slot])
    if image.dtype == tf.string:
        levels = _processor()(image)
    else:
        pixels: np.ndarray = np.asarray(image, np.float32)
        if PIXEL_POSITION_IDS in batch:
            pixels = _from_patches(pixels, np.asarray(batch[PIXEL_POSITION_IDS][row][slot]))
        # The batch doesn't say how it was normalized. Gemma's lie within -1 to 1, or 0 to 1.
        low = min(pixels.min(), 0.0 if PIXEL_POSITION_IDS in batch else -1.0)
        pixels = (pixels - low) / (max(pixels.max(), 1.0) - low) * 255
        levels = tf.image.resize(pixels, [_SIDE] * 2, "area", preserve_aspect_ratio=True)
    file = tf.io.encode_png(tf.cast(tf.round(levels), tf.uint8)).numpy()
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


@functools.cache
def _processor() -> ImageProcessor:
    return ImageProcessor(_SIDE, do_rescale=False, do_normalize=False)


def _from_patches(patches: np.ndarray, places: np.ndarray) -> np.ndarray:
    side, real = round((patches.shape[1] / 3) ** 0.5), places[:, 0] >= 0
    width, height = np.maximum(places.max(axis=0) + 1, 1)
    grid = np.zeros((height, width, side, side, 3), patches.dtype)
    grid[places[real, 1], places[real, 0]] = patches[real].reshape(-1, side, side, 3)
    return grid.transpose(0, 2, 1, 3, 4).reshape(height * side, width * side, 3)
