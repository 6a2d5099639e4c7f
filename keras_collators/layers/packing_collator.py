"""Several documents in a row."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.conversion import Feature
from keras_collators.layers import _features
from keras_collators.layers.collator import Collator, Tensors
from keras_collators.ops import checks, labels, packing, rows

# Best fit compares every document with every row.
_MAX_DOCUMENTS = 2**16


@keras.saving.register_keras_serializable(package="keras_collators")
class PackingCollator(Collator):
    """Packs documents into rows of `max_length` tokens, padded on the right.

    Args:
        tokenizer: As for `PaddingCollator`.
        max_length: The capacity of a row.
        strategy: "best_fit" puts each document, longest first, into the fullest row with room
            (at most 65,536 documents a call). "wrap" fills rows in order and cuts at their ends.
        overlong: What happens to a longer document: "split", "truncate" or "error".
        num_rows: Makes the number of rows static. Needing more is an error.
        return_position_ids: Adds positions that restart with each document.

    Returns `[rows, max_length]` features with `document_ids` (from 1 in each row; 0 at padding)
    and unshifted `labels`, -100 at each document's start. Each part of a split document counts as
    a document. A per-example feature passes through, or goes onto its tokens if `pad_values` names
    it. `kc.data.pack` packs a whole stream.

    >>> batch = kc.PackingCollator(kc.TokenizerSpec(20, 0), max_length=6)([[5, 6, 2], [7, 8]])
    >>> batch["input_ids"].numpy().tolist(), batch["document_ids"].numpy().tolist()
    ([[5, 6, 2, 7, 8, 0]], [[1, 1, 1, 2, 2, 0]])
    """

    _token_labels = True

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int,
        strategy: str = "best_fit",
        overlong: str = "split",
        num_rows: int | None = None,
        return_position_ids: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("padding", "max_length")
        super().__init__(
            tokenizer, max_length=max_length, return_position_ids=return_position_ids, **kwargs
        )
        check = Arguments(self)
        self.max_length: int = check.integer("max_length", max_length)
        self.strategy = check.choice("strategy", strategy, ("best_fit", "wrap"))
        self.overlong = check.choice("overlong", overlong, ("split", "truncate", "error"))
        self.num_rows = check.optional("num_rows", num_rows)
        if self.padding != "max_length" or self.padding_side == "left":
            raise ValueError(
                "PackingCollator always pads on the right to `max_length`. "
                "Leave out `padding` and `padding_side`."
            )
        if self.overlong == "truncate" and not self.truncation:
            raise ValueError('PackingCollator: overlong="truncate" contradicts truncation=False.')
        self._require_token("pad", " (the EOS id will do)")
        self.supports_jit = self.num_rows is not None

    def _collate(self, inputs: Mapping[str, Feature], seed: tf.Tensor | None) -> dict[str, Feature]:
        self._refuse_xla("`num_rows`")
        batch = self._read(inputs)
        _features.set_aside_example_labels(batch.others)
        if "document_ids" in batch.tokens:
            raise ValueError("PackingCollator: a batch with `document_ids` is packed already.")
        ragged = self._fit_documents(self._reader.real_rows(batch.tokens))
        ids = ragged["input_ids"]
        for name in batch.others.keys() & self.pad_values.keys():
            ragged[name] = rows.spread(batch.others.pop(name), ids)

        with tf.control_dependencies(self._check_count(rows.size(ids.row_splits, 0) - 1)):
            splits = tf.identity(rows.splits(ids))
        plan = packing.best_fit if self.strategy == "best_fit" else packing.wrap
        most_tokens = rows.size(ids.values, 0)
        pieces = plan(splits, self.max_length, most_tokens)
        height = pieces.rows_used()
        if self.num_rows:
            message = (
                f"PackingCollator has num_rows={self.num_rows}, and this batch needs {{}}. "
                "Raise it, or use kc.data.pack, which carries rows over."
            )
            with tf.control_dependencies(checks.require(height <= self.num_rows, message, height)):
                pieces = pieces._replace(length=tf.identity(pieces.length))
        grid = packing.Grid(pieces, self.num_rows or height, self._layout.width(0), most_tokens)
        tokens = {
            name: grid.move(feature.values, self._reader.fill(name, feature))
            for name, feature in ragged.items()
        }
        return {**batch.others, **tokens, **self._mark_documents(tokens, grid)}

    def _fit_documents(self, ragged: rows.Rows) -> rows.Rows:
        if self.overlong == "truncate":
            return rows.cut(ragged, self.max_length, self.truncation_side)
        if self.overlong == "error":
            longest = rows.largest(rows.lengths(ragged["input_ids"]))
            message = (
                f"PackingCollator has max_length={self.max_length}, and a document has {{}} "
                'tokens. Raise it, or set `overlong` to "split" or "truncate".'
            )
            checks.require(longest <= self.max_length, message, longest)
        self._refuse_cuts(rows.lengths(ragged["input_ids"]), self.max_length)
        return ragged

    def _check_count(self, documents: Any) -> list[tf.Operation]:
        if self.strategy == "wrap":
            return []
        message = (
            f"PackingCollator plans at most {_MAX_DOCUMENTS} documents a call, and got {{}}. "
            "Use kc.data.pack, with a `buffer_size` and incoming batches well below that."
        )
        return checks.require(documents <= _MAX_DOCUMENTS, message, documents)

    def _mark_documents(self, tokens: Tensors, grid: packing.Grid) -> Tensors:
        documents, places = grid.marks()
        real = tf.minimum(documents, 1)
        positions = (places + self.position_ids_start if self.position_ids_start else places) * real
        marks = {"attention_mask": real, "document_ids": documents}
        if self.return_position_ids:
            marks["position_ids"] = positions
        return {
            **{name: tf.cast(mark, tokens["input_ids"].dtype) for name, mark in marks.items()},
            "labels": labels.causal(tokens, positions > self.position_ids_start),
        }
