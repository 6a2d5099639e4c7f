"""The resize against Pillow's, on noise, where any error in a weight shows."""

import numpy as np
import PIL
import pytest
import tensorflow as tf
from PIL import Image

from keras_collators.media.image_resizing import FILTERS, ResizedAxis, resize
from tests.media.test_image_files import noise

SIZES = [
    ((48, 64), (22, 22)),
    ((48, 64), (90, 90)),
    ((20, 500), (33, 7)),
    ((1, 1), (5, 40)),
    ((31, 17), (31, 17)),
    ((41, 30), (21, 20)),
    ((42, 30), (21, 20)),
    ((300, 10), (20, 20)),
]


@pytest.mark.parametrize("resample", FILTERS)
@pytest.mark.parametrize(("before", "after"), SIZES)
def test_resizing_equals_pillows(before, after, resample):
    image, (height, width) = noise("RGB", *before), after
    method = Image.Resampling[resample.upper()]
    expected = image
    # Older releases start with the width whatever the shape.
    if int(PIL.__version__.split(".")[0]) < 13 and before[0] - height > 2 * (before[1] - width):
        expected = image.resize((image.width, min(height, image.height)), method)
    expected = np.asarray(expected.resize((width, height), method))
    axes = ResizedAxis(height, height), ResizedAxis(width, width)
    result = resize(tf.constant(np.asarray(image)), *axes, resample).numpy()
    assert np.abs(result.astype(int) - expected).max() <= 1
    assert (result != expected).mean() < 0.1


def test_a_crop_keeps_the_middle_and_is_black_beyond_the_image():
    pixels = np.asarray(noise("RGB", 9, 6))
    result = resize(tf.constant(pixels), ResizedAxis(9, 4), ResizedAxis(6, 9), "bicubic")
    np.testing.assert_array_equal(result, np.pad(pixels[2:6], [(0, 0), (2, 1), (0, 0)]))
