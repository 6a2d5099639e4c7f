"""BART's objective (Lewis et al., 2020)."""

from collections.abc import Sequence
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.batch import Batch
from keras_collators.keys import ATTENTION_MASK, INPUT_IDS, LABELS
from keras_collators.layers.collation import Outputs
from keras_collators.layers.denoising import Denoiser
from keras_collators.layers.options import RandomOptions
from keras_collators.layers.padder import Tensors
from keras_collators.ops import infilling, labels, padding, rows, vocabulary
from keras_collators.ops.draws import Draws
from keras_collators.tokenizers import foreign


@keras.saving.register_keras_serializable(package="keras_collators")
class TextInfillingCollator(Denoiser):
    """Shuffles a row's sentences and replaces spans by one mask each. The labels are the row.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too. It needs a mask token.
        noise_density: The share of a row's ordinary tokens that go into spans.
        mean_noise_span_length: The mean of the Poisson distribution of their lengths. A span of
            length 0 inserts a mask, if the width has room for it.
        permute_sentences: Puts the sentences in a random order first. None passes a BOS or EOS.
        sentence_end_ids: The tokens that end a sentence. The default is the tokenizer's full stop,
            which a `TokenizerSpec` doesn't know.
        seed: Makes the series of draws repeatable for calls that pass no seed.

    Returns `input_ids` and `labels`, both `[batch, width]`.

    >>> spec = kc.TokenizerSpec(20, 0, mask_token_id=3)
    >>> layer = kc.TextInfillingCollator(spec, noise_density=1, permute_sentences=False)
    >>> batch = layer([[5, 6, 7]], seed=[0, 0])
    >>> batch["input_ids"].numpy().tolist(), batch["labels"].numpy().tolist()
    ([[3, 0, 0]], [[5, 6, 7]])

    Shuffling the sentences costs a sort of each row.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        noise_density: float = 0.3,
        mean_noise_span_length: float = 3,
        permute_sentences: bool = True,
        sentence_end_ids: Sequence[int] | None = None,
        **kwargs: Unpack[RandomOptions],
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.noise_density = check.number("noise_density", noise_density)
        self.mean_noise_span_length = check.number(
            "mean_noise_span_length", mean_noise_span_length, 0.5, 100
        )
        self.permute_sentences = check.flag("permute_sentences", permute_sentences)
        if sentence_end_ids is None:
            sentence_end_ids = foreign.full_stop_ids(tokenizer)
            if self.permute_sentences and not sentence_end_ids:
                raise ValueError(
                    "TextInfillingCollator knows no full stop of this tokenizer, so no sentence "
                    "would move. Give `sentence_end_ids`, or pass permute_sentences=False."
                )
        self.sentence_end_ids = tuple(
            check.integer("sentence_end_ids", index, 0, self.spec.vocab_size - 1)
            for index in check.labels("sentence_end_ids", sentence_end_ids)
        )
        self._require_token("mask", ", or use SpanCorruptionCollator")
        self._require_padding()

    def transform(self, batch: Batch, draws: Draws) -> Outputs:
        targets = labels.only(batch.real, batch[INPUT_IDS], int(self.pad_value(LABELS)))
        if draws.seed is None:
            return {LABELS: targets}
        tokens, keys = batch.tokens, draws.keys()
        if self.permute_sentences and self.sentence_end_ids:
            stops = vocabulary.among(batch[INPUT_IDS], self.sentence_end_ids)
            order = infilling.shuffle_sentences(keys, self._movable(batch), stops)
            tokens = self._moved(tokens, order)
        noisy, inserted = infilling.pick(
            keys, self._eligible(tokens), self.noise_density, self.mean_noise_span_length
        )
        first = noisy & ~rows.previous(noisy, False)
        kept = padding.between_ends(batch.real) & (first | ~noisy)
        source, is_new = infilling.with_insertions(kept, inserted, self._layout.padding_side)
        tokens = self._masked(self._moved(self._masked(tokens, first), source), is_new)
        return {**self._renumbered(tokens), LABELS: targets}

    def _movable(self, batch: Batch) -> tf.Tensor:
        """An unknown token goes with its sentence, and a document's ends stay."""
        ends = {self.spec.bos_token_id, self.spec.eos_token_id}
        fixed = vocabulary.among(batch[INPUT_IDS], [i for i in ends if i is not None])
        return padding.between_ends(self._eligible(batch)) & ~fixed

    def _masked(self, tokens: Tensors, flags: tf.Tensor) -> Tensors:
        masked = self._replaced(tokens, flags, self.spec.mask_token_id)
        mask = masked[ATTENTION_MASK]
        return {**masked, ATTENTION_MASK: tf.maximum(mask, tf.cast(flags, mask.dtype))}
