"""The targets that went into a collator, set against those that came out.

Both sides are read from the ids and masks alone, so a layer's own mistake can't hide here. A next
token is known by its id and the one before it, which no split, overlap or order of rows changes.

    going in    5 [6  7  8]            targets (5,6) (6,7) (7,8)
    coming out  5 [6] | 6 [7] 8        targets (5,6) (6,7); (7,8) is in a row, but lost
"""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_collators import keys
from keras_collators.data.transforms.streams import named
from keras_collators.features import conversion, table
from keras_collators.inspection.texts import NEXT_TOKEN_TASKS, Audited
from keras_collators.inspection.unsharing import PROMPT_AGAIN, Example, answers_of
from keras_collators.ops.labels import IGNORED
from keras_collators.training.tasks import OF_ANSWERS

_TEXTS = {keys.INPUT_IDS, keys.PROMPT_IDS, keys.CHOSEN_IDS, keys.REJECTED_IDS, keys.COMPLETION_IDS}
_MASKS = (keys.ATTENTION_MASK, keys.LOSS_WEIGHTS, *table.COMPLETION_KEYS)
_READ = (
    *(*_TEXTS, *_MASKS, *table.LABEL_KEYS, keys.DOCUMENT_IDS, keys.WORD_IDS),
    *(keys.BRANCH_IDS, keys.KL_MASK, *table.WRITTEN_MASKS),
)


class Balance(NamedTuple):
    """What became of the source. The fields are those of `Audit`."""

    cut_tokens: int | None = None
    targets_in: int | None = None
    cut_targets: int | None = None
    lost_targets: int | None = None
    opening_targets: int | None = None
    repeated_targets: int | None = None


class _Side(collections.defaultdict[str, list[np.ndarray]]):
    """Lists of numbers, each read as a multiset."""

    def __init__(self) -> None:
        super().__init__(list)

    def all(self, name: str) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *self[name]]).astype(np.int64)

    def add_documents(
        self, ids: np.ndarray, labels: np.ndarray, is_target: np.ndarray, starts: np.ndarray
    ) -> None:
        """Documents that lie end to end, and whose targets are next tokens."""
        follows = np.ones(len(ids), bool)
        follows[starts] = False
        pairs = np.roll(ids.astype(np.int64), 1) << 32 | np.where(is_target, labels, ids)
        self["targets"].append(pairs[follows & is_target])
        self["context"].append(pairs[follows & ~is_target])
        self["firsts"].append(ids[starts])
        if is_target[follows].all():
            self["plain"].append(ids[follows])


class Ledger:
    def __init__(self) -> None:
        self._out = _Side()

    def add(self, batch: Audited) -> None:
        """Counts a batch as coming out."""
        inputs, self._shares_prompts = (
            batch.texts.get(keys.INPUT_IDS),
            keys.BRANCH_IDS in batch.batch,
        )
        held = inputs.ids[inputs.real & ~_mismatched(batch)] if inputs else None
        batch = batch.alone
        self._last, out, text = batch, self._out, batch.labelled
        if batch.task == "masked_lm" and text:
            out["tokens"].append(np.where(batch.is_target, batch.labels, text.ids)[text.real])
        elif held is not None:
            out["tokens"].append(held)
        if text is None:
            out["targets"].append(np.zeros(batch.target_counts.sum(), int))
        elif batch.task in NEXT_TOKEN_TASKS:
            real = text.real
            out.add_documents(text.tokens, batch.labels[real], batch.is_target[real], text.starts)
        else:
            counts = batch.is_target
            if keys.WORD_IDS in batch.batch and batch.task == "token_classification":
                words = batch.array(keys.WORD_IDS)
                out["words"].append(batch.labels[counts & _begin_words(words, text.documents)])
            out["targets"].append(batch.labels[counts])

    def balance(self, source: Iterable[object], may_be_endless: bool) -> Balance | None:
        """None if the source gives other examples in each pass, as a random sample does."""
        going = self._read(source, may_be_endless)
        balance = self._compare(going, self._out) if going else Balance()
        if (balance.cut_tokens or any(balance[2:])) and isinstance(source, tf.data.Dataset):
            again = self._read(source, may_be_endless)
            if not np.array_equal(np.sort(going.all("tokens")), np.sort(again.all("tokens"))):
                return None
        return balance

    def _compare(self, going: _Side, out: _Side) -> Balance:
        if self._last.task == "seq2seq" and not going["targets"]:
            return Balance()  # A denoiser moves tokens to the decoder without cutting them.
        tokens = going.all("tokens"), out.all("tokens")
        cut_tokens = len(_beyond(*tokens)) if going["tokens"] else None
        # A prefix LM draws its targets, as do the tasks for which the source holds none.
        if not going["targets"] or keys.PREFIX_MASK in self._last.batch:
            return Balance(cut_tokens)
        wanted = going.all("targets")
        trained = out.all("words" if "words" in going else "targets")
        missing = _beyond(wanted, trained)
        absent = _beyond(missing, _beyond(out.all("context"), going.all("context"))) & 2**32 - 1
        firsts = _beyond(out.all("firsts"), going.all("firsts"))
        # No cut makes an answer's token the first: a prompt's token only has the same id.
        cut = absent if self._last.task in OF_ANSWERS else _beyond(absent, firsts)
        first = _beyond(absent, cut)
        opening = len(first) - len(_beyond(first, going.all("plain")))
        # Context that a later part repeats may look like a target of a document that was dropped.
        overlaps = len(cut) and len(_beyond(*tokens[::-1]))
        lost = 0 if overlaps else len(missing) - len(cut) - opening
        repeated = len(_beyond(trained, wanted))
        return Balance(
            cut_tokens, len(wanted), len(missing) - lost - opening, lost, opening, repeated
        )

    def _read(self, source: Iterable[object], may_be_endless: bool) -> _Side:
        going, size = _Side(), 0
        # A source with over a hundred times what came out is taken to be endless.
        limit = 100 * sum(len(part) for parts in self._out.values() for part in parts) + 10_000
        for example in _examples(source, self._last):
            size += 1 + example.get(keys.INPUT_IDS, np.zeros(0)).size
            if size > limit and may_be_endless:
                return _Side()
            if not self._shares_prompts:
                example.pop(PROMPT_AGAIN, None)
            _add_example(going, example, self._last)
        return going


