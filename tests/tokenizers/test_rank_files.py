"""tiktoken and Tekken files, against the rule that defines them."""

import base64

import pytest
import regex

import keras_collators as kc
from tests.tokenizers import samples, small

TEXTS = samples.TEXTS + small.CORPUS[:40]


def encode(text, pieces):
    """Joins the neighbours that make the piece of lowest rank, leftmost first, until none do."""
    ranks, ids = {piece: rank for rank, piece in enumerate(pieces)}, []
    for word in map(str.encode, regex.findall(small.PATTERN, text)):
        parts = [word] if word in ranks else [bytes([byte]) for byte in word]
        while joins := [
            (ranks[parts[i] + parts[i + 1]], i)
            for i in range(len(parts) - 1)
            if parts[i] + parts[i + 1] in ranks
        ]:
            _, i = min(joins)
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
        ids += [ranks[part] for part in parts]
    return ids


def test_tiktoken(tmp_path):
    pieces = small.ranked_pieces()
    settings = {"added_tokens_decoder": {"999": {"content": "<|end|>", "special": True}}}
    content = b"\xef\xbb\xbf" + small.tiktoken_file().replace(b"\n", b"\r\n\r\n")
    small.write(tmp_path, {"tokenizer.model": content, "tokenizer_config.json": settings})
    ours = kc.Tokenizer.from_pretrained(tmp_path, pattern=small.PATTERN)
    assert ours(TEXTS)["input_ids"].to_list() == [encode(text, pieces) for text in TEXTS]
    assert ours("a<|end|>")["input_ids"].numpy().tolist() == [ord("a"), 999]
    with pytest.raises(ValueError, match="Pass its model's regular expression as `pattern`"):
        kc.Tokenizer.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="in its pattern"):
        kc.Tokenizer.from_pretrained(tmp_path, pattern=r"\p{N}{1,3}+|.")


def test_a_file_of_long_pieces_is_refused_before_they_are_cut(tmp_path):
    lines = (b"%s %d\n" % (base64.b64encode(b"%01000d" % i), i) for i in range(1000, 1200))
    small.write(tmp_path, {"a.tiktoken": small.tiktoken_file() + b"".join(lines)})
    with pytest.raises(ValueError, match="squared lengths sum to over"):
        kc.Tokenizer.from_pretrained(tmp_path, pattern=small.PATTERN)


def test_tekken(tmp_path):
    small.write(tmp_path, {"tekken.json": small.tekken_file()})
    ours = kc.Tokenizer.from_pretrained(tmp_path, split_special_tokens=True)
    used = small.ranked_pieces()[:350]
    expected = [[1, *(30 + index for index in encode(text, used))] for text in TEXTS]
    assert ours(TEXTS)["input_ids"].to_list() == expected
    spec = ours.spec
    assert (spec.vocab_size, spec.pad_token_id, spec.eos_token_id) == (380, 11, 2)
    assert spec.special_token_ids == tuple(range(30))
