"""Whisper's log-mel spectrogram of rows of samples."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from keras_collators.ops import compilation, padding, rows

# Whisper's filters end here whatever the rate, and its features span eight powers of ten.
_HIGHEST_HZ, _DECADES = 8000.0, 8.0
_LEAST_POWER = 1e-10
# Slaney's scale is linear up to 1 kHz, which is 15 mels. Above that, 27 mels multiply Hz by 6.4.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


@dataclasses.dataclass(frozen=True)
class LogMels:
    """Each row is padded with silence to `samples`, and gives `samples // hop_length` frames."""

    bins: int
    sampling_rate: int
    samples: int
    n_fft: int
    hop_length: int

    @property
    def frames(self) -> int:
        return self.samples // self.hop_length

    def __call__(self, clips: tf.RaggedTensor) -> tf.Tensor:
        """Float32 `[batch, frames, bins]`. A row that is too long is cut."""
        if compilation.in_xla():
            logs = self._log_powers(self._all_windows(clips))
        else:
            windows = self._windows_with_sound(clips)
            logs = windows.with_values(self._log_powers(windows.values))
            logs = padding.pad_right(logs, self.frames, math.log10(_LEAST_POWER))
        floor = tf.reduce_max(logs, axis=[1, 2], keepdims=True) - _DECADES
        return tf.maximum(logs, floor) * 0.25 + 1.0

    def _centred(self, clips: tf.RaggedTensor, width: rows.Size) -> tf.Tensor:
        """Rows of `width` samples, mirrored at both ends so that a window's middle is its time."""
        half = self.n_fft // 2
        dense = padding.pad_right(clips, width, 0.0)
        # This is tf.pad's REFLECT, which takes ten times as long.
        before, after = dense[:, 1 : half + 1], dense[:, -half - 1 : -1]
        return tf.concat([tf.reverse(before, [1]), dense, tf.reverse(after, [1])], 1)

    def _all_windows(self, clips: tf.RaggedTensor) -> tf.Tensor:
        centred = self._centred(clips, self.samples)
        return tf.signal.frame(centred, self.n_fft, self.hop_length)[:, : self.frames]

    def _windows_with_sound(self, clips: tf.RaggedTensor) -> tf.RaggedTensor:
        """Most of 30 seconds is usually padding, whose power is known without a transform."""
        lengths, half = rows.lengths(clips), self.n_fft // 2
        counts = tf.minimum(-(-(lengths + half) // self.hop_length), self.frames)
        centred = self._centred(clips, tf.minimum(rows.largest(lengths) + self.n_fft, self.samples))
        # Windows are gathered in the longest runs of samples that they all share.
        run = math.gcd(self.n_fft, self.hop_length)
        row_runs = tf.shape(centred)[1] // run
        runs = tf.reshape(centred[:, : row_runs * run], [-1, run])
        step, starts = self.hop_length // run, tf.range(tf.size(lengths)) * row_runs
        firsts = tf.ragged.range(starts, starts + counts * step, step)
        windows = tf.gather(runs, firsts.values[:, tf.newaxis] + tf.range(self.n_fft // run))
        return firsts.with_values(tf.reshape(windows, [-1, self.n_fft]))

    def _log_powers(self, windows: tf.Tensor) -> tf.Tensor:
        hann = np.hanning(self.n_fft + 1)[:-1].astype(np.float32)
        spectrum = tf.signal.rfft(windows * hann)
        power = tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))
        mels = tf.matmul(power, self._filters())
        return tf.math.log(tf.maximum(mels, _LEAST_POWER)) * (1 / math.log(10))

    def _filters(self) -> np.ndarray:
        """`[frequencies, bins]`: triangles of equal area, evenly spaced in mels."""
        highest = _KNEE_MELS + math.log(_HIGHEST_HZ / _KNEE_HZ) / _LOG_STEP
        mels = np.linspace(0, highest, self.bins + 2)
        above = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
        corners = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
        hertz = np.linspace(0, self.sampling_rate // 2, self.n_fft // 2 + 1)[:, np.newaxis]
        low, peak, high = corners[:-2], corners[1:-1], corners[2:]
        heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
        return (heights.clip(0) * 2 / (high - low)).astype(np.float32)
