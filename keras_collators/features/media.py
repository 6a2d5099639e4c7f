"""Features with a value for each image, which goes wherever the image's tokens go.

Slot n of a row belongs to the row's n-th run of placeholders. Dense rows end in free slots.
"""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from keras_collators.features import table
from keras_collators.features.batch import Batch
from keras_collators.features.reader import Reader
from keras_collators.keys import DOCUMENT_IDS, PROMPT_VISION_MASK, VISION_MASK
from keras_collators.ops import checks, compilation, padding, rows
from keras_collators.ops.image_spans import ImageSpans
from keras_collators.ops.rows import Feature


@contextlib.contextmanager
def following(
    batch: Batch, reader: Reader, max_images: int | None, moves_tokens: bool
) -> Iterator[None]:
    """Numbers the placeholders while the body runs, and then sends each image after its own.

    numbers before  0 1 1 0 | 0 2 2 0      images  a | b
    numbers after   0 2 2 0 0 1 1 0        images  b a
    """
    if not (media := batch.having("media")):
        yield
        return
    key, spans = _spans(batch, reader)
    media = {name: _checked(reader, name, batch.take(name), key, spans) for name in media}
    numbers = tf.where(spans.flags, spans.earlier[1:], 0)
    hidden = key.replace(VISION_MASK, table.IMAGE_NUMBER)
    batch.put(hidden, rows.in_form_of(batch[key], numbers), batch.role(key))
    yield
    if table.IMAGE_NUMBER not in batch:
        raise ValueError(f"{reader.owner} can't keep {sorted(media)} beside their tokens.")
    fixed = None if moves_tokens else next(iter(media.values())).shape[1]
    held = _held(reader.owner, batch.take(table.IMAGE_NUMBER), numbers, max_images or fixed)
    row, slot = rows.locate(rows.running_total(spans.counts()), rows.size(numbers, 0) + 1)
    row, slot = (tf.gather(each, tf.maximum(held - 1, 0)) for each in (row, slot))
    for name, feature in media.items():
        slots, fill = tf.where(held > 0, slot, -1), reader.fill(name, feature)
        batch.put(name, rows.look_up(rows.as_ragged(feature), row, slots, fill), "media")


def without_free_slots(batch: Batch, reader: Reader) -> rows.Rows:
    """The media as ragged rows."""
    found = {}
    for name, feature in batch.having("media").items():
        key, spans = _spans(batch, reader)
        feature = rows.as_ragged(_checked(reader, name, feature, key, spans))
        counts = spans.counts()
        used = tf.gather(feature.values, rows.ranges(rows.splits(feature)[:-1], counts, 0))
        found[name] = tf.RaggedTensor.from_row_lengths(used, counts, validate=False)
    return found


def _spans(batch: Batch, reader: Reader) -> tuple[str, ImageSpans]:
    key = next((key for key in (VISION_MASK, PROMPT_VISION_MASK) if key in batch), None)
    if key is None or batch[key].shape.rank != 2:
        raise ValueError(
            f"{reader.owner}: {sorted(batch.having('media'))} go wherever their images' tokens go, "
            "so the batch needs a `vision_mask` of `[batch, tokens]`, which is 1 on those."
        )
    return key, ImageSpans(batch[key], batch.get(DOCUMENT_IDS) if key == VISION_MASK else None)


def _checked(reader: Reader, name: str, feature: Feature, key: str, spans: ImageSpans) -> Feature:
    if (feature.shape.rank or 0) < 2:
        raise ValueError(
            f"{reader.owner}: `{name}` needs a list of images for each row, and has shape "
            f"{feature.shape}."
        )
    if getattr(feature, "ragged_rank", 0) > 1:
        feature = feature.with_values(padding.to_dense(feature.values, reader.fill(name, feature)))
    ragged, wanted = rows.as_ragged(feature), spans.counts()
    given = rows.lengths(ragged)
    if feature.dtype == tf.string and feature.shape.rank == 2:
        filled = tf.gather(rows.running_total(ragged.values != ""), rows.splits(ragged))
        given = filled[1:] - filled[:-1]
    # Free slots of numbers look like black images, so dense rows may have any to spare.
    may_spare = isinstance(feature, tf.Tensor) and feature.dtype != tf.string
    size = tf.minimum(tf.size(given), tf.size(wanted))
    spare = given[:size] - wanted[:size]
    checks.require(
        tf.equal(tf.size(given), tf.size(wanted))
        & tf.reduce_all(spare >= 0 if may_spare else tf.equal(spare, 0)),
        f"{reader.owner}: the rows of `{name}` have {{}} images, and `{key}` marks {{}}. Give one "
        "for each run of placeholders.",
        given,
        wanted,
    )
    return feature


def _held(owner: str, now: tf.Tensor, before: tf.Tensor, slots: int | None) -> tf.Tensor:
    """`[rows, slots]`: the number of the image in each slot, or 0."""
    opens = (now > 0) & tf.not_equal(now, rows.previous(now, 0))
    most = rows.largest(rows.count(opens))
    if slots is None and compilation.in_xla():
        raise ValueError(f"{owner} has no static shape to compile. Give it `max_images`.")
    if slots is not None:
        message = f"{owner} has room for {slots} images in a row, and a row has {{}}. "
        checks.require(most <= slots, message + "Raise `max_images`.", most)
    # A convolution of no image has no gradient on a CPU, so text alone gets a free slot.
    width = tf.maximum(most, 1) if slots is None else slots
    slot = rows.count_so_far(opens) - 1
    slot = tf.where((now > 0) & (slot < width), slot, -1)
    held = rows.scatter(now, tf.where(opens, slot, -1), width)
    sizes = tf.math.unsorted_segment_sum(tf.sign(before), before, rows.size(before, 0) + 1)
    checks.require(
        tf.reduce_all(tf.equal(rows.scatter(tf.sign(now), slot, width), tf.gather(sizes, held))),
        f"{owner} would keep only some of an image's tokens. Use a CausalLMCollator or a "
        "PackingCollator, which cut around images.",
    )
    return held
