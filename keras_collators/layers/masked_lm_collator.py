"""BERT's objective."""

from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import documents
from keras_collators.features.batch import Batch
from keras_collators.keys import CHINESE_REF, INPUT_IDS, LABELS, WORD_IDS
from keras_collators.layers.collation import Outputs
from keras_collators.layers.options import RandomOptions
from keras_collators.layers.random_collator import RandomCollator
from keras_collators.ops import labels, replacement, rows, selection, vocabulary, words
from keras_collators.ops.draws import Draws, chance, draw

_CONTINUES = "_continues_word"


@keras.saving.register_keras_serializable(package="keras_collators")
class MaskedLMCollator(RandomCollator):
    """Picks tokens as targets and corrupts them.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too.
        mlm_probability: The share of ordinary tokens that are picked.
        mask_replace_prob: The share of picked tokens that become MASK.
        random_replace_prob: The share that become a random ordinary token. The rest stay.
        whole_word_mask: Picks all pieces of a word together. Words come from `word_ids`, else
            from `chinese_ref` and the vocabulary, else from the vocabulary.
        min_predictions: The fewest targets in a row that has so many ordinary tokens.
        max_predictions: The most targets in a row. It never splits a word.
        seed: Makes the series of draws repeatable for calls that pass no seed.

    Reads `input_ids` and, if present, `special_tokens_mask`. Returns corrupted `input_ids`, and
    `labels` with the original id at each target and -100 elsewhere, all `[batch, width]`.
    Unlike Hugging Face's collator it never substitutes a special id.

    >>> spec = kc.TokenizerSpec(20, 0, mask_token_id=3, bos_token_id=1, eos_token_id=2)
    >>> everything = dict(mlm_probability=1, mask_replace_prob=1, random_replace_prob=0)
    >>> batch = kc.MaskedLMCollator(spec, **everything)([[1, 5, 6, 2]])
    >>> batch["input_ids"].numpy().tolist(), batch["labels"].numpy().tolist()
    ([[1, 3, 3, 2]], [[-100, 5, 6, -100]])

    `min_predictions` and `max_predictions` favour no part of the row. With whole words, the share
    of tokens stays `mlm_probability`, and each piece is masked, replaced or kept on its own.

    Words come from the first of these that the layer has:

    1. `word_ids`, as `kc.Tokenizer(..., return_word_ids=True)` gives them.
    2. `chinese_ref` with the vocabulary: the positions, in the uncut row, of the characters that
       continue a word.
    3. The vocabulary. For WordPiece, `##` continues a word. For SentencePiece and byte-level BPE a
       word runs from one space to the next, so punctuation stays with its word.
    """

    may_read = {CHINESE_REF: "target"}
    writes = {LABELS: "token", _CONTINUES: "token"}

    def __init__(
        self,
        tokenizer: Any,
        *,
        mlm_probability: float = 0.15,
        mask_replace_prob: float = 0.8,
        random_replace_prob: float = 0.1,
        whole_word_mask: bool = False,
        min_predictions: int = 0,
        max_predictions: int | None = None,
        **kwargs: Unpack[RandomOptions],
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.mlm_probability = check.number("mlm_probability", mlm_probability)
        self.mask_replace_prob = check.number("mask_replace_prob", mask_replace_prob)
        self.random_replace_prob = check.number("random_replace_prob", random_replace_prob)
        self.whole_word_mask = check.flag("whole_word_mask", whole_word_mask)
        self.min_predictions = check.integer("min_predictions", min_predictions, 0)
        self.max_predictions = check.optional(
            "max_predictions", max_predictions, self.min_predictions
        )
        self._mask_id = self._require_token("mask", ", or use CausalLMCollator")
        if self.mask_replace_prob + self.random_replace_prob > 1 + 1e-9:
            raise ValueError(
                f"MaskedLMCollator: `mask_replace_prob` ({mask_replace_prob}) and "
                f"`random_replace_prob` ({random_replace_prob}) sum to more than 1. Lower one."
            )
        if self.random_replace_prob and len(self.spec.special_token_ids) == self.spec.vocab_size:
            raise ValueError(
                "MaskedLMCollator: every id is special, so none can be substituted. "
                "Check `vocab_size`, or set random_replace_prob=0."
            )

    def prepare(self, batch: Batch, draws: Draws) -> Outputs:
        if not self.whole_word_mask or WORD_IDS in batch:
            return {}
        if CHINESE_REF in batch:
            # It counts tokens from the start of the uncut row, so it becomes per-token first.
            return {_CONTINUES: words.listed(batch.take(CHINESE_REF), batch[INPUT_IDS])}
        if not self.spec.continuation_bits:
            raise ValueError(
                "MaskedLMCollator: whole_word_mask needs to know the words. Give the batch "
                "`word_ids` or `chinese_ref`, or the TokenizerSpec `continuation_ids`."
            )
        return {}

    def transform(self, batch: Batch, draws: Draws) -> Outputs:
        ids, special = batch[INPUT_IDS], self.spec.special_token_ids
        if draws.seed is None:
            return {LABELS: labels.nothing(ids)}
        keys = draws.keys()
        eligible = selection.ordinary_tokens(batch, special)
        units = self._word_numbers(batch, eligible) if self.whole_word_mask else rows.columns(ids)
        picked = selection.pick(
            draw(keys, units, stream=0),
            eligible,
            self.mlm_probability,
            self.min_predictions,
            self.max_predictions,
        )
        fate = draw(keys, rows.columns(ids), stream=1)
        corrupted = ids
        if self.random_replace_prob:
            changed = picked & chance(fate, self.mask_replace_prob + self.random_replace_prob)
            corrupted = replacement.substitute(ids, changed, fate, self.spec.vocab_size, special)
        hidden = picked & chance(fate, self.mask_replace_prob)
        return {
            INPUT_IDS: replacement.hide(corrupted, hidden, self._mask_id),
            LABELS: labels.only(picked, ids),
        }

    def _word_numbers(self, batch: Batch, eligible: tf.Tensor) -> tf.Tensor:
        if WORD_IDS in batch:
            continues = words.repeats(batch[WORD_IDS]) & (batch[WORD_IDS] >= 0)
        else:
            continues = vocabulary.in_bitset(batch[INPUT_IDS], self.spec.continuation_bits)
            if _CONTINUES in batch:
                continues |= batch[_CONTINUES]
        if (numbers := documents.document_ids(batch.tokens)) is not None:
            continues &= words.repeats(numbers)
        return words.numbers(continues, eligible)
