"""Checks that every labelled window of files in SQuAD's layout spells its answer.

python -m tests.layers.squad_spans en.json zh.json
"""

import collections
import json
import sys
from pathlib import Path

import numpy as np

import keras_collators as kc
from tests.tokenizers import hub

MODELS = {"bert-multilingual": "right", "gpt2": "left", "roberta": "right", "xlm-roberta": "left"}
WINDOWS = {"max_length": 384, "stride": 128, "truncation": "only_second"}
WINDOWS |= {"return_overflowing_tokens": True, "return_offsets_mapping": True}


def read(path):
    return [
        {"text": q["question"], "text_pair": p["context"], "answer_text": a["text"]}
        | {"answer_start": a["answer_start"]}
        for article in json.loads(Path(path).read_bytes())["data"]
        for p in article["paragraphs"]
        for q in p["qas"]
        for a in q["answers"][:1]
    ]


def check(model, side, examples):
    tokenizer = hub.ours(
        model, **WINDOWS | ({"pad_token": "<|endoftext|>"} if model == "gpt2" else {})
    )
    batch = kc.QuestionAnsweringCollator(tokenizer, padding_side=side)(tokenizer(examples))
    arrays = {name: value.numpy() for name, value in batch.items()}
    whole = hub.ours(model, add_special_tokens=False, return_offsets_mapping=True)
    whole = whole([example["text_pair"] for example in examples])
    ids, offsets = whole["input_ids"].numpy(), whole["offset_mapping"].numpy()
    counts, answered = collections.Counter(windows=len(arrays["input_ids"])), set()
    for row, sample in enumerate(arrays["overflow_to_sample_mapping"]):
        first, last = arrays["start_positions"][row], arrays["end_positions"][row]
        if not arrays["context_mask"][row, first]:
            continue
        example, spans = examples[sample], arrays["offset_mapping"][row]
        answer = example["answer_text"].strip()
        start = example["text_pair"].index(answer, example["answer_start"])
        touched = (offsets[sample][:, 1] > start) & (offsets[sample][:, 0] < start + len(answer))
        spelled = example["text_pair"][spans[first, 0] : spans[last, 1]]
        counts["labelled"] += 1
        counts["wrong"] += answer not in spelled
        counts["wider"] += answer != spelled.strip()
        labelled = arrays["input_ids"][row, first : last + 1]
        counts["lacks a token"] += not np.array_equal(labelled, ids[sample][touched])
        answered.add(sample)
    return {**counts, "in no window": len(examples) - len(answered)}


if __name__ == "__main__":
    for path in sys.argv[1:]:
        for model, side in MODELS.items():
            print(Path(path).name, model, check(model, side, read(path)), flush=True)
