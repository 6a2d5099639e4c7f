"""Ids in, text out."""

import json
from collections.abc import Mapping
from typing import Any, Unpack

import keras
import numpy as np
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.base_layer import TensorLayer
from keras_collators.features import conversion
from keras_collators.keys import ATTENTION_MASK, INPUT_IDS
from keras_collators.keywords import LayerOptions
from keras_collators.ops import checks, stripping
from keras_collators.ops.labels import IGNORED
from keras_collators.tokenizers import foreign
from keras_collators.tokenizers.decoder import Decoder
from keras_collators.tokenizers.loading import keras_hub_definition
from keras_collators.tokenizers.loading.json_object import MAX_PIECES, JsonObject
from keras_collators.tokenizers.spec import TokenizerSpec
from keras_collators.tokenizers.tokenizer import to_tokenizer


@keras.saving.register_keras_serializable(package="keras_collators")
class Detokenizer(TensorLayer):
    """Turns ids back into text, after stripping MASK, padding and -100.

    It reads one row or a batch, dense or ragged, or a dict with `input_ids` and perhaps an
    `attention_mask`. It gives a string for each row, always in valid UTF-8: the bytes of half a
    character become U+FFFD. Any other id outside the vocabulary is an error. Where the pad token
    is also EOS, only an `attention_mask` marks it as padding.

    Args:
        tokenizer: A `kc.Tokenizer`, or transformers' or KerasHub's.
        skip_special_tokens: Also strip the other special tokens, such as [CLS] and T5's sentinels.

    >>> pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "play", "##ing", "!"]
    >>> detokenizer = kc.Detokenizer(kc.Tokenizer.from_vocabulary(pieces))
    >>> detokenizer([[2, 5, 4, 6, 7, 3, 0], [-100, 4]]).numpy().tolist()
    [b'[CLS] playing! [SEP]', b'']

    Byte-level BPE round-trips exactly, if its vocabulary has all 256 bytes. SmolLM2's lacks some,
    such as those of rare control characters, and drops them as `tokenizers` does. WordPiece and
    SentencePiece give back normalised text, which for Llama 2, Mistral and Gemma keeps all
    indentation.

    With byte fallback, as in Llama 2 and Gemma, `tokenizers` also gives U+FFFD for every byte token
    next to half a character, and `sentencepiece` does not. Each is followed for its own files.
    """

    def __init__(
        self, tokenizer: Any, *, skip_special_tokens: bool = False, **kwargs: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False
        self.skip_special_tokens = Arguments(self).flag("skip_special_tokens", skip_special_tokens)
        is_config = isinstance(tokenizer, str) and tokenizer.startswith("{")
        self._description = tokenizer if is_config else _describe(tokenizer)

        description = JsonObject.parse("the Detokenizer's vocabulary", self._description)
        pieces = _read_list(description, "pieces", str)
        added, stripped, special = (
            set(_read_list(description, key, int))
            for key in ("added_ids", "stripped_ids", "special_ids")
        )
        if not pieces or not all(0 <= index < MAX_PIECES for index in stripped | special):
            description.raise_invalid(f"needs pieces, and ids from 0 to {MAX_PIECES - 1}")
        stripped |= special if skip_special_tokens else set()
        self._stripped = np.array([IGNORED, *sorted(stripped)])
        self._vocab_size = len(pieces)
        # A vocabulary may skip ids. The last entry stands for all that are out of range.
        self._has_piece = np.array([*map(bool, pieces), False])
        with tf.init_scope(), tf.device("CPU:0"):
            self._decoder = Decoder(description, pieces, added)

    def _to_tensors(self, inputs: Any) -> Any:
        if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping):
            inputs = conversion.to_columns(inputs)
        if not isinstance(inputs, Mapping):
            return _to_tensor(INPUT_IDS, inputs)
        if INPUT_IDS not in inputs:
            raise ValueError(
                f"Detokenizer needs `input_ids`, and got {sorted(map(str, inputs))}. Pass the ids "
                "alone, or under that name."
            )
        names = (INPUT_IDS, ATTENTION_MASK)
        return {name: _to_tensor(name, inputs[name]) for name in names if name in inputs}

    def call(self, inputs: Any) -> conversion.Feature:
        batch = inputs if isinstance(inputs, dict) else {INPUT_IDS: inputs}
        ids = batch[INPUT_IDS]
        if not ids.dtype.is_integer or not ids.shape.rank:
            raise ValueError(
                f"Detokenizer needs a row or a batch of integer ids, and got {ids.dtype.name} of "
                f"shape {ids.shape}. Take the argmax of scores first."
            )
        ids = tf.cast(ids, tf.int64)
        if ATTENTION_MASK in batch:
            ids = tf.ragged.boolean_mask(ids, tf.cast(batch[ATTENTION_MASK], tf.bool))
        ids = stripping.strip(ids, self._stripped.tolist())
        if ids.shape.rank == 1:
            return self._join(ids, tf.stack([0, tf.size(ids)]))[0]
        texts = self._join(ids.flat_values, ids.nested_row_splits[-1])
        return _with_outer_axes(texts, ids, batch[INPUT_IDS])

    def _join(self, ids: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        entries = tf.where((ids < 0) | (ids >= self._vocab_size), np.int64(self._vocab_size), ids)
        outside = tf.boolean_mask(ids, ~tf.gather(self._has_piece, entries))
        message = (
            f"Detokenizer got the ids {{}}, outside the vocabulary of {self._vocab_size}. Use the "
            "tokenizer that made them, or remove them with StripTokens."
        )
        with tf.control_dependencies(checks.require(tf.size(outside) == 0, message, outside[:8])):
            ids = tf.identity(ids)
        return self._decoder(ids, tf.ragged.row_splits_to_segment_ids(splits), tf.size(splits) - 1)

    def get_config(self) -> dict[str, Any]:
        own = {"tokenizer": self._description, "skip_special_tokens": self.skip_special_tokens}
        return {**super().get_config(), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Detokenizer":
        return cls(**config)  # Keras's own would bury an error under the whole vocabulary.


def _describe(source: object) -> str:
    """All that the layer keeps of a tokenizer, as JSON: pieces, decoder and special ids."""
    decoder: object
    if isinstance(adapter := foreign.find(source), foreign.KerasHubAdapter):
        decoder, added = keras_hub_definition.decoder(adapter.tokenizer), []
        by_id = {index: piece for piece, index in adapter.pieces.items()}
        pieces = [by_id.get(index, "") for index in range(max(by_id) + 1)]
        spec = TokenizerSpec(**adapter.spec_arguments())
    else:
        tokenizer = to_tokenizer(Arguments("Detokenizer"), getattr(source, "tokenizer", source))
        pipeline, spec = tokenizer.pipeline, tokenizer.spec
        pieces, decoder = pipeline.pieces, pipeline.decoder
        added = [token.id for token in pipeline.added]
    # A pad token that is also EOS may be real, so only an attention mask marks it as padding.
    pad_id = None if spec.pad_token_id == spec.eos_token_id else spec.pad_token_id
    fields = {
        "pieces": pieces,
        "decoder": decoder,
        "added_ids": added,
        "stripped_ids": [index for index in (spec.mask_token_id, pad_id) if index is not None],
        "special_ids": spec.special_token_ids,
    }
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def _read_list(description: JsonObject, key: str, item_type: type) -> list[Any]:
    items = description.get(key, list)
    if not all(type(item) is item_type for item in items):
        description.raise_invalid(f"needs a list of {item_type.__name__} as `{key}`")
    return items


def _to_tensor(name: str, value: Any) -> conversion.Feature:
    if isinstance(value, list | tuple) and not value:
        return tf.zeros([0], tf.int32)  # an empty row
    return conversion.to_tensor(name, value)


def _with_outer_axes(texts: tf.Tensor, ids: tf.RaggedTensor, given: Any) -> conversion.Feature:
    if isinstance(given, tf.RaggedTensor):
        outer = ids.nested_row_splits[:-1]
        texts = tf.RaggedTensor.from_nested_row_splits(texts, outer, validate=False)
        return texts if outer else tf.ensure_shape(texts, given.shape[:1])
    return tf.ensure_shape(tf.reshape(texts, tf.shape(given)[:-1]), given.shape[:-1])
