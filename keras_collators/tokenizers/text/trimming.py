"""Takes the spaces at either end of a token out of its offsets, as byte-level templates ask."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.text import stream as texts
from keras_collators.tokenizers.text import unicode_classes as classes

_SPACES = f"{classes.WHITESPACE} {ord('Ġ'):X}"


class Trimmer:
    """With `keeps_first_space`, one space at the start of a text stays: it may be a prefix."""

    def __init__(self, keeps_first_space: bool) -> None:
        self._keeps_first_space = keeps_first_space

    def of_pieces(self, spans: tf.Tensor, ids: tf.Tensor, pieces: Sequence[str]) -> tf.Tensor:
        spaces = "".join(map(chr, texts.members(_SPACES)))
        leading = np.array([len(p) - len(p.lstrip(spaces)) for p in pieces], np.int32)
        trailing = np.array([len(p) - len(p.rstrip(spaces)) for p in pieces], np.int32)
        return self._trim(spans, tf.gather(leading, ids), tf.gather(trailing, ids))

    def of_text(
        self, spans: tf.Tensor, chars: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor
    ) -> tf.Tensor:
        """For tokens that spell `chars` from `starts` to `ends`."""
        first, _ = past_spaces(chars, starts, _SPACES)
        _, last = past_spaces(chars, ends, _SPACES)
        return self._trim(spans, tf.minimum(first, ends) - starts, ends - tf.maximum(last, starts))

    def _trim(self, spans: tf.Tensor, leading: tf.Tensor, trailing: tf.Tensor) -> tf.Tensor:
        starts, ends = spans[:, 0], spans[:, 1]
        if self._keeps_first_space:
            leading = tf.where((starts == 0) & (leading == 1), 0, leading)
        starts = tf.minimum(starts + leading, ends)
        ends = tf.where(ends >= trailing, tf.maximum(ends - trailing, starts), ends)
        return tf.stack([starts, ends], 1)


def past_spaces(
    chars: tf.Tensor, at: tf.Tensor, spaces: str = classes.WHITESPACE
) -> tuple[tf.Tensor, tf.Tensor]:
    """Where the spaces after each place end, and where those before it start."""
    solid = indexing.positions(texts.look_up(texts.kinds_table({spaces: 1}), chars) == 0)
    following = indexing.search(solid, at)
    return tf.gather(solid, following), tf.gather(indexing.previous(solid, -1), following) + 1
