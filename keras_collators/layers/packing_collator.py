"""Several documents in a row."""

from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import documents, media, structs, table
from keras_collators.features.batch import Batch
from keras_collators.features.roles import Declarations
from keras_collators.keys import (
    ATTENTION_MASK,
    BRANCH_IDS,
    DOCUMENT_IDS,
    INPUT_IDS,
    KL_MASK,
    LABEL,
    LABELS,
    LOSS_WEIGHTS,
    POSITION_IDS,
    VISION_MASK,
)
from keras_collators.layers import joining
from keras_collators.layers.collation import Outputs
from keras_collators.layers.collator import Collator
from keras_collators.layers.options import PackingOptions
from keras_collators.ops import branches, checks, labels, packing, prompts, rows
from keras_collators.ops.image_spans import ImageSpans
from keras_collators.ops.splitting import FindPrompts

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
        overlong: What happens to a longer document: "split", "truncate", "drop" or "error".
        num_rows: Makes the number of rows static. Needing more is an error.
        max_images: The most images that best fit puts in a row, and the slots that each row gets.
        return_position_ids: Adds positions that restart with each document.
        separator_id: Replaces each document's first next-token label. None leaves labels alone.

    Returns `[rows, max_length]` features with `document_ids` (from 1 in each row; 0 at padding)
    and unshifted `labels`, -100 at each document's start. Each part of a split document counts as
    a document. If that has a prompt, a later part opens with a quarter row of untrained context,
    so each target is trained once. A per-example feature passes through, or goes onto its tokens
    if `pad_values` names it. `kc.data.pack` packs a whole stream.

    >>> batch = kc.PackingCollator(kc.TokenizerSpec(20, 0), max_length=6)([[5, 6, 2], [7, 8]])
    >>> batch["input_ids"].numpy().tolist(), batch["document_ids"].numpy().tolist()
    ([[5, 6, 2, 7, 8, 0]], [[1, 1, 1, 2, 2, 0]])

    - A prompt is any token, other than an opening BOS, that `completion_mask`, `assistant_masks`,
      `labels` or a `loss_weights` of 0 keeps out of the loss. On repeated context those features
      say "no target" too.
    - Parts overlap in the same way where "wrap" cuts at a row's end. A document whose first target
      would not fit there starts in the next row. "truncate" cuts on `truncation_side`.
    - Per-example features keep the order of the input, and `loss_weights` goes onto the tokens. A
      position is refused, since it would name no row.
    - Labels that are not the ids are an error, unless `separator_id` is None or the layer that made
      them is in the same `collate`.
    """

    may_read = {LABELS: "token"}
    writes = {LABELS: "token", DOCUMENT_IDS: "token"}
    next_token_labels = None
    moves_tokens = True

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int,
        strategy: str = "best_fit",
        overlong: str = "split",
        num_rows: int | None = None,
        return_position_ids: bool = True,
        separator_id: int | None = -100,
        **kwargs: Unpack[PackingOptions],
    ) -> None:
        options: dict[str, Any] = {"padding": "max_length", **kwargs}
        super().__init__(
            tokenizer, max_length=max_length, return_position_ids=return_position_ids, **options
        )
        check = Arguments(self)
        self.max_length: int = check.integer("max_length", max_length)
        self.strategy = check.choice("strategy", strategy, ("best_fit", "wrap"))
        self.overlong = check.choice("overlong", overlong, joining.OVERLONG)
        self.num_rows = check.optional("num_rows", num_rows)
        self.separator_id = (
            None if separator_id is None else check.label("separator_id", separator_id)
        )
        if self.padding != "max_length" or self.padding_side == "left":
            raise ValueError(
                "PackingCollator always pads on the right to `max_length`. "
                "Leave out `padding` and `padding_side`."
            )
        if self.overlong == "truncate" and not self.truncation:
            raise ValueError('PackingCollator: overlong="truncate" contradicts truncation=False.')
        self._require_token("pad", " (the EOS id will do)")
        self.supports_jit = self.num_rows is not None

    def documents(self, inputs: Any, declared: Declarations) -> dict[str, Any]:
        """A batch as `kc.data.pack` holds it, ragged. `declared` gets the roles."""
        features, paths = structs.flatten(self._to_tensors(inputs))
        reader = self._padder(paths).reader
        reader.ids(features, INPUT_IDS)
        batch = reader.with_roles(features)
        if isinstance(batch[INPUT_IDS], tf.Tensor):
            batch.update(reader.line_up(batch.tokens))
            if ATTENTION_MASK not in batch and reader.padding_id is not None:
                batch.put(ATTENTION_MASK, reader.real(batch), "token")
        batch.update({name: rows.as_ragged(value) for name, value in batch.tokens.items()})
        if batch.having("media") and not self.max_images:
            raise ValueError(
                "pack gives each row the same number of slots for images. Say how many, as in "
                "PackingCollator(tokenizer, max_length=2048, max_images=4)."
            )
        batch.update(media.without_free_slots(batch, reader))
        batch.hand_on(declared)
        return structs.nest(batch, paths)

    def prepare(self, batch: Batch) -> Outputs:
        self._refuse_xla("`num_rows`")
        padder, bos_id = self._padder(batch.paths), self.spec.bos_token_id
        reader = padder.reader
        self._refuse_unpackable(batch)
        # These don't line up with the tokens, and packed rows have no positions.
        batch.roles.update(dict.fromkeys(batch.undeclared, "example"))
        on_tokens = {LOSS_WEIGHTS, *structs.inherit(self.pad_values, batch.paths)}
        if BRANCH_IDS in batch:
            on_tokens |= {*table.ANSWER_VALUES, *[LABEL] * (KL_MASK in batch)}
        if KL_MASK in batch and LABEL in batch:  # Its pad value is -100.
            batch[LABEL] = tf.cast(batch[LABEL], batch[INPUT_IDS].dtype)
        for name in batch.having("example"):
            if name in on_tokens:
                joining.spread(batch, name, reader)
        shifted = joining.are_next_token(batch)
        shifted &= self.separator_id is not None or LABELS not in batch
        if shifted and self.separator_id == labels.IGNORED:
            lengths = rows.lengths(batch[INPUT_IDS])
            longest = tf.reduce_sum(lengths) if self.strategy == "wrap" else rows.largest(lengths)
            joining.require_next_token(reader.owner, batch, longest > self.max_length)
        ragged = joining.limited(
            batch.tokens, padder, self.overlong, shifted, bos_id, self.max_images
        )
        find = joining.prompt_finder(ragged, shifted, bos_id)
        grid = self._plan(ragged, find)
        tokens = {
            name: grid.move(feature.values, reader.fill(name, feature))
            for name, feature in ragged.items()
            if name != POSITION_IDS or not self.return_position_ids
        }
        if find:
            tokens |= prompts.without_context(tokens, grid.context())

        numbers, places = grid.marks()
        real = tf.minimum(numbers, 1)
        positions = (places + self.position_ids_start if self.position_ids_start else places) * real
        if ATTENTION_MASK in tokens:
            real *= tf.cast(tf.not_equal(tokens[ATTENTION_MASK], 0), real.dtype)
            numbers *= real
        marks = {ATTENTION_MASK: real, DOCUMENT_IDS: numbers}
        if self.return_position_ids and BRANCH_IDS in tokens:
            own = branches.positions(real > 0, numbers, tokens[BRANCH_IDS])
            marks[POSITION_IDS] = (own + self.position_ids_start) * real
        elif self.return_position_ids:
            marks[POSITION_IDS] = positions
        outputs = tokens | {name: tf.cast(v, tokens[INPUT_IDS].dtype) for name, v in marks.items()}
        if not joining.are_next_token(batch):
            outputs[LABELS] = labels.only(real > 0, tokens[LABELS], int(self.pad_value(LABELS)))
        elif self.separator_id is None:
            outputs[LABELS] = labels.causal(tokens, real > 0)
        else:
            targets = positions > self.position_ids_start
            if ATTENTION_MASK in tokens:
                targets &= real > 0
            outputs[LABELS] = labels.causal(tokens, targets)
            if self.separator_id != labels.IGNORED:
                later = tf.equal(real, 0) | (places > 0)
                outputs[LABELS] = labels.only(later, outputs[LABELS], self.separator_id)
        return outputs

    def _refuse_unpackable(self, batch: Batch) -> None:
        packed = (
            "PackingCollator: a batch with {} is packed already. Give it to a CausalLMCollator or "
            "a FlatteningCollator, which keep its documents apart."
        )
        if DOCUMENT_IDS in batch:
            marks = [name for name in documents.PACKED_KEYS[::-1] if name in batch]
            raise ValueError(packed.format(f"`{marks[0]}`"))
        if POSITION_IDS in batch.tokens and batch[POSITION_IDS].shape.rank == 2:
            restart = tf.reduce_any(documents.restarts(batch) & ~rows.firsts(batch[INPUT_IDS]))
            checks.require(~restart, packed.format("`position_ids` that restart"))
        if KL_MASK in batch and BRANCH_IDS not in batch:
            raise ValueError(
                "PackingCollator needs each example in one row. Give UnpairedPreferenceCollator "
                "share_prompt=True."
            )
        if self.strategy == "wrap" and not batch.keys().isdisjoint(table.ANSWER_MARKS):
            raise ValueError(
                'PackingCollator: strategy="wrap" cuts at the end of each row, and these answers '
                'are scored whole. Use "best_fit".'
            )
        if self.strategy == "wrap" and VISION_MASK in batch:
            raise ValueError(
                'PackingCollator: strategy="wrap" cuts at the end of each row, which may be inside '
                'an image. Use "best_fit".'
            )
        for name in batch.having("position"):
            raise ValueError(
                f"PackingCollator puts several documents in a row, so the position `{name}` would "
                f'name no row. Remove it, or pass it on with features={{"{name}": "example"}}.'
            )

    def _plan(self, tokens: rows.Rows, find: FindPrompts | None) -> packing.Grid:
        ids = tokens[INPUT_IDS]
        with tf.control_dependencies(self._check_count(rows.size(ids.row_splits, 0) - 1)):
            splits = tf.identity(rows.splits(ids))
        most_tokens = rows.size(ids.values, 0)
        given = splits, self.max_length, most_tokens, find
        if self.strategy == "wrap":
            pieces = packing.wrap(*given)
        else:
            pieces = packing.best_fit(*given, ImageSpans.of(tokens), self.max_images)
        height = pieces.rows_used()
        if self.num_rows:
            message = (
                f"PackingCollator has num_rows={self.num_rows}, and this batch needs {{}}. "
                "Raise it, or use kc.data.pack, which carries rows over."
            )
            with tf.control_dependencies(checks.require(height <= self.num_rows, message, height)):
                pieces = pieces._replace(length=tf.identity(pieces.length))
        width = self._layout.width(0)
        return packing.Grid(pieces, self.num_rows or height, width, most_tokens)

    def _check_count(self, count: rows.Size) -> list[tf.Operation]:
        if self.strategy == "wrap":
            return []
        message = (
            f"PackingCollator plans at most {_MAX_DOCUMENTS} documents a call, and got {{}}. "
            "Use kc.data.pack, with a `buffer_size` and incoming batches well below that."
        )
        return checks.require(count <= _MAX_DOCUMENTS, message, count)
