"""Byte-pair encoding, with every word of a batch merging at once.

tensorflow-text's only BPE kernel holds a resource, which would block iterator checkpoints.
"""

import reprlib

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import MAX_PIECES, JsonObject
from keras_collators.tokenizers.models import base as models
from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.text import stream as texts
from keras_collators.tokenizers.text.lookup import Table, fingerprints

_NONE = -1
_MAX_WHOLE_WORD = 20


class BytePairs:
    def __init__(self, model: JsonObject) -> None:
        model.forbid("dropout", "continuing_subword_prefix", "end_of_word_suffix")
        model.forbid("fuse_unk", "byte_fallback", "ignore_merges")
        self.vocabulary = models.read_vocabulary(model, model.get("vocab", dict))
        unknown = model.get("unk_token", str, None)
        self.unknown_id = None if unknown is None else models.id_of(model, self.vocabulary, unknown)

        letters = {ord(piece): index for piece, index in self.vocabulary.items() if len(piece) == 1}
        # Without an unknown token, `tokenizers` drops a character that the vocabulary lacks.
        missing = _NONE if self.unknown_id is None else self.unknown_id
        self._letter_ids = np.full(max(letters, default=0) + 2, missing, np.int32)
        self._letter_ids[list(letters)] = list(letters.values())

        left, right, merged = self._read_merges(model).T
        self._lengths = np.ones(max(self.vocabulary.values()) + 1, np.int32)
        self._lengths[list(self.vocabulary.values())] = list(map(len, self.vocabulary))
        if self.unknown_id is not None:
            self._lengths[self.unknown_id] = 1
        self._reach = int(self._lengths[merged].max(initial=1))
        self._never = len(merged)
        self._ranks = Table(left * MAX_PIECES + right, np.arange(len(merged)), self._never)
        self._merged = np.append(merged, _NONE).astype(np.int32)
        self._whole_words = self._find_whole_words()

    def _read_merges(self, model: JsonObject) -> np.ndarray:
        """The left, right and merged id of each rule, by rank."""
        rules: dict[tuple[int, ...], list[str]] = {}
        for merge in model.get("merges", list):
            pair = merge.split(" ") if isinstance(merge, str) else merge
            if not isinstance(pair, list) or list(map(type, pair)) != [str, str] or "" in pair:
                model.raise_invalid(
                    f"needs two pieces in each merge, and has {reprlib.repr(merge)}"
                )
            rule = tuple(models.id_of(model, self.vocabulary, p) for p in (*pair, "".join(pair)))
            rules.pop(rule, None)  # A repeated rule has the rank of its last mention.
            rules[rule] = pair
        used: set[int] = set()
        for (left, right, merged), pair in rules.items():
            if merged in used:
                model.raise_unsupported(
                    f"with a merge that uses {''.join(pair)[:60]!r} before one makes it"
                )
            used.update((left, right))
        return np.array(list(rules), np.int64).reshape(-1, 3)

    def _find_whole_words(self) -> Table:
        """The words that merge into one piece. Most words of a text do, and skip the merging."""
        short = [piece for piece in self.vocabulary if len(piece) <= _MAX_WHOLE_WORD]
        words = tf.constant(short, tf.string)
        chars, splits = texts.decode(words)
        ids, splits = self._merge_all(texts.look_up(self._letter_ids, chars), splits)
        whole = indexing.positions(indexing.lengths_of(splits) == 1)
        keys = fingerprints(tf.gather(words, whole))
        return Table(keys, tf.gather(ids, tf.gather(splits, whole)), _NONE)

    def __call__(self, chars: tf.Tensor, splits: tf.Tensor) -> models.Pieces:
        ids, splits = models.once_per_word(texts.encode(chars, splits), self._encode)
        return models.Pieces(ids, tf.gather(self._lengths, ids), splits)

    def _encode(self, words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        whole_ids = self._whole_words(fingerprints(words))
        whole = indexing.positions(whole_ids != _NONE)
        # A whole word is one symbol from the start.
        chars, splits = texts.decode(tf.where(whole_ids != _NONE, " ", words))
        ids = texts.look_up(self._letter_ids, chars)
        ids = indexing.put(ids, tf.gather(splits, whole), tf.gather(whole_ids, whole))
        return self._merge_all(ids, splits)

    def _merge_all(self, ids: tf.Tensor, splits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        word_of = indexing.repeat(tf.range(tf.size(splits) - 1), indexing.lengths_of(splits))
        ids, _ = tf.while_loop(
            lambda ids, places: tf.size(places) > 0,
            lambda ids, places: self._merge(ids, places, word_of),
            (ids, indexing.positions(ids != _NONE)),
            shape_invariants=(tf.TensorShape([None]), tf.TensorShape([None])),
            parallel_iterations=1,
        )
        kept = indexing.positions(ids != _NONE)
        return tf.gather(ids, kept), tf.searchsorted(kept, splits)

    def _merge(
        self, ids: tf.Tensor, places: tf.Tensor, word_of: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """One round. `places` are where the symbols of unfinished words stand in `ids`."""
        symbols, words = tf.cast(tf.gather(ids, places), tf.int64), tf.gather(word_of, places)
        ranks = self._ranks(symbols * MAX_PIECES + indexing.following(symbols, 0))
        ranks = tf.where(words == indexing.following(words, -1), ranks, self._never)

        due = self._due(ranks, words)
        at = tf.gather(places, tf.concat([due, due + 1], 0))
        merged = tf.gather(self._merged, tf.gather(ranks, due))
        updates = tf.concat([merged, tf.fill(tf.shape(due), _NONE)], 0)
        unfinished = tf.gather(_minima(ranks, words), words) < self._never
        unfinished = indexing.put(unfinished, due + 1, tf.zeros_like(due, tf.bool))
        return indexing.put(ids, at, updates), tf.gather(places, indexing.positions(unfinished))

    def _due(self, ranks: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
        """The pairs that merging one at a time, by rank and from the left, is sure to merge.

        A pair is safe when it has the best rank as far around it as the longest piece reaches: no
        earlier merge can take its symbols. So a long word merges in many places in each round.
        """
        blocks = 2 * words + tf.range(tf.size(words)) // self._reach
        best = _minima(ranks, blocks)
        around = tf.minimum(
            indexing.previous(best, self._never), indexing.following(best, self._never)
        )
        safe = (ranks < self._never) & (ranks == tf.gather(tf.minimum(best, around), blocks))
        at = indexing.positions(safe)
        # In a run such as "aaaaa", every other pair merges, counting from the run's start.
        run_starts = indexing.positions(ranks != indexing.previous(ranks, -1))
        starts = tf.gather(run_starts, tf.searchsorted(run_starts, at, side="right") - 1)
        return tf.gather(at, indexing.positions(tf.gather(safe, starts) & ((at - starts) % 2 == 0)))


def _minima(values: tf.Tensor, sorted_groups: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_min(values, sorted_groups, sorted_groups[-1] + 1)
