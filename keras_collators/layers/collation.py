"""The steps of one call of a collator."""

import dataclasses
from collections.abc import Callable, Mapping

import tensorflow as tf

from keras_collators.features import documents, guesses, table, tracking
from keras_collators.features.batch import Batch
from keras_collators.features.roles import Reading
from keras_collators.features.structs import Paths
from keras_collators.features.table import Role
from keras_collators.layers.padder import Padder, Tensors
from keras_collators.ops import checks, compilation, dropping, labels, padding, rows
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
        warn: Says something once for this layer.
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
    kernel: compilation.Kernel | None
    settings: str
    warn: Callable[[str], None]

    def run(
        self, features: Mapping[str, Feature], paths: Paths, seed: tf.Tensor | None
    ) -> dict[str, tf.Tensor]:
        reader = self.padder.reader
        batch = reader.read(features)
        batch.paths = paths
        for name in self.reads:
            reader.need(batch, name)
        self._free_labels(batch)
        if "input_ids" in batch:
            self._review(batch, table.label_key(features))
        laid_out = False
        if self.prepare:
            with tracking.following(batch, reader, self.moves_tokens, self.writes):
                laid_out = self._prepare(self.prepare, batch, seed)
        scratch = [name for name in batch if name.startswith("_") and name not in features]
        if "input_ids" in batch:
            moves = not laid_out and (self.moves_tokens or self.padder.rearranges)
            with tracking.following(batch, reader, moves, self.writes):
                self._pad_and_transform(batch, seed, laid_out, scratch)
        batch.update({name: reader.dense(name, feature) for name, feature in batch.items()})
        if "seq_lengths" in batch and "document_ids" in batch and not self.moves_tokens:
            batch["seq_lengths"] = documents.recounted(batch["seq_lengths"], batch["document_ids"])
        return {
            name: feature
            for name, feature in batch.settled().items()
            if name in features or not name.startswith("_")
        }

    def _free_labels(self, batch: Batch) -> None:
        """Keeps an example's label as `label`, where the layer writes `labels` of its own."""
        role, reader = batch.role("labels"), self.padder.reader
        if "labels" not in self.writes or role is None or role == reader.expected.get("labels"):
            return
        if role == "token":
            batch.take("labels")
        elif "label" in batch or (role == "target" and "labels" in reader.expected):
            raise ValueError(
                f"{reader.owner} makes `labels` for each token, and this batch has `labels` whose "
                f'role is "{role}". Rename them, or pass features={{"labels": "token"}}.'
            )
        else:
            batch.rename("labels", "label")

    def _review(self, batch: Batch, label_key: str | None) -> None:
        """Says what this layer may get wrong in the batch, before it changes anything."""
        reader, layout = self.padder.reader, self.padder.layout
        if self.moves_tokens or self.padder.changes_columns(batch["input_ids"]):
            guesses.report(reader.owner, batch, label_key, reader.declared, self.warn)
        if self.moves_tokens or layout.cuts_left:
            tracking.refuse_counted(batch, reader)
        if self.next_token_labels is not False:
            for name in table.unread_loss_masks(batch.keys()) - reader.declared.keys():
                self.warn(
                    f"{reader.owner} does not read `{name}`, and trains on every token. To keep "
                    "the prompt out of the loss, call it `completion_mask`, with 1 at the answer."
                )

    def _prepare(self, hook: Hook, batch: Batch, seed: tf.Tensor | None) -> bool:
        """Returns whether the hook has padded the rows itself."""
        reader, given = self.padder.reader, batch.tokens if "input_ids" in batch else {}
        inside = reader.inside(given) if given else None
        unpadded = dropping.keep_tokens(given, inside)
        batch.update(unpadded)
        batch.merge(reader.owner, hook(batch, seed), self._written(batch))
        ids = batch.get("input_ids")
        if not isinstance(ids, tf.RaggedTensor):
            return True
        same = {name for name, feature in unpadded.items() if batch.get(name) is feature}
        batch.update(reader.line_up(batch.tokens))
        if not given or ids.row_splits is not unpadded["input_ids"].row_splits:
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
        arguments = (shown, lengths, seed, tuple(sorted(batch.readings.items())), laid_out)
        # Eager shapes only look static.
        static = all(value.shape[1:].is_fully_defined() for value in shown.values())
        static &= all(
            shown[n].shape.is_fully_defined() for n in scratch if batch.role(n) != "token"
        )
        if self.kernel and self.transform and static and not tf.executing_eagerly():
            outputs = self.kernel(self._complete, self.settings, *arguments)
        else:
            outputs = self._complete(*arguments)
        batch.merge(self.padder.reader.owner, outputs, self._written(batch))

    def _complete(
        self,
        features: Tensors,
        lengths: tf.Tensor | None,
        seed: tf.Tensor | None,
        readings: tuple[tuple[str, Reading], ...],
        laid_out: bool,
    ) -> Outputs:
        """All the work on padded features, as one function for XLA to fuse."""
        reader, layout = self.padder.reader, self.padder.layout
        batch, ids = Batch(features, dict(readings)), features["input_ids"]
        if not laid_out or "attention_mask" not in batch:
            came_padded = lengths is None or "attention_mask" in batch
            real = reader.real(batch) if came_padded else layout.real(lengths, rows.size(ids, 1))
            batch.put("attention_mask", tf.cast(real, ids.dtype), Reading("token"))
            # Labels that came padded may hold anything under the padding.
            if (
                came_padded
                and batch.role("labels") == "token"
                and not batch.readings["labels"].guessed
            ):
                batch["labels"] = labels.only(
                    real, batch["labels"], reader.fill("labels", batch["labels"])
                )
        outputs: dict[str, Feature | None] = {
            **batch,
            **(self.transform(batch, seed) if self.transform else {}),
        }
        start = self._position_start(batch)
        if start is not None and outputs.get("position_ids") is features.get("position_ids"):
            real = tf.not_equal(outputs["attention_mask"], 0)
            positions = padding.positions(real, start, outputs.get("document_ids"))
            outputs["position_ids"] = tf.cast(positions, ids.dtype)
        return {name: v for name, v in outputs.items() if v is None or v is not features.get(name)}

    def _position_start(self, batch: Batch) -> int | None:
        """Where to count from, if positions are wanted or a cut has made a layer's own stale."""
        if "position_ids" not in batch:
            return self.position_ids_start if self.return_position_ids else None
        stale = self.padder.layout.cuts_left and not self.moves_tokens
        return batch.readings["position_ids"].counts_from if stale else None

    def _written(self, batch: Batch) -> dict[str, Reading]:
        written = {name: Reading(role) for name, role in self.writes.items()}
        if self.writes.get("labels") == "token":
            before = batch.readings.get("labels", Reading("token")).aligned
            aligned = before if self.next_token_labels is None else not self.next_token_labels
            written["labels"] = Reading("token", aligned=aligned)
        if "position_ids" not in batch.readings or self.moves_tokens and self.return_position_ids:
            written["position_ids"] = Reading("token", counts_from=self.position_ids_start)
        return written


def warn_once(said: set[str]) -> Callable[[str], None]:
    def warn(message: str) -> None:
        checks.warn(message not in said, message)
        said.add(message)

    return warn
