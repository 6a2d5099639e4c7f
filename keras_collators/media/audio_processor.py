"""Waveforms to the features that a speech model takes."""

import os
from collections.abc import Mapping
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.base_layer import TensorLayer
from keras_collators.features import conversion
from keras_collators.keys import AUDIO, INPUT_FEATURES, INPUT_IDS, SAMPLING_RATE
from keras_collators.keywords import LayerOptions, spelled_out
from keras_collators.media import audio_settings
from keras_collators.media.audio_mels import LogMels
from keras_collators.media.media_keywords import AudioOptions
from keras_collators.ops import checks, compilation, padding, rows
from keras_collators.ops.rows import Feature

# Resampling, MP3 and mixing overshoot 1 a little. Samples past this are integers cast to floats.
_LOUDEST = 32.0
_OPTIONS = (
    *("feature_size", SAMPLING_RATE, "chunk_length", "n_fft", "hop_length"),
    *("truncation", "frame_axis"),
)


@keras.saving.register_keras_serializable(package="keras_collators")
class AudioProcessor(TensorLayer):
    """Turns clips into Whisper's log-mel features, inside the graph.

    Args:
        feature_size: The number of mel bins.
        sampling_rate: The rate, in Hz, that the clips must have.
        chunk_length: The seconds that the model takes. Shorter clips are padded with silence.
        n_fft, hop_length: The samples in a frame's window, and between two frames.
        truncation: Cut a longer clip, although its transcript may then say more than it does.
        frame_axis: 2 gives `[batch, bins, frames]`, for transformers' models. 1 gives
            `[batch, frames, bins]`, for KerasHub's.

    Reads `audio` `[batch, (samples)]`, of one channel: floats from -1 to 1, or int16. It may also
    be `{"array", "sampling_rate"}`. A `sampling_rate` in the batch is checked. Both give way to
    float32 `input_features`, and other features pass through. Unlike Hugging Face's extractor it
    refuses a clip that is too long, empty, NaN or in the scale of integers. Under XLA, which cannot
    raise, such a batch has features of NaN.

    >>> batch = kc.AudioProcessor()({"audio": [[0.1] * 800, [0.2] * 99], "sampling_rate": 16000})
    >>> batch["input_features"].shape
    TensorShape([2, 80, 3000])
    """

    def __init__(
        self,
        *,
        feature_size: int = 80,
        sampling_rate: int = 16000,
        chunk_length: float = 30,
        n_fft: int = 400,
        hop_length: int = 160,
        truncation: bool = False,
        frame_axis: int = 2,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)
        check = Arguments(self)
        self.feature_size = check.integer("feature_size", feature_size, high=1024)
        self.sampling_rate = check.integer(SAMPLING_RATE, sampling_rate, 1000, 768_000)
        self.n_fft = check.integer("n_fft", n_fft, 2, 2**14)
        self.hop_length = check.integer("hop_length", hop_length, high=self.n_fft)
        shortest = self.n_fft / self.sampling_rate
        self.chunk_length = check.number("chunk_length", chunk_length, shortest, 1800)
        self.truncation = check.flag("truncation", truncation)
        self.frame_axis = check.integer("frame_axis", frame_axis, 1, 2)
        if self.n_fft % 2:
            raise ValueError(f"AudioProcessor: `n_fft` must be even, not {n_fft}.")
        samples = round(self.chunk_length * self.sampling_rate)
        self._log_mels = LogMels(
            self.feature_size, self.sampling_rate, samples, self.n_fft, self.hop_length
        )
        # Otherwise Keras, on a host with a GPU, would compile a model anew for each length.
        self.supports_jit = False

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
        **options: Unpack[AudioOptions],
    ) -> "AudioProcessor":
        """Reads the settings of a `WhisperFeatureExtractor`, and refuses any other.

        The named arguments are the hub's. `options` are the class's, and override the files.
        """
        check = Arguments("AudioProcessor.from_pretrained")
        check.instance("name_or_folder", name_or_folder, str | os.PathLike, "a name or a path")
        hub = {"revision": revision, "token": token, "cache_dir": cache_dir}
        found = audio_settings.load(
            name_or_folder, subfolder, local_files_only=local_files_only, **hub
        )
        return cls(**{**found, **options})

    @classmethod
    @spelled_out
    def for_model(cls, backbone: keras.Model, **options: Unpack[AudioOptions]) -> "AudioProcessor":
        """Has the bins, the length and the order of axes of a KerasHub `WhisperBackbone`."""
        backbone = getattr(backbone, "backbone", backbone)
        if not any(kind.__name__ == "WhisperBackbone" for kind in type(backbone).__mro__):
            raise TypeError(
                "AudioProcessor.for_model takes a KerasHub WhisperBackbone, not a "
                f"{type(backbone).__name__}. For a Whisper of transformers, use from_pretrained."
            )
        given: dict[str, Any] = {**options}
        frames_a_second = given.get(SAMPLING_RATE, 16000) / given.get("hop_length", 160)
        seconds = backbone.max_encoder_sequence_length / frames_a_second
        own = {"feature_size": backbone.num_mels, "chunk_length": seconds, "frame_axis": 1}
        return cls(**own | given)

    def _to_tensors(self, inputs: Any) -> Any:
        columns = conversion.to_columns(inputs)
        if columns.get(INPUT_IDS) is inputs:  # What comes with no name is taken for ids.
            columns = {AUDIO: inputs}
        return super()._to_tensors(columns)

    def call(self, inputs: Any) -> dict[str, Any]:
        others = dict(inputs) if isinstance(inputs, Mapping) else {AUDIO: inputs}
        audio, rates = self._take_audio(others)
        clips = self._clips(audio)
        with checks.collected() as unraised:
            for rate in rates:
                self._check_rate(rate)
            self._check_clips(clips, audio.shape[1])
        features = self._log_mels(clips)
        if unraised:
            features = tf.where(tf.reduce_all(unraised), features, float("nan"))
        features = tf.ensure_shape(
            features, [audio.shape[0], self._log_mels.frames, self.feature_size]
        )
        if self.frame_axis == 2:
            features = tf.transpose(features, [0, 2, 1])
        return {**others, INPUT_FEATURES: features}

    def _take_audio(self, batch: dict[str, Any]) -> tuple[Feature, list[tf.Tensor]]:
        """Removes the samples from the batch, and each rate that it states."""
        if INPUT_FEATURES in batch:
            raise ValueError(f"AudioProcessor: the batch already has `{INPUT_FEATURES}`. Drop it.")
        fix = f"Give from_files or from_arrow sampling_rate={self.sampling_rate}"
        if AUDIO not in batch:
            raise ValueError(
                f"AudioProcessor needs `audio`, and this batch has only {sorted(batch)}. {fix}, "
                "and for a column of another name, audio_columns={name: 'audio'}."
            )
        audio, rates = batch.pop(AUDIO), [batch.pop(SAMPLING_RATE, None)]
        if isinstance(audio, Mapping):
            rates.append(audio.get(SAMPLING_RATE))
            audio = audio.get("array")
        if audio is None or audio.dtype == tf.string:
            raise TypeError(
                f"AudioProcessor: `audio` holds files or their paths, not samples. {fix}, and it "
                "decodes them."
            )
        return audio, [rate for rate in rates if rate is not None]

    def _clips(self, audio: Feature) -> tf.RaggedTensor:
        if not (audio.dtype.is_floating or audio.dtype == tf.int16):
            raise TypeError(
                f"AudioProcessor: `audio` is {audio.dtype.name}, which does not say how loud full "
                "scale is. Divide it to floats from -1 to 1: by 32768, for 16-bit PCM."
            )
        rank = audio.shape.rank
        if rank != 2 and not (rank == 3 and audio.shape[2] == 1):
            fix = "Average the channels" if (rank or 0) > 2 else "Batch the clips first"
            raise ValueError(
                f"AudioProcessor: `audio` must be [batch, samples], and has shape {audio.shape}. "
                f"{fix}, as from_files does."
            )
        clips = rows.as_ragged(audio)
        samples = tf.cast(tf.reshape(clips.flat_values, [-1]), tf.float32)
        return clips.with_values(samples / 32768 if audio.dtype == tf.int16 else samples)

    def _check_rate(self, rate: tf.Tensor) -> None:
        rates = tf.cast(tf.reshape(rate, [-1]), tf.int32)
        checks.require_each(
            tf.equal(rates, self.sampling_rate),
            f"AudioProcessor takes clips at {self.sampling_rate} Hz, and got one at {{}}. Give "
            f"from_files or from_arrow sampling_rate={self.sampling_rate}, which resamples them.",
            rates,
        )

    def _check_clips(self, clips: tf.RaggedTensor, width: int | None) -> None:
        lengths, most = rows.lengths(clips), self._log_mels.samples
        if not self.truncation:
            longest = rows.largest(lengths) if width is None else width
            checks.require(
                longest <= most,
                f"AudioProcessor got a clip of {{}} samples, and the model takes {most} "
                f"({self.chunk_length:g} s). A cut would part it from its transcript: split or "
                "drop the example, or pass truncation=True.",
                longest,
            )
        checks.require_each(
            lengths > 0,
            "AudioProcessor: row {} of `audio` has no samples. Drop the example.",
            tf.range(tf.size(lengths)),
        )
        # Under XLA, values past the last row may hold anything.
        samples = padding.pad_right(clips, most, 0.0) if compilation.in_xla() else clips.values
        checks.require(
            tf.reduce_all(tf.abs(samples) <= _LOUDEST),
            "AudioProcessor: `audio` has samples that are NaN, or far outside -1 to 1. Mend the "
            "clip, or if it is 16-bit PCM, divide it by 32768.",
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in _OPTIONS}}