def _mismatched(batch: Audited) -> np.ndarray:
    """The cells that KTO adds to estimate its KL. They are none of the source's."""
    if keys.KL_MASK not in batch.batch:
        return np.zeros((), bool)
    marks = batch.array(keys.KL_MASK) != 0
    if keys.BRANCH_IDS in batch.batch:
        return marks
    return np.arange(len(marks))[:, np.newaxis] >= len(marks) // 2


def _add_example(going: _Side, example: Example, batch: Audited) -> None:
    ids, task = example.get(keys.INPUT_IDS, np.zeros(0, int)), batch.task
    real = example.get(keys.ATTENTION_MASK, np.ones(ids.shape)) != 0
    is_new = real & (example.get(PROMPT_AGAIN, np.zeros(())) == 0)
    going["tokens"] += [ids[is_new]] * (keys.INPUT_IDS in example)
    labels = example.get(table.label_key(example) or keys.LABELS)
    weighed = example.get(keys.LOSS_WEIGHTS, np.ones(())) != 0
    if task in NEXT_TOKEN_TASKS and ids.ndim == 1:
        labels = labels if labels is not None and labels.shape == ids.shape else ids
        counts = (labels >= 0) & weighed
        for name in example.keys() & table.COMPLETION_KEYS:
            counts &= example[name] != 0
        numbers = example.get(keys.DOCUMENT_IDS, np.ones(len(ids), int))[real]
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        going.add_documents(ids[real], labels[real], counts[real], starts)
    elif task == "token_classification" and keys.WORD_LABELS in example:
        words = example[keys.WORD_IDS]
        counts = _begin_words(words, words * 0) & (words >= 0) & real & weighed
        # Of a pair, one text has the labels, and only the collator knows which.
        if (np.diff(words[counts]) > 0).all() and keys.WORD_IDS in batch.batch:
            labels = example[keys.WORD_LABELS][words[counts]]
            going["targets"].append(labels[labels >= 0])
            going["words"] = []
    elif labels is None or task in ("masked_lm", "question_answering"):
        return
    elif task == "token_classification":
        going["targets"].append(labels[(labels >= 0) & real & weighed])
    elif task == "seq2seq":
        going["targets"] += _decoder_targets(example, labels, weighed, batch)
    else:
        unknown = (labels == IGNORED) | (labels == -1) & (labels.dtype.kind != "f")
        going["targets"].append(np.zeros(int(weighed.all() and not unknown.all()), int))


def _decoder_targets(
    example: Example, labels: np.ndarray, weighed: np.ndarray, batch: Audited
) -> list[np.ndarray]:
    if labels.ndim != 1 or batch.labelled is None:  # A denoiser passes an example's label on.
        return []
    spec, counts = batch.vocabulary.spec, (labels >= 0) & weighed
    own = [keys.DECODER_COMPLETION_MASK, keys.DECODER_ATTENTION_MASK]
    for name in example.keys() & {*own, *[keys.COMPLETION_MASK] * (keys.INPUT_IDS not in example)}:
        counts &= example[name] != 0
    if spec.pad_token_id != spec.eos_token_id:
        counts &= labels != spec.pad_token_id
    # Labels that begin with the decoder's first input lose it, unless the batches still show it.
    if len(labels) > 1 and keys.DECODER_INPUT_IDS in batch.batch.batch.keys() - example.keys():
        text = batch.labelled
        starts = batch.array(keys.DECODER_INPUT_IDS)[text.real][text.starts]
        counts[0] &= labels[0] not in starts or labels[0] in text.tokens[text.starts]
    return [labels[counts]]


