"""The steps of one call of a collator.

This module has the steps after the first:

1. `TensorLayer.__call__` turns Python, NumPy and Arrow values into tensors.
2. `Reader.read` gives each feature its role, and checks that token features line up with the ids.
   The user's `features` decide first, then an earlier layer's `Declarations`, then this layer's
   own, then the table.
3. `prepare` runs on rows without padding.
4. `Padder.pad` cuts and pads. All checks on values come before this step ends, as XLA would drop
   them.
5. The mask, `transform` and positions are one function. It runs as plain ops or as one XLA kernel.
6. The roles that the names don't tell go into the `Declarations` that `collate` passed as
   `declared`, for the next layer.

If the batch has positions or undeclared features, an extra token feature numbers the cells during
steps 3 to 5. So no layer has code for positions, and `features/undeclared.py` can see whether a
role would have mattered.
"""

import dataclasses
from collections.abc import Callable, Mapping

import tensorflow as tf

from keras_collators.features import documents, media, mistakes, table, tracking, undeclared
from keras_collators.features.batch import Batch
from keras_collators.features.structs import Paths
from keras_collators.features.table import Role
from keras_collators.keys import (
    ATTENTION_MASK,
    DOCUMENT_IDS,
    INPUT_IDS,
    LABEL,
    LABELS,
    LOSS_WEIGHTS,
    POSITION_IDS,
    SEQ_LENGTHS,
)
from keras_collators.layers.padder import Padder, Tensors
from keras_collators.ops import compilation, dropping, labels, padding, rows
from keras_collators.ops.rows import Feature

Outputs = Mapping[str, Feature | None]
Hook = Callable[[Batch, tf.Tensor | None], Outputs]


