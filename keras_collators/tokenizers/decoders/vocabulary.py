"""All that a Detokenizer keeps of a tokenizer, as JSON: pieces, decoder and special ids."""

import json
from typing import Any

from keras_collators.tokenizers import foreign
from keras_collators.tokenizers.decoders.sentencepiece import sentencepiece_decoder
from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.spec import TokenizerSpec
from keras_collators.tokenizers.tokenizer import Tokenizer


def describe(source: object) -> str:
    tokenizer = foreign.unwrap(source)
    if isinstance(tokenizer, Tokenizer):
        pipeline, spec = tokenizer.pipeline, tokenizer.spec
        pieces, decoder = pipeline.pieces, pipeline.decoder
        added = [token.id for token in pipeline.added]
    else:
        decoder, added = _keras_hub_decoder(tokenizer), []
        by_id = {index: piece for piece, index in foreign.keras_hub_pieces(tokenizer).items()}
        pieces = [by_id.get(index, "") for index in range(max(by_id) + 1)]
        spec = TokenizerSpec(**foreign.read(tokenizer))
    # A pad token that is also EOS may be real, so only an attention mask marks it as padding.
    pad_id = None if spec.pad_token_id == spec.eos_token_id else spec.pad_token_id
    fields = {
        "pieces": pieces,
        "decoder": decoder,
        "added_ids": added,
        "stripped_ids": [index for index in (spec.mask_token_id, pad_id) if index is not None],
        "special_ids": sorted({*spec.special_token_ids, *spec.sentinel_token_ids}),
    }
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def read_list(description: JsonObject, key: str, item_type: type) -> list[Any]:
    items = description.get(key, list)
    if not all(type(item) is item_type for item in items):
        description.raise_invalid(f"needs a list of {item_type.__name__} as `{key}`")
    return items


def _keras_hub_decoder(tokenizer: Any) -> dict[str, object]:
    families = foreign.families(tokenizer) if foreign.is_keras_hub(tokenizer) else []
    if "WordPiece" in families:
        return {"type": "WordPiece", "prefix": tokenizer.suffix_indicator, "cleanup": False}
    if "SentencePiece" in families:
        from sentencepiece import sentencepiece_model_pb2

        proto = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.proto)  # type: ignore[attr-defined]
        spec = proto.normalizer_spec
        return sentencepiece_decoder(spec.add_dummy_prefix, spec.remove_extra_whitespaces)
    if "BytePair" in families:
        if any(piece.endswith("</w>") for piece in tokenizer.get_vocabulary()):
            JsonObject("decoder", {}).raise_unsupported("of a BPE model that ends words with </w>")
        return {"type": "ByteLevel"}
    raise TypeError(
        "Detokenizer needs a kc.Tokenizer, or a KerasHub WordPiece, byte-pair or SentencePiece "
        f"tokenizer, not {type(tokenizer).__name__}. Load one with kc.Tokenizer.from_pretrained."
    )
