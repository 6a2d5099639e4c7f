"""Writes the definition that a KerasHub tokenizer's vocabulary stands for.

KerasHub splits the text of every byte-pair model alike, and so differs from what most of them
were trained on. Here each family gets its own pattern back.
"""

import re
from typing import Any, NoReturn

from keras_collators.tokenizers import foreign, token_names
from keras_collators.tokenizers.loading import (
    definitions,
    rank_files,
    sentencepiece_file,
    vocabulary_files,
)
from keras_collators.tokenizers.loading.definitions import Fields
from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.options import ROLES

_QWEN = rank_files.LLAMA_3_PATTERN.replace("{1,3}", "")
_QWEN_3_5 = _QWEN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K_WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
]
_O200K_REST = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# The other families have GPT-2's.
_PATTERNS = {
    **dict.fromkeys(["Llama3", "SmolLM3"], rank_files.LLAMA_3_PATTERN),
    **dict.fromkeys(["Qwen", "QwenMoe", "Qwen3", "Qwen3Moe"], _QWEN),
    **dict.fromkeys(["Qwen3_5", "Qwen3_5Moe"], _QWEN_3_5),
    "GptOss": "|".join([*_O200K_WORDS, _O200K_REST]),
    "Bloom": r" ?[^(\s|[.,!?…。，、।۔،])]+",
}
_LAYOUTS = {"Albert": "albert", "DebertaV3": "debertav2", "T5": "t5"}
_LAYOUTS |= dict.fromkeys(["XLMRoberta", "MetaCLIP2"], "xlmroberta")
_STARTS_WITH_BOS = {"Llama3", "MistralTekken", "OPT", "BLIP2OPT"}
# Pieces that no merge makes, and that were therefore added: tags, and GPT-NeoX's runs of spaces.
_ADDED = re.compile(r"<.+>|\[.+\]|\|\|\|.+| +")


def convert(source: object) -> tuple[str, Fields]:
    """The definition, and the options of Tokenizer."""
    tokenizer = foreign.unwrap(source)
    if not foreign.is_keras_hub(tokenizer):
        raise TypeError(
            "Tokenizer.from_keras_hub takes a KerasHub tokenizer or preprocessor, not "
            f"{type(source).__name__}. To load a name or a folder, use `from_pretrained`."
        )
    families = foreign.families(tokenizer)
    readers = {"WordPiece": _wordpiece, "SentencePiece": _sentencepiece, "BytePair": _byte_pair}
    base = next((name for name in readers if name in families), None)
    if base is None or "CLIP" in families:
        _refuse(tokenizer)
    facts, pieces = foreign.read(tokenizer), foreign.keras_hub_pieces(tokenizer)
    by_id = {index: piece for piece, index in pieces.items()}
    named = {role: by_id.get(facts[f"{role}_id"]) for role in ROLES}
    special = [by_id[index] for index in sorted(facts["special_token_ids"]) if index in by_id]
    definition = readers[base](tokenizer, pieces, named, special)
    options = {"special_tokens_map": named, "max_length": tokenizer.sequence_length or None}
    return definitions.to_text(definition), options


def _refuse(tokenizer: object, detail: str = "") -> NoReturn:
    JsonObject(f"KerasHub tokenizer {type(tokenizer).__name__}", {}).raise_unsupported(detail)


def _wordpiece(tokenizer: Any, pieces: Fields, named: Fields, special: list[str]) -> Fields:
    if not tokenizer.split:
        _refuse(tokenizer, "with split=False")
    settings = {
        "do_lower_case": tokenizer.lowercase,
        "strip_accents": tokenizer.strip_accents,
        "tokenize_chinese_chars": tokenizer.split_on_cjk,
        "unk_token": tokenizer.oov_token,
        "cls_token": named["bos_token"],
        "sep_token": named["eos_token"],
        "additional_special_tokens": special,
    }
    definition = vocabulary_files.wordpiece(
        tokenizer.get_vocabulary(),
        JsonObject("the KerasHub tokenizer", settings),
        JsonObject("", {}),
        framed=hasattr(tokenizer, "cls_token_id"),
    )
    definition["model"]["continuing_subword_prefix"] = tokenizer.suffix_indicator
    definition["decoder"]["prefix"] = tokenizer.suffix_indicator
    return definition


