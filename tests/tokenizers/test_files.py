"""Folders and hub names, with a tokenizer.json and without."""

import json
import shutil
import unicodedata
from pathlib import Path

import huggingface_hub
import pytest
import sentencepiece

import keras_collators as kc
from tests.tokenizers import hub, parity, samples, small

VOCABULARY = "\n".join(small.PIECES) + "\n"
# Without special tokens and tied pieces, which the sentencepiece library reads in its own way.
PLAIN = [*samples.PROSE, *samples.ODD[:7], *filter(str.islower, small.CORPUS[:80]), "今天 🫠 ﬁne"]


def load(folder, files, **options):
    return kc.Tokenizer.from_pretrained(small.write(folder, files), **options)


def ids(tokenizer, texts):
    return tokenizer(texts)["input_ids"].to_list()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "names", "settings"),
    [
        ("bert-chinese", ["vocab.txt"], {"do_lower_case": False}),
        ("roberta", ["vocab.json", "merges.txt"], {}),
        ("t5", ["spiece.model"], {"tokenizer_class": "T5Tokenizer"}),
        ("albert", ["spiece.model"], {"tokenizer_class": "AlbertTokenizer"}),
        ("xlm-roberta", ["sentencepiece.bpe.model"], {"tokenizer_class": "XLMRobertaTokenizer"}),
    ],
)
def test_the_original_files_give_the_ids_of_the_tokenizer_json(model, names, settings, tmp_path):
    for name in names:
        shutil.copy(huggingface_hub.hf_hub_download(hub.NAMES[model], name), tmp_path)
    ours = load(tmp_path, {"tokenizer_config.json": settings})
    texts = [*samples.PROSE, *samples.ODD[:14], "a <mask> b [MASK] c <extra_id_1> d"]
    if names[0].endswith(".model"):  # `tokenizers` composes marks unlike sentencepiece.
        texts = [text for text in texts if unicodedata.is_normalized("NFC", text)]
    assert parity.differences(ours, hub.peer(model), texts) == {}
    assert ours.spec.vocab_size == hub.peer(model).get_vocab_size()


@pytest.mark.parametrize("options", [{}, {"byte_fallback": True, "vocab_size": 700}])
def test_a_bare_sentencepiece_model(options, tmp_path):
    model = small.sentencepiece_model(**options)
    peer = sentencepiece.SentencePieceProcessor(model_proto=model)
    ours = load(tmp_path, {"my corpus.model": model})
    assert ids(ours, PLAIN) == peer.encode(PLAIN, add_bos=True, add_eos=True)
    if options:
        found = kc.Detokenizer(ours, skip_special_tokens=True)(ours(PLAIN)).numpy()
        assert [text.decode() for text in found] == peer.decode(peer.encode(PLAIN))


def test_deberta_has_its_mask_beyond_the_pieces(tmp_path):
    pieces = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    model = small.sentencepiece_model(
        **{f"{role}_id": index for index, role in enumerate(pieces)},
        **{f"{role}_piece": piece for role, piece in pieces.items()},
    )
    peer = sentencepiece.SentencePieceProcessor(model_proto=model)
    ours = load(tmp_path, {"spm.model": model, "config.json": {"model_type": "deberta-v2"}})
    assert (ours.spec.mask_token_id, ours.spec.vocab_size) == (len(peer), len(peer) + 1)
    assert ids(ours, PLAIN) == peer.encode(PLAIN, add_bos=True, add_eos=True)
    masked = [1, *peer.encode("the"), len(peer), *peer.encode("value"), 2]
    assert ids(ours, ["the [MASK] value"]) == [masked]
    assert kc.Detokenizer(ours)([*masked, 0, -100]) == "[CLS] the value[SEP]"


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + VOCABULARY,
        VOCABULARY.replace("\n", "\r\n"),
        VOCABULARY.replace("\n", "\r"),
        VOCABULARY.replace("\n", " \t\n"),
        VOCABULARY.strip(),
        VOCABULARY + "\n \n",
    ],
    ids=["BOM", "CRLF", "CR", "trailing blanks", "no last newline", "blank lines at the end"],
)
def test_a_vocabulary_as_people_save_it(content, tmp_path):
    ours = load(tmp_path / "my {0} [v2] tökenizer", {"vocab.txt": content})
    assert [ours.id_to_token(index) for index in range(ours.spec.vocab_size)] == small.PIECES


