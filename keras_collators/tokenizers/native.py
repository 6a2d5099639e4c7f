"""gigatoken's ids for `prepare`, where it is installed and its ids are known to equal ours."""

import functools
import importlib.util
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.models.bpe import BytePairs
from keras_collators.tokenizers.patterns import char_sets

if TYPE_CHECKING:
    from keras_collators.tokenizers.tokenizer import Tokenizer

_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# GPT-2's steps, and Llama 3's in the two spellings that have been compared on every character.
_COMPARED = [
    [("ByteLevel", False, True)],
    [("Split", _LLAMA_3, "Isolated", False), ("ByteLevel", False, False)],
    [("Split", _LLAMA_3, "Removed", True), ("ByteLevel", False, False)],
]
_PROBE = "It's 12345 O'CLOCK:\r\n\n  naïve 中文 🙂\t tokenization, unbelievably  "
_SAMPLE_BYTES = 2000


class NativeEncoder:
    def __init__(self, layer: "Tokenizer", peer: Any) -> None:
        self._layer, self._peer, self._lock = layer, peer, threading.Lock()
        splits = layer.split_special_tokens
        self._as_text = [token.id for token in layer.pipeline.added if token.special and splits]

    @classmethod
    def of(cls, layer: "Tokenizer", sample: bytes) -> "NativeEncoder | None":
        """None unless the layer gives bare ids, of a known family, which agree on a sample."""
        pipeline = layer.pipeline
        is_plain = not any(t.lstrip or t.rstrip or t.single_word for t in pipeline.added)
        is_known = (
            isinstance(pipeline.model, BytePairs) and _steps(*pipeline.splitting) in _COMPARED
        )
        if not (is_plain and is_known and importlib.util.find_spec("gigatoken")):
            return None
        import gigatoken

        try:
            peer = gigatoken.Tokenizer.from_json(layer.get_config()["definition"])
        except (RuntimeError, ValueError):  # It refuses a vocabulary that lacks some byte.
            return None
        text = _PROBE + sample[:_SAMPLE_BYTES].decode(errors="ignore")
        found = cls(layer, peer)
        agrees = found._bare([text.encode()])[0].tolist() == layer.encode(text).numpy().tolist()
        return found if agrees else None

    def __call__(
        self, texts: Sequence[bytes], leading: Sequence[int], trailing: Sequence[int | None]
    ) -> tf.RaggedTensor:
        """Each text's ids between these others."""
        ids, bounds = self._bare(texts)
        ends = np.column_stack(
            [bounds[:-1]] * len(leading) + [bounds[1:]] * len(trailing) or [bounds[:0]]
        )
        ids = np.insert(
            ids, ends.ravel(), np.tile(np.array([*leading, *trailing], np.int32), len(texts))
        )
        bounds = bounds + np.arange(len(bounds)) * (len(leading) + len(trailing))
        return tf.RaggedTensor.from_row_splits(ids, bounds, validate=False)

    def _bare(self, texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            layout = self._peer.encode_batch(list(texts)).layout
        ids, bounds = np.asarray(layout.content.data).view(np.int32), np.asarray(layout.offsets)
        doubtful = set(
            bounds.searchsorted(np.flatnonzero(np.isin(ids, self._as_text)), "right") - 1
        )
        if _has_new_character(b"".join(texts)):
            doubtful |= {at for at, text in enumerate(texts) if _has_new_character(text)}
        if not doubtful:
            return ids, bounds
        rows = np.split(ids, bounds[1:-1])
        for at in doubtful:
            rows[at] = self._layer.encode(tf.constant(texts[at])).numpy()
        return np.concatenate(rows), np.cumsum([0, *map(len, rows)])


def _steps(normalizer: Any, splitter: Any) -> list[tuple[Any, ...]] | None:
    if normalizer or not splitter:
        return None
    return [
        (step["type"], step.get("add_prefix_space", True), step.get("use_regex", True))
        if step["type"] == "ByteLevel"
        else (
            step["type"],
            step.get("pattern", {}).get("Regex"),
            step.get("behavior"),
            step.get("invert"),
        )
        for step in splitter.get("pretokenizers", [splitter])
    ]


def _has_new_character(text: bytes) -> bool:
    """gigatoken knows a later Unicode than `tokenizers`, and splits around its new letters."""
    if text.isascii():
        return False
    data = np.frombuffer(text, np.uint8)
    codes = np.frombuffer(data[data > 127].tobytes().decode().encode("utf-32-le"), np.uint32)
    return not _assigned()[codes].all()


@functools.cache
def _assigned() -> np.ndarray:
    known = char_sets.known("l", "m", "n", "p", "s", "z", "cc", "cf")
    return char_sets.contains(known, np.arange(char_sets.EDGE))
