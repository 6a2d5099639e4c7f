"""Writes the tokenizer.json that a SentencePiece model and its settings stand for.

The model file says how to split text. Where the special tokens go it does not say: that comes
from the tokenizer class or model type that the folder declares.
"""

import base64
import re
from typing import Any

from keras_collators.tokenizers.loading import definitions
from keras_collators.tokenizers.loading.definitions import Fields
from keras_collators.tokenizers.loading.json_object import MAX_PIECES, JsonObject

_LAYOUTS = ("t5", "mt5", "albert", "debertav2", "xlmroberta")
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_MAX_SENTINELS = 10_000


def convert(name: str, content: bytes, settings: JsonObject, added: JsonObject) -> Fields:
    file = JsonObject(f"SentencePiece model {name}", {})
    proto = _parse(file, content)
    layout = _layout(file, name, settings)
    entries = [[piece.piece, piece.score] for piece in proto.pieces]
    if layout == "albert":  # which never joins a comma to the digit before it
        entries = [[p, score - 100 * bool(re.search(r"\d,$", p))] for p, score in entries]
    special = [piece.piece for piece in proto.pieces if piece.type in (_UNKNOWN, _CONTROL)]
    unknown = next(piece.piece for piece in proto.pieces if piece.type == _UNKNOWN)
    if layout == "xlmroberta":  # fairseq puts four pieces of its own in place of the first three
        special, unknown = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], "<unk>"
        entries = [*([piece, 0.0] for piece in special[:4]), *entries[3:]]
    elif layout in ("albert", "debertav2"):
        special += ["[CLS]", "[SEP]", "[MASK]"]
    elif layout in ("t5", "mt5"):
        count = settings.index("extra_ids", _MAX_SENTINELS, 100 if layout == "t5" else 0)
        special += [f"<extra_id_{number}>" for number in reversed(range(count))]

    vocabulary = {piece: index for index, (piece, _) in enumerate(entries)}
    tokens = definitions.added_tokens(vocabulary, special, settings, added)
    ids = vocabulary | {token["content"]: token["id"] for token in tokens}
    declared = {token["content"] for token in tokens}
    tokens += [
        {
            "id": ids[piece.piece],
            "content": piece.piece,
            "special": piece.piece in ("[MASK]", "<mask>"),
        }
        for piece in proto.pieces
        if piece.type == _USER_DEFINED
        and piece.piece in ids
        and piece.piece not in declared
        # A single character, such as ALBERT's brackets, stays part of its word.
        and len(piece.piece) > 1
    ]
    scheme = "always" if proto.normalizer_spec.add_dummy_prefix else "never"
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
    splitters = [metaspace | {"split": proto.trainer_spec.split_by_whitespace}]
    byte_fallback = proto.trainer_spec.byte_fallback
    decoders = [{"type": "ByteFallback"}] * byte_fallback + [metaspace]
    return {
        "added_tokens": tokens,
        "normalizer": {"type": "Sequence", "normalizers": _normalizers(proto, layout, settings)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "post_processor": _template(proto, layout, settings, ids),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "Unigram",
            "unk_id": vocabulary[unknown],
            "byte_fallback": byte_fallback,
            "vocab": entries,
        },
    }


def _parse(file: JsonObject, content: bytes) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    except DecodeError as error:
        file.raise_invalid(f"is damaged ({error})")
    if len(proto.pieces) > MAX_PIECES:
        file.raise_invalid(f"has more than the limit of {MAX_PIECES} pieces")
    # The settings come last in the file, so one that was cut short lacks them.
    if not proto.HasField("normalizer_spec") or not any(p.type == _UNKNOWN for p in proto.pieces):
        file.raise_invalid("is damaged: it lacks its normaliser or its unknown piece")
    if not all(isinstance(piece.piece, str) for piece in proto.pieces):
        file.raise_invalid("is damaged: a piece is not UTF-8")
    trainer = proto.trainer_spec
    if trainer.model_type != trainer.UNIGRAM:
        file.raise_unsupported(f"of type {trainer.ModelType.Name(trainer.model_type)}")
    if trainer.treat_whitespace_as_suffix:
        file.raise_unsupported("with treat_whitespace_as_suffix")
    if not proto.normalizer_spec.escape_whitespaces:
        file.raise_unsupported("without escape_whitespaces")
    if any(piece.type == _UNUSED for piece in proto.pieces):
        file.raise_unsupported("with pieces marked as unused")
    return proto


def _layout(file: JsonObject, name: str, settings: JsonObject) -> str:
    layout = definitions.layout(file.name, settings, _LAYOUTS)
    # That name is fairseq's, whose models number their pieces differently from the file.
    if layout is None and name == "sentencepiece.bpe.model":
        file.raise_invalid("needs a tokenizer_class in tokenizer_config.json to fix its ids")
    settings.forbid("split_by_punct")
    return layout or "plain"


def _normalizers(proto: Any, layout: str, settings: JsonObject) -> list[Fields]:
    steps: list[Fields] = []
    if layout == "albert":
        steps += [_replace({"String": quotes}, '"') for quotes in ("``", "''")]
        if not settings.get("keep_accents", bool, False):
            steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
    if settings.get("do_lower_case", bool, layout == "albert"):
        steps.append({"type": "Lowercase"})
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        encoded = base64.b64encode(charsmap).decode("ascii")
        steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    if proto.normalizer_spec.remove_extra_whitespaces:
        steps.append({"type": "Strip", "strip_left": True, "strip_right": True})
        steps.append(_replace({"Regex": " {2,}"}, " "))
    return steps


def _replace(pattern: Fields, content: str) -> Fields:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _template(proto: Any, layout: str, settings: JsonObject, ids: Fields) -> Fields:
    if layout == "xlmroberta":
        return definitions.around("RobertaProcessing", "<s>", "</s>", ids) | {"trim_offsets": False}
    start = definitions.named_token(settings, "cls_token") or "[CLS]"
    end = definitions.named_token(settings, "sep_token") or "[SEP]"
    if start in ids and end in ids:
        return definitions.around("BertProcessing", start, end, ids)
    start = definitions.named_token(settings, "bos_token") or proto.trainer_spec.bos_piece
    end = definitions.named_token(settings, "eos_token") or proto.trainer_spec.eos_piece
    leading = [start] * (start in ids and settings.get("add_bos_token", bool, layout == "plain"))
    trailing = [end] * (end in ids and settings.get("add_eos_token", bool, True))

    def text(name: str) -> list[Fields]:
        before, after = (
            [{"SpecialToken": {"id": token, "type_id": 0}} for token in tokens]
            for tokens in (leading, trailing)
        )
        return [*before, {"Sequence": {"id": name, "type_id": 0}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": text("A"),
        "pair": text("A") + text("B"),
        "special_tokens": {token: {"ids": [ids[token]]} for token in leading + trailing},
    }
