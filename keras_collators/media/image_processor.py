"""Encoded images to the pixels that a model takes."""

from keras_collators.base_layer import TensorLayer


class ImageProcessor(TensorLayer):
    """Encoded images to `pixel_values`."""
