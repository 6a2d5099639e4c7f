"""Small tokenizers of each family, trained on the spot by their own libraries."""

import base64
import functools
import io
import json
from pydoc_data.topics import topics

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import keras_collators as kc
from tests.tokenizers import samples

FAMILIES = ["wordpiece", "bpe", "unigram"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PIECES = [*SPECIAL, "play", "##ing", "!", "the", "ball"]
PATTERN = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CORPUS = [line for line in topics["types"].splitlines() if line.strip()][:300] + samples.PROSE * 5


@functools.cache
def _trained(family):
    options = {"vocab_size": 400, "special_tokens": SPECIAL, "show_progress": False}
    if family == "wordpiece":
        peer = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        peer.normalizer = normalizers.BertNormalizer()
        peer.pre_tokenizer, peer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**options)
    elif family == "bpe":
        peer = tokenizers.Tokenizer(models.BPE())
        peer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        peer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    else:
        peer = tokenizers.Tokenizer(models.Unigram())
        peer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace("``", '"')])
        peer.pre_tokenizer, peer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="[UNK]", **options)
    peer.train_from_iterator(CORPUS, trainer)
    peer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", 2), ("[SEP]", 3)],
    )
    return peer.to_str()


def definition(family, **changes):
    """The text of its tokenizer.json, with some fields replaced."""
    return json.dumps(json.loads(_trained(family)) | changes)


@functools.cache
def ours(family):
    return kc.Tokenizer(definition(family))


def peer(family, **changes):
    return tokenizers.Tokenizer.from_str(definition(family, **changes))


@functools.cache
def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        **{"vocab_size": 500, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        | options,
    )
    return model.getvalue()


@functools.cache
def ranked_pieces():
    """The bytes, then what the BPE's merges make, then a piece that no merge can reach."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    byte_of = {spell(chr(byte))[0][0]: byte for byte in range(128)}
    made = map("".join, json.loads(_trained("bpe"))["model"]["merges"])
    merged = [bytes(map(byte_of.get, piece)) for piece in made if set(piece) <= byte_of.keys()]
    return [*(bytes([byte]) for byte in range(256)), *merged, b" ferry"]


def tiktoken_file():
    return b"".join(b"%s %d\n" % (base64.b64encode(p), i) for i, p in enumerate(ranked_pieces()))


def tekken_file():
    config = {"pattern": PATTERN, "default_vocab_size": 380, "default_num_special_tokens": 30}
    pieces = (base64.b64encode(piece).decode() for piece in ranked_pieces())
    return {
        "config": config,
        "vocab": [{"rank": i, "token_bytes": p} for i, p in enumerate(pieces)],
    }


def write(folder, files):
    """Writes bytes and text as they are, and anything else as JSON."""
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
