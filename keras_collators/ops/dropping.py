"""Taking tokens out of rows, in all of a batch's features alike."""

from collections.abc import Collection, Mapping

import tensorflow as tf

from keras_collators.ops import compilation, rows
from keras_collators.ops.rows import Feature, Rows


def keep(features: Mapping[str, tf.RaggedTensor], wanted: tf.Tensor) -> Rows:
    """Keeps the tokens that `wanted` marks, one flag for each flat value, in all features."""
    values = {name: feature.values for name, feature in features.items()}
    old_splits = rows.splits(next(iter(features.values())))

    def compact() -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        before = rows.running_total(wanted)
        if compilation.in_xla():
            total = rows.size(wanted, 0)
            targets = tf.where(wanted, before[:-1], -1)
            source = tf.math.unsorted_segment_sum(tf.range(total), targets, total)
        else:
            source = tf.where(wanted)[:, 0]
        kept = {name: tf.gather(value, source) for name, value in values.items()}
        return kept, tf.gather(before, old_splits)

    kept, new_splits = rows.unless(
        lambda: tf.reduce_all(wanted), lambda: (values, old_splits), compact
    )
    first, *_ = kept.values()
    template = tf.RaggedTensor.from_row_splits(first, new_splits, validate=False)
    return {name: template.with_values(value) for name, value in kept.items()}


def keep_tokens(features: Mapping[str, Feature], wanted: Feature | None) -> Rows:
    """Keeps the tokens that `wanted` marks, in all features, as ragged rows. None keeps all.

    >>> tokens = {"input_ids": tf.ragged.constant([[5, 6, 7], [8]])}
    >>> kc.ops.keep_tokens(tokens, tokens["input_ids"] > 5)["input_ids"].to_list()
    [[6, 7], [8]]
    """
    if wanted is None:
        return dict(features)
    ragged = {name: rows.as_ragged(feature) for name, feature in features.items()}
    return keep(ragged, rows.as_ragged(wanted).values)


def put_back(kept: tf.RaggedTensor, wanted: Feature | None, fill: rows.Fill) -> Feature:
    """Undoes `keep_tokens` for one feature, with `fill` in the cells that were left out."""
    if wanted is None:
        return kept
    flags = rows.as_ragged(wanted).values
    return rows.in_form_of(
        wanted, rows.gather(kept.values, rows.running_total(flags)[:-1], flags, fill)
    )


def trimmed(flags: tf.RaggedTensor, sides: Collection[str]) -> tf.RaggedTensor:
    """Sets every flag but the runs of unset ones at the given ends of each row.

    flags             0 1 0 1 0
    both sides        0 1 1 1 0
    """

    def work() -> tf.Tensor:
        before = rows.running_total(flags.values)
        at_bounds = tf.gather(before, rows.splits(flags))
        inside = tf.ones_like(flags.values)
        if "left" in sides:
            inside &= before[1:] > rows.spread(at_bounds[:-1], flags).values
        if "right" in sides:
            inside &= before[:-1] < rows.spread(at_bounds[1:], flags).values
        return inside

    return flags.with_values(
        rows.unless(lambda: tf.reduce_all(flags.values), lambda: flags.values, work)
    )


def cut(features: Mapping[str, tf.RaggedTensor], limit: rows.Size, side: str) -> Rows:
    """Drops what each row has beyond `limit` tokens from its `side`. Each may have its own."""
    first = next(iter(features.values()))
    lengths = rows.lengths(first)

    def wanted() -> tf.Tensor:
        row, place = rows.locate(rows.splits(first), rows.size(first.values, 0))
        if side == "right":
            return place < (limit if isinstance(limit, int) else of_row(limit, row))
        return place >= of_row(lengths - limit, row)

    def of_row(values: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.pad(values, [[0, 1]]), row)

    def all_fit() -> tf.Tensor:
        return tf.reduce_all(lengths <= limit)

    every = [rows.size(first.values, 0)]
    return keep(features, rows.unless(all_fit, lambda: tf.fill(every, True), wanted))
