"""Text in, ids out."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_collators.base_layer import TensorLayer
from keras_collators.tokenizers import inputs as text_inputs
from keras_collators.tokenizers import options as options_of
from keras_collators.tokenizers.loading import definitions, files
from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.pipeline import Pipeline
from keras_collators.tokenizers.processors import template as templates
from keras_collators.tokenizers.trace_cache import TraceCache

_FLAGS = (
    "add_special_tokens",
    "is_split_into_words",
    "split_special_tokens",
    "return_special_tokens_mask",
    "return_word_ids",
    "return_offsets_mapping",
)
_ROLES = ("pad_token", "mask_token", "bos_token", "eos_token")
_OPTIONS = (
    *_ROLES,
    *_FLAGS,
    "max_length",
    "padding_side",
    "truncation_side",
    "return_token_type_ids",
)


@keras.saving.register_keras_serializable(package="keras_collators")
class Tokenizer(TensorLayer):
    """Turns text into the ids that the `tokenizers` library gives, inside the graph.

    Make one with `from_pretrained` or `from_vocabulary`. It reads strings, rows of words, or a
    dict with `text` and perhaps `text_pair`, whose other features pass through. It gives ragged
    int32 `input_ids` `[batch, tokens]`, and on request `token_type_ids`, `special_tokens_mask`,
    `word_ids` (-1 for special tokens) and `offset_mapping` `[batch, tokens, 2]`, in characters.
    One text with no batch axis gives dense features with none.

    Args:
        definition: The text of a tokenizer.json. Its padding and truncation are not used.
        add_special_tokens: Whether to put the template's tokens, such as [CLS], around texts.
        max_length: The most tokens in a row, special ones included. Pairs are cut longest first.
        truncation_side: The end of a text that is cut, "right" or "left".
        is_split_into_words: Read a vector as the words of one text. Rank 2 always holds words.
        split_special_tokens: Read "[MASK]" and the like in a text as ordinary characters.
        return_token_type_ids: By default, only for pairs.
        return_special_tokens_mask, return_word_ids, return_offsets_mapping: Add that feature.
        pad_token, mask_token, bos_token, eos_token: Tokens of the vocabulary, for `spec`.
        padding_side: The side that collators pad on.

    >>> pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "play", "##ing", "!"]
    >>> tokenizer = kc.Tokenizer.from_vocabulary(pieces, return_word_ids=True)
    >>> features = tokenizer(["Playing!", "[MASK]"])
    >>> features["input_ids"].to_list(), features["word_ids"].to_list()
    ([[2, 5, 6, 7, 3], [2, 4, 3]], [[-1, 0, 0, 1, -1], [-1, 0, -1]])
    """

    def __init__(
        self,
        definition: str,
        *,
        add_special_tokens: bool = True,
        max_length: int | None = None,
        truncation_side: str = "right",
        is_split_into_words: bool = False,
        split_special_tokens: bool = False,
        return_token_type_ids: bool | None = None,
        return_special_tokens_mask: bool = False,
        return_word_ids: bool = False,
        return_offsets_mapping: bool = False,
        pad_token: str | None = None,
        mask_token: str | None = None,
        bos_token: str | None = None,
        eos_token: str | None = None,
        padding_side: str = "right",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "string", **kwargs})
        self.supports_jit = False
        self.add_special_tokens = add_special_tokens
        self.max_length = max_length
        self.truncation_side = truncation_side
        self.is_split_into_words = is_split_into_words
        self.split_special_tokens = split_special_tokens
        self.return_token_type_ids = return_token_type_ids
        self.return_special_tokens_mask = return_special_tokens_mask
        self.return_word_ids = return_word_ids
        self.return_offsets_mapping = return_offsets_mapping
        self.padding_side = padding_side
        options_of.check(self, _FLAGS, definition)

        # One string: Keras would walk a dict of pieces, and take a piece "class_name" for a class.
        self._definition = definition
        with tf.init_scope(), tf.device("CPU:0"):
            self._pipeline = Pipeline(
                JsonObject.parse("the definition", definition), split_special_tokens
            )
        given = dict(zip(_ROLES, (pad_token, mask_token, bos_token, eos_token), strict=True))
        roles = options_of.resolve_roles(self._pipeline, given)
        self.pad_token, self.mask_token, self.bos_token, self.eos_token = roles.values()
        self.spec = options_of.make_spec(self._pipeline, roles, padding_side)
        self._graphs = TraceCache()
        self._parts(is_pair=False, add_special_tokens=add_special_tokens)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        add_prefix_space: bool | None = None,
        **options: Any,
    ) -> "Tokenizer":
        """Reads a model hub name, or a folder with tokenizer.json, vocab.txt or a .model file.

        `revision` is a branch, tag or commit on the hub. `add_prefix_space=True` makes byte-level
        BPE see a space before each text or pre-split word. `options` are the class's arguments,
        and override the files.
        """
        definition, declared = files.load(name_or_folder, revision)
        if add_prefix_space is not None:
            definitions.set_prefix_space(definition, add_prefix_space)
        return cls(_compact(definition.fields), **{**declared, **options})

    @classmethod
    def from_vocabulary(
        cls, pieces: Sequence[str], *, lowercase: bool = True, **options: Any
    ) -> "Tokenizer":
        """BERT's WordPiece from pieces in the order of their ids, with [UNK], [CLS] and [SEP]."""
        if isinstance(pieces, str | dict | set) or not all(isinstance(p, str) for p in pieces):
            raise TypeError(
                "Tokenizer: `pieces` must be a list of strings, in the order of their ids."
            )
        settings = JsonObject("from_vocabulary", {"do_lower_case": lowercase})
        return cls(_compact(definitions.wordpiece(pieces, settings, JsonObject("", {}))), **options)

    @property
    def leading_ids(self) -> tuple[int, ...]:
        """The special tokens that go before a single text."""
        parts = self._pipeline.template.single
        return tuple(part.token_id for part in parts[: _text_place(parts)])

    @property
    def trailing_ids(self) -> tuple[int, ...]:
        """The special tokens that go after a single text."""
        parts = self._pipeline.template.single
        return tuple(part.token_id for part in parts[_text_place(parts) + 1 :])

    def id_to_token(self, token_id: int) -> str:
        """The piece with this id, as the vocabulary spells it."""
        if not 0 <= token_id < self.spec.vocab_size:
            raise ValueError(
                f"Tokenizer has the ids 0 to {self.spec.vocab_size - 1}, and no id {token_id}."
            )
        return self._pipeline.pieces[token_id]

    def token_to_id(self, token: str) -> int:
        """The id of a piece, as the vocabulary spells it."""
        if token not in self._pipeline.vocabulary:
            raise ValueError(f"Tokenizer has no token {token!r}. To split a text, use `encode`.")
        return self._pipeline.vocabulary[token]

    @tf.autograph.experimental.do_not_convert
    def encode(self, texts: Any) -> tf.RaggedTensor | tf.Tensor:
        """The bare ids of texts: no template, and never cut."""
        inputs = {"text": text_inputs.to_tensors({"text": texts})["text"]}
        return self._run(inputs, [templates.Part(0)], None, ("input_ids",))["input_ids"]

    def _to_tensors(self, inputs: Any) -> Any:
        return text_inputs.to_tensors(inputs)

    def call(self, inputs: Any, add_special_tokens: bool | None = None) -> dict[str, Any]:
        inputs = dict(inputs) if isinstance(inputs, dict) else {"text": inputs}
        given = {key: inputs.pop(key) for key in text_inputs.TEXT_KEYS if key in inputs}
        is_pair = len(given) == 2
        add = self.add_special_tokens if add_special_tokens is None else add_special_tokens
        type_ids = self.return_token_type_ids
        wanted = {
            "input_ids": True,
            "token_type_ids": is_pair if type_ids is None else type_ids,
            "special_tokens_mask": self.return_special_tokens_mask,
            "word_ids": self.return_word_ids,
            "offset_mapping": self.return_offsets_mapping,
        }
        names = tuple(name for name in wanted if wanted[name])
        if taken := [name for name in names if name in inputs]:
            raise ValueError(
                f"Tokenizer: the input already has a feature `{taken[0]}`. Drop or rename it."
            )
        return inputs | self._run(given, self._parts(is_pair, add), self.max_length, names)

    def _parts(self, is_pair: bool, add_special_tokens: bool) -> list[templates.Part]:
        parts = self._pipeline.template.parts(is_pair, add_special_tokens)
        needed = sum(part.text is None for part in parts)
        if self.max_length is not None and self.max_length < needed:
            raise ValueError(
                f"Tokenizer: max_length={self.max_length} is less than the {needed} special tokens "
                "of a row. Raise it, or pass add_special_tokens=False."
            )
        return parts

    def _run(
        self,
        given: dict[str, Any],
        parts: list[templates.Part],
        max_length: int | None,
        names: tuple[str, ...],
    ) -> dict[str, Any]:
        ranks = [text.shape.rank for text in given.values()]
        if len(set(ranks)) > 1:
            raise ValueError(
                f"Tokenizer: `text` and `text_pair` have the ranks {ranks}. Give both in one form."
            )
        batches = [text_inputs.to_batch(text, self.is_split_into_words) for text in given.values()]
        pipeline, cut_left = self._pipeline, self.truncation_side == "left"
        encode: Callable[..., Any] = (
            pipeline.encode if len(batches[0]) == 1 else pipeline.encode_words
        )

        def features(*batches: tuple[tf.Tensor, ...]) -> dict[str, tf.RaggedTensor]:
            tokens = [encode(*batch) for batch in batches]
            found = templates.assemble(parts, tokens, max_length, cut_left)
            return {name: found[name] for name in names}

        with tf.control_dependencies(text_inputs.check(batches)):
            key = (len(batches[0]), *parts, max_length, cut_left, names)
            found = self._graphs.run(key, features, batches)
        if ranks[0] == len(batches[0]):
            return found
        return {name: rows.values for name, rows in found.items()}

    def get_config(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in _OPTIONS}
        return {**super().get_config(), "definition": self._definition, **options}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Tokenizer":
        return cls(**config)  # Keras's own would bury an error under the whole vocabulary.


def _compact(fields: dict[str, Any]) -> str:
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def _text_place(parts: list[templates.Part]) -> int:
    return [part.text for part in parts].index(0)