def _examples(source: Iterable[object], batch: Audited) -> Iterator[Example]:
    """Each example's features, from examples or batches. A preference pair gives two."""
    spec, rank = batch.vocabulary.spec, max(batch.array(keys.INPUT_IDS).ndim, 2)
    order = slice(None, None, -1 if spec.padding_side == "right" else 1)
    for element in map(named, source):
        features = element if isinstance(element, Mapping) else {keys.INPUT_IDS: element}
        columns = {
            name: conversion.to_tensor(name, value)
            for name, value in features.items()
            if name.endswith(_READ)
        }
        wanted = (keys.INPUT_IDS, keys.PROMPT_IDS, *[keys.LABELS] * (batch.task == "seq2seq"))
        if (lead := next((name for name in wanted if name in columns), None)) is None:
            return
        if columns[lead].dtype == tf.string:
            raise TypeError("describe: `source` holds strings. Pass it after tokenizing.")
        values = [column.numpy() for column in columns.values()]
        # Dense ids with no mask end in their padding, as a collator reads them.
        padded = {
            name: name.removesuffix("ids").removesuffix("input_") + keys.ATTENTION_MASK
            for name in columns.keys() & _TEXTS
            if isinstance(columns[name], tf.Tensor) and spec.pad_token_id != spec.eos_token_id
        }
        is_batch = columns[lead].shape.rank == rank
        for row in zip(*values, strict=True) if is_batch else [values]:
            for at, given in enumerate(_each_of_group(dict(zip(columns, row, strict=True)))):
                example = {name: _joined(value) for name, value in given.items()}
                for name, mask in padded.items():
                    is_pad = (example[name] == spec.pad_token_id)[..., order]
                    example.setdefault(mask, ~np.logical_and.accumulate(is_pad, -1)[..., order])
                if example.keys() & {keys.BRANCH_IDS, keys.KL_MASK}:
                    yield from answers_of(example)
                else:
                    yield from _sides(example, at > 0) if lead == keys.PROMPT_IDS else [example]


def _each_of_group(example: Example) -> Iterator[Example]:
    """Each sampled answer of a group with its prompt, or any other example as it is."""
    answers = example.get(keys.COMPLETION_IDS, np.zeros(0))
    if answers.ndim < 2 and answers.dtype != object:
        yield example
        return
    own = [
        name for name in example if name.startswith("completion_") or name in table.WRITTEN_MASKS
    ]
    for at in range(len(answers)):
        yield example | {name: np.asarray(example[name][at]) for name in own}


def _joined(value: object) -> np.ndarray:
    """An example's feature, with choices of unequal length end to end."""
    array = np.asarray(value)
    is_ragged = array.dtype == object and array.ndim == 1 and len(array)
    return np.concatenate(array) if is_ragged and isinstance(array[0], np.ndarray) else array


def _sides(pair: Example, is_later: bool) -> Iterator[Example]:
    def joined(side: str, name: str, prompt: int, answer: int) -> np.ndarray:
        parts = [
            pair.get(f"{part}_{name}", np.full(len(pair[f"{part}_ids"]), value))
            for part, value in (("prompt", prompt), (side, answer))
        ]
        return np.concatenate(parts).astype(np.int64)

    if keys.COMPLETION_IDS in pair:
        masks = [pair[name] != 0 for name in table.WRITTEN_MASKS if name in pair]
        pair = pair | {f"completion_{keys.COMPLETION_MASK}": np.all(masks, 0)} if masks else pair
    for side in ("completion",) if keys.COMPLETION_IDS in pair else ("chosen", "rejected"):
        yield {
            keys.INPUT_IDS: joined(side, "ids", 0, 0),
            keys.ATTENTION_MASK: joined(side, keys.ATTENTION_MASK, 1, 1),
            **{name: joined(side, name, 0, 1) for name in table.COMPLETION_KEYS},
            PROMPT_AGAIN: joined(side, PROMPT_AGAIN, int(is_later or side == "rejected"), 0),
            keys.LOSS_WEIGHTS: pair.get(keys.LOSS_WEIGHTS, np.ones(())),
        }


def _begin_words(words: np.ndarray, documents: np.ndarray) -> np.ndarray:
    return (np.diff(words, prepend=-1) | np.diff(documents, prepend=-1)) != 0


def _beyond(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """What is left of one multiset when the other is taken from it."""
    (values, counts), those = np.unique(these, return_counts=True), np.sort(those)
    counts -= np.searchsorted(those, values, "right") - np.searchsorted(those, values)
    return np.repeat(values, np.maximum(counts, 0))
