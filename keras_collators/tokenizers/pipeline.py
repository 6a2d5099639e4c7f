"""The steps that a tokenizer.json declares, from strings to ids."""

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers import added_tokens, pre_tokenizer, token_names
from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.models.bpe import BytePairs
from keras_collators.tokenizers.models.segmentation import Segmentation
from keras_collators.tokenizers.models.unigram import Unigram
from keras_collators.tokenizers.models.wordpiece import WordPiece
from keras_collators.tokenizers.normalizers import normalizer
from keras_collators.tokenizers.processors.template import Template, Tokens
from keras_collators.tokenizers.text import byte_letters, indexing
from keras_collators.tokenizers.text import stream as texts
from keras_collators.tokenizers.text.trimming import Trimmer


class Pipeline:
    """Holds no resource and no state, so its graph runs wherever tensorflow-text is imported."""

    def __init__(self, definition: JsonObject, split_special_tokens: bool) -> None:
        self._normalizers = normalizer.build(definition)
        splitters = definition.steps("pre_tokenizer", "pretokenizers")
        self._pre_tokenizers = pre_tokenizer.build(splitters)
        self._splitter_kinds = {step.kind for step in splitters}
        self.model = _build_model(definition.child("model"), "ByteLevel" in self._splitter_kinds)
        self.added = added_tokens.read(definition)
        self.splitting = [definition.fields.get(name) for name in ("normalizer", "pre_tokenizer")]
        self.decoder = definition.fields.get("decoder")
        self.vocabulary = _with_added(definition, self.model.vocabulary, self.added)
        self.pieces = [""] * (max(self.vocabulary.values()) + 1)
        for piece, index in self.vocabulary.items():
            self.pieces[index] = piece
        self.template = Template(definition, len(self.pieces))

        trims, keeps_first_space = self.template.trim_offsets, self.template.keeps_first_space
        self._trimmer = Trimmer(keeps_first_space) if trims else None
        early = [token for token in self.added if not token.normalized]
        late = self._normalize([token for token in self.added if token.normalized])
        self._find_early = added_tokens.Matcher(early, split_special_tokens, self._trimmer)
        self._find_late = added_tokens.Matcher(late, split_special_tokens, self._trimmer)

    def _normalize(self, tokens: list[added_tokens.AddedToken]) -> list[added_tokens.AddedToken]:
        if not tokens or not self._normalizers:
            return tokens
        if isinstance(self._normalizers[-1], normalizer.SentencePiece):
            return tokens  # A model spells its user-defined symbols as they read once normalised.
        text = texts.read(tf.constant([token.content for token in tokens]))
        for step in self._normalizers:
            text = step(text)
        chars = text.chars.numpy()
        rows = np.split(chars, np.flatnonzero(chars == texts.ROW_END) + 1)
        contents = ("".join(map(chr, row[:-1])) for row in rows)
        return [t._replace(content=c) for t, c in zip(tokens, contents, strict=False)]

    def continuation_ids(self) -> list[int]:
        """The model's pieces that continue a word."""
        pieces = self.model.vocabulary
        if isinstance(self.model, WordPiece):
            return [index for piece, index in pieces.items() if piece.startswith(self.model.prefix)]
        for kind, family in (("ByteLevel", "byte_level"), ("Metaspace", "sentencepiece")):
            if kind in self._splitter_kinds:
                return token_names.continuation_ids(pieces, family)
        if isinstance(self.model, BytePairs) and "▁" in pieces:  # its normalizer marks the spaces
            return token_names.continuation_ids(pieces, "sentencepiece")
        return []

    def encode(self, strings: tf.Tensor, stays: added_tokens.StaysText | None = None) -> Tokens:
        text = self._find_early(texts.read(strings), strings, stays)
        for step in self._normalizers:
            text = step(text)
        text = self._find_late(text, None if self._normalizers else strings, stays)
        text = text._replace(word_starts=text.stretch_starts)
        for step in self._pre_tokenizers:
            text = step(text)
        spelled = byte_letters.spell(text) if "ByteLevel" in self._splitter_kinds else text
        # BPE spells the few words that it must merge by itself, so only offsets need all the rest.
        text = text if isinstance(self.model, BytePairs) else spelled
        words = indexing.splits_at(text.word_starts)
        # The model makes what it likes of a marker, and `_resolve_markers` then corrects it.
        pieces = self.model(tf.where(text.markers, ord("a"), text.chars), words)
        return self._resolve_markers(text, words, pieces, self._offsets(spelled, pieces))

    def encode_words(self, words: tf.Tensor, splits: tf.Tensor) -> Tokens:
        """Each word is a text of its own, so offsets count from the word's start."""
        tokens = self.encode(words)
        numbers, _ = indexing.ranges(tf.zeros_like(splits[1:]), indexing.lengths_of(splits))
        word_ids = indexing.repeat(numbers, indexing.lengths_of(tokens.splits))
        return tokens._replace(word_ids=word_ids, splits=tf.gather(tokens.splits, splits))

    def _resolve_markers(
        self, text: texts.CharStream, words: tf.Tensor, pieces: Segmentation, offsets: tf.Tensor
    ) -> Tokens:
        """Gives an added token its id, and ends a row at each row end."""
        at = indexing.positions(text.markers)
        markers, marked = tf.gather(text.chars, at), indexing.search(words, at)
        counts = indexing.lengths_of(pieces.splits)
        is_added = markers > texts.ROW_END
        splice = indexing.Splice(
            tf.gather(pieces.splits, marked), tf.gather(counts, marked), tf.cast(is_added, tf.int32)
        )
        added, row_ends = indexing.positions(is_added), indexing.positions(~is_added)
        added_words = tf.gather(marked, added)
        edits = splice.at + tf.cumsum(splice.added - splice.removed, exclusive=True)
        splits = tf.concat([[0], tf.gather(edits, row_ends)], 0)

        ids = splice(pieces.ids, tf.gather(markers, added) - texts.FIRST_ADDED)
        word_of = indexing.repeat(tf.range(tf.size(counts)), counts)
        first_words = indexing.previous(tf.gather(marked, row_ends) + 1, 0)
        word_ids = splice(word_of, added_words) - indexing.repeat(
            first_words, indexing.lengths_of(splits)
        )
        added_spans = tf.gather(text.spans, tf.gather(at, added))
        offsets = splice(offsets, added_spans)
        return Tokens(ids, word_ids, offsets, splits)

    def _offsets(self, text: texts.CharStream, pieces: Segmentation) -> tf.Tensor:
        covered = indexing.splits_of(pieces.lengths)
        gaps = indexing.positions(text.word_starts) - tf.gather(covered, pieces.splits[:-1])
        first = covered[:-1] + indexing.repeat(gaps, indexing.lengths_of(pieces.splits))
        last = first + tf.maximum(pieces.lengths - 1, 0)
        spans = text.spans_of(first, last)
        return self._trimmer.of_pieces(spans, pieces.ids, self.pieces) if self._trimmer else spans


def _build_model(model: JsonObject, byte_level: bool) -> WordPiece | BytePairs | Unigram:
    # Older files leave the type out.
    implied = "Unigram" if isinstance(model.fields.get("vocab"), list) else "WordPiece"
    kind = model.get("type", str, "BPE" if "merges" in model.fields else implied)
    model.name = f"model {kind[:60]}"
    match kind:
        case "WordPiece":
            return WordPiece(model)
        case "BPE":
            return BytePairs(model, byte_level)
        case "Unigram":
            return Unigram(model)
    return model.raise_unsupported()


def _with_added(
    definition: JsonObject, pieces: dict[str, int], added: list[added_tokens.AddedToken]
) -> dict[str, int]:
    vocabulary, taken = dict(pieces), set(pieces.values())
    for token in added:
        known = vocabulary.get(token.content)
        if known != token.id and (known is not None or token.id in taken):
            definition.raise_invalid(
                f"gives the added token {token.content[:60]!r} the id {token.id}, which "
                "contradicts the vocabulary"
            )
        vocabulary[token.content] = token.id
        taken.add(token.id)
    return vocabulary
