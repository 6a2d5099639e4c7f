"""A batch's images as tensors, in the order of their markers. `row_images` has the same rules."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_collators.chat import complaints, row_images
from keras_collators.chat.conversation import IMAGE_MARKER
from keras_collators.chat.image_tokens import ChatImages
from keras_collators.chat.message_vectors import (
    MessageVectors,
    as_ragged,
    holds_anything,
    marks_image,
)
from keras_collators.chat.spellings import Spellings
from keras_collators.media import image_values
from keras_collators.media.image_values import BYTES, PATH
from keras_collators.ops import checks
from keras_collators.tokenizers.text import indexing


def attached(
    messages: MessageVectors,
    lengths: tf.Tensor,
    rows: tf.Tensor,
    columns: Sequence[Any],
    prepends: bool,
) -> tuple[MessageVectors, ChatImages]:
    """`lengths` are the conversations', a pair's rejected ones last. Columns are batched."""
    count = tf.size(lengths)
    chat, row = indexing.repeat(tf.range(count), lengths), tf.range(count) % tf.maximum(rows, 1)
    is_thought = marks_image(messages.thought)
    _require(
        indexing.scatter(chat, tf.cast(is_thought, tf.int32), count) == 0,
        row,
        complaints.IMAGE_IN_REASONING,
    )

    coded = tf.strings.split(tf.strings.unsorted_segment_join(messages.images, chat, count))
    files = tf.io.decode_base64(coded.values)
    images = ChatImages(files, tf.zeros_like(files), tf.cast(coded.row_splits, tf.int32))
    for given in (_from_column(own, rows).take(row) for own in columns if own is not None):
        agree = (given.counts == 0) | (images.counts == 0) | (_digests(given) == _digests(images))
        _require(agree, row, complaints.IMAGES_TWICE)
        chosen = tf.range(count) + tf.where(given.counts > 0, 0, count)
        images = ChatImages.joined([given, images]).take(chosen)
    _require(_digests(images) == tf.gather(_digests(images), row), row, complaints.IMAGES_OF_PAIR)
    if not prepends:
        return messages, images

    is_marked = marks_image(messages.content)
    is_bare = indexing.scatter(chat, tf.cast(is_marked, tf.int32), count) == 0
    is_placed = tf.gather(is_bare & (images.counts > 0), chat) & (messages.role == "user")
    is_foreign = tf.strings.regex_full_match(messages.content, row_images.LIKE_A_MARKER)
    _require(~(is_placed & is_foreign), tf.gather(row, chat), complaints.OTHER_MARKER)
    at = tf.range(tf.size(chat))
    users = tf.math.unsorted_segment_min(at, tf.where(messages.role == "user", chat, -1), count)
    owners = indexing.repeat(users, tf.where(is_bare & (users < tf.size(at)), images.counts, 0))
    markers = tf.strings.unsorted_segment_join(
        tf.fill(tf.shape(owners), IMAGE_MARKER), owners, tf.size(at)
    )
    return messages._replace(content=markers + messages.content), images


def refuse_strays(columns: Mapping[str, Any], spellings: Spellings) -> None:
    pattern = row_images.stray_pattern(any(map(spellings.is_image_column, columns)))
    for name in spellings.ignored(columns):
        for key, values in _leaves(columns[name], ""):
            if getattr(values, "dtype", None) == tf.string:
                found = (
                    values != "" if key == BYTES else tf.strings.regex_full_match(values, pattern)
                )
                problem = f"ChatTokenizer can't use a conversation: {complaints.stray_image(name)}."
                checks.require(~tf.reduce_any(found), problem)


def _leaves(column: Any, key: str) -> list[tuple[str, Any]]:
    if isinstance(column, Mapping):
        return [leaf for name, inner in column.items() for leaf in _leaves(inner, name)]
    return [(key, getattr(column, "flat_values", column))]


def _from_column(column: Any, rows: tf.Tensor) -> ChatImages:
    """One image or a list for each row, as bytes, data: URLs, or `bytes` and `path`."""
    files: Any
    names: Any
    files, names = (
        (column.get(BYTES), column.get(PATH)) if isinstance(column, Mapping) else (column, None)
    )
    if getattr(files, "dtype", None) != tf.string or files.shape.rank not in (1, 2):
        # A column of nothing but gaps may have any type.
        checks.require(
            ~holds_anything(column),
            "ChatTokenizer: `images` takes the bytes of files, one or a list for each example. "
            "Leave them undecoded, as the readers of kc.data do.",
        )
        files, names = tf.fill([rows], ""), None
    if getattr(names, "dtype", None) != tf.string:
        names = tf.zeros_like(files)
    files, names = (as_ragged(v[:, None] if v.shape.rank == 1 else v) for v in (files, names))
    message = "ChatTokenizer got {} conversations and `images` for {}."
    with tf.control_dependencies(
        checks.require(files.nrows(tf.int32) == rows, message, rows, files.nrows())
    ):
        is_filled = (files.values != "") | (names.values != "")
    at = indexing.positions(is_filled)
    splits = tf.gather(indexing.splits_of(tf.cast(is_filled, tf.int32)), files.row_splits)
    found = image_values.without_data_urls(tf.gather(files.values, at))
    return ChatImages(found, tf.gather(names.values, at), splits)


def _digests(images: ChatImages) -> tf.Tensor:
    hashes = tf.as_string(tf.strings.to_hash_bucket_fast(images.files, 2**62))
    return tf.strings.unsorted_segment_join(hashes, images.owners, tf.size(images.counts), " ")


def _require(good: tf.Tensor, rows: tf.Tensor, problem: str) -> None:
    checks.require_each(good, complaints.about("{}", problem), rows)
