"""Every tokenizer and preprocessor that KerasHub exports: its spec, and `from_keras_hub`."""

import functools
import inspect
import json

import keras_hub
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

import keras_collators as kc
from tests.tokenizers import hub, parity, samples, small

TAGS = """<pad> <mask> <bos> <eos> <cls> [PAD] [CLS] [SEP] [MASK] <img> <image> <start_of_image>
<end_of_image> <image_soft_token> <audio_soft_token> <start_of_audio> <end_of_audio> <think>
<start_of_turn> <end_of_turn> [multimodal] <|image> <|image|> <image|> <|video|> <|endoftext|>
<|startoftext|> <|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|>
<|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|> </think>"""
WHISPER = ["endoftext", "startoftranscript", "translate", "transcribe", "notimestamps", "nospeech"]
# The pad, BOS and EOS of each model, as its own files name them.
ROLES = {
    "[PAD] [CLS] [SEP]": "Bert DebertaV3 DistilBert Electra RoformerV2 WordPiece",
    "<pad> [CLS] [SEP]": "Albert FNet",
    "<pad> <cls> <eos>": "ESM",
    "<pad> <s> </s>": "Bart Bloom Roberta XLMRoberta MetaCLIP2",
    "<pad> </s> </s>": "OPT",
    "<pad> </s> Ċ": "BLIP2OPT",
    "<pad> - </s>": "T5 BLIP2FlanT5",
    "<pad> <bos> <eos>": "Gemma Gemma3 Gemma3n Gemma4 PaliGemma T5Gemma T5Gemma2",
    "</s> <s> </s>": "Llama Mistral Mixtral Moonshine MistralTekken SigLIP",
    "- <s> </s>": "SentencePiece VideoPrism BytePair",
    "<|endoftext|> <s> <|endoftext|>": "Phi3",
    "<|endoftext|> <|endoftext|> <|endoftext|>": "GPT2 GPTNeoX Falcon",
    "<|endoftext|> - <|endoftext|>": "Qwen QwenMoe GptOss",
    "<|endoftext|> - <|im_end|>": "Qwen3 Qwen3Moe Qwen3_5 Qwen3_5Moe",
    "<|endoftext|> <|startoftext|> <|endoftext|>": "CLIP SAM3",
    "<|endoftext|> <|startoftranscript|> <|endoftext|>": "Whisper",
    "<|end_of_text|> <|begin_of_text|> <|end_of_text|>": "Llama3 SmolLM3",
    "[P] [B] [E]": "PARSeq",
}
EXPECTED = {name: roles.split() for roles, names in ROLES.items() for name in names.split()}
UNSUPPORTED = ["CLIP", "SAM3", "PARSeq"]
TEXTS = ["The value of an object", "a 12"]


def exported(module, base):
    found = (kind for kind in vars(module).values() if inspect.isclass(kind))
    return {kind.__name__: kind for kind in found if issubclass(kind, base) and kind is not base}


CLASSES = exported(keras_hub.tokenizers, keras_hub.tokenizers.Tokenizer)
CLASSES |= exported(keras_hub.models, keras_hub.tokenizers.Tokenizer)


@functools.cache
def theirs(name):
    """Each vocabulary starts with an ordinary piece or <unk>, and has no needless pad token."""
    kind = CLASSES[f"{name}Tokenizer"]
    pads = [pad for pad in ("<pad>", "[PAD]") if pad != EXPECTED[name][0]]
    tags = [tag for tag in TAGS.split() if tag not in pads]
    if name not in ("Albert", "FNet") and "[CLS]" not in EXPECTED[name]:
        tags = [tag for tag in tags if tag not in ("[CLS]", "[SEP]", "[MASK]")]
    if issubclass(kind, keras_hub.tokenizers.SentencePieceTokenizer):
        tags = [] if name in ("XLMRoberta", "MetaCLIP2") else tags
        rules = {"model_type": "bpe", "normalization_rule_name": "identity"}
        return kind(small.sentencepiece_model(control_symbols=",".join(tags), **rules))
    if issubclass(kind, keras_hub.tokenizers.WordPieceTokenizer):
        return kind(["a", "The", "val", "##ue", "[UNK]", "<unk>", *tags])
    if not issubclass(kind, keras_hub.tokenizers.BytePairTokenizer):
        return kind()
    model = json.loads(small.definition("bpe"))["model"]
    pieces = [piece for piece in model["vocab"] if piece not in small.SPECIAL]
    vocabulary = {piece: i for i, piece in enumerate([*pieces, "<s>", "</s>", *tags])}
    options = {"split_pattern": small.PATTERN} if name == "MistralTekken" else {}
    if name == "Whisper":
        special = {f"<|{token}|>": 500 + index for index, token in enumerate(WHISPER)}
        options = {"special_tokens": special, "language_tokens": {"<|de|>": 499}}
    return kind(vocabulary, list(map(" ".join, model["merges"])), **options)


def test_no_tokenizer_is_left_out():
    names = {name.removesuffix("Tokenizer") for name in CLASSES}
    assert names - EXPECTED.keys() == {"Byte", "UnicodeCodepoint", "RWKV"}


