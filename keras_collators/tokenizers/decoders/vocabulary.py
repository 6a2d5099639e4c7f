"""All that a Detokenizer keeps of a tokenizer, as JSON: pieces, decoder and special ids."""

import json
from typing import Any

from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.spec import TokenizerSpec
from keras_collators.tokenizers.tokenizer import Tokenizer

_T5_SENTINELS = 100


def describe(tokenizer: Any) -> str:
    if isinstance(tokenizer, Tokenizer):
        pipeline = tokenizer.pipeline
        pieces, decoder = pipeline.pieces, pipeline.decoder
        added, sentinels = [token.id for token in pipeline.added], range(0)
    else:
        pieces, decoder = _read_keras_hub(tokenizer)
        added, sentinels = [], _add_sentinels(tokenizer, pieces)
    spec = TokenizerSpec.from_tokenizer(tokenizer)
    # A pad token that is also EOS may be real, so only an attention mask marks it as padding.
    pad_id = None if spec.pad_token_id == spec.eos_token_id else spec.pad_token_id
    fields = {
        "pieces": pieces,
        "decoder": decoder,
        "added_ids": added,
        "stripped_ids": [index for index in (spec.mask_token_id, pad_id) if index is not None],
        "special_ids": [*spec.special_token_ids, *sentinels],
    }
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def read_list(description: JsonObject, key: str, item_type: type) -> list[Any]:
    items = description.get(key, list)
    if not all(type(item) is item_type for item in items):
        description.raise_invalid(f"needs a list of {item_type.__name__} as `{key}`")
    return items


def _read_keras_hub(tokenizer: Any) -> tuple[list[str], dict[str, Any]]:
    families = {kind.__name__ for kind in type(tokenizer).__mro__}
    if "WordPieceTokenizer" in families:
        decoder = {"type": "WordPiece", "prefix": tokenizer.suffix_indicator, "cleanup": False}
        return list(tokenizer.get_vocabulary()), decoder
    if "SentencePieceTokenizer" in families:
        decoders = [{"type": "ByteFallback"}, {"type": "Metaspace", "replacement": "▁"}]
        return list(tokenizer.get_vocabulary()), {"type": "Sequence", "decoders": decoders}
    if "BytePairTokenizer" in families:
        by_id = {tokenizer.token_to_id(piece): piece for piece in tokenizer.get_vocabulary()}
        if any(piece.endswith("</w>") for piece in by_id.values()):
            JsonObject("decoder", {}).raise_unsupported("of a BPE model that ends words with </w>")
        return [by_id.get(index, "") for index in range(max(by_id) + 1)], {"type": "ByteLevel"}
    raise TypeError(
        "Detokenizer needs a kc.Tokenizer, or a KerasHub WordPiece, byte-pair or SentencePiece "
        f"tokenizer, not {type(tokenizer).__name__}. Load one with kc.Tokenizer.from_pretrained."
    )


def _add_sentinels(tokenizer: Any, pieces: list[str]) -> range:
    """T5 predicts its sentinels, which lie just beyond the pieces that KerasHub knows."""
    is_t5 = any(kind.__name__ == "T5Tokenizer" for kind in type(tokenizer).__mro__)
    if not is_t5 or any("<extra_id_0>" in piece for piece in pieces):
        return range(0)
    pieces += [f"<extra_id_{number}>" for number in reversed(range(_T5_SENTINELS))]
    return range(len(pieces) - _T5_SENTINELS, len(pieces))
