"""Byte-pair encoding.

tensorflow-text's only BPE kernel holds a resource, which would block iterator checkpoints.
"""

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.models import merge_rules, segmentation
from keras_collators.tokenizers.models.long_runs import LongRuns
from keras_collators.tokenizers.models.merges import Merges
from keras_collators.tokenizers.models.segmentation import Segmentation
from keras_collators.tokenizers.text import byte_letters, indexing
from keras_collators.tokenizers.text import stream as texts
from keras_collators.tokenizers.text.indexing import take
from keras_collators.tokenizers.text.lookup import KeyTable, fingerprints

_NONE = -1
_OWN_GROUPS, _SHARED_GROUPS = 384, 512


class BytePairs:
    """With `byte_level` it takes plain text, and its pieces cover bytes."""

    def __init__(self, model: JsonObject, byte_level: bool) -> None:
        self._byte_level = byte_level
        model.forbid("dropout", "continuing_subword_prefix", "end_of_word_suffix")
        self.vocabulary = segmentation.read_vocabulary(model, model.get("vocab", dict))
        unknown = model.get("unk_token", str, None)
        self.unknown_id = (
            None if unknown is None else segmentation.id_of(model, self.vocabulary, unknown)
        )
        self._fuse_unknown = model.get("fuse_unk", bool, False)
        self._byte_ids = _read_byte_ids(model, self.vocabulary)
        ignore_merges = model.get("ignore_merges", bool, False)

        pieces = [""] * (max(self.vocabulary.values()) + 1)
        for piece, index in self.vocabulary.items():
            pieces[index] = piece
        lengths = np.fromiter(map(len, pieces), np.int64)
        letters = {ord(pieces[index]): index for index in np.flatnonzero(lengths == 1)}
        self._letter_ids = np.full(max(letters, default=0) + 2, _NONE, np.int32)
        self._letter_ids[list(letters)] = list(letters.values())

        rules = merge_rules.read(model, self.vocabulary)
        derivations = merge_rules.Derivations(rules, lengths)
        # "<unk>" and "<0x0A>" can stand for other text than they spell, which no derivation covers.
        stand_ins = [self.unknown_id, *self._byte_ids]
        literal = not np.isin(rules[:, :2], [i for i in stand_ins if i is not None]).any()
        rules = rules[derivations.useful] if literal else rules
        self._merge = LongRuns(Merges(rules, lengths), pieces, self.vocabulary)
        self._joints = None
        spaced = not byte_level and (" " in self.vocabulary or "▁" in self.vocabulary)
        if spaced and literal and not ignore_merges and (self._byte_ids or unknown is not None):
            self._joints = _Joints(pieces, rules, self._fuse_unknown and not self._byte_ids)
        # Most words of a text are one piece, and skip the merging.
        whole = np.flatnonzero(lengths if ignore_merges else derivations.whole)
        chars, splits = texts.code_points([pieces[index] for index in whole.tolist()])
        if byte_level:
            chars, splits = byte_letters.texts_of(chars, splits)
        keys = _word_keys(tf.constant(chars), tf.constant(splits))
        self._whole_words = KeyTable(keys, whole, _NONE)
        self._lengths = lengths.astype(np.int32)

    def __call__(self, chars: tf.Tensor, splits: tf.Tensor) -> Segmentation:
        if self._joints is None:
            return self._encode(chars, splits)
        cuts = self._joints.cut(chars, splits)
        pieces = self._encode(chars, cuts)
        return pieces._replace(splits=take(pieces.splits, indexing.search(cuts, splits)))

    def _encode(self, chars: tf.Tensor, splits: tf.Tensor) -> Segmentation:
        whole = self._whole_words(_word_keys(chars, splits))
        rest = indexing.positions(whole == _NONE)
        distinct, which = tf.unique(texts.pack(chars, take(splits, rest), take(splits, rest + 1)))
        chars, splits = texts.unpack(distinct, chars.dtype)
        if self._byte_level:
            chars, splits = byte_letters.of_words(chars, splits)
        ids, widths, splits = self._symbols(chars, splits)
        merged = self._merge(ids, splits)
        ends = take(indexing.splits_of(widths), indexing.splits_of(merged.sizes))

        # Each word takes its pieces from a pool: the merged ones, then a slot for each whole word.
        slots = tf.range(tf.size(merged.ids), tf.size(merged.ids) + tf.size(whole))
        starts = indexing.put(slots, rest, take(merged.splits, which))
        more = take(indexing.lengths_of(merged.splits) - 1, which)
        index, splits = indexing.ranges(starts, 1 + indexing.scatter(rest, more, tf.size(whole)))
        lengths = [indexing.lengths_of(ends), take(self._lengths, tf.maximum(whole, 0))]
        ids = take(tf.concat([merged.ids, whole], 0), index)
        return Segmentation(ids, take(tf.concat(lengths, 0), index), splits)

    def _symbols(self, chars: tf.Tensor, splits: tf.Tensor) -> Segmentation:
        """What merging starts from: a piece for each letter, and stand-ins for unknown ones."""
        symbols = Segmentation(texts.look_up(self._letter_ids, chars), tf.ones_like(chars), splits)
        if self._byte_ids:
            unknown = indexing.positions(symbols.ids == _NONE)
            return segmentation.spell_in_bytes(
                symbols, unknown, take(chars, unknown), self._byte_ids
            )
        if self.unknown_id is None:  # `tokenizers` then drops the letter
            kept = indexing.positions(symbols.ids != _NONE)
            kept_splits = indexing.search(kept, splits)
            # The next letter of its word covers a dropped one, so that later offsets stay true.
            word_starts = indexing.repeat(splits[:-1], indexing.lengths_of(kept_splits))
            widths = kept + 1 - tf.maximum(indexing.previous(kept + 1, 0), word_starts)
            return Segmentation(tf.gather(symbols.ids, kept), widths, kept_splits)
        if self._fuse_unknown:
            symbols = segmentation.fuse(symbols, _NONE)
        return symbols._replace(ids=tf.where(symbols.ids == _NONE, self.unknown_id, symbols.ids))


