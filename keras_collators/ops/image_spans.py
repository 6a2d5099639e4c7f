"""The spans of tokens that stand for images, and where a row may be cut around them.

A span is a run of placeholders with the token on either side, which opens or closes the image.
All indexes count through the flat values, and a cut at an index falls just before that token.

    vision_mask  0 0 1 1 0 0 1 1 0 0
    may cut      1 1 0 0 0 1 0 0 0 1 1
"""

import functools
from collections.abc import Mapping

import tensorflow as tf

from keras_collators.keys import VISION_MASK
from keras_collators.ops import rows


class ImageSpans:
    """Attributes:
    flags: Marks the placeholders.
    opens: Marks each image's first placeholder.
    """

    def __init__(self, mask: rows.Feature, document_ids: rows.Feature | None = None) -> None:
        mask = rows.as_ragged(mask)
        self._splits, self._total = rows.splits(mask), rows.size(mask.values, 0)
        self.flags = tf.cast(mask.values, tf.bool) & (tf.range(self._total) < self._splits[-1])
        self._bounds = rows.flagged(self._splits, self._total + 1)
        if document_ids is not None:
            numbers = tf.pad(rows.as_ragged(document_ids).values, [[0, 1]])
            self._bounds |= tf.not_equal(numbers, rows.previous(numbers, 0))
        self.opens = self.flags & (self._bounds[:-1] | ~rows.previous(self.flags, False))

    @classmethod
    def of(cls, tokens: Mapping[str, rows.Feature]) -> "ImageSpans | None":
        return cls(tokens[VISION_MASK]) if VISION_MASK in tokens else None

    @functools.cached_property
    def earlier(self) -> tf.Tensor:
        """How many images begin before each index, and in all."""
        return rows.running_total(self.opens)

    def count(self, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.earlier, ends) - tf.gather(self.earlier, starts)

    def counts(self) -> tf.Tensor:
        """The images of each row."""
        return self.count(self._splits[:-1], self._splits[1:])

    def cuts(self) -> tuple[tf.Tensor, tf.Tensor]:
        """For each index and the end, the nearest cuts that spare a span: before it and after."""
        flags = tf.pad(self.flags, [[0, 1]])
        may_cut = self._bounds | ~(flags | rows.previous(flags, False))
        return rows.latest(may_cut), _next(may_cut)

    def following(self) -> tf.Tensor:
        """For each index and the end, the first placeholder from there on, or else the end."""
        return _next(tf.concat([self.flags, [True]], 0))

    def preceding(self) -> tf.Tensor:
        """For each index and the end, the last placeholder up to there, or else -1."""
        return rows.latest(tf.pad(self.flags, [[0, 1]]))

    def kept(self, starts: tf.Tensor, ends: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """These ranges without the images that they hold only in part."""
        before, after = self.cuts()
        starts = tf.minimum(tf.gather(after, starts), ends)
        return starts, tf.maximum(tf.gather(before, ends), starts)

    def limits(self, limit: int, side: str) -> tf.Tensor:
        """What each row keeps when its `side` is cut to at most `limit` tokens."""
        starts, ends = self._splits[:-1], self._splits[1:]
        if side == "left":
            starts, ends = self.kept(tf.maximum(starts, ends - limit), ends)
        else:
            starts, ends = self.kept(starts, starts + tf.minimum(ends - starts, limit))
        return ends - starts


def limits(tokens: Mapping[str, tf.RaggedTensor], limit: int, side: str) -> rows.Size:
    """`limit`, or with images one for each row, since an image is cut off whole."""
    spans = ImageSpans.of(tokens)
    return spans.limits(limit, side) if spans else limit


def _next(flags: tf.Tensor) -> tf.Tensor:
    return rows.size(flags, 0) - 1 - rows.latest(flags[::-1])[::-1]
