"""Batches whose examples come as several named texts, such as `first_ids` and `second_ids`."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_collators.features.conversion import Feature
from keras_collators.layers import _features
from keras_collators.ops import checks, rows
from keras_collators.ops.pairing import Stretch

_SAMPLE_LENGTH = 16


class Segments:
    """The texts' real tokens in one pool, with their features.

    A per-token feature `first_x` belongs to `first_ids` and comes out as `x`.

    Attributes:
        stretches: Where each text's rows lie in the pool.
        size: The number of tokens in the pool.
        others: The features that belong to no text.
    """

    def __init__(
        self, reader: _features.Reader, inputs: Mapping[str, Feature], names: Sequence[str]
    ) -> None:
        if "input_ids" in inputs:
            sources = ", ".join(f"`{name}_ids`" for name in names)
            raise ValueError(f"{reader.owner} makes `input_ids` from {sources}. Remove it.")
        self._reader = reader
        self.others = dict(inputs)
        ids = [reader.ids(inputs, f"{name}_ids") for name in names]
        self.dtype = max((text.dtype for text in ids), key=lambda dtype: dtype.size)
        self._texts = [self._take_text(name) for name in names]
        self._widths: list[Any] = [
            None if isinstance(i, tf.RaggedTensor) else rows.size(i, 1) for i in ids
        ]

        ids = [text["input_ids"] for text in self._texts]
        heights = tf.stack([rows.size(text.row_splits, 0) - 1 for text in ids])
        message = f"{reader.owner}: {', '.join(names)} ids have {{}} rows. Give each as many."
        checked = checks.require(tf.reduce_all(tf.equal(heights, heights[0])), message, heights)
        self.stretches, self.size = [], 0
        with tf.control_dependencies(checked):
            for text in ids:
                self.stretches.append(
                    Stretch(rows.splits(text)[:-1] + self.size, rows.lengths(text))
                )
                self.size += rows.size(text.values, 0)
        _features.rename_label(self.others)

    def longest(self, lengths: tf.Tensor, joined: Sequence[Sequence[int]], added: int = 0) -> Any:
        """The longest of `lengths`, or for dense texts the widest `joined` row of them."""
        if any(width is None for width in self._widths):
            return rows.largest(lengths)
        totals = [sum(self._widths[text] for text in row) + added for row in joined]
        return max(totals) if all(isinstance(t, int) for t in totals) else tf.reduce_max(totals)

    def sample(self, stretches: Sequence[Stretch]) -> tuple[tf.Tensor, tf.Tensor]:
        """Some ids of each row and which of them are real, to tell rows apart."""
        column = tf.range(_SAMPLE_LENGTH)[tf.newaxis]
        index = tf.concat([s.start[:, tf.newaxis] + column for s in stretches], 1)
        real = tf.concat([column < s.length[:, tf.newaxis] for s in stretches], 1)
        pool = tf.concat([text["input_ids"].values for text in self._texts], 0)
        return rows.gather(pool, index, real, 0), real

    def gather(
        self, index: tf.Tensor, real: tf.Tensor, added_ids: Sequence[int] = ()
    ) -> dict[str, tf.Tensor]:
        """Every feature at `index` of the pool, after which come `added_ids`."""
        features = {name: value.values for text in self._texts for name, value in text.items()}
        gathered = {}
        for name, example in features.items():
            fill = self._reader.fill(name, example)
            pool = [self._values(text, name, example, fill) for text in self._texts]
            if name == "input_ids":
                pool.append(tf.constant(added_ids, self.dtype, [len(added_ids)]))
            valid = real if name == "input_ids" else real & (index < self.size)
            gathered[name] = rows.gather(tf.concat(pool, 0), index, valid, fill)
        return gathered

    def _take_text(self, name: str) -> rows.Rows:
        key, prefix = f"{name}_ids", f"{name}_"
        text = {key: tf.cast(self.others.pop(key), self.dtype)}
        for full_name, feature in list(self.others.items()):
            short = full_name.removeprefix(prefix)
            named = short in _features.TOKEN_KEYS or short in self._reader.pad_values
            per_token = isinstance(feature, tf.RaggedTensor) or (named and feature.shape.rank > 1)
            if full_name.startswith(prefix) and per_token:
                text[short] = self.others.pop(full_name)
        batch = self._reader.read(text, key, token_labels=True)
        self.others.update({prefix + short: feature for short, feature in batch.others.items()})
        return self._reader.real_rows(batch.tokens)

    @staticmethod
    def _values(text: rows.Rows, name: str, example: tf.Tensor, fill: Any) -> tf.Tensor:
        if name in text:
            return text[name].values
        shape = tf.concat([tf.shape(text["input_ids"].values), tf.shape(example)[1:]], 0)
        return tf.fill(shape, tf.constant(fill, example.dtype))
