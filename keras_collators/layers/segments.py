"""Batches whose examples come as several named texts, such as `first_ids` and `second_ids`."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from keras_collators.features import table, undeclared
from keras_collators.features.batch import Batch
from keras_collators.features.reader import Reader, with_type_of
from keras_collators.keys import ATTENTION_MASK, INPUT_IDS, LABELS
from keras_collators.ops import checks, pairing, rows
from keras_collators.ops.image_spans import ImageSpans
from keras_collators.ops.padding import Layout
from keras_collators.ops.pairing import Stretch

_SAMPLE_LENGTH = 16


class Segments:
    """The texts' real tokens in one pool, with their features.

    A per-token feature `first_x` belongs to `first_ids` and comes out as `x`.

    Attributes:
        stretches: Where each text's rows lie in the pool.
        size: The number of tokens in the pool.
    """

    def __init__(self, reader: Reader, batch: Batch, names: Sequence[str]) -> None:
        """Takes the texts out of `batch`, which keeps the features that belong to none."""
        if INPUT_IDS in batch:
            sources = ", ".join(f"`{name}_ids`" for name in names)
            raise ValueError(f"{reader.owner} makes `input_ids` from {sources}. Remove it.")
        self._reader, self._batch = reader, batch
        ids = [reader.ids(batch, f"{name}_ids") for name in names]
        self.dtype = max((text.dtype for text in ids), key=lambda dtype: dtype.size)
        self._texts = [self._take_text(name) for name in names]
        dense = not any(isinstance(text, tf.RaggedTensor) for text in ids)
        self._widths = [rows.size(text, 1) for text in ids] if dense else None
        for name, role in list(batch.roles.items()):
            if role == "position" or batch.declared.get(name) == "token":
                raise ValueError(
                    f'{reader.owner} joins {len(names)} texts, and `{name}` is a "{role}" '
                    f"feature of none. Name a token one after its text, as `{names[0]}_{name}`, "
                    f'or pass features={{"{name}": "example"}}.'
                )
            if role == "token":
                batch.roles[name] = "example"

        ids = [text[INPUT_IDS] for text in self._texts]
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

    @classmethod
    def of_tokens(cls, reader: Reader, batch: Batch) -> "Segments":
        """The batch's own rows as the only text."""
        names = {name: f"_own_{'ids' if name == INPUT_IDS else name}" for name in batch.tokens}
        for name, hidden in names.items():
            batch.put(hidden, batch.take(name), "example")
        others = {name: role for name, role in batch.declared.items() if name not in names}
        batch.declared = others | dict.fromkeys(names.values(), "token")
        segments = cls(reader, batch, ["_own"])
        batch.declared = others
        return segments

    @property
    def has_mask(self) -> bool:
        """Whether a text came with an `attention_mask`, which may hide tokens inside it."""
        return any(ATTENTION_MASK in text for text in self._texts)

    def longest(
        self, lengths: tf.Tensor, joined: Sequence[Sequence[int]], added: int = 0
    ) -> rows.Size:
        """The longest of `lengths`, or for dense texts the widest `joined` row of them."""
        if self._widths is None or not joined:
            return rows.largest(lengths)
        totals = [sum(self._widths[text] for text in row) + added for row in joined]
        return max(totals) if all(isinstance(t, int) for t in totals) else tf.reduce_max(totals)

    def sample(self, stretches: Sequence[Stretch]) -> tuple[tf.Tensor, tf.Tensor]:
        """Some ids of each row and which of them are real, to tell rows apart."""
        column = tf.range(_SAMPLE_LENGTH)[tf.newaxis]
        index = tf.concat([s.start[:, tf.newaxis] + column for s in stretches], 1)
        real = tf.concat([column < s.length[:, tf.newaxis] for s in stretches], 1)
        pool = tf.concat([text[INPUT_IDS].values for text in self._texts], 0)
        return rows.gather(pool, index, real, 0), real

    def shared_start(self, first: Stretch, second: Stretch, counts: tf.Tensor) -> tf.Tensor:
        """For each row, the length of the start that the two share, up to `counts`."""
        pool = tf.concat([*(text[INPUT_IDS].values for text in self._texts), [0]], 0)
        a, b = (tf.gather(pool, rows.ranges(s.start, counts, self.size)) for s in (first, second))
        row, place = rows.locate(rows.running_total(counts), rows.size(a, 0))
        differs = (a != b) & (row < rows.size(counts, 0))
        parts = tf.math.unsorted_segment_min(
            place, tf.where(differs, row, -1), rows.size(counts, 0)
        )
        return tf.minimum(parts, counts)

    def without_cut_images(self, stretch: Stretch) -> Stretch:
        """What is left of a stretch of the first text, once images that it has in part are gone."""
        if not (images := ImageSpans.of(self._texts[0])):
            return stretch
        start, end = images.kept(stretch.start, stretch.start + stretch.length)
        return Stretch(start, end - start)

    def is_blinded(self, whole: Stretch, kept: Stretch) -> tf.Tensor | None:
        """Whether a cut has taken an image from a stretch of the first text. None for text."""
        if not (images := ImageSpans.of(self._texts[0])):
            return None
        before, after = (images.count(own.start, own.start + own.length) for own in (whole, kept))
        return after < before

    def join(
        self,
        head: Sequence[Stretch],
        tail: Sequence[Stretch],
        layout: Layout,
        width: rows.Size,
        added_ids: Sequence[int] = (),
        most: rows.Size | None = None,
    ) -> tf.Tensor:
        """Puts padded rows of these stretches into the batch, and marks the cells of the `tail`.

        `added_ids` follow the pool. Rows that are still too long lose their end. `most` bounds
        their tokens, if a text is used more than twice.
        """
        layout, stretches = dataclasses.replace(layout, truncation_side="right"), [*head, *tail]
        if most is None:  # A stretch of added ids has one.
            most = 2 * self.size + len(stretches) * rows.size(head[0].start, 0)
        index = pairing.join(stretches, most)
        features = {name: value.values for text in self._texts for name, value in text.items()}
        for name, example in features.items():
            fill = 1 if name == ATTENTION_MASK else self._reader.fill(name, example)
            pool = [
                text[name].values
                if name in text
                else _filled(rows.size(text[INPUT_IDS].values, 0), example, fill)
                for text in self._texts
            ]
            if name == INPUT_IDS:
                pool.append(tf.constant(added_ids, self.dtype, [len(added_ids)]))
            # One more than is needed, since XLA can't gather from an empty pool.
            pool.append(_filled(len(added_ids) + 1, example, fill))
            joined = index.with_values(tf.gather(tf.concat(pool, 0), index.values))
            self._batch.put(name, layout.pad(joined, width, fill), "token")
        lengths = rows.lengths(index)
        real = layout.real(lengths, width)
        mask = tf.cast(real, self.dtype)
        if self.has_mask:
            mask *= tf.sign(self._batch[ATTENTION_MASK])
        self._batch.put(ATTENTION_MASK, mask, "token")
        tail_start = tf.add_n([stretch.length for stretch in head])
        if layout.padding_side == "left":
            tail_start += width - layout.cap(lengths)
        return real & (tf.range(width) >= tail_start[:, tf.newaxis])

    def _take_text(self, name: str) -> rows.Rows:
        key, prefix, reader = f"{name}_ids", f"{name}_", self._reader
        ids = tf.cast(self._batch.take(key), self.dtype)
        own = {n.removeprefix(prefix): v for n, v in self._batch.items() if n.startswith(prefix)}
        own[INPUT_IDS] = ids
        declared = {n.removeprefix(prefix): r for n, r in self._batch.declared.items() if n != key}
        reader = dataclasses.replace(
            reader, declared=declared, expected={**reader.expected, LABELS: "token"}
        )
        text = reader.with_roles(own)
        tokens = text.tokens
        for short, feature in tokens.items():
            if short != INPUT_IDS:
                self._batch.take(prefix + short)
            if short in table.KEYS and table.KEYS[short].like_ids:
                tokens[short] = with_type_of(ids, feature)
        tokens = reader.line_up(tokens, key)
        for short, feature in text.undeclared.items():
            if (feature.shape.rank or 0) > 1:
                cells = reader.cells(tokens)
                undeclared.require_no_tokens(reader.owner, prefix + short, feature, cells, False)
        return reader.unpadded(tokens)


def _filled(count: rows.Size, like: tf.Tensor, fill: rows.Fill) -> tf.Tensor:
    trailing = [rows.size(like, axis) for axis in range(1, like.shape.rank)]
    return tf.fill([count, *trailing], tf.constant(fill, like.dtype))
