"""T5's objective."""

from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.batch import Batch
from keras_collators.keys import INPUT_IDS, LABELS
from keras_collators.layers import sentinels
from keras_collators.layers.collation import Outputs
from keras_collators.layers.denoising import Denoiser
from keras_collators.layers.options import RandomOptions
from keras_collators.ops import compaction, padding, rows, spans
from keras_collators.ops.draws import Draws


@keras.saving.register_keras_serializable(package="keras_collators")
class SpanCorruptionCollator(Denoiser):
    """Replaces spans of the input by sentinels, and makes the spans the labels.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too. `max_length` caps the
            row before corruption.
        noise_density: The share of a row's ordinary tokens that go into spans.
        mean_noise_span_length: The mean length of a span.
        sentinel_start_id: The first sentinel; the next ones count down. The default is the
            tokenizer's <extra_id_0>, or else its last id if that is a special one.
        num_sentinels: How many there are. A row that wants more spans gets fewer, longer ones.
            The default is all `<extra_id_…>`, the run of special ids from the first down, or 100.
        seed: Makes the series of draws repeatable for calls that pass no seed.

    Returns `input_ids` `[batch, width]`, and `labels` `[batch, target width]`: each sentinel and
    its span, then EOS. The target width follows from the width alone. Special tokens stay in the
    input. Unlike in T5's code, a span may lie anywhere, the start of the row included.

    >>> spec = kc.TokenizerSpec(20, 0, eos_token_id=1, special_token_ids=[18, 19])
    >>> batch = kc.SpanCorruptionCollator(spec, noise_density=0.5)([[5, 5, 1]], seed=[0, 0])
    >>> sorted(batch["input_ids"][0].numpy().tolist()), batch["labels"][0, :3].numpy().tolist()
    ([1, 5, 19], [19, 5, 1])

    Spans don't touch, and no special token is added to the input. A sentinel keeps the other
    features of its span's first token, and a position whose token is taken out becomes -100. At the
    default rates, a row of 568 ordinary tokens gives 511 input tokens and 114 labels.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        noise_density: float = 0.15,
        mean_noise_span_length: float = 3,
        sentinel_start_id: int | None = None,
        num_sentinels: int | None = None,
        **kwargs: Unpack[RandomOptions],
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.noise_density = check.number("noise_density", noise_density, 1e-6)
        self.mean_noise_span_length = check.number(
            "mean_noise_span_length", mean_noise_span_length, 1, 1e6
        )
        self._sentinels = sentinels.choose(
            type(self).__name__, self.spec, sentinel_start_id, num_sentinels
        )
        self.sentinel_start_id, self.num_sentinels = self._sentinels[0], len(self._sentinels)
        self._require_padding()

    def transform(self, batch: Batch, draws: Draws) -> Outputs:
        ids, real, side = batch[INPUT_IDS], batch.real, self._layout.padding_side
        width = rows.size(ids, 1)
        noise = spans.Noise(self.noise_density, self.mean_noise_span_length, self.num_sentinels)
        noisy = tf.zeros_like(real)
        if draws.seed is not None:
            noisy = spans.pick(draws.keys(), self._eligible(batch), noise)
        first = noisy & ~rows.previous(noisy, False)
        source = compaction.close_up(padding.between_ends(real) & (first | ~noisy), width, side)
        inputs = self._moved(self._with_sentinels(batch, first, self._sentinels), source)
        targets = self._labels(ids, noisy, sum(noise.bounds(width)) + 1, first, self._sentinels)
        return {**self._renumbered(inputs), LABELS: targets}
