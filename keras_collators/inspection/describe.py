"""An audit of a stream of batches."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.data.provenance import Noted
from keras_collators.features.table import Role, checked_roles
from keras_collators.inspection import evidence, flags, masks
from keras_collators.inspection.ledger import Balance, Ledger
from keras_collators.inspection.report import Audit
from keras_collators.inspection.texts import Audited, read_vocabulary
from keras_collators.keys import BRANCH_IDS, INPUT_IDS, KL_MASK, VISION_MASK
from keras_collators.layers.collator import Collator
from keras_collators.ops.image_spans import ImageSpans
from keras_collators.training import tasks
from keras_collators.training.batches import Batch, Collated, to_tensors
from keras_collators.training.preference import sides

# How much is read by default: a sample, or with a source as much as a few seconds allow.
_BATCHES, _BATCHES_WITH_SOURCE, _CELLS_WITH_SOURCE = 100, 2000, 2**22


def describe(
    batches: Iterable[Batch] | Batch,
    tokenizer: object,
    task: str,
    *,
    max_batches: int | None = None,
    training: bool = True,
    source: Iterable[object] | None = None,
    allow_cuts: bool = False,
    features: Mapping[str, Role] | None = None,
    unk_token_id: int | None = None,
) -> Audit:
    """Reads the first batches of a stream, measures them, and flags silent mistakes.

    Args:
        batches: A collator's outputs, before `FitFormat`: a dataset, any iterable, or one batch.
            A masked dataset that isn't endless is read twice, to compare two epochs.
        tokenizer: As for a collator.
        task: One of `FitFormat`'s, which says what counts as a target.
        max_batches: The most to read in a pass. By default 100, or with a source 2,000, up to
            4 million cells.
        training: False for validation batches, whose masks should stay the same.
        source: The tokenized examples that went into the collator, to count the targets going in.
            The outputs of `kc.data.pack`, `kc.data.collate` and a store's `packed` know theirs.
        allow_cuts: Counts the targets that are cut or dropped, but raises no flag for them.
        features: As for `FitFormat`.
        unk_token_id: The unknown token, which a `TokenizerSpec` doesn't know.

    Returns:
        A report that prints as text, shows as HTML with a histogram in a notebook, and has each
        figure as an attribute. Its `flags` map each mistake's name to what to change.

    >>> spec = kc.TokenizerSpec(20, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    >>> batch = kc.CausalLMCollator(spec)([[1, 1, 5, 6, 2], [1, 7, 2]])
    >>> report = kc.describe([batch], spec, "causal_lm")
    >>> report.padding_share, report.targets_per_row.tolist(), list(report.flags)
    (0.2, [4, 2], ['bos_twice'])
    """
    check = Arguments("describe")
    tasks.check_task("describe", task)
    limit, training = check.optional("max_batches", max_batches), check.flag("training", training)
    allow_cuts = check.flag("allow_cuts", allow_cuts)
    vocabulary = read_vocabulary(tokenizer, check.optional("unk_token_id", unk_token_id, 0))
    declared = checked_roles("describe", features)
    batches = [batches] if isinstance(batches, Mapping) else batches
    check.instance("batches", batches, Iterable, "a dataset or another iterable of batches")
    check.instance("source", source, Iterable | None, "a dataset or another iterable of examples")
    is_given, source = source is not None, _source_of(batches) if source is None else source
    ledger = None if source is None or _is_endless(batches) else Ledger()

    def read(stream: Iterator[object], count: int) -> Iterator[Audited]:
        for batch in itertools.islice(stream, count):
            if not isinstance(batch, Mapping):
                raise TypeError(
                    f"describe takes the dicts that a collator returns, and got a "
                    f"{type(batch).__name__}. Pass the batches as they are before FitFormat, "
                    "which shifts the labels and drops features that the audit needs."
                )
            collated = Collated("describe", to_tensors("describe", batch), declared)
            sides.check_kind(collated, task)
            yield Audited(collated, task, vocabulary)

    tally, stream = _Tally(), iter(batches)
    most = limit or (_BATCHES_WITH_SOURCE if ledger else _BATCHES)
    for batch in read(stream, most):
        tally.add(batch)
        if ledger:
            ledger.add(batch)
        is_enough = (
            tally.totals["batches"] >= _BATCHES and tally.totals["cells"] > _CELLS_WITH_SOURCE
        )
        if is_enough and not limit:
            break
    if not (count := tally.totals["batches"]):
        raise ValueError(
            "describe got no batch. Check the files and any filter; drop_remainder=True leaves "
            "nothing of a dataset smaller than one batch, and an iterator can be read only once."
        )
    complete, balance = next(stream, None) is None, Balance()
    if training and tally.totals["maskable"] and _has_epochs(batches):
        for batch in read(iter(batches), min(count, limit or _BATCHES)):
            for row in masks.corruptions(batch):
                tally.repeats.add(row)
    if ledger and source is not None and complete:
        found = ledger.balance(source, may_be_endless=is_given and not isinstance(source, Sequence))
        if found is None and is_given:
            raise ValueError(
                "describe: `source` gives other examples in each pass, so they can't be set "
                "against the batches. Call cache() on it, and make the batches from that."
            )
        balance = found or balance
    repeats = tally.repeats if training else masks.Repeats()
    raised = flags.of_balance(balance, allow_cuts)
    raised |= flags.raised(tally.found, repeats, task, vocabulary)
    return tally.report(task, complete, balance, raised)


def _source_of(batches: object) -> Iterable[object] | None:
    """What `pack` or `collate` was given, or a store. The user's steps may drop on purpose."""
    source = None
    while isinstance(batches, Noted) and batches.source is not None:
        for layer in batches.layers:
            is_ours = type(layer).__module__.startswith(Collator.__module__.rpartition(".")[0])
            if not (is_ours and isinstance(layer, Collator)):
                return source
        source = batches = batches.source
    return source


def _is_endless(batches: object) -> bool:
    if not isinstance(batches, tf.data.Dataset):
        return False
    return bool(batches.cardinality() == tf.data.INFINITE_CARDINALITY)


def _has_epochs(batches: Iterable[object]) -> bool:
    """Whether a second pass is a second epoch. A list is a record of one, and nothing more."""
    if isinstance(batches, tf.data.Dataset):
        return not _is_endless(batches)
    return not isinstance(batches, Iterator | Sequence)


class _Tally:
    """What the batches add up to. It keeps a few numbers for each row, and no tokens."""

    def __init__(self) -> None:
        self.totals: collections.Counter[str] = collections.Counter()
        self.found: evidence.Evidence = collections.Counter()
        self.repeats = masks.Repeats()
        self._lengths: list[np.ndarray] = []
        self._targets: list[np.ndarray] = []
        self._cuts: list[int | None] = []
        self._shapes: set[object] = set()
        self._widths: dict[str, int] = collections.defaultdict(int)
        self._filled: collections.Counter[tuple[str, int]] = collections.Counter()

    def add(self, batch: Audited) -> None:
        counts, totals = batch.target_counts, self.totals
        for key, text in batch.texts.items():
            width, used = text.ids.shape[1], text.real.any(axis=1)
            self._lengths.append(text.lengths)
            self._widths[key] = max(self._widths[key], width)
            self._filled[key, width] += int(np.count_nonzero(text.lengths == width))
            totals.update(cells=text.ids.size, used_cells=int(used.sum()) * width)
            if KL_MASK in batch.batch and BRANCH_IDS not in batch.batch:
                counts = counts[: len(counts) // 2]  # The other rows are never trained.
            elif key == INPUT_IDS and len(text.ids) == len(counts):
                counts = counts[used | (counts > 0)]
        for row in masks.corruptions(batch):
            totals.update(maskable=row.tokens, hidden=row.hidden)
            self.repeats.add(row)
        totals.update(batches=1, packed=int(batch.is_packed))
        if VISION_MASK in batch.batch:
            totals.update(images=int(np.sum(ImageSpans(batch.batch.dense(VISION_MASK)).opens)))
        totals["knows_unknown"] = batch.vocabulary.unknown_id is not None
        self._targets.append(counts)
        self._cuts.append(_told_cuts(batch))
        self._shapes.add(batch.shapes)
        self.found.update(evidence.gather(batch.alone))
        self.found.update(evidence.of_answers(batch))
        idle = int(np.count_nonzero(counts == 0))
        self.found.update(rows=len(counts), idle_rows=idle, targets=int(counts.sum()))

    def report(self, task: str, complete: bool, balance: Balance, raised: dict[str, str]) -> Audit:
        totals, found = self.totals, self.found
        lengths = np.concatenate([np.zeros(0, int), *self._lengths])
        tokens = int(lengths.sum())
        known = [count for count in self._cuts if count is not None]
        cut = sum(known) if len(known) == len(self._cuts) else None
        cut = cut if balance.cut_tokens is None else balance.cut_tokens
        if task == "seq2seq" and totals["maskable"]:
            cut = None  # A denoiser shortens its inputs without cutting them.
        return Audit(
            task=task,
            batches=totals["batches"],
            complete=complete,
            rows=found["rows"],
            tokens=tokens,
            images=totals.get("images"),
            lengths=lengths,
            padding_share=_share(totals["cells"] - tokens, totals["cells"]) or 0.0,
            full_rows=sum(self._filled[widest] for widest in self._widths.items()),
            **balance._replace(cut_tokens=cut)._asdict(),
            targets_out=found["targets"],
            targets_per_row=np.concatenate(self._targets),
            rows_without_targets=found["idle_rows"],
            masking_rate=_share(totals["hidden"], totals["maskable"]),
            same_mask_share=self.repeats.share,
            packing_fill=_share(tokens, totals["used_cells"]) if totals["packed"] else None,
            unknown_share=_share(found["unknown"], found["read"] * totals["knows_unknown"]),
            desirable_share=_share(found["good"], found["judged"]),
            zero_advantage_share=_share(found["no_advantage"], found["sampled"]),
            distinct_shapes=len(self._shapes),
            flags=raised,
        )


def _told_cuts(batch: Audited) -> int | None:
    """From each row's `num_truncated_tokens`, or from its `length` before the cut."""
    text = batch.texts.get(INPUT_IDS)
    if (counts := batch.array("num_truncated_tokens")).ndim == 1 and counts.size:
        return int(np.maximum(counts, 0).sum())
    lengths = batch.array("length")
    if text is None or batch.is_packed or lengths.shape != text.ids.shape[:1] or not lengths.size:
        return None
    return int(np.maximum(lengths - text.real.sum(axis=1), 0).sum())


def _share(part: int, whole: int) -> float | None:
    return float(part / whole) if whole else None
