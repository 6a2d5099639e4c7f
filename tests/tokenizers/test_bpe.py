"""BPE with merges in any order, against `tokenizers`, on alphabets so small that pairs collide."""

import itertools
import json
import os
import random

import numpy as np
import pytest
import tokenizers

import keras_collators as kc
from keras_collators.tokenizers.loading import definitions, merge_pairs
from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.models import merge_rules
from tests.tokenizers import parity
from tests.tokenizers.layouts import kind

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))


def random_rules(rng, letters):
    pieces, merges = list(letters), []
    for _ in range(rng.choice([6, 20, 60])):
        pair = rng.choices(pieces, k=2)
        if len("".join(pair)) <= 8 and pair not in merges:
            merges.append(pair)
            pieces = list(dict.fromkeys([*pieces, "".join(pair)]))
    order = rng.choice(["as made", "reversed", "shuffled", "a few swapped", "every way"])
    if order == "every way":
        cuts = ([p[:n], p[n:]] for p in rng.sample(pieces, len(pieces)) for n in range(1, len(p)))
        merges = [pair for pair in cuts if set(pair) <= set(pieces)]
    if order == "reversed":
        merges.reverse()
    for _ in range({"shuffled": 100, "a few swapped": 3}.get(order, 0)):
        i, j = rng.randrange(len(merges)), rng.randrange(len(merges))
        merges[i], merges[j] = merges[j], merges[i]
    return pieces, merges


def assert_same(texts, pieces, merges, **options):
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    definition = json.dumps({"model": kind("BPE", vocab=vocabulary, merges=merges, **options)})
    ours = kc.Tokenizer(definition, return_offsets_mapping=True)
    assert parity.differences(ours, tokenizers.Tokenizer.from_str(definition), texts) == {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(ROUNDS // 40))
def test_merges_in_any_order(seed, traced):
    """Thirty rule sets, each on letters of its own, share one model and so one trace."""
    rng, all_pieces, all_merges, texts = random.Random(seed), [], [], []
    for number in range(30):
        letters = [chr(0x100 + 4 * number + i) for i in range(rng.randint(1, 4))]
        pieces, merges = random_rules(rng, letters)
        all_pieces, all_merges = all_pieces + pieces, all_merges + merges
        for _ in range(15):
            units = ("".join(rng.choices(pieces, k=rng.randint(1, 2))) for _ in range(8))
            texts.append("".join(unit * rng.choice([1, 1, 1, 2, 5, 11]) for unit in units))
        texts += [letters[0] * rng.randrange(300) for _ in range(5)]
    assert_same(texts, all_pieces, all_merges)


@pytest.mark.parametrize(
    ("options", "stand_in"),
    [
        ({"fuse_unk": True}, None),
        ({"ignore_merges": True}, None),
        ({"fuse_unk": True}, "<unk>"),
        ({"byte_fallback": True}, "<0xA9>"),
    ],
)
def test_unknown_letters(options, stand_in):
    """A merge may use the piece that stands in for a letter."""
    pieces, merges = ["a", " ", "b", " a", " ab", "ba", "<unk>"], [[" ", "a"], [" a", "b"]]
    pieces += [f"<0x{byte:02X}>" for byte in range(256) if byte != ord("a")]
    if stand_in:
        pieces, merges = [*pieces, stand_in + "a"], [[stand_in, "a"], *merges]
    rng = random.Random(0)
    units = [*"aab  xé今🫠", "<unk>", "ba"]
    texts = ["".join(rng.choices(units, k=rng.randrange(7))) for _ in range(500)]
    assert_same(texts, pieces, merges, unk_token="<unk>", **options)


def merged_by_definition(text, ranks):
    """The pieces of a text, and the ranks of the rules that made them."""
    pieces, used = list(text), []
    while due := [(ranks[p], at) for at, p in enumerate(itertools.pairwise(pieces)) if p in ranks]:
        rank, at = min(due)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        used.append(rank)
    return pieces, used


def test_derivations_equal_merging_each_piece():
    for seed in range(5 * ROUNDS):
        rng = random.Random(seed)
        pieces, merges = random_rules(rng, "abcd"[: rng.randint(1, 4)])
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        rules = merge_rules.read(JsonObject("model", {"merges": merges}), vocabulary)
        found = merge_rules.Derivations(rules, np.array(list(map(len, pieces))))
        ranks = {tuple(pair): rank for rank, pair in enumerate(merges)}
        parts, used = zip(*(merged_by_definition(piece, ranks) for piece in pieces), strict=True)
        assert found.whole.tolist() == [len(own) == 1 for own in parts], seed
        assert set(np.flatnonzero(found.useful)) == set().union(*used), seed


def test_rules_beyond_the_limit_of_study_still_apply(monkeypatch):
    monkeypatch.setattr(merge_rules, "_MAX_STEPS", 0)
    pieces, merges = [*"abc", "ab", "bc", "abc"], ["b c", "a b", "ab c", "a bc"]
    assert_same(["abc", "cabcab"], pieces, merges)


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_words_that_differ_only_in_their_high_bits(ignore_merges):
    letters = ["a", "\0", "\1", "\U00010061", "\U00020061"]
    pieces = [*letters, "aa", "a\1", "a\U00010061", "\U00020061a"]
    texts = [*letters, *map("".join, itertools.product(letters, repeat=2))]
    assert_same(texts, pieces, [["a", "a"], ["a", "\U00010061"]], ignore_merges=ignore_merges)


@pytest.mark.parametrize("piece", ["b", '"', "\\", '",\n', "]", "é", " ", "b c"])
def test_pairs_are_joined_before_parsing_as_they_are_after(piece):
    merges = [("a", piece), (piece, "a"), (piece, piece)]
    pieces = ["a", piece, *map("".join, merges), *map(str, range(600))]
    model = tokenizers.models.BPE({own: index for index, own in enumerate(pieces)}, merges)
    content = tokenizers.Tokenizer(model).to_str(pretty=True).encode()
    parsed, joined = json.loads(content), json.loads(merge_pairs.join(content))
    assert (joined == parsed) == (" " in piece)
    assert json.loads(definitions.to_text(parsed)) == joined