@pytest.mark.parametrize("name", EXPECTED)
def test_specs(name):
    tokenizer = theirs(name)
    spec = kc.TokenizerSpec.from_tokenizer(tokenizer)
    expected = [None if token == "-" else tokenizer.token_to_id(token) for token in EXPECTED[name]]
    assert [spec.pad_token_id, spec.bos_token_id, spec.eos_token_id] == expected
    if name in UNSUPPORTED:
        with pytest.raises(ValueError, match=f"does not support the KerasHub tokenizer {name}"):
            kc.Tokenizer.from_keras_hub(tokenizer)
    else:
        ours = kc.Tokenizer.from_keras_hub(tokenizer).spec
        assert [ours.pad_token_id, ours.bos_token_id, ours.eos_token_id] == expected


def test_the_ids_that_keras_hub_does_not_name():
    def spec(name):
        return kc.TokenizerSpec.from_tokenizer(theirs(name))

    assert spec("Bart").mask_token_id == theirs("Bart").token_to_id("<mask>")
    assert set(range(499, 506)) < set(spec("Whisper").special_token_ids)
    size = theirs("T5").vocabulary_size()
    assert spec("T5").sentinel_token_ids == tuple(range(size + 99, size - 1, -1))
    assert theirs("Qwen3").token_to_id("<|im_start|>") in spec("Qwen3").special_token_ids


def test_a_merged_piece_that_looks_special_is_text():
    pieces = {piece: i for i, piece in enumerate(["!", "<", "unk>", "<unk>", "<|endoftext|>"])}
    spec = kc.TokenizerSpec.from_tokenizer(keras_hub.models.QwenTokenizer(pieces, ["< unk>"]))
    assert spec.special_token_ids == (4,)


def test_tokenizers_without_pieces():
    read = kc.TokenizerSpec.from_tokenizer
    assert read(keras_hub.tokenizers.ByteTokenizer()) == kc.TokenizerSpec(256, 0)
    assert read(keras_hub.tokenizers.UnicodeCodepointTokenizer()) == kc.TokenizerSpec(0x110000, 0)
    rwkv = keras_hub.tokenizers.RWKVTokenizer(["1 'a' 1", "2 '\\n\\n' 2", "3 b'\\xff' 1"])
    assert read(rwkv) == kc.TokenizerSpec(4, pad_token_id=0, eos_token_id=2)


def test_every_preprocessor_gives_the_spec_of_its_tokenizer():
    count = 0
    for kind in exported(keras_hub.models, keras_hub.models.Preprocessor).values():
        name = getattr(kind.tokenizer_cls, "__name__", "").removesuffix("Tokenizer")
        if name in EXPECTED:
            required = inspect.signature(kind).parameters.values()
            required = [p.name for p in required if p.default is p.empty and p.kind < 2]
            preprocessor = kind(**dict.fromkeys(required) | {"tokenizer": theirs(name)})
            expected = kc.TokenizerSpec.from_tokenizer(theirs(name))
            assert kc.TokenizerSpec.from_tokenizer(preprocessor) == expected
            count += 1
    assert count > 50
    with pytest.raises(TypeError, match="not NoneType in a ResNetImageClassifierPreprocessor"):
        kc.PaddingCollator(keras_hub.models.ResNetImageClassifierPreprocessor())


def test_padding_that_looks_like_a_token_is_refused():
    gpt2 = theirs("GPT2")
    padded = keras_hub.models.GPT2Tokenizer(gpt2.vocabulary, gpt2.merges, sequence_length=5)
    with pytest.raises(ValueError, match="sequence_length=5, so it pads with the id 0"):
        kc.CausalLMCollator(padded)
    assert kc.Tokenizer.from_keras_hub(padded).max_length == 5
    bert = keras_hub.models.BertTokenizer(small.PIECES, sequence_length=3)
    assert kc.CausalLMCollator(bert)(bert(["ball"]))["attention_mask"].numpy().sum() == 1


@pytest.mark.parametrize(
    ("name", "leading", "trailing"),
    [("Bert", 1, 1), ("Gemma", 1, 0), ("T5", 0, 1), ("XLMRoberta", 1, 1), ("Qwen3", 0, 0)],
)
def test_plain_text_gets_keras_hub_s_ids_inside_the_model_s_template(name, leading, trailing):
    ours = kc.Tokenizer.from_keras_hub(theirs(name))
    before, after = [ours.spec.bos_token_id] * leading, [ours.spec.eos_token_id] * trailing
    expected = [[*before, *map(int, row), *after] for row in theirs(name)(TEXTS)]
    assert ours(TEXTS)["input_ids"].to_list() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "repository", "options"),
    [
        ("Roberta", hub.NAMES["roberta"], {}),
        (
            "Llama3",
            hub.NAMES["smollm2"],
            {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "misc_special_tokens": set()},
        ),
    ],
)
def test_a_published_vocabulary_gets_the_ids_of_its_tokenizer_json(name, repository, options):
    peer = tokenizers.Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    merges = list(map(" ".join, json.loads(peer.to_str())["model"]["merges"]))
    ours = kc.Tokenizer.from_keras_hub(
        CLASSES[f"{name}Tokenizer"](peer.get_vocab(), merges, **options)
    )
    assert parity.differences(ours, peer, samples.TEXTS) == {}
