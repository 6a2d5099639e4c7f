"""Continuing a text from a prefix that is read both ways (Raffel et al., 2020)."""

from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import table
from keras_collators.features.batch import Batch
from keras_collators.keys import DOCUMENT_IDS, INPUT_IDS, LABELS, PREFIX_MASK
from keras_collators.layers import joining
from keras_collators.layers.collation import Outputs
from keras_collators.layers.denoising import Denoiser
from keras_collators.layers.options import RandomOptions
from keras_collators.ops import compaction, labels, padding, rows, spans
from keras_collators.ops.draws import Draws


@keras.saving.register_keras_serializable(package="keras_collators")
class PrefixLMCollator(Denoiser):
    """Splits each row at a random token. The model reads the prefix, and predicts the rest.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too.
        noise_density: The mean share of a row that is predicted. Its length is uniform, and 0.5
            makes every split equally likely.
        decoder_only: Keeps the row whole. A `completion_mask` then sets the split.
        seed: Makes the series of draws repeatable for calls that pass no seed.

    For an encoder and a decoder it returns the prefix as `input_ids`, between the row's own first
    and last special tokens, and the rest and EOS as `labels` `[batch, target width]`. With
    `decoder_only` it adds `prefix_mask`, for `document_attention_mask`, and unshifted `labels`
    that ignore the prefix, both `[batch, width]`.

    >>> layer = kc.PrefixLMCollator(kc.TokenizerSpec(20, 0), decoder_only=True)
    >>> batch = layer([[5, 6]], seed=[0, 0])
    >>> batch["prefix_mask"].numpy().tolist(), batch["labels"].numpy().tolist()
    ([[1, 0]], [[-100, 6]])
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        noise_density: float = 0.5,
        decoder_only: bool = False,
        **kwargs: Unpack[RandomOptions],
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.noise_density = check.number("noise_density", noise_density, 1e-6)
        self.decoder_only = check.flag("decoder_only", decoder_only)
        if self.decoder_only:
            # This form declares what a CausalLMCollator does, and `prefix_mask`.
            self.__dict__.update(
                may_read={LABELS: "token"},
                writes={LABELS: "token", PREFIX_MASK: "token"},
                next_token_labels=True,
                moves_tokens=False,
            )
        else:
            self._require_padding()

    def prepare(self, batch: Batch, draws: Draws) -> Outputs:
        if DOCUMENT_IDS in batch:
            raise ValueError(
                "PrefixLMCollator splits a row once, and got packed rows (`document_ids`). Pack "
                "after it, with decoder_only=True."
            )
        if self.decoder_only:
            return joining.labels_before_cut(batch, self._layout, self.spec.bos_token_id)
        for name in batch.keys() & table.COMPLETION_KEYS:
            raise ValueError(
                f"PrefixLMCollator would split at random, and not where `{name}` says. Pass "
                "decoder_only=True, or give the prompts and answers to a Seq2SeqCollator."
            )
        return super().prepare(batch, draws)

    def transform(self, batch: Batch, draws: Draws) -> Outputs:
        ids, real, predicted = batch[INPUT_IDS], batch.real, self._predicted(batch, draws)
        if self.decoder_only:
            prefix = real & tf.equal(rows.count_so_far(predicted), 0)
            targets = labels.causal(batch, real & ~prefix)
            return {PREFIX_MASK: tf.cast(prefix, ids.dtype), LABELS: targets}
        width, side = rows.size(ids, 1), self._layout.padding_side
        source = compaction.close_up(padding.between_ends(real) & ~predicted, width, side)
        most = spans.Suffix(self.noise_density).bound(width) + 1
        return {
            **self._renumbered(self._moved(batch.tokens, source)),
            LABELS: self._labels(ids, predicted, most),
        }

    def _predicted(self, batch: Batch, draws: Draws) -> tf.Tensor:
        if batch.keys() & table.COMPLETION_KEYS:
            return tf.not_equal(labels.causal(batch, batch.real), labels.IGNORED)
        if draws.seed is None:
            return tf.zeros_like(batch.real)
        suffix = spans.Suffix(self.noise_density)
        return suffix.pick(draws.keys(), self._eligible(batch), batch.real)[0]
