"""What each id spells, by the decoder that a tokenizer declares."""

import re
from collections.abc import Collection, Sequence

from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.pre_tokenizers import steps as pre_tokenizers

_BYTE_OF = {chr(letter): byte for byte, letter in enumerate(pre_tokenizers.BYTE_LETTERS)}
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CLEANUP = [
    *((" " + end, end) for end in ".?!,"),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" do not", " don't"),
    *((" " + end, end) for end in ("'s", "'ve", "'re")),
]


def spell(
    definition: JsonObject, pieces: Sequence[str], added: Collection[int], first: bool
) -> list[bytes]:
    """The bytes of each piece, as the `first` of a row or as a later one."""
    steps = definition.steps("decoder", "decoders")
    if not steps:
        return [(piece if first else " " + piece).encode() for piece in pieces]
    kinds = [step.kind for step in steps]
    for step in steps:
        if step.kind != "ByteFallback" and kinds not in ([step.kind], ["ByteFallback", step.kind]):
            step.raise_unsupported("in a sequence of decoders")
    spelled = _spell_with(steps[-1], pieces, added, first)
    if kinds[0] == "ByteFallback":
        for index, piece in enumerate(pieces):
            if match := _BYTE_PIECE.fullmatch(piece):
                spelled[index] = bytes.fromhex(match[1])
    return spelled


def _spell_with(
    step: JsonObject, pieces: Sequence[str], added: Collection[int], first: bool
) -> list[bytes]:
    match step.kind:
        case "WordPiece":
            prefix = step.get("prefix", str)
            if not first:
                pieces = [p[len(prefix) :] if p.startswith(prefix) else " " + p for p in pieces]
            for old, new in _CLEANUP if step.get("cleanup", bool) else ():
                pieces = [piece.replace(old, new) for piece in pieces]
            return [piece.encode() for piece in pieces]
        case "Metaspace":
            mark = pre_tokenizers.space_mark(step)
            blank = "" if first and pre_tokenizers.prepend_scheme(step) != "never" else " "
            return [piece.replace(mark, blank).encode() for piece in pieces]
        case "ByteLevel":
            return [
                piece.encode() if index in added else _from_letters(piece)
                for index, piece in enumerate(pieces)
            ]
    return step.raise_unsupported()


def _from_letters(piece: str) -> bytes:
    if _BYTE_OF.keys() >= set(piece):
        return bytes(map(_BYTE_OF.__getitem__, piece))
    return piece.encode()
