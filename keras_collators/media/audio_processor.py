"""Waveforms to the features that a speech model takes."""

from keras_collators.base_layer import TensorLayer


class AudioProcessor(TensorLayer):
    """Waveforms to `input_features`."""