def test_settings_come_from_the_files_unless_given(tmp_path):
    files = {
        "vocab.txt": VOCABULARY,
        "added_tokens.json": {"<new>": 10},
        "special_tokens_map.json": {"pad_token": {"content": "[SEP]"}},
        "tokenizer_config.json": {"do_lower_case": False, "padding_side": "left"},
    }
    ours = load(tmp_path, files)
    assert ids(ours, ["The<new>the"]) == [[2, 1, 10, 8, 3]]
    assert (ours.spec.pad_token_id, ours.spec.padding_side) == (3, "left")
    ours = load(tmp_path, files, pad_token="[PAD]", padding_side="right")
    assert (ours.spec.pad_token_id, ours.spec.padding_side) == (0, "right")


def spiece(**options):
    return small.sentencepiece_model(**options)


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 499723\n"
KERAS_2 = {"class_name": "Tokenizer", "config": {"word_index": '{"the": 1}'}}
ERRORS = {
    "no folder or model hub name with": lambda: {"README.md": ""},
    "vocab.txt is not UTF-8": lambda: {"vocab.txt": VOCABULARY.encode("utf-16")},
    "vocab.txt has a blank line 2": lambda: {"vocab.txt": VOCABULARY.replace("\n", "\n\n")},
    "vocab.txt is empty": lambda: {"vocab.txt": ""},
    "no merge makes 'Ġa'": lambda: {"vocab.json": {"Ġ": 0, "a": 1, "Ġa": 2}, "merges.txt": ""},
    "tokenizer.json is not valid JSON": lambda: {"tokenizer.json": small.definition("bpe")[:-9]},
    "needs `model` of type dict": lambda: {"tokenizer.json": {}},
    "spm.model is damaged": lambda: {"spm.model": spiece()[:2000]},
    "spm.model of type CHAR": lambda: {"spm.model": spiece(model_type="char")},
    "tokenizer.json is a Git LFS pointer": lambda: {"tokenizer.json": POINTER},
    "tokenizer.model is a Git LFS pointer": lambda: {"tokenizer.model": POINTER},
    "saved by Keras 2": lambda: {"tokenizer.json": KERAS_2},
    "looks up whole words": lambda: {"tokenizer.json": json.dumps(json.dumps(KERAS_2))},
    "as in a KerasHub preset": lambda: {"tokenizer.json": {"class_name": "GemmaTokenizer"}},
    "with enable_sampling=True": lambda: {
        "spm.model": spiece(),
        "tokenizer_config.json": {"sp_model_kwargs": {"enable_sampling": True}},
    },
    "lacks the byte 9": lambda: {"a.tiktoken": b"\n".join(small.tiktoken_file().splitlines()[:9])},
    "needs a tokenizer_class": lambda: {"sentencepiece.bpe.model": spiece()},
    "layout of xlnet": lambda: {"spiece.model": spiece(), "config.json": {"model_type": "xlnet"}},
    "layout of BertJapaneseTokenizer": lambda: {
        "vocab.txt": VOCABULARY,
        "tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"},
    },
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load(tmp_path, ERRORS[message]())


def test_paths_that_are_no_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        kc.Tokenizer.from_pretrained(str(tmp_path / "missing"))
    with pytest.raises(ValueError, match="Give the folder that holds it"):
        kc.Tokenizer.from_pretrained(Path(__file__))


def test_one_file_of_a_folder_and_a_subfolder(tmp_path):
    models = {"a.model": spiece(), "tokenizer.model.v3": spiece(vocab_size=300)}
    small.write(tmp_path / "inner", models)
    with pytest.raises(ValueError, match="holds the models .* Give the path of one"):
        kc.Tokenizer.from_pretrained(tmp_path, subfolder="inner")
    assert (
        kc.Tokenizer.from_pretrained(tmp_path / "inner/tokenizer.model.v3").spec.vocab_size == 300
    )