@dataclasses.dataclass(frozen=True)
class Collation:
    """Reads a batch, runs `prepare`, pads, and runs `transform`.

    The fields are a `Collator`'s attributes of the same names, but for these.

    Attributes:
        kernel: Where `transform` goes if the width is static, or None.
        settings: The layer's arguments, which tell the kernel's traces apart.
    """

    padder: Padder
    prepare: Hook | None
    transform: Hook | None
    reads: Mapping[str, Role]
    writes: Mapping[str, Role]
    next_token_labels: bool | None
    moves_tokens: bool
    return_position_ids: bool
    position_ids_start: int
    max_images: int | None
    kernel: compilation.Kernel | None
    settings: str

    def run(
        self,
        features: Mapping[str, Feature],
        paths: Paths,
        seed: tf.Tensor | None,
        next_token_labels: bool | None = None,
    ) -> Batch:
        """`next_token_labels` is what an earlier layer said of the labels among the features."""
        reader = self.padder.reader
        batch = reader.read(features)
        batch.paths, batch.next_token_labels = paths, next_token_labels
        for name in self.reads:
            reader.need(batch, name)
        if INPUT_IDS in batch:
            self._review(batch, table.label_key(features))
        self._free_labels(batch, features)
        with media.following(batch, reader, self.max_images, self.moves_tokens):
            self._lay_out(batch, features, seed)
        batch.update({name: reader.dense(name, feature) for name, feature in batch.items()})
        if SEQ_LENGTHS in batch and DOCUMENT_IDS in batch and not self.moves_tokens:
            batch[SEQ_LENGTHS] = documents.recounted(batch[SEQ_LENGTHS], batch[DOCUMENT_IDS])
        for name in [name for name in batch if name.startswith("_") and name not in features]:
            batch.take(name)
        if LABELS in self.writes and self.next_token_labels is not None:
            batch.next_token_labels = self.next_token_labels
        return batch

    def _lay_out(self, batch: Batch, given: Mapping[str, Feature], seed: tf.Tensor | None) -> None:
        reader, laid_out = self.padder.reader, False
        if self.prepare:
            doubts = self._doubts(batch) if self.moves_tokens else []
            with tracking.following(batch, reader, self.moves_tokens, self.writes, doubts):
                laid_out = self._prepare(self.prepare, batch, seed)
        scratch = [name for name in batch if name.startswith("_") and name not in given]
        if INPUT_IDS in batch:
            moves = not laid_out and (self.moves_tokens or self.padder.rearranges)
            doubts = [] if laid_out else self._doubts(batch)
            with tracking.following(batch, reader, moves, self.writes, doubts):
                self._pad_and_transform(batch, seed, laid_out, scratch)

    def _free_labels(self, batch: Batch, given: Mapping[str, Feature]) -> None:
        """Keeps an example's label as `label`, where the layer writes `labels` of its own."""
        role, reader = batch.role(LABELS), self.padder.reader
        if LABELS not in self.writes or role is None or role == reader.expected.get(LABELS):
            return
        if role == "token":
            batch.take(LABELS)
        elif LABEL in batch or (role == "target" and LABELS in reader.expected):
            raise ValueError(
                f"{reader.owner} makes `labels` for each token, and this batch has `labels` whose "
                f'role is "{role}". For a source and a target use Seq2SeqCollator, or join them. '
                'Otherwise rename them, or pass features={"labels": "token"}.'
            )
        else:
            batch.rename(LABELS, LABEL)
            # It stays a flag, by which FitFormat knows a reply that was judged bad.
            if (own := given[table.label_key(given) or LABELS]).dtype == tf.bool:
                batch[LABEL] = own

    def _review(self, batch: Batch, label_key: str | None) -> None:
        """Refuses what this layer might get wrong in the batch, before it changes anything."""
        reader, layout = self.padder.reader, self.padder.layout
        if LABELS in self.writes or self.next_token_labels is None:
            # A training loop of one's own may well use weights. FitFormat refuses those.
            mistakes.refuse_unread(
                reader.owner, batch.keys() - batch.declared.keys(), [LOSS_WEIGHTS, LABELS]
            )
        if self.next_token_labels is not False:
            mistakes.check_masks(reader.owner, batch)
        if self.next_token_labels is not False and batch.next_token_labels is None:
            pad_id = self.padder.pad_id
            mistakes.check_padding(
                reader.owner, batch, pad_id, reader.padding_id is None, layout.padding_side
            )
        role = batch.role(LABELS)
        vouched = label_key in batch.declared or role == reader.expected.get(LABELS)
        if label_key and not vouched and not (role == "token" and LABELS in self.writes):
            mistakes.check_labels(reader, batch, label_key)
        if self.moves_tokens or layout.cuts_left:
            tracking.refuse_counted(batch, reader)
        if self.moves_tokens:
            for name, feature in batch.undeclared.items():
                if (feature.shape.rank or 0) > 1:
                    cells = reader.cells(batch.tokens)
                    undeclared.require_no_tokens(reader.owner, name, feature, cells, False)

    def _doubts(self, batch: Batch) -> list[str]:
        """The features of no declared role that could be per token, or positions that go stale."""
        if INPUT_IDS not in batch:
            return []
        shifts = self.moves_tokens or self.padder.changes_columns(batch[INPUT_IDS])
        return [
            name
            for name, feature in batch.undeclared.items()
            if (feature.shape.rank or 0) > (0 if shifts and feature.dtype.is_integer else 1)
        ]

    def _prepare(self, hook: Hook, batch: Batch, seed: tf.Tensor | None) -> bool:
        """Returns whether the hook has padded the rows itself."""
        reader, given = self.padder.reader, batch.tokens if INPUT_IDS in batch else {}
        inside = reader.inside(given) if given else None
        unpadded = dropping.keep_tokens(given, inside)
        batch.update(unpadded)
        batch.merge(reader.owner, hook(batch, seed), self.writes)
        ids = batch.get(INPUT_IDS)
        if not isinstance(ids, tf.RaggedTensor):
            return True
        same = {name for name, feature in unpadded.items() if batch.get(name) is feature}
        batch.update(reader.line_up(batch.tokens))
        if not given or ids.row_splits is not unpadded[INPUT_IDS].row_splits:
            batch.longest = rows.longest(ids)
            return False
        # The rows are the same, so they get back the padding that they came with.
        for name, feature in batch.tokens.items():
            fill = reader.fill(name, feature)
            batch[name] = given[name] if name in same else dropping.put_back(feature, inside, fill)
        return False

    def _pad_and_transform(
        self, batch: Batch, seed: tf.Tensor | None, laid_out: bool, scratch: list[str]
    ) -> None:
        lengths = None
        if not laid_out:
            tokens, lengths = self.padder.pad(batch.tokens, batch.longest)
            batch.update(tokens)
        wanted = {*batch.tokens, *self.padder.reader.expected, *scratch}
        shown = {
            name: self.padder.reader.dense(name, feature)
            for name, feature in batch.items()
            if name in wanted and feature.dtype != tf.string
        }
        roles = tuple(sorted(batch.roles.items()))
        arguments = (shown, lengths, seed, roles, batch.next_token_labels, laid_out)
        # Eager shapes only look static.
        static = all(value.shape[1:].is_fully_defined() for value in shown.values())
        static &= all(
            shown[n].shape.is_fully_defined() for n in scratch if batch.role(n) != "token"
        )
        if self.kernel and self.transform and static and not tf.executing_eagerly():
            outputs = self.kernel(self._complete, self.settings, *arguments)
        else:
            outputs = self._complete(*arguments)
        batch.merge(self.padder.reader.owner, outputs, self.writes)

    def _complete(
        self,
        features: Tensors,
        lengths: tf.Tensor | None,
        seed: tf.Tensor | None,
        roles: tuple[tuple[str, Role | None], ...],
        next_token_labels: bool | None,
        laid_out: bool,
    ) -> Outputs:
        """All the work on padded features, as one function for XLA to fuse."""
        reader, layout = self.padder.reader, self.padder.layout
        batch, ids = Batch(features, dict(roles)), features[INPUT_IDS]
        batch.next_token_labels = next_token_labels
        if not laid_out or ATTENTION_MASK not in batch:
            came_padded = lengths is None or ATTENTION_MASK in batch
            real = reader.real(batch) if came_padded else layout.real(lengths, rows.size(ids, 1))
            batch.put(ATTENTION_MASK, tf.cast(real, ids.dtype), "token")
            # Labels that came padded may hold anything under the padding.
            if came_padded and batch.role(LABELS) == "token":
                batch[LABELS] = labels.only(real, batch[LABELS], reader.fill(LABELS, batch[LABELS]))
        outputs: dict[str, Feature | None] = {
            **batch,
            **(self.transform(batch, seed) if self.transform else {}),
        }
        if self.return_position_ids and POSITION_IDS not in outputs:
            real = tf.not_equal(outputs[ATTENTION_MASK], 0)
            positions = padding.positions(real, self.position_ids_start, outputs.get(DOCUMENT_IDS))
            outputs[POSITION_IDS] = tf.cast(positions, ids.dtype)
        return {name: v for name, v in outputs.items() if v is None or v is not features.get(name)}
