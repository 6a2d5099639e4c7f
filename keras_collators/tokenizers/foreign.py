"""Reads the facts of a TokenizerSpec from other libraries' tokenizers, importing none of them."""

import re
from collections.abc import Mapping
from typing import Any

from keras_collators.tokenizers import token_names, word_starts

_UNICODE_SIZE = 0x110000
_MARKUP = re.compile(r"<\|.+\|>")


def read(source: object) -> dict[str, Any]:
    """The arguments of a TokenizerSpec."""
    tokenizer = unwrap(source)
    if hasattr(tokenizer, "all_special_ids"):
        return _from_hugging_face(tokenizer)
    if is_keras_hub(tokenizer):
        return _from_keras_hub(tokenizer)
    holder = "" if tokenizer is source else f" in a {type(source).__name__}"
    raise TypeError(
        "`tokenizer` must be a kc.Tokenizer, a kc.TokenizerSpec, or a transformers or KerasHub "
        f"tokenizer, not {type(tokenizer).__name__}{holder}. To load one by name, use "
        "kc.Tokenizer.from_pretrained."
    )


def unwrap(source: object) -> Any:
    """A tokenizer, or the one that a preprocessor or processor holds."""
    if hasattr(source, "all_special_ids") or is_keras_hub(source):
        return source
    return getattr(source, "tokenizer", source)


def is_keras_hub(tokenizer: object) -> bool:
    return hasattr(tokenizer, "vocabulary_size") and hasattr(tokenizer, "get_vocabulary")


def families(tokenizer: object) -> list[str]:
    """The names of its class and bases, without "Tokenizer": `["Llama3", "BytePair", ...]`."""
    return [kind.__name__.removesuffix("Tokenizer") for kind in type(tokenizer).__mro__]


def check_padding(source: object, pad_id: int | None, eos_id: int | None) -> None:
    """With a `sequence_length`, KerasHub pads and gives no mask, so only the id can tell."""
    tokenizer = unwrap(source)
    if not is_keras_hub(tokenizer) or not getattr(tokenizer, "sequence_length", None):
        return
    own = getattr(tokenizer, "pad_token_id", 0)
    # In a graph its BPE and WordPiece pad with 0, whatever their pad token is.
    fills = {own} if "SentencePiece" in families(tokenizer) else {own, 0}
    if fills != {pad_id} or pad_id == eos_id:
        raise ValueError(
            f"{type(tokenizer).__name__} has sequence_length={tokenizer.sequence_length}, so it "
            f"pads with the id {min(fills - {pad_id} or fills)}, which a collator can't tell from "
            "a real token. Set its `sequence_length` to None, and give the collator `max_length`."
        )


def _from_hugging_face(tokenizer: Any) -> dict[str, Any]:
    pieces = tokenizer.get_vocab()
    added = getattr(tokenizer, "added_tokens_decoder", {})
    names = ("bos_token", "eos_token", "cls_token", "sep_token")
    ids = {name: getattr(tokenizer, f"{name}_id", None) for name in names}

    def template() -> list[int]:
        if hasattr(tokenizer, "backend_tokenizer"):
            return tokenizer.backend_tokenizer.encode("").ids
        return tokenizer.build_inputs_with_special_tokens([])

    ends = token_names.choose_ends(ids, template)
    return {
        "vocab_size": max(len(tokenizer), max(pieces.values()) + 1),
        "pad_token_id": tokenizer.pad_token_id,
        "mask_token_id": tokenizer.mask_token_id,
        "bos_token_id": ends["bos_token"],
        "eos_token_id": ends["eos_token"],
        "special_token_ids": {
            *tokenizer.all_special_ids,
            *(index for index, token in added.items() if token.special),
        },
        "padding_side": tokenizer.padding_side,
        "continuation_ids": set(_continuation_ids(pieces)) - set(added),
        "sentinel_token_ids": token_names.sentinel_ids(pieces),
    }


