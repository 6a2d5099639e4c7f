"""Cuts and pads per-token features, as a collator's length arguments say."""

import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from keras_collators.features import documents, table
from keras_collators.features.reader import Reader
from keras_collators.keys import INPUT_IDS, POSITION_IDS, VISION_MASK
from keras_collators.ops import checks, dropping, image_spans, rows
from keras_collators.ops.padding import Layout
from keras_collators.ops.rows import Feature

Tensors = dict[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Padder:
    """Pads for the layer that `reader` reads for.

    Attributes:
        rearranges: Rows that came padded lose that padding and get the layout's.
    """

    reader: Reader
    layout: Layout
    rearranges: bool
    truncation: bool
    pad_id: int | None

    def pad(
        self, tokens: Mapping[str, Feature], longest: rows.Size | None = None
    ) -> tuple[Tensors, tf.Tensor | None]:
        """Dense features, and the row lengths before cutting unless they came padded."""
        ids = tokens[INPUT_IDS]
        if not isinstance(ids, tf.RaggedTensor) and not self.rearranges:
            return dict(tokens), None
        ragged = self.reader.unpadded(tokens) if self.rearranges else tokens
        ragged = self.recounted(dict(ragged))
        lengths = rows.lengths(ragged[INPUT_IDS])
        self.refuse_cut_answers(tokens, lengths)
        width = self.width(lengths, rows.longest(ids) if longest is None else longest)
        if self.layout.max_length and VISION_MASK in ragged:
            ragged = self.cut(ragged, self.layout.max_length)
            lengths = rows.lengths(ragged[INPUT_IDS])
        return {
            name: self.layout.pad(feature, width, self.reader.fill(name, feature))
            for name, feature in ragged.items()
        }, lengths

    def cut(self, tokens: rows.Rows, limit: int) -> rows.Rows:
        side = self.layout.truncation_side
        return dropping.cut(tokens, image_spans.limits(tokens, limit, side), side)

    def recounted(self, tokens: rows.Rows) -> rows.Rows:
        """Rows whose `position_ids` will begin as they do now, after the cut on the left."""
        given, limit = tokens.get(POSITION_IDS), self.layout.max_length
        if not (limit and self.layout.cuts_left) or given is None or given.shape.rank != 2:
            return tokens
        kept = image_spans.limits(tokens, limit, "left")
        return {**tokens, POSITION_IDS: documents.positions_after_left_cut(tokens, kept)}

    def changes_columns(self, ids: Feature) -> bool:
        """Whether it may do more to these rows than pad them on the right to the longest."""
        layout = self.layout
        pads = self.rearranges or isinstance(ids, tf.RaggedTensor)
        resizes = bool(layout.max_length or layout.pad_to_multiple_of)
        return pads and (resizes or layout.padding_side == "left")

    def width(self, lengths: tf.Tensor, longest: rows.Size) -> rows.Size:
        """The width for rows of these lengths, if they may be cut and padded to it."""
        layout, owner = self.layout, self.reader.owner
        width = layout.width(longest)
        self.refuse_cuts(lengths)
        if layout.padding is False:
            problem = "has padding=False", 'Use padding="longest"'
        elif self.pad_id is None:
            problem = "has a tokenizer with no pad token", "Give it one (EOS will do)"
        else:
            return width
        message = f"{owner} {problem[0]}, and rows of {{}} tokens need padding to {{}}. "
        full = tf.reduce_all(tf.equal(layout.cap(lengths), width))
        checks.require(full, f"{message}{problem[1]}, or give rows of one length.", lengths, width)
        return width

    def refuse_cut_answers(self, tokens: Mapping[str, Feature], lengths: tf.Tensor) -> None:
        if not (limit := self.layout.max_length) or tokens.keys().isdisjoint(table.ANSWER_MARKS):
            return
        longest = rows.largest(lengths)
        checks.require(
            longest <= limit,
            f"{self.reader.owner} has max_length={limit}, and a prompt with its answers has {{}} "
            "tokens. Answers are scored whole. Raise it, give a `max_length` to the collator that "
            'made these rows, or pack with overlong="drop".',
            longest,
        )

    def refuse_cuts(self, lengths: tf.Tensor) -> None:
        if not self.truncation and (limit := self.layout.max_length):
            longest = rows.largest(lengths)
            message = (
                f"{self.reader.owner} has truncation=False and a `max_length` of {limit}, and a "
                "row has {} tokens. Raise the limit, or allow truncation."
            )
            checks.require(longest <= limit, message, longest)
