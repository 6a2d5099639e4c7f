"""From a file of chats to a store's masks, with transformers as the reference."""

import collections
import copy
import datetime
import json
import pickle
import random

import pyarrow as pa
import pytest

import keras_collators as kc
from tests.chat import parity
from tests.chat.samples import CHATML, TOOLS, chat
from tests.store.prepared import column, invalid, jsonl

pytestmark = pytest.mark.usefixtures("cache", "small_pieces")
MARKED = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content or '' }}{% for call in m.tool_calls %}"
    "<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
)
WORDS = ["sun", "Hello", "naïve", "漢", "🙂", 'a "b"', "why?"]


def tool_chats(count):
    """Their arguments have no common type, so no Arrow table could hold them."""
    rng = random.Random(0)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 9)))

    for number in range(count):
        value = rng.choice([text(), None, True, [text()], {text(): {}}])
        call = {"type": "function", "function": {"name": "f", "arguments": {"x": value}}}
        messages = chat(text(), "", text(), text(), roles="uata")
        messages[1]["tool_calls"] = [call]
        tools = [{"type": "function", "function": {"name": "f", "description": text()}}]
        yield (
            {"messages": messages, "tools": tools}
            if number % 3
            else {"messages": chat(text(), text())}
        )


@pytest.fixture(scope="module")
def layer():
    return parity.layer_for(TOOLS)


@pytest.mark.slow
def test_each_of_transformers_targets_is_trained_once(layer, tmp_path):
    rows = list(tool_chats(60))
    store = kc.data.prepare(jsonl(tmp_path / "chats.jsonl", rows), layer)
    options = {"chat_template": MARKED, "return_assistant_tokens_mask": True, "return_dict": True}
    peers = [
        parity.peer().apply_chat_template(row["messages"], tools=row.get("tools"), **options)
        for row in rows
    ]
    assert column(store) == [own["input_ids"] for own in peers]
    assert column(store, "completion_mask") == [own["assistant_masks"] for own in peers]
    pairs = (zip(own["input_ids"], own["assistant_masks"], strict=True) for own in peers)
    targets = collections.Counter(token for own in pairs for token, flag in own if flag)
    labels = (n for batch in store.packed(64, 4) for n in batch["labels"].numpy().flat if n >= 0)
    assert collections.Counter(labels) == targets


def test_a_table_gives_no_call_the_keys_of_another(layer):
    calls = [{"function": {"name": "f", "arguments": own}} for own in ({"a": 1}, {"b": "x"})]
    rows = [{"messages": [*chat("Hi"), {"role": "assistant", "tool_calls": [c]}]} for c in calls]
    store = kc.data.prepare(pa.Table.from_pylist(rows), layer)
    found = map(parity.replies, column(store), column(store, "completion_mask"))
    assert list(found) == [[f"<call>{json.dumps(c['function'])}</call><|im_end|>"] for c in calls]


def test_one_weighted_message_gives_every_token_a_weight(layer):
    rows = [{"messages": chat("Hi", "Yes"), "loss_weights": 2} for _ in range(40)]
    rows[-1]["messages"][1]["weight"] = 0.25
    store = kc.data.prepare(rows, layer)
    masks = column(store, "completion_mask")
    expected = [[flag * (0.5 if n == 39 else 2) for flag in masks[n]] for n in range(40)]
    assert column(store, "loss_weights") == expected


def test_pairs_keep_their_columns_and_a_lone_chat_among_them_is_named(layer, tmp_path):
    pair = {"q": "Hi", "chosen": "Yes", "rejected": "No", "margin": 0.5}
    path = jsonl(tmp_path / "a.jsonl", [{"messages": chat("Hi", "Yes")}, pair, pair, {"q": "Hi"}])
    store = kc.data.prepare(path, layer, columns={"q": "prompt"}, skip_invalid=True)
    assert [parity.decode(ids) for ids in column(store, "rejected_ids")] == ["No<|im_end|>\n"] * 2
    assert column(store, "margin") == [0.5, 0.5]
    assert [own["line"] for own in invalid(store)] == [1, 4]
    assert "most rows have a pair of answers" in invalid(store)[0]["cause"]


def test_the_template_and_a_printed_date_are_part_of_the_key(tmp_path):
    rows, dated = [{"messages": chat("Hi", "Yes")}], "{{ strftime_now('%Y-%m-%d') }}" + CHATML

    def prepare(template, **options):
        return kc.data.prepare(rows, parity.layer_for(template, **options), folder=tmp_path / "s")

    store = prepare(dated, date="2025-07-01")
    assert parity.decode(column(store)[0]).startswith("2025-07-01")
    with pytest.raises(
        ValueError, match=f"another `date`.*2025-07-01.*{datetime.date.today().year}"
    ):
        prepare(dated)
    with pytest.raises(ValueError, match="another `chat_template`"):
        prepare(CHATML)


def test_a_worker_gets_the_same_layer():
    layer = parity.layer_for(TOOLS, train_on=["assistant"], chat_template_kwargs={"b": 1, "a": 2})
    encoder = layer.row_encoder(["messages", "id"])
    assert json.dumps(pickle.loads(pickle.dumps(encoder)).config) == json.dumps(encoder.config)


@pytest.mark.parametrize("names", [["completion"], ["chosen", "rejected"]])
def test_a_row_that_the_cut_leaves_without_a_target_is_invalid(names):
    rows = [
        {"prompt": "q " * size, **{name: f"{name} " * 40 for name in names}} for size in (1, 40, 2)
    ]
    store = kc.data.prepare(rows, parity.layer_for(CHATML, max_length=20), skip_invalid=True)
    [fault] = invalid(store)
    assert len(store) == 2 and fault["row"] == 1 and "max_length=20 cuts off" in fault["cause"]


def test_a_call_of_transformers_tokenizer_leaves_the_cache_valid():
    peer = copy.deepcopy(parity.peer())
    first = kc.ChatTokenizer(peer).tokenizer.get_config()["definition"]
    peer("x", truncation=True, max_length=5, padding="max_length")
    assert kc.ChatTokenizer(peer).tokenizer.get_config()["definition"] == first


@pytest.mark.parametrize("other", [{}, {"rejected": "No"}])
def test_the_report_counts_what_reaches_the_limit(other):
    side = "chosen" if other else "completion"
    rows = [{"prompt": "Why?", side: "word " * count, **other} for count in (1, 2, 50, 60, 70)]
    store = kc.data.prepare(rows, parity.layer_for(CHATML, max_length=20))
    assert "3 examples reach max_length=20" in str(store)
    assert "reach" not in str(kc.data.prepare(rows, parity.layer_for(CHATML)))