def _from_keras_hub(tokenizer: Any) -> dict[str, Any]:
    kinds = families(tokenizer)
    if "Byte" in kinds or "UnicodeCodepoint" in kinds:
        return {"vocab_size": tokenizer.vocabulary_size() or _UNICODE_SIZE, "pad_token_id": 0}
    pieces = keras_hub_pieces(tokenizer)
    # A piece that merges make is text, whatever it looks like: Qwen has "<unk>" and "<s>".
    made = {merge.replace(" ", "") for merge in getattr(tokenizer, "merges", ())}
    tags = {piece: index for piece, index in pieces.items() if piece not in made}
    special = {*tokenizer.special_token_ids, *_unnamed_special_ids(tokenizer, tags)}

    def role(name: str, *attributes: str) -> int | None:
        own = [getattr(tokenizer, f"{attribute}_token_id", None) for attribute in attributes]
        # A model's class that says "no start token" is believed. A base class says nothing.
        silent = not any(hasattr(tokenizer, f"{attribute}_token_id") for attribute in attributes)
        usual = [tags.get(piece) for piece in token_names.USUAL[name]] * silent
        return next((index for index in own + usual if index is not None), None)

    eos_id = role("eos_token", "sep", "end", "eos")
    return {
        "vocab_size": max(tokenizer.vocabulary_size(), max(pieces.values()) + 1),
        "pad_token_id": _pad_id(tokenizer, pieces, tags, eos_id),
        "mask_token_id": role("mask_token", "mask"),
        # KerasHub calls T5's EOS its start token, though no text starts with it.
        "bos_token_id": None if "T5" in kinds else role("bos_token", "cls", "start", "bos"),
        "eos_token_id": eos_id,
        "special_token_ids": special,
        "continuation_ids": _continuation_ids(pieces),
        "sentinel_token_ids": token_names.sentinel_ids(pieces),
    }


def keras_hub_pieces(tokenizer: Any) -> dict[str, int]:
    """Every piece of the model, with those that KerasHub keeps outside `get_vocabulary`."""
    kinds = families(tokenizer)
    if "RWKV" in kinds:  # Its vocabulary is lines of an id, a Python literal and a length.
        return {line: int(line.split()[0]) for line in tokenizer.get_vocabulary()}
    pieces = {piece: tokenizer.token_to_id(piece) for piece in tokenizer.get_vocabulary()}
    if "Whisper" in kinds:
        pieces |= zip(tokenizer.special_tokens, tokenizer.special_token_ids, strict=True)
    if "T5" in kinds and not token_names.sentinel_ids(pieces):
        last = len(pieces) + token_names.T5_SENTINELS - 1
        pieces |= {f"<extra_id_{n}>": last - n for n in range(token_names.T5_SENTINELS)}
    return pieces


def _unnamed_special_ids(tokenizer: Any, pieces: Mapping[str, int]) -> list[int]:
    names = ["<unk>", "[UNK]", getattr(tokenizer, "oov_token", "")]
    names += getattr(tokenizer, "unsplittable_tokens", None) or []
    names += filter(_MARKUP.fullmatch, pieces)
    if "SentencePiece" in families(tokenizer):
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.proto)
        names += [model.id_to_piece(i) for i in range(len(model)) if model.is_control(i)]
        names.append(model.id_to_piece(model.unk_id()))
    return [pieces[name] for name in names if name in pieces]


def _pad_id(
    tokenizer: Any, pieces: Mapping[str, int], tags: Mapping[str, int], eos_id: int | None
) -> int | None:
    """KerasHub gives GPT-2 and others the pad id 0, which is an ordinary token. They get EOS."""
    own = getattr(tokenizer, "pad_token_id", None)
    if own is not None and (own in tokenizer.special_token_ids or own not in pieces.values()):
        return own
    usual = (tags[name] for name in token_names.USUAL["pad_token"] if name in tags)
    return next(usual, None if own is None else eos_id)


def _continuation_ids(pieces: Mapping[str, int]) -> list[int]:
    """Tells the family by its commonest mark: each occurs by chance in the others."""
    marks = {"wordpiece": "##", "sentencepiece": "▁", "byte_level": "Ġ"}
    counts = {
        family: sum(piece.startswith(mark) for piece in pieces) for family, mark in marks.items()
    }
    family = max(counts, key=counts.__getitem__)
    # CLIP marks the ends of words, so a piece does not tell whether it starts one.
    if counts[family] <= sum(piece.endswith("</w>") for piece in pieces):
        return []
    return word_starts.continuation_ids(pieces, family)