class _Joints:
    """Cuts text that has no pre-tokenizer between letters that no merge joins.

    The parts are short and recur, so they can be looked up like words. Rare letters share a row of
    the table, which can only lose a cut.
    """

    def __init__(self, pieces: list[str], rules: np.ndarray, join_unknown: bool) -> None:
        firsts, lasts = (np.array([ord(p[end]) if p else 0 for p in pieces]) for end in (0, -1))
        joints = np.stack([lasts[rules[:, 0]], firsts[rules[:, 1]]], 1)
        letters, counts = np.unique(joints, return_counts=True)
        numbers = np.arange(1, len(letters) + 1)
        groups = np.where(numbers < _OWN_GROUPS, numbers, _OWN_GROUPS + numbers % _SHARED_GROUPS)
        self._groups = np.zeros(letters.max(initial=0) + 2, np.uint16)
        self._groups[letters[np.argsort(-counts, kind="stable")]] = groups
        self._size = int(groups.max(initial=0)) + 1
        apart = np.ones([self._size, self._size], bool)
        apart[tuple(self._groups[joints].T)] = False
        apart[0, 0] = not join_unknown
        self._apart = apart.reshape(-1)

    def cut(self, chars: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        groups = texts.look_up(self._groups, chars)
        apart = take(self._apart, indexing.previous(groups, 0) * self._size + groups)
        return indexing.splits_at(apart | indexing.flags(splits[:-1], tf.size(chars)))


def _word_keys(chars: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """A fingerprint of each word.

    It is taken of 16 bits a character, since a string of over 22 bytes costs an allocation. The
    rare words that need more bits get a negative key, so that the two kinds never meet.
    """
    keys = fingerprints(texts.pack(tf.cast(chars, tf.uint16), splits[:-1], splits[1:]))
    stops = tf.unique(indexing.search(splits, indexing.positions(chars > 0xFFFF), "right")).y
    wide = fingerprints(texts.pack(chars, take(splits, stops - 1), take(splits, stops)))
    return indexing.put(keys, stops - 1, -1 - wide)


def _read_byte_ids(model: JsonObject, vocabulary: dict[str, int]) -> list[int]:
    if not model.get("byte_fallback", bool, False):
        return []
    names = [f"<0x{byte:02X}>" for byte in range(256)]
    if not any(name in vocabulary for name in names):
        return []
    # An ASCII byte needs no piece if its letter has one, and UTF-8 never uses some of the others.
    for byte in (*range(0xC0), *range(0xC2, 0xF5)):
        if names[byte] not in vocabulary and (byte >= 0x80 or chr(byte) not in vocabulary):
            model.raise_unsupported(f"with byte_fallback and no piece {names[byte]}")
    known = next(vocabulary[name] for name in names if name in vocabulary)
    return [vocabulary.get(name, known) for name in names]
