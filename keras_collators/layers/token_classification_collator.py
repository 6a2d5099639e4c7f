"""A label for each token or word."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.conversion import Feature
from keras_collators.layers._features import Batch
from keras_collators.layers.collator import Collator, Tensors
from keras_collators.ops import checks, labels, rows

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

    Reads `labels` `[batch, tokens]`, or `word_labels` `[batch, words]` with `word_ids`
    `[batch, tokens]` (-1 or None outside words). Returns `labels` `[batch, width]`, or none if it
    got none. Labels are aligned before cutting, so a word that loses its first piece loses its
    label with it.

    >>> batch = {"input_ids": [[1, 5, 6, 7]], "word_ids": [[-1, 0, 0, 1]], "word_labels": [[3, 0]]}
    >>> kc.TokenClassificationCollator(kc.TokenizerSpec(20, 0))(batch)["labels"].numpy().tolist()
    [[-100, 3, -100, 0]]
    """

    _token_labels = True
    _has_kernel = False

    def __init__(
        self,
        tokenizer: Any,
        *,
        label_pad_token_id: int = -100,
        label_all_tokens: bool = False,
        b_to_i: Sequence[int] | Mapping[int, int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.label_pad_token_id = check.label("label_pad_token_id", label_pad_token_id)
        self.label_all_tokens = check.flag("label_all_tokens", label_all_tokens)
        if isinstance(b_to_i, Mapping):
            last = max((check.integer("b_to_i", key, 0, _MAX_LABELS) for key in b_to_i), default=-1)
            b_to_i = [b_to_i.get(label, label) for label in range(last + 1)]
        self.b_to_i = None if b_to_i is None else check.labels("b_to_i", b_to_i)
        if self.b_to_i and not self.label_all_tokens:
            raise ValueError(
                "TokenClassificationCollator: `b_to_i` is for a word's later pieces, which get no "
                "label. Set label_all_tokens=True."
            )

    def _default_pad_values(self) -> dict[str, int]:
        return {**super()._default_pad_values(), "labels": self.label_pad_token_id}

    def _read(self, inputs: Mapping[str, Feature]) -> Batch:
        batch = super()._read(inputs)
        if "labels" in batch.others:
            raise ValueError(
                "TokenClassificationCollator needs a label for each token, and `labels` has shape "
                f"{batch.others['labels'].shape}. For one label per example use PaddingCollator."
            )
        if "word_labels" in batch.others:
            if "labels" in batch.tokens or "word_ids" not in batch.tokens:
                raise ValueError(
                    "TokenClassificationCollator takes either `labels`, or `word_labels` with "
                    f"`word_ids`, and this batch has {sorted(inputs)}."
                )
            batch.tokens["labels"] = self._align(batch.others.pop("word_labels"), batch)
        return batch

    def _align(self, word_labels: Feature, batch: Batch) -> Feature:
        if not word_labels.dtype.is_integer or word_labels.shape.rank != 2:
            raise TypeError(
                "TokenClassificationCollator: `word_labels` must be integers of shape [batch, "
                f"words], not {word_labels.dtype.name} of shape {word_labels.shape}."
            )
        word_labels = rows.as_ragged(tf.cast(word_labels, batch.ids.dtype))
        word_ids = rows.as_ragged(batch.tokens["word_ids"])
        self._check_word_counts(word_ids, rows.lengths(word_labels))
        aligned = labels.on_pieces(
            word_labels, word_ids, self.label_pad_token_id, self.label_all_tokens, self.b_to_i
        )
        return aligned if batch.is_ragged else tf.reshape(aligned.values, tf.shape(batch.ids))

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

    def _complete(
        self, tokens: Tensors, lengths: tf.Tensor | None, seed: tf.Tensor | None
    ) -> Tensors:
        outputs = super()._complete(tokens, lengths, seed)
        # Labels that came already padded may hold anything under the padding.
        if "labels" in tokens and (lengths is None or "attention_mask" in tokens):
            real = self._reader.real(tokens)
            outputs["labels"] = labels.only(real, tokens["labels"], self.label_pad_token_id)
        return outputs
