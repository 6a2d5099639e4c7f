"""Our tokenizers beside the others that can read the same file, on the same lines."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download

import keras_collators as kc
from benchmarks import tokenizer_peers as peers
from benchmarks.harness import Case, Options, Run
from benchmarks.tokenizer_peers import Batches
from keras_collators.tokenizers.models.bpe import BytePairs
from keras_collators.tokenizers.models.unigram import Unigram

# A short text is repeated, so that a parallel map's head start counts for little.
PASS_TOKENS = 2_000_000


@dataclasses.dataclass(frozen=True)
class Model:
    """`source` is a hub name or a folder. `at_least` has the targets."""

    title: str
    source: str
    at_least: dict[str, float] = dataclasses.field(default_factory=dict)


_CURRENT = {"encode_batch_fast": 2.0, "sentencepiece": 1.5}
GPT2 = Model("GPT-2", "openai-community/gpt2", {"tiktoken": 2.0, "KerasHub": 8.0})
MODELS = [
    Model("BERT", "google-bert/bert-base-uncased"),
    Model("T5", "google-t5/t5-small"),
    GPT2,
    Model("Llama 3 (SmolLM3)", "HuggingFaceTB/SmolLM3-3B", _CURRENT | {"tiktoken": 2.0}),
    Model("Granite", "ibm-granite/granite-4.0-350m", _CURRENT),
    Model("Whisper", "openai/whisper-tiny", _CURRENT),
]
GRID_MODELS = [
    Model("multilingual BERT", "google-bert/bert-base-multilingual-cased"),
    Model("SmolLM2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    Model("XLM-R", "FacebookAI/xlm-roberta-base"),
    Model("ALBERT", "albert/albert-base-v2"),
]


def cases(options: Options) -> Iterator[Case]:
    lines = options.lines()
    prose = " ".join(lines)
    texts = {"One word": "".join(filter(str.isalpha, prose)), "One line": prose}
    folders = [Model(folder.name, str(folder), _CURRENT) for folder in options.tokenizer_folders]
    for model in MODELS + folders + (GRID_MODELS if options.grid else []):
        if not any(options.wants(f"{kind}: {model.title}") for kind in ("Tokenizer", *texts)):
            continue
        contest = _Contest(model)
        if options.wants(f"Tokenizer: {model.title}"):
            for size in (512, 64, 8) if options.grid else (512, 64):
                yield contest.throughput(lines, size)
        # Time is linear if a character costs the same in a line ten times as long.
        for kind, text in texts.items():
            usual = [10**4] if model is GPT2 and kind == "One word" else []
            for size in [10**4, 10**5, 10**6] if options.grid else usual:
                if options.wants(f"{kind}: {model.title}"):
                    yield contest.long_lines(kind, text, size)


class _Contest:
    """The reference is `sentencepiece` for a folder with only a model, and else `tokenizers`."""

    def __init__(self, model: Model) -> None:
        self._model, folder = model, Path(model.source)
        self._ours = kc.Tokenizer.from_pretrained(model.source, add_special_tokens=False)
        self._path = folder / "tokenizer.json"
        if not folder.is_dir():
            self._path = Path(hf_hub_download(model.source, "tokenizer.json"))
        if self._path.exists():
            self._reference = tokenizers.Tokenizer.from_file(str(self._path))
        else:
            self._path = folder / "tokenizer.model"
            self._reference = sentencepiece.SentencePieceProcessor(str(self._path))

    def throughput(self, lines: list[str], size: int) -> Case:
        ids = self._expected(lines)
        batches = Batches(lines, size, ids, sum(map(len, ids)))
        batches.check("ours", self._ours(lines)["input_ids"].to_list())
        ours = batches.mapped(self._ours, math.ceil(PASS_TOKENS / batches.units))
        others = self._peers(batches)
        if self._model is GPT2:
            others |= peers.keras_hub(self._reference, batches)
        name, targets = f"Tokenizer: {self._model.title}", self._model.at_least
        return Case(name, f"{size} lines", "token", ours, others, at_least=targets)

    def long_lines(self, kind: str, text: str, size: int) -> Case:
        """An eager call for each stretch of `size` characters."""
        total = max(size, 10**5)
        text *= total // len(text) + 1
        lines = [text[start : start + size] for start in range(0, total, size)]
        batches = Batches(lines, 1, self._expected(lines), total)
        found = self._ours(lines)["input_ids"].to_list()
        if kind == "One word" and isinstance(self._ours.pipeline.model, Unigram):
            self._check_spelling(found[0], batches.ids[0])
        else:
            batches.check("ours", found)
        name, setting = f"{kind}: {self._model.title}", f"{size:,} characters"
        ours, targets = batches.looped(self._ours), {"encode_batch_fast": 0.5}
        return Case(name, setting, "character", ours, self._peers(batches), at_least=targets)

    def _expected(self, lines: list[str]) -> list[list[int]]:
        if self._path.suffix == ".model":
            return self._reference.encode(lines)
        return [row.ids for row in self._reference.encode_batch(lines, add_special_tokens=False)]

    def _peers(self, batches: Batches) -> dict[str, Run]:
        reference = peers.sentence_piece if self._path.suffix == ".model" else peers.hugging_face
        found = reference(self._reference, batches)
        if "tiktoken" in self._model.at_least:
            found |= peers.tik_token(self._reference, batches)
        if isinstance(self._ours.pipeline.model, BytePairs):
            found |= peers.giga_token(self._path, batches)
        return found

    def _check_spelling(self, found: list[int], expected: list[int]) -> None:
        """A unigram model may cut a huge word elsewhere, where two splits score almost the same."""
        decode = self._reference.decode
        if decode(found) != decode(expected) or abs(len(found) / len(expected) - 1) > 0.01:
            raise AssertionError("Our pieces spell another word than those of tokenizers.")
