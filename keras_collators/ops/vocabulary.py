"""Sets of ids as arithmetic. Special ids come in a few runs, so no table is needed."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf


def runs(token_ids: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last id of each run of consecutive ids, in order."""
    groups = itertools.groupby(enumerate(sorted(set(token_ids))), lambda item: item[1] - item[0])
    members = ([token_id for _, token_id in group] for _, group in groups)
    return [(run[0], run[-1]) for run in members]


def among(ids: tf.Tensor, token_ids: Iterable[int]) -> tf.Tensor:
    """Whether each id is one of `token_ids`."""
    found = None
    for first, last in runs(i for i in token_ids if ids.dtype.min <= i <= ids.dtype.max):
        if not ids.dtype.is_unsigned:
            inside = tf.equal(ids, first) if first == last else (ids >= first) & (ids <= last)
        else:
            inside = ids - tf.constant(first, ids.dtype) <= last - first
        found = inside if found is None else found | inside
    return tf.zeros_like(ids, tf.bool) if found is None else found


def nth(index: tf.Tensor, token_ids: Sequence[int]) -> tf.Tensor:
    """`token_ids[index]`, by arithmetic if they are evenly spaced. Any id for an index outside."""
    steps = {b - a for a, b in itertools.pairwise(token_ids)} or {0}
    if len(steps) == 1:
        return token_ids[0] + index * steps.pop()
    return tf.gather(tf.constant(token_ids), tf.clip_by_value(index, 0, len(token_ids) - 1))


def nth_outside(index: tf.Tensor, token_ids: Iterable[int]) -> tf.Tensor:
    """The id at each `index` of a vocabulary from which `token_ids` are taken out."""
    for first, last in runs(token_ids):
        index = tf.where(index >= first, index + (last - first + 1), index)
    return index


def in_bitset(ids: tf.Tensor, bits: bytes) -> tf.Tensor:
    """Whether each id's bit is set (lowest bit first). Ids past the end are not."""
    table = np.append(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little"), 0)
    outside = len(table) - 1
    index = tf.where((ids >= 0) & (ids < outside), ids, tf.constant(outside, ids.dtype))
    return tf.gather(table.astype(bool), index)
