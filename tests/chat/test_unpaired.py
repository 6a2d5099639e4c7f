"""From judged conversations to KTO's rows."""

import re

import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.chat import parity
from tests.chat.samples import chat, each
from tests.tokenizers import hub

PROMPTS = [chat("Why?"), chat("Be brief.", "2+2?\n", roles="su"), chat("a", "b", "c"), chat("")]
REPLIES = [
    {"role": "assistant", "content": "\n\nSo it is."},
    {"role": "assistant", "content": "4"},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes"},
    {"role": "assistant", "content": " No"},
]


NO_TAGS = each("### {{ m.role }}:\n{{ m.content }}{{ eos_token * (m.role == 'assistant') }}\n\n")


def layer_of(name):
    template = NO_TAGS if name == "no tags" else parity.templates().get(name)
    return kc.ChatTokenizer(hub.ours("smollm2"), chat_template=template)


def judged(prompts, replies):
    pairs = enumerate(zip(prompts, replies, strict=True))
    return [{"messages": [*prompt, reply], "label": at % 2 == 0} for at, (prompt, reply) in pairs]


def with_targets(features):
    rows = zip(features["input_ids"].numpy(), features["completion_mask"].numpy(), strict=True)
    return [(ids.tolist(), ids[mask > 0].tolist()) for ids, mask in rows]


def conversations(batch):
    """Each row's own answer after its prompt, and then each mismatched one."""
    ids, labels, real = (np.asarray(batch[k]) for k in ("input_ids", "labels", "attention_mask"))
    sides = [real > 0]
    if "branch_ids" in batch:
        sides = [(real > 0) & np.isin(batch["branch_ids"], [0, branch]) for branch in (1, 2)]
    return [
        (ids[row, cells].tolist(), labels[row, cells & (labels[row] >= 0)].tolist())
        for side in sides
        for row, cells in enumerate(side)
    ]


def check(layer, route, share_prompt, prompts=PROMPTS, replies=REPLIES):
    collator = kc.UnpairedPreferenceCollator(layer.tokenizer, share_prompt=share_prompt)
    rows = judged(prompts, replies)
    swapped = judged(prompts, replies[-1:] + replies[:-1])
    batch = collator(route(rows))
    assert "header_length" not in batch
    assert conversations(batch) == with_targets(layer.render(rows + swapped))


@pytest.mark.parametrize("share_prompt", [False, True])
@pytest.mark.parametrize("name", ["its own", "qwen3", "no tags"])
def test_a_mismatched_row_is_the_conversation_with_the_other_reply(name, share_prompt):
    layer = layer_of(name)
    for route in (layer, layer.render):
        check(layer, route, share_prompt)


def test_reasoning_in_a_channel_of_its_own():
    layer = layer_of("gptoss")
    check(layer, layer.render, True, PROMPTS[:2], [REPLIES[1], REPLIES[1] | {"thinking": "Hm."}])


def test_a_prompt_that_ends_with_a_tools_result():
    layer = layer_of("qwen3")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    after_tool = [*chat("2+2?"), call, *chat("4", roles="t")]
    check(layer, layer.render, True, [after_tool, PROMPTS[0]], REPLIES[1:3])


def test_from_a_store_and_compiled(tmp_path):
    layer = layer_of("its own")

    def stored(rows):
        return next(iter(kc.data.prepare(rows, layer, folder=tmp_path / "store").examples(4)))

    check(layer, stored, True)
    features = layer(judged(PROMPTS, REPLIES))
    collator = kc.UnpairedPreferenceCollator(layer.tokenizer, padding="max_length", max_length=64)
    batch = tf.function(collator, jit_compile=True)(features)
    assert conversations(batch) == conversations(collator(features))
    report = kc.describe([batch], layer.tokenizer, "unpaired_preference", source=[features])
    assert report.targets_in == report.targets_out
    assert not report.flags


def test_a_label_that_the_mask_was_not_made_for_judges_one_reply_only():
    rows = [{"messages": chat("a", "Earlier", "b", "Last"), "stars": stars} for stars in (1, 5)]
    tokenizer, collator = hub.ours("smollm2"), kc.UnpairedPreferenceCollator(hub.ours("smollm2"))

    def collated(**options):
        features = kc.ChatTokenizer(tokenizer, keep_columns=["stars"], **options)(rows)
        return collator(features | {"label": features["stars"] > 3})

    with pytest.raises(ValueError, match='example 0 covers several replies.*train_on="last"'):
        collated()
    scored = {parity.decode(targets) for _, targets in conversations(collated(train_on="last"))}
    assert scored == {"Last<|im_end|>"}


def test_a_judged_answer_may_hold_a_tools_result():
    layer = layer_of("qwen3")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    answer = [call, *chat("4", "It is 4.", roles="ta")]
    features = layer.render([{"prompt": "2+2?", "completion": answer, "label": True}])
    batch = kc.UnpairedPreferenceCollator(layer.tokenizer)(features)
    assert conversations(batch)[:1] == with_targets(features)


@pytest.mark.parametrize("rest", [{"rejected": "No"}, {"label": True}])
def test_no_held_out_prompt_is_trained_on(rest, tmp_path):
    side = "chosen" if "rejected" in rest else "completion"
    rows = [{"prompt": f"Q{q}", side: f"A{a}", **rest} for q in range(40) for a in range(3)]
    store = kc.data.prepare(rows, layer_of("its own"), folder=tmp_path / "store")
    texts = [
        [parity.decode(own.get("prompt_ids", own.get("input_ids")).tolist()) for own in part]
        for part in store.split(0.3)
    ]
    train, held = ({re.search(r"Q\d+", text).group() for text in own} for own in texts)
    assert not train & held
    assert len(train | held) == 40


def test_other_objectives_name_the_one_for_judged_replies(tmp_path):
    layer = layer_of("its own")
    store = kc.data.prepare(judged(PROMPTS, REPLIES), layer, folder=tmp_path / "store")
    with pytest.raises(ValueError, match="UnpairedPreferenceCollator"):
        store.packed(64, 1)
    with pytest.raises(ValueError, match="UnpairedPreferenceCollator"):
        kc.PreferenceCollator(layer.tokenizer)(next(iter(store.examples(2))))
    packed = store.without("label").packed(64, 1)
    assert sum(int(np.sum(batch["labels"] >= 0)) for batch in packed) == store.num_targets