def _sentencepiece(tokenizer: Any, pieces: Fields, named: Fields, special: list[str]) -> Fields:
    families = foreign.families(tokenizer)
    layout = next((_LAYOUTS[name] for name in families if name in _LAYOUTS), None)
    # A symbol that ends a turn is special, though KerasHub lists it only for some models.
    turns = [
        piece for piece in pieces if re.fullmatch(r"<(start|end)_of_turn>|<\|?turn\|?>", piece)
    ]
    special = [piece for piece in special if piece != "<unk>"]
    settings = named | {"tokenizer_class": layout, "additional_special_tokens": special + turns}
    if layout == "t5" and "▁<extra_id_0>" in pieces:
        settings["extra_ids"] = 0
    elif layout == "t5":
        settings["extra_ids"] = len(token_names.sentinel_ids(pieces))
    elif layout is None:
        is_decoder = hasattr(tokenizer, "start_token_id")
        settings["add_bos_token"] = bool(tokenizer.add_bos) or is_decoder
        settings["add_eos_token"] = bool(tokenizer.add_eos) or "SigLIP" in families
    name, config = type(tokenizer).__name__, JsonObject("the KerasHub tokenizer", settings)
    return sentencepiece_file.convert(name, tokenizer.proto, config, JsonObject("", {}))


def _byte_pair(tokenizer: Any, pieces: Fields, named: Fields, special: list[str]) -> Fields:
    families = foreign.families(tokenizer)
    merges = [merge for merge in tokenizer.merges if "#version:" not in merge]
    made = {merge.replace(" ", "") for merge in merges}
    is_roberta = "Roberta" in families or "Bart" in families
    if is_roberta:
        special, added = [piece for piece in special if piece != "<|endoftext|>"], []
    else:
        added = [piece for piece in pieces if piece not in made and _ADDED.fullmatch(piece)]
    tokens = [
        {"content": piece, "id": pieces[piece], "special": piece in special}
        | {"lstrip": is_roberta and piece == "<mask>", "normalized": piece.isspace()}
        for piece in dict.fromkeys(special + added)
        if len(piece) > 1
    ]
    pattern = getattr(tokenizer, "split_pattern", None)
    pattern = pattern or next((_PATTERNS[name] for name in families if name in _PATTERNS), None)
    prefix = {"add_prefix_space": bool(tokenizer.add_prefix_space)}
    splitter = {"type": "ByteLevel", **prefix}
    leading = [named["bos_token"]] * bool(_STARTS_WITH_BOS.intersection(families))
    # KerasHub loads every checkpoint of Llama's architecture as Llama 3.
    if "Llama3" in families and "<|begin_of_text|>" not in pieces:
        if "<repo_name>" not in pieces:
            _refuse(tokenizer, "with another vocabulary than Llama 3's or SmolLM2's")
        digits = {"type": "Digits", "individual_digits": True}
        splitter, pattern, leading = (
            {"type": "Sequence", "pretokenizers": [digits, splitter]},
            None,
            [],
        )
    elif pattern:
        splitter = rank_files.byte_level(pattern, bool(tokenizer.add_prefix_space))

    if is_roberta:
        processor = definitions.around("RobertaProcessing", "<s>", "</s>", pieces) | prefix
    elif "Whisper" in families:
        prompt = [named["bos_token"], "<|notimestamps|>"]
        processor = definitions.template(prompt, [named["eos_token"]], pieces, joined=True)
    else:
        processor = definitions.template(leading, [], pieces)
    composes = "GPTNeoX" in families or pattern in (_QWEN, _QWEN_3_5)
    whole_words = bool(pattern) and pattern not in (_QWEN, _QWEN_3_5, _PATTERNS["Bloom"])
    return {
        "added_tokens": tokens,
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": splitter,
        "post_processor": processor,
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": pieces, "merges": merges, "ignore_merges": whole_words},
    }
