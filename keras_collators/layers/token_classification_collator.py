"""A label for each token or word."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import table
from keras_collators.features.batch import Batch
from keras_collators.keys import LABEL, LABELS, SEQUENCE_IDS, TOKEN_TYPE_IDS, WORD_IDS, WORD_LABELS
from keras_collators.layers.collation import Outputs
from keras_collators.layers.collator import Collator
from keras_collators.layers.options import CollatorOptions
from keras_collators.ops import (
    checks,
    labels,
    rows,
    words,
)
from keras_collators.ops.rows import Feature

_MAX_LABELS = 2**20


@keras.saving.register_keras_serializable(package="keras_collators")
class TokenClassificationCollator(Collator):
    """Pads token labels, or makes them from word labels.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too.
        label_pad_token_id: The label of padding, special tokens and unlabelled pieces.
        label_all_tokens: Labels every piece of a word, not only the first.
        b_to_i: With `label_all_tokens`, the label that later pieces get for each label: a list
            indexed by label, or a dict. Labels that it leaves out stay as they are.
        labelled_text: The text of a pair that `word_labels` are for: "first" or "last".

    Reads `labels` `[batch, tokens]`, or `word_labels` `[batch, words]` with `word_ids`
    `[batch, tokens]` (-1 or None outside words). Returns `labels` `[batch, width]`, or none if it
    got none. Labels are aligned before cutting, so a word that loses its first piece loses its
    label with it.

    >>> batch = {"input_ids": [[1, 5, 6, 7]], "word_ids": [[-1, 0, 0, 1]], "word_labels": [[3, 0]]}
    >>> kc.TokenClassificationCollator(kc.TokenizerSpec(20, 0))(batch)["labels"].numpy().tolist()
    [[-100, 3, -100, 0]]

    A word with no piece has no target, and a word with no label is an error.
    """

    may_read = dict.fromkeys(table.LABEL_KEYS, "token")
    writes = {LABELS: "token"}

    def __init__(
        self,
        tokenizer: Any,
        *,
        label_pad_token_id: int = -100,
        label_all_tokens: bool = False,
        b_to_i: Sequence[int] | Mapping[int, int] | None = None,
        labelled_text: str = "last",
        **kwargs: Unpack[CollatorOptions],
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.label_pad_token_id = check.label("label_pad_token_id", label_pad_token_id)
        self.label_all_tokens = check.flag("label_all_tokens", label_all_tokens)
        self.labelled_text = check.choice("labelled_text", labelled_text, ("first", "last"))
        if isinstance(b_to_i, Mapping):
            last = max((check.integer("b_to_i", key, 0, _MAX_LABELS) for key in b_to_i), default=-1)
            b_to_i = [b_to_i.get(label, label) for label in range(last + 1)]
        self.b_to_i = None if b_to_i is None else check.labels("b_to_i", b_to_i)
        if self.b_to_i and not self.label_all_tokens:
            raise ValueError(
                "TokenClassificationCollator: `b_to_i` is for a word's later pieces, which get no "
                "label. Set label_all_tokens=True."
            )

    def prepare(self, batch: Batch) -> Outputs:
        if WORD_LABELS not in batch:
            if LABEL in batch and LABELS not in batch:
                raise ValueError(
                    "TokenClassificationCollator needs a label for each token, and `labels` has "
                    f"shape {batch['label'].shape}. For one label per example use PaddingCollator."
                )
            return {}
        if LABELS in batch or WORD_IDS not in batch:
            raise ValueError(
                "TokenClassificationCollator takes either `labels`, or `word_labels` with "
                f"`word_ids`, and this batch has {sorted(batch)}."
            )
        return {LABELS: self._align(batch.take(WORD_LABELS), self._labelled_words(batch))}

    def _labelled_words(self, batch: Batch) -> tf.RaggedTensor:
        """`word_ids`, with -1 in the text of a pair that the labels are not for."""
        word_ids = batch[WORD_IDS]
        marks = [batch[name].values for name in (SEQUENCE_IDS, TOKEN_TYPE_IDS) if name in batch]
        wanted = words.in_text(word_ids, marks, self.labelled_text)
        return word_ids.with_values(labels.only(wanted, word_ids.values, -1))

    def _align(self, word_labels: Feature, word_ids: tf.RaggedTensor) -> tf.RaggedTensor:
        if not word_labels.dtype.is_integer or word_labels.shape.rank != 2:
            raise TypeError(
                "TokenClassificationCollator: `word_labels` must be integers of shape [batch, "
                f"words], not {word_labels.dtype.name} of shape {word_labels.shape}."
            )
        word_labels = rows.as_ragged(tf.cast(word_labels, word_ids.dtype))
        self._check_word_counts(word_ids, rows.lengths(word_labels))
        return labels.on_pieces(
            word_labels, word_ids, self.label_pad_token_id, self.label_all_tokens, self.b_to_i
        )

    def _check_word_counts(self, word_ids: tf.RaggedTensor, label_counts: tf.Tensor) -> None:
        row, _ = rows.locate(rows.splits(word_ids), rows.size(word_ids.values, 0))
        words = tf.cast(word_ids.values, tf.int32) + 1
        needed = tf.maximum(
            tf.math.unsorted_segment_max(words, row, rows.size(word_ids.row_splits, 0) - 1), 0
        )
        message = (
            "TokenClassificationCollator: `word_ids` count {} words in each row, and "
            "`word_labels` has only {}. Give every word a label."
        )
        checks.require(tf.reduce_all(needed <= label_counts), message, needed, label_counts)
