"""Every layout and form of input, and the options."""

import json
import random

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.chat.parity import layer_for, lists, peer, reference_ids, replies
from tests.chat.samples import CHAT, CHATML, OTHER, THINKING, TOOLS, chat
from tests.tokenizers import hub

END = "<|im_end|>"


def expected_ids(messages, **options):
    return reference_ids(peer().apply_chat_template(messages, tokenize=False, **options))


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": names[m["role"]], "value": m["content"]} for m in messages]


def fields(chats, make):
    return {key: make([[m[key] for m in c] for c in chats]) for key in ("role", "content")}


def parts(text):
    return [{"type": "text", "text": text[:2]}, {"type": "text", "value": text[2:]}]


FORMS = {
    "lists": lambda chats: chats,
    "column": lambda chats: {"messages": chats, "id": [1, 2]},
    "examples": lambda chats: [{"messages": chats[0], "note": {"a": None}}, {"messages": chats[1]}],
    "sharegpt": lambda chats: {"conversations": list(map(sharegpt, chats))},
    "system column": lambda chats: {
        "messages": [chats[0], chats[1][1:]],
        "system": [None, "Be brief."],
    },
    "other names": lambda chats: {
        "Messages": [[{"Role": m["role"].title(), "value": m["content"]} for m in c] for c in chats]
    },
    "parts": lambda chats: [[m | {"content": parts(m["content"])} for m in c] for c in chats],
    "fields": lambda chats: {"messages": fields(chats, list)},
    "ragged": lambda chats: {"messages": fields(chats, tf.ragged.constant)},
    "padded": lambda chats: fields(chats, lambda rows: tf.ragged.constant(rows).to_tensor()),
    "arrow": lambda chats: pa.table({"messages": chats}),
    "datasets": lambda chats: datasets.Dataset.from_dict({"messages": chats}),
    "datasets column": lambda chats: datasets.Dataset.from_dict({"messages": chats})["messages"],
    "pandas": lambda chats: dict(pa.table({"messages": chats}).to_pandas()),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_changes_nothing(layer, form):
    features = lists(layer(FORMS[form]([CHAT, OTHER])))
    assert features.keys() == {"input_ids", "completion_mask"}
    assert features["input_ids"] == [expected_ids(CHAT), expected_ids(OTHER)]
    assert list(map(replies, *features.values())) == [
        ['Hi, "you"' + END, "Fine 漢." + END],
        ["4" + END],
    ]
    assert lists(layer.render(FORMS[form]([CHAT, OTHER]))) == features


def test_one_example_has_no_batch_axis(layer):
    tensors = {key: value[0] for key, value in fields([CHAT], tf.constant).items()}
    for example in (CHAT, {"messages": CHAT, "id": 3}, {"messages": tensors}):
        assert layer(example)["input_ids"].numpy().tolist() == expected_ids(CHAT)
    ids = layer({"prompt": "2+2?", "completion": "4", "system": "Be brief."})["input_ids"]
    assert ids.numpy().tolist() == expected_ids(OTHER)
    assert lists(layer({"messages": []})) == {"input_ids": [], "completion_mask": []}


SYSTEM, U1, A1, U2, A2 = WHOLE = chat("Rules", "One?", "1", "Two?", "2", roles="suaua")
# Each row, the messages that it stands for, and the replies that are trained on.
LAYOUTS = {
    "messages": ({"messages": WHOLE}, WHOLE, "12"),
    "developer": ({"messages": [SYSTEM | {"role": "developer"}, U1, A1]}, WHOLE[:3], "1"),
    "sharegpt": ({"conversations": sharegpt(WHOLE[1:]), "system": "Rules"}, WHOLE, "12"),
    "alpaca": ({"instruction": "One?", "input": "", "output": "1"}, [U1, A1], "1"),
    "alpaca, input": (
        {"instruction": "Add", "input": "0 + 1", "output": "1"},
        chat("Add\n0 + 1", "1"),
        "1",
    ),
    "alpaca, history": (
        {"instruction": "Two?", "output": "2", "history": [["One?", "1"]], "system": "Rules"},
        WHOLE,
        "12",
    ),
    "completion": ({"prompt": "One?", "completion": "1"}, [U1, A1], "1"),
    "open dialogue": ({"messages": WHOLE[:4], "completion": "2"}, WHOLE, "2"),
    "ultrachat": ({"prompt": "One?", "messages": WHOLE[1:]}, WHOLE[1:], "12"),
}


def as_tensors(rows):
    """As a file of these rows arrives in the graph, where whatever a row lacks is empty."""
    columns = {}
    for name in dict.fromkeys(key for row in rows for key in row):
        values = [row.get(name) for row in rows]
        example = next(value for value in values if value is not None)
        if isinstance(example, dict):
            columns[name] = as_tensors(values)
        elif isinstance(example, list):
            items = [{"item": item} for value in values for item in value or ()]
            lengths = [len(value or ()) for value in values]
            columns[name] = tf.nest.map_structure(
                lambda flat, lengths=lengths: tf.RaggedTensor.from_row_lengths(flat, lengths),
                as_tensors(items)["item"],
            )
        else:
            blank = "" if isinstance(example, str) else np.nan
            kind = type(example) if None not in values or blank == "" else float
            columns[name] = tf.constant([blank if v is None else kind(v) for v in values])
    return columns


def on_all_routes(layer, rows):
    """Python values and tensors, in the graph and on the host."""
    features = lists(layer.render(rows))
    assert lists(layer(rows)) == features
    assert lists(layer(as_tensors(rows))) == features
    assert lists(layer.render(as_tensors(rows))) == features
    return features


def test_each_row_is_read_by_its_own_keys(layer):
    rows, chats, trained = zip(*LAYOUTS.values(), strict=True)
    features = on_all_routes(layer, list(rows))
    assert features["input_ids"] == list(map(expected_ids, chats))
    assert list(map(replies, *features.values())) == [[r + END for r in own] for own in trained]
    pipeline = tf.data.Dataset.from_tensors(as_tensors(rows)).map(layer)
    assert lists(next(iter(pipeline))) == features
    for at, row in enumerate(rows):
        assert lists(layer(as_tensors([row]))) == {k: [v[at]] for k, v in features.items()}


def test_columns_map_other_names():
    columns = {"question": "prompt", "answer": "completion", "turns": "messages", "image": None}
    layer = layer_for(None, columns=columns | {"who": "role", "text": "content"})
    turns = [{"who": "Human", "text": "One?"}, {"who": "bot", "text": "1"}]
    rows = [{"question": "One?", "answer": "1", "image": "a.png"}, {"turns": turns}]
    assert on_all_routes(layer, rows)["input_ids"] == [expected_ids([U1, A1])] * 2


def test_a_prompt_and_a_completion_of_one_message_each(layer):
    rows = [{"prompt": U1, "completion": A1}, {"prompt": U2, "completion": A2}]
    features = on_all_routes(layer, rows)
    assert features["input_ids"] == [expected_ids([U1, A1]), expected_ids([U2, A2])]
    assert lists(layer({"prompt": [U1, U2], "completion": [A1, A2]})) == features
    on_all_routes(layer, rows[:1])
    with pytest.raises(ValueError, match="batch axis"):
        layer(as_tensors([{"prompt": SYSTEM, "completion": A1}]))


def test_parts_as_tensors(layer):
    rows = [{"messages": [m | {"content": parts(m["content"])} for m in CHAT]}]
    assert on_all_routes(layer, rows)["input_ids"] == [expected_ids(CHAT)]
    rows[0]["messages"][0]["content"].append({"type": "image"})
    with pytest.raises(ValueError, match="an image part.*`image_processor`"):
        layer(as_tensors(rows))


@pytest.mark.parametrize(
    "off",
    [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}],
    ids=str,
)
def test_a_reply_is_turned_off(layer, off):
    features = on_all_routes(layer, [{"messages": [U1, A1 | off, U2, A2]}])
    assert features["input_ids"] == [expected_ids(WHOLE[1:])]
    assert replies(features["input_ids"][0], features["completion_mask"][0]) == ["2" + END]


def test_weights_scale_their_replies(layer):
    messages = [U1 | {"weight": 1}, A1 | {"weight": 0.5}, U2, A2]
    rows = [{"messages": messages, "loss_weights": 3.0}, {"messages": OTHER, "loss_weights": 1.0}]
    features = on_all_routes(layer, rows)
    mask, weights = (np.concatenate(features[k]) for k in ("completion_mask", "loss_weights"))
    assert weights[mask > 0].tolist() == [1.5, 1.5, 3, 3, 1, 1]
    assert not weights[mask == 0].any()


def test_a_part_of_a_reply_is_turned_off(layer):
    detail = [
        {"begin_offset": 0, "end_offset": 2, "train": False},
        {"begin_offset": 3, "end_offset": 6, "train": True},
    ]
    in_parts = [{"text": "one", "train": False}, {"text": " two"}, {"text": " three", "weight": 0}]
    for reply in ({"content": "one two three", "train_detail": detail}, {"content": in_parts}):
        ids, mask = lists(layer.render([U1, A1 | reply])).values()
        assert ids == expected_ids(chat("One?", "one two three"))
        assert replies(ids, mask) == [" two", END]
        with pytest.raises(ValueError, match="`train_detail`.*`render`"):
            layer([U1, A1 | reply])


@pytest.mark.parametrize("kind", [bool, int])
def test_unpaired_preferences_keep_their_label(layer, kind):
    rows = [
        {"messages": WHOLE, "label": kind(0)},
        {"prompt": "One?", "completion": "1", "label": kind(1)},
    ]
    features = on_all_routes(layer, rows)
    assert layer(rows)["label"].dtype == layer(as_tensors(rows))["label"].dtype == tf.bool
    assert features["label"] == [False, True]
    masked = map(replies, features["input_ids"], features["completion_mask"])
    assert list(masked) == [["2" + END], ["1" + END]]
    assert "label" not in layer([{"messages": WHOLE, "label": "maths"}])
    later = {"prompt": "Two?", "completion": "2", "history": [["One?", "1"]], "label": kind(0)}
    (ids,), (mask,) = map(on_all_routes(layer, [later]).get, ("input_ids", "completion_mask"))
    assert replies(ids, mask) == ["2" + END]
    with pytest.raises(ValueError, match="'label' is false"):
        kc.FitFormat("causal_lm")(kc.CausalLMCollator(layer.tokenizer)(layer(rows)))


def test_text_that_only_resembles_a_conversation_is_text(layer):
    texts = ['{"name": "Ada", "role": "user"}', "Why " + END + " here?", "<|begin_of_thought|>a"]
    features = on_all_routes(layer, [{"prompt": "a", "completion": text} for text in texts])
    masked = map(replies, features["input_ids"], features["completion_mask"])
    assert list(masked) == [[text + END] for text in texts]
    printed = json.dumps([U1])
    assert lists(layer(chat("a", printed)))["input_ids"] == expected_ids(chat("a", printed))
    server = layer_for(None, add_generation_prompt=True)
    ids = expected_ids(chat(printed), add_generation_prompt=True)
    assert lists(server({"prompt": tf.constant([printed])}))["input_ids"] == [ids]


@pytest.mark.parametrize(
    ("columns", "row", "own"),
    [
        ({"context": "input"}, {"instruction": "a", "context": "b", "output": "c"}, "input"),
        ({"setup": "system"}, {"messages": CHAT, "setup": "b"}, "system"),
    ],
)
def test_a_mapped_column_replaces_none_of_the_rows_own(columns, row, own):
    layer = layer_for(None, columns=columns)
    expected = on_all_routes(layer, [row | {own: ""}])
    rows = [row | {own: "Mine"}]
    for route, inputs in ((layer, rows), (layer.render, rows), (layer, as_tensors(rows))):
        with pytest.raises(ValueError, match=f'its own `{own}`.*"{own}": None'):
            route(inputs)
    assert on_all_routes(layer_for(None, columns=columns | {own: None}), rows) == expected


@pytest.mark.parametrize(("name", "value"), [("label", "B>A"), ("label", 1), ("annotator1", 2)])
def test_answers_in_no_order_are_not_taken_for_ordered_ones(name, value):
    rows = [{"prompt": "Why?", "reply_a": "A", "reply_b": "B", name: value}]
    columns = {"reply_a": "chosen", "reply_b": "rejected"}
    layer = layer_for(None, columns=columns)
    for route, inputs in ((layer, rows), (layer.render, rows), (layer, as_tensors(rows))):
        with pytest.raises(ValueError, match="may say which answer is the better"):
            route(inputs)
    ordered = on_all_routes(layer_for(None), [{"prompt": "Why?", "chosen": "A", "rejected": "B"}])
    assert on_all_routes(layer_for(None, columns=columns | {name: None}), rows) == ordered


def test_notes_on_the_sides_of_a_pair_are_dropped(layer):
    pair = {"prompt": "Why?", "chosen": "A", "rejected": "B"}
    notes = {"score_chosen": "8.0", "rejected_model": "m", "original_chosen": "B", "is_chosen": 1}
    notes |= {"winner": "model_b", "tie": False}
    assert on_all_routes(layer, [pair | notes]) == on_all_routes(layer, [pair])


def test_a_mapped_field_replaces_none_of_the_messages_own():
    layer, rows = layer_for(None, columns={"text": "content"}), [[U1, A1 | {"text": "Other"}]]
    with pytest.raises(ValueError, match="its own `content`"):
        layer(rows)


@pytest.mark.parametrize("completion", [["Fine 漢."], [CHAT[3:]]])
def test_a_reply_in_a_prompt_is_not_trained_on(layer, completion):
    for route in (layer, layer.render):
        (ids,), (mask,) = lists(route({"prompt": [CHAT[:3]], "completion": completion})).values()
        assert ids == expected_ids(CHAT)
        assert replies(ids, mask) == ["Fine 漢." + END]


GOOD, BAD = chat("Why?", "It is so."), chat("Why?", "It is not.")
PAIRS = [
    {"prompt": "Why?", "chosen": "It is so.", "rejected": "It is not."},
    {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
    {"chosen": GOOD, "rejected": BAD},
    {"prompt": "Why?", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
    {"prompt": GOOD[:1], "chosen": GOOD, "rejected": BAD},
    {
        "conversations": sharegpt(GOOD[:1]),
        "chosen": sharegpt(GOOD)[1],
        "rejected": sharegpt(BAD)[1],
    },
    {"instruction": "Why?", "input": "", "chosen": "It is so.", "rejected": "It is not."},
    {
        "input": {"messages": GOOD[:1]},
        "preferred_output": GOOD[1:],
        "non_preferred_output": BAD[1:],
    },
    {"chosen_messages": GOOD, "rejected_messages": BAD},
    {"messages": GOOD, "rejected_response": "It is not."},
    {"messages": GOOD, "rejected_messages": BAD},
    {"chosen": {"messages": GOOD}, "rejected": {"messages": BAD}},
]


@pytest.mark.parametrize("pair", PAIRS)
def test_pairs(layer, pair):
    features = on_all_routes(layer, [pair, pair])
    assert lists(layer(pair)) == {name: rows[1] for name, rows in features.items()}
    prompt = features["prompt_ids"][1]
    assert prompt == expected_ids(GOOD[:1], add_generation_prompt=True)
    assert prompt + features["chosen_ids"][1] == expected_ids(GOOD)
    assert prompt + features["rejected_ids"][1] == expected_ids(BAD)


def test_only_the_replies_of_a_pair_are_scored(layer):
    start = chat("a", "b", "c")
    chosen, rejected = chat("d", "e", "f", roles="aua"), chat("g", "h", "i", roles="ata")
    features = on_all_routes(layer, [{"chosen": start + chosen, "rejected": start + rejected}])
    batch = kc.PreferenceCollator(layer.tokenizer)(features)
    scored = map(replies, batch["input_ids"].numpy(), batch["labels"].numpy() != -100)
    assert list(scored) == [["d" + END, "f" + END], ["g" + END, "i" + END]]
    del features["chosen_assistant_masks"]
    with pytest.raises(ValueError, match="has only one"):
        kc.PreferenceCollator(layer.tokenizer)(features)


def test_a_rejected_response_stands_for_all_after_the_last_user_message():
    start, layer = chat("a", "b", "c"), layer_for(CHATML)
    rows = [{"messages": start + chat("d", "e", "f", roles="ata"), "rejected_response": "g"}]
    rows += [{"messages": GOOD, "rejected_response": "g", "chosen_score": 2, "chosen_model": "m"}]
    features = on_all_routes(layer, rows)
    scored = map(replies, features["chosen_ids"], features["chosen_assistant_masks"])
    assert list(scored) == [["d" + END, "f" + END], ["It is so." + END]]
    assert features["rejected_ids"] == [reference_ids(f"g{END}\n")] * 2
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "lookup"}}]}
    row = {"messages": [U1, call, *chat("e", "f", roles="ta")], "rejected_response": "g"}
    features = lists(layer_for(TOOLS).render(row))
    assert "lookup" in replies(features["chosen_ids"], features["chosen_assistant_masks"])[0]


def test_a_prompt_ends_where_the_tokens_of_its_answers_part():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    pair = {"prompt": "Hi", "chosen": "Yes", "rejected": "7"}
    features = lists(layer_for(template)(pair))
    text = f"user: Hi{END}assistant:"
    assert features["prompt_ids"] == reference_ids(text)
    assert features["chosen_ids"] == reference_ids(" Yes" + END)
    assert features["rejected_ids"] == reference_ids(" 7" + END)


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [("last", ["d" + END]), (["Human"], ["a" + END, "c" + END]), ("all", None)],
)
def test_train_on(train_on, expected):
    layer, messages = layer_for(CHATML, train_on=train_on), chat(*"abcd")
    (ids,), (mask,) = on_all_routes(layer, [{"messages": messages}]).values()
    assert replies(ids, mask) == expected if expected else mask == [1] * len(ids)


def test_max_length_cuts_the_end():
    whole, layer = lists(layer_for(CHATML).render(CHAT)), layer_for(CHATML, max_length=13)
    assert lists(layer(CHAT)) == {name: row[:13] for name, row in whole.items()}
    assert not any(lists(layer(chat("word " * 20, "Yes")))["completion_mask"])
    pair = lists(layer({"prompt": "Why?", "chosen": "So " * 20, "rejected": "No"}))
    assert pair["prompt_ids"] == reference_ids(
        f"<|im_start|>user\nWhy?{END}\n<|im_start|>assistant\n"
    )
    assert len(pair["prompt_ids"] + pair["chosen_ids"]) == 13


def test_the_generation_prompt():
    layer = layer_for(None, add_generation_prompt=True, max_length=60)
    expected = [expected_ids(CHAT[:1], add_generation_prompt=True)]
    for prompts in (["Hello there"], {"prompt": [CHAT[:1]]}, tf.constant(["Hello there"])):
        assert layer(prompts)["input_ids"].to_list() == expected
    for route in (layer, layer.render):
        with pytest.raises(ValueError, match="conversation 1.*would lose the generation prompt"):
            route(["Hi", "word " * 60])


def test_other_columns():
    batch = {"messages": [CHAT], "id": ["x"], "source": ["y"], "margin": [0.5]}
    layer = layer_for(CHATML, keep_columns=["id"])
    features = lists(layer(batch))
    assert lists(layer.render(batch)) == features
    assert (features["id"], features["margin"], "source" in features) == ([b"x"], [0.5], False)
    with pytest.raises(ValueError, match=r"`keep_columns` names \['id'\]"):
        layer([CHAT])


def test_from_a_file_to_packed_rows(layer, tmp_path):
    path = tmp_path / "chats.jsonl"
    weighed = [*CHAT[:3], CHAT[3] | {"weight": 0.25}]
    rows = [{"id": 1, "tags": ["a"], "messages": weighed}, {"id": 2, "tags": [], "messages": OTHER}]
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    chats = kc.data.from_files(path, 10).map(layer)
    (batch,) = kc.data.pack(chats, kc.PackingCollator(layer.tokenizer, max_length=128), 1)
    ids, labels = batch["input_ids"].numpy()[0], batch["labels"].numpy()[0]
    assert replies(ids, labels != -100) == ['Hi, "you"' + END, "Fine 漢." + END, "4" + END]
    weights = np.asarray(kc.FitFormat("causal_lm", keys=["input_ids", "document_ids"])(batch)[2])[0]
    assert replies(ids[1:], weights[: len(ids) - 1] == 0.25) == ["Fine 漢." + END]
    assert replies(ids[1:], weights[: len(ids) - 1] == 1) == ['Hi, "you"' + END, "4" + END]
    padded = kc.CausalLMCollator(layer.tokenizer)(next(iter(chats)))
    assert np.array_equal(padded["labels"][padded["labels"] != -100], labels[labels != -100])


def test_copies_and_plain_values_are_no_error(layer):
    row = {"messages": [U1, A1 | {"channel": "final", "eot": True}], "question": "One? "}
    assert on_all_routes(layer, [row])["input_ids"] == [expected_ids([U1, A1])]


def test_a_column_of_reasoning_is_the_replys():
    rows = [{"prompt": "a", "completion": "b", "thinking": "Hm."}]
    rows += [{"instruction": "a", "output": "b", "reasoning": "Hm."}]
    masked = map(replies, *on_all_routes(layer_for(THINKING), rows).values())
    assert list(masked) == [["<think>Hm.</think>b" + END]] * 2


def saved(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return str(path)


def test_a_file_with_calls_renders_as_its_rows_do(tmp_path):
    schema = {"properties": {"name": {"type": "string"}, "parameters": {"type": "object"}}}
    arguments = {"name": "", "parameters": {"role": "x", "content": [1]}}
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call, call | {"id": "a"}]}
    detail = [{"begin_offset": 0, "end_offset": 2, "train": True}]
    tools = [{"name": "f", "parameters": schema}, {"description": "", "name": "g", "strict": True}]
    rows = [
        {
            "messages": [U1, calling, {"role": "tool", "content": {"sum": [4]}}, A1],
            "tools": [{"type": "function", "function": tool} for tool in tools],
        },
        {"messages": [U1, {"role": "assistant", "content": "one two", "train_detail": detail}]},
        {"messages": [U1, A1], "functions": tools[:1]},
        {"messages": [U1 | {"content": parts("One?")}, {"role": "tool", "content": ""}, A1]},
    ]
    layer = layer_for(TOOLS)
    for some in (rows[:3], rows):
        (batch,) = kc.data.from_files(saved(tmp_path / f"{len(some)}.jsonl", some), 8)
        assert lists(layer.render(batch)) == lists(layer.render(some))


KEYS = ["name", "arguments", "parameters", "type", "text", "role", "content", "tools", "function"]
SCALARS = [None, True, False, 0, 1, 1.0, 0.5, 2**70, "", "text", "[]", "é漢"]
PRINTS_ALL = "{{ [documents or 0, extra or 0, more is defined] | tojson }}" + TOOLS


def free_form(rng, depth=2):
    """Any JSON, rich in the keys and values that the readers look for."""
    kind = rng.randrange(3) if depth else 0
    if kind == 1:
        return [free_form(rng, depth - 1) for _ in range(rng.randrange(3))]
    return free_object(rng, depth - 1) if kind else rng.choice(SCALARS)


def free_object(rng, depth=2):
    return {key: free_form(rng, depth) for key in rng.sample(KEYS, rng.randrange(4))}


def free_row(rng):
    function = {"name": "f", rng.choice(["arguments", "parameters", "args"]): free_object(rng)}
    call = rng.choice([function, {"type": "function", "function": function}])
    result = rng.choice([free_form(rng), {"type": "text", rng.choice(["text", "name"]): "a"}])
    tools = [free_object(rng) | {"name": name} for name in "fg"]
    return {
        "messages": [
            U1 | rng.choice([{}, {}, {"tool_calls": None}]),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": result},
            A1,
        ],
        "tools": rng.choice([tools, tools[0], [{"function": tool} for tool in tools], []]),
        "functions": rng.choice([[], [], tools[::-1]]),
        "documents": [free_form(rng) for _ in range(rng.randrange(3))],
        "chat_template_kwargs": {rng.choice(["extra", "more"]): free_form(rng)},
    }


def test_free_form_json_gives_the_same_ids_from_a_file(tmp_path):
    rng, layer = random.Random(0), layer_for(PRINTS_ALL)
    rows = [free_row(rng) for _ in range(120)]
    rows = [rows[at] for at in layer.render_rows(rows).sources]
    assert len(rows) > 100
    expected, path = lists(layer.render(rows)), saved(tmp_path / "chats.jsonl", rows)
    for json_columns in ((), ["tools", "documents", "chat_template_kwargs", "arguments"]):
        (batch,) = kc.data.from_files(path, 120, json_columns=json_columns)
        assert lists(layer.render(batch)) == expected


@pytest.mark.parametrize(
    ("key", "meant"), [("api", "tools"), ("sources", "documents"), ("extra", None)]
)
def test_json_under_another_name_needs_json_columns(tmp_path, key, meant):
    layer = layer_for(PRINTS_ALL, columns={key: meant} if meant else {})
    rows = [{"messages": GOOD, key: [{"name": "f", "a": ""}, {"a": "b", "name": "g"}]}]
    path = saved(tmp_path / "chats.jsonl", rows)
    with pytest.raises(ValueError, match=f"`{key}` as tensors.*`json_columns`"):
        layer.render(next(iter(kc.data.from_files(path, 8))))
    (batch,) = kc.data.from_files(path, 8, json_columns=[key])
    assert lists(layer.render(batch)) == lists(layer.render(rows))


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": ""}}]},
        {"role": "tool", "content": [{"text": "a", "title": ""}]},
    ],
)
def test_objects_that_tensors_would_change_need_the_table(tmp_path, turn):
    first, last = (m | {"content": [{"text": m["content"]}]} for m in (U1, A1))
    rows, layer = [{"messages": [first, turn, last]}], layer_for(TOOLS)
    pq.write_table(pa.Table.from_pylist(rows), path := str(tmp_path / "chats.parquet"))
    with pytest.raises(ValueError, match="message 1.* as tensors.*an Arrow table"):
        layer.render(next(iter(kc.data.from_files(path, 8))))
    assert lists(layer.render(pq.read_table(path))) == lists(layer.render(rows))


def test_one_error_lists_all_that_a_file_lacks(tmp_path):
    rows = [{"messages": [U1 | {"step": 1}, A1 | {"rank": 2}]}]
    with pytest.raises(ValueError, match="fill_values") as refusal:
        kc.data.from_files(saved(tmp_path / "chats.jsonl", rows), 8)
    # The order of a struct's fields depends on the release of pyarrow.
    assert "'messages.step': ..." in str(refusal.value)
    assert "'messages.rank': ..." in str(refusal.value)


@pytest.mark.parametrize("json_columns", [(), ["content"]])
def test_files_may_mix_strings_and_parts(layer, tmp_path, json_columns):
    literal = chat(json.dumps(parts("text")), "Yes")
    rows = [{"messages": literal}, {"messages": [U1 | {"content": parts("One?")}, A1]}]
    paths = [saved(tmp_path / f"{at}.jsonl", [row]) for at, row in enumerate(rows)]
    chats = kc.data.from_files(paths, 8, json_columns=json_columns)
    for features in (next(iter(chats.map(layer))), layer.render(next(iter(chats)))):
        assert features["input_ids"].to_list() == [expected_ids(literal), expected_ids([U1, A1])]


def test_a_file_of_bare_lists_with_a_flag_on_some_replies(tmp_path):
    chats = [[U1, A1 | {"trainable": False}, U2, A2], [U1, A1 | {"keep": 0}, U2, A2], [U1, A1]]
    path = saved(tmp_path / "chats.jsonl", chats)
    with pytest.raises(ValueError, match=r"header=\['messages'\]"):
        kc.data.from_files(path, 8)
    layer = layer_for(CHATML, columns={"trainable": "train", "keep": "loss"})
    for fills in ({}, {"messages.trainable": None}):
        fills["messages.keep"] = None
        (batch,) = kc.data.from_files(path, 8, header=["messages"], fill_values=fills)
        for features in (layer(batch), layer.render(batch), layer.render_rows(batch).features):
            masked = map(replies, *lists(features).values())
            assert list(masked) == [["2" + END], ["2" + END], ["1" + END]]


@pytest.mark.parametrize("kind", [{}, {"type": "text"}])
def test_a_part_that_is_a_thought_is_reasoning(tmp_path, kind):
    said = [kind | {"text": "Hm.", "thought": True}, kind | {"text": "b", "signature": "x"}]
    asked = {"role": "user", "parts": [kind | {"text": "a"}]}
    rows = [{"messages": [asked, {"role": "model", "parts": said}]}]
    layer = layer_for(THINKING, columns={"parts": "content"})
    features = on_all_routes(layer, rows)
    assert list(map(replies, *features.values())) == [["<think>Hm.</think>b" + END]]
    (batch,) = kc.data.from_files(saved(tmp_path / "chats.jsonl", rows), 8)
    assert lists(layer(batch)) == lists(layer.render(batch)) == features


@pytest.mark.parametrize(
    "part",
    [
        {"type": "text", "text": "b", "hidden": True},
        {"type": "text", "text": "b", "thinking": "Hm."},
        {"text": "b", "thought": "Hm."},
        {"functionCall": {"name": "f"}},
    ],
)
def test_no_field_of_a_part_is_ignored(layer, tmp_path, part):
    rows = [{"messages": [U1 | {"content": parts("One?")}, A1 | {"content": [part]}]}]
    path = saved(tmp_path / "chats.jsonl", rows)
    fills = {"messages.content.hidden": None} if "hidden" in part else {}
    (batch,) = kc.data.from_files(path, 8, fill_values=fills)
    for inputs in (rows, batch):
        with pytest.raises(ValueError, match=f"{list(part)[-1]}.*OpenAI's layout"):
            layer.render(inputs)
    with pytest.raises(ValueError, match="a part that is not plain text"):
        layer(batch)


@pytest.mark.parametrize("reply", [A1, {"role": "assistant", "function_call": {"name": "f"}}])
def test_one_bare_list_of_messages_needs_a_header(tmp_path, reply):
    with pytest.raises(ValueError, match=r"header=\['messages'\]"):
        kc.data.from_files(saved(tmp_path / "chats.jsonl", [[U1, reply]]), 8)


def test_only_some_rows_of_a_file_have_a_history(layer, tmp_path):
    rows = [{"instruction": "Two?", "output": "2"}]
    rows += [rows[0] | {"history": [["One?", "1"]]}]
    (batch,) = kc.data.from_files(saved(tmp_path / "alpaca.jsonl", rows), 8)
    for route in (layer, layer.render):
        assert lists(route(batch))["input_ids"] == [
            expected_ids(WHOLE[3:]),
            expected_ids(WHOLE[1:]),
        ]


def test_render_rows_takes_every_form(layer):
    for form in FORMS.values():
        features, sources, failures = layer.render_rows(form([CHAT, OTHER]))
        assert features["input_ids"].to_list() == [expected_ids(CHAT), expected_ids(OTHER)]
        assert (list(sources), failures) == ([0, 1], {})
    assert list(layer.render_rows(iter([None, {"messages": CHAT}])).failures) == [0]


@pytest.mark.parametrize(
    ("columns", "row", "message"),
    [
        ({}, {"train": [False, True]}, "has `train`.*in each message"),
        ({}, {"Masked": True}, "has `Masked`"),
        *(
            ({}, {name: "x"}, f"has `{name}`.*columns=")
            for name in ("rejected_tools", "Rejected_Images", "chosen_system_prompt", "my_tools")
        ),
        ({}, {"messages": [U1 | {"system": "Rules"}, A1]}, "has `system`.*in the row"),
        ({"m": "train"}, {"m": [0, 1]}, "has `m`"),
        ({"m": "loss_weights"}, {"m": [0, 1]}, "one number for each example"),
        ({"m": "margin"}, {"messages": [U1, A1 | {"m": 1}]}, "has `m`"),
        ({"m": "label"}, {"m": "poor"}, "`label` must be true or false"),
        ({"a": "system", "b": "system"}, {"a": "Rules", "b": "Others"}, "has `b`"),
        ({}, {"messages": [U1, A1 | {"weight": "0"}]}, "`weight`.*Give it a number"),
    ],
)
def test_a_name_that_nothing_reads_is_an_error(columns, row, message):
    layer, rows = layer_for(CHATML, columns=columns), [{"messages": [U1, A1]} | row]
    for route in (layer, layer.render):
        for inputs in (rows, as_tensors(rows)):
            with pytest.raises(ValueError, match=message):
                route(inputs)


def refused_on_all_routes(layer, row, message):
    for route in (layer, layer.render):
        for inputs in ([row], as_tensors([row])):
            with pytest.raises(ValueError, match=message):
                route(inputs)


def test_one_error_lists_every_unknown_field(layer):
    asked, said = {"context": "c", "text": "t"}, {"cot": "r", "learn": False, "isTarget": 0}
    row = {"messages": [U1 | asked, A1 | said]}
    listed = "".join(f'(?=.*"{name}": None)' for name in asked | said)
    refused_on_all_routes(layer, row, listed)
    asks_parts = layer_for(CHATML + "{% for part in [] %}{{ part.text }}{% endfor %}")
    with pytest.raises(ValueError, match=listed):
        asks_parts.render(row)
    features = lists(layer_for(CHATML, columns=dict.fromkeys(asked | said)).render([row]))
    assert features == lists(layer_for(CHATML).render([[U1, A1]]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "More") for name in ("Complex_CoT", "longCoT", "ChatHistory", "answer2")),
        ("retrieved documents", ["One?", "More"]),
        ("toolSpec", {"name": "f"}),
        ("earlier_messages", GOOD),
    ],
)
def test_a_column_whose_name_speaks_of_content_is_not_dropped(layer, name, value):
    refused_on_all_routes(layer, {"messages": [U1, A1], name: value}, f'"{name}": None')


def test_notes_and_repeats_are_dropped(layer):
    notes = {"messageId": "m", "created_at": 1, "Model": "m", "finishReason": "stop", "cot": ""}
    notes |= {"output_tokens": 3, "lang": "en", "user_rating": 5}
    row = dict.fromkeys(("prompt_id", "system_prompt_name", "responseModel", "source"), "x")
    row |= {"prompt": "One?", "firstQuestion": "One?", "answers": ["1"], "answer_is_right": True}
    row |= {"raw_messages": [U1, A1], "tool_list": "[]", "messages": [U1, A1 | notes]}
    assert on_all_routes(layer, [row])["input_ids"] == [expected_ids([U1, A1])]


@pytest.mark.parametrize(
    "system",
    [
        *({name: "Rules"} for name in ("systemPrompt", "system_instruction", "System Message")),
        {"system": [{"text": "Ru"}, {"text": "les"}]},
        {"systemInstruction": {"parts": [{"text": "Rules"}]}},
    ],
    ids=str,
)
def test_the_spellings_of_a_system_prompt(layer, system):
    row = {"messages": [m | {"content": [{"text": m["content"]}]} for m in (U1, A1)]} | system
    assert on_all_routes(layer, [row])["input_ids"] == [expected_ids(WHOLE[:3])]
    assert lists(layer(row))["input_ids"] == expected_ids(WHOLE[:3])


def test_a_second_system_prompt_has_a_way_out(layer):
    row = {"messages": OTHER, "systemPrompt": "Rules"}
    refused_on_all_routes(layer, row, '"system": None')
    features = layer_for(CHATML, columns={"system": None}).render(row)
    assert lists(features) == lists(layer_for(CHATML).render(OTHER))


def test_a_refusal_is_the_text_of_its_reply(layer):
    rows = [{"messages": [U1, {"role": "assistant", "content": None, "refusal": "1"}]}]
    assert on_all_routes(layer, rows)["input_ids"] == [expected_ids([U1, A1])]
    refused_on_all_routes(layer, {"messages": [U1, A1 | {"refusal": "No"}]}, "has `refusal`")


def test_a_column_that_the_template_reads_reaches_it():
    template = (
        "{% if effort is not defined %}{% set effort = 'low' %}{% endif %}"
        "{% if terse is false %}{% set text = 'Long' %}{% else %}{% set text = 'Short' %}"
        "{% endif %}{{ text }} {{ effort }}" + CHATML
    )
    layer, own = layer_for(template), {"effort": "high", "terse": False}
    rows = [{"messages": GOOD, "text": "A note"} | own]
    loaded = kc.ChatTokenizer.from_config(layer.get_config())
    for inputs in (rows, as_tensors(rows)):
        ids = layer.render(inputs)["input_ids"].to_list()
        assert ids == [expected_ids(GOOD, chat_template=template, **own)]
        with pytest.raises(ValueError, match="own `(effort|terse)`.*`chat_template_kwargs`"):
            loaded(inputs)
    on_all_routes(layer, [{"messages": GOOD, "text": "A note"}])


def test_the_graph_lists_unknown_columns(layer):
    with pytest.raises(ValueError, match=r"columns \['conversation'\].*columns="):
        tf.data.Dataset.from_tensors(as_tensors([{"conversation": GOOD}])).map(layer)


def test_reasoning_that_no_route_keeps(layer):
    for route in (layer, layer.render):
        with pytest.raises(ValueError, match="Pass a `chat_template` that keeps it") as caught:
            route([U1, A1 | {"reasoning": "Hm."}])
        assert "`render`" not in str(caught.value)


def test_a_call_in_tags_follows_its_words():
    call = '{"name": "f", "arguments": {"x": "</tool_call>"}}'
    value = "<think>hm</think>words" + f"\n<tool_call>\n{call}\n</tool_call>" * 2
    layer = layer_for(TOOLS)
    ids, mask = lists(layer.render([U1, {"from": "function_call", "value": value}])).values()
    assert replies(ids, mask) == ["<think>hm</think>words" + f"<call>{call}</call>" * 2 + END]
    with pytest.raises(ValueError, match="'more' after a call"):
        layer.render([U1, {"from": "function_call", "value": value + "more"}])


def calling(name, role="function_call", **others):
    return {"from": role, "value": json.dumps({"name": name, "arguments": {}}), **others}


@pytest.mark.parametrize("role", ["function_call", "tool_call"])
def test_calls_join_the_reply_before_them(role):
    layer, (f, g) = layer_for(TOOLS), (calling(name, role) for name in "fg")
    calls = "".join(f"<call>{call['value']}</call>" for call in (f, g)) + END
    half = [turn | {"weight": 0.5} for turn in (A1, f, g)]
    chats = [[U1, f, g], [U1, A1, f, g], [U1, *half], [U1, A1 | {"weight": 0}, f, g]]
    ids, masks, weights = lists(layer.render(chats)).values()
    assert list(map(replies, ids, masks)) == [[calls], ["1" + calls], ["1" + calls], [calls]]
    assert set(weights[2]) == {0, 0.5}
    with pytest.raises(ValueError, match="message 2.*another weight"):
        layer.render([U1, half[0], f])
    with pytest.raises(ValueError, match="message 2.*Move its words"):
        layer.render([U1, A1, f | {"value": "<think>hm</think>" + f["value"]}])


@pytest.mark.parametrize(
    ("ids", "field", "keys", "order"),
    [
        ("abc", "tool_call_id", "cab", "120"),
        ("abc", "name", "hfg", "120"),
        ("aba", "tool_call_id", "aba", "012"),
        ("abc", "tool_call_id", "xyz", "012"),
    ],
)
def test_results_follow_the_order_of_their_calls(ids, field, keys, order):
    calls = [{"id": id_, "name": name} for id_, name in zip(ids, "fgh", strict=True)]
    start, layer = [U1, A1 | {"tool_calls": calls}], layer_for(TOOLS)
    results = [{"role": "tool", "content": str(at), field: key} for at, key in enumerate(keys)]
    expected = layer.render([*start, *chat(*order, roles="ttt"), A2])
    assert lists(layer.render([*start, *results, A2])) == lists(expected)


def test_open_reasoning_may_be_untrained_or_continued(layer):
    cut = A1 | {"content": "<think>\nhm"}
    on_all_routes(layer, [{"messages": [U1, cut | {"train": False}, U2, A2]}])
    ids = layer_for(CHATML, continue_final_message=True).render([U1, cut])["input_ids"]
    text = f"<|im_start|>user\nOne?{END}\n<|im_start|>assistant\n<think>\nhm"
    assert ids.numpy().tolist() == reference_ids(text)


@pytest.mark.parametrize(
    ("row", "on_host", "in_graph"),
    [
        (
            {"prompt": ["漢"], "completion": ["b"]},
            "list of strings.*漢",
            "list of strings.*convert",
        ),
        ({"instruction": "a", "output": 4}, "is 4. Give it a string", "numbers.*as_string"),
        ({"messages": chat(1, 2)}, "content 1. Give it a string", "numbers.*as_string"),
        ({"messages": ["漢"]}, "is '漢', not a dict", "Messages are a dict"),
    ],
)
def test_what_is_no_text_is_named(layer, row, on_host, in_graph):
    for inputs in ([row], as_tensors([row])):
        with pytest.raises(ValueError, match=on_host):
            layer.render(inputs)
    with pytest.raises(TypeError, match=in_graph):
        layer(as_tensors([row]))


def test_pairs_go_to_their_collator(layer):
    batch = kc.PreferenceCollator(layer.tokenizer)(layer(PAIRS[:1]))
    assert batch["input_ids"].numpy().tolist() == [expected_ids(GOOD), expected_ids(BAD)]


BAD_ROWS = [
    ({"prompt": "a", "input": "b", "completion": "c"}, 'columns={"input": None}'),
    ({"prompt": "a", "instruction": "b", "output": "c"}, 'columns={"prompt": None}'),
    ({"prompt": "a", "completion": "b", "output": "c"}, 'columns={"output": None}'),
    ({"messages": GOOD, "history": [["a", "b"]]}, 'columns={"history": None}'),
    ({"messages": GOOD, "prompt": [SYSTEM, U1]}, 'columns={"prompt": None}'),
    ({"messages": WHOLE, "system": "Others"}, 'columns={"system": None}'),
    ({"messages": GOOD, "reasoning": "Hm."}, 'columns={"reasoning": None}'),
    ({"messages": GOOD, "answer": 4}, 'columns={"answer": None}'),
    ({"instruction": "a", "Context": "b", "output": "c"}, "no place for `context`"),
    ({"messages": GOOD, "label": "👎"}, "`label` must be true or false"),
    ({"messages": GOOD, "label": "Thumbs Down"}, "`label` must be true or false"),
    ({"prompt": "a", "completion": json.dumps([A1], indent=1)}, "`completion` is messages"),
    ({"prompt": str([{"content": "a" * 200, "role": "user"}]), "completion": "b"}, "is messages"),
    ({"prompt": "a", "completion": "b" * 200 + END + "\n"}, "`completion` .* template twice"),
    ({"prompt": "\n\nHuman: a\n\nAssistant:", "completion": "b"}, "`prompt` .* template twice"),
    ({"prompt": "<s>[INST] a", "completion": "b"}, "`prompt` .* template twice"),
    ({"messages": GOOD, "label": "False"}, "`label` must be true or false"),
    ({"messages": [U1, A1 | {"channel": "analysis"}]}, "message 1.* `channel` other than 'final'"),
    ({"messages": [U1, A1 | {"prefix": True}]}, "message 1.* `prefix` other than False"),
    (
        {"messages": [U1, A1 | {"content": " "}]},
        "message 1.* is an empty reply.*allow_empty_replies",
    ),
    ({"prompt": "One?", "completion": ""}, "is an empty reply"),
    ({"messages": []}, "has no message"),
    ({"messages": [U1]}, "nothing to train on.*add_generation_prompt=True"),
    ({"prompt": "a", "completion": " <think>\nhm"}, "message 1.* cut off in its reasoning"),
    ({"messages": [U1, A1 | {"weight": -1}]}, "`weight`.*a number from 0 up"),
    ({"messages": [U1, A1 | {"train": 2}]}, "`train`.*true or false"),
    ({"messages": [U1 | {"train": True}, A1]}, "message 0.*marked for training.*`train_on`"),
    ({"messages": [U1, A1 | {"loss_mask": 0}]}, 'has `loss_mask`.*columns={"loss_mask": None}'),
    (
        {"messages": [U1 | {"images": ["a.png"]}, A1]},
        "has `images`, and this layer reads images only if",
    ),
]


@pytest.mark.parametrize(("row", "message"), BAD_ROWS, ids=lambda value: str(value)[:30])
def test_a_bad_row_is_named_on_all_routes(layer, row, message):
    rows = [{"messages": WHOLE}, row]
    for route, inputs in ((layer, rows), (layer.render, rows), (layer, as_tensors(rows))):
        with pytest.raises(ValueError, match=f"conversation 1: .*{message}"):
            route(inputs)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "Hi"}], "needs `messages`.*`columns`|columns="),
        ([{"messages": GOOD, "label": 2}], "`label` must be true or false"),
        ([{"prompt": "Hi"}], "add_generation_prompt=True"),
        ([{"chosen": "a", "rejected": "b"}], "must be whole conversations"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c", "label": 0}], "pair with a `label`"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c", "rejected2": "d"}], "`rejected2`"),
        (
            [{"prompt": "a", "chosen": "b", "rejected": "c", "hard_rejected": "d"}],
            "`hard_rejected`",
        ),
        ([{"prompt": "a", "chosen": "b", "rejected": "c", "margin": "1.5"}], "`margin` is text"),
        ([{"prompt": GOOD, "chosen": GOOD[1:], "rejected": BAD[1:]}], "message 2.* repeats the"),
        ([{"chosen": json.dumps({"messages": GOOD}), "rejected": "b"}], "saved as text"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c", "winner": "Tie (bothbad)"}], "not the b"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c", "is_tie": True}], "not the better"),
        ([{"prompt": "a", "chosen": "b"}], "only one side.*`rejected`"),
        ([{"chosen": GOOD, "rejected": BAD}, {"messages": GOOD}], "pairs and chats are mixed"),
        (
            [{"chosen": [U1, A1 | {"weight": 2}], "rejected": [U1, BAD[1]]}],
            "a column `loss_weights`",
        ),
        ([{"messages": GOOD, "images": ["a.png"]}], "has `images`"),
        ([{"messages": GOOD, "image_path": "a.png"}], "has `image_path`"),
        ([{"messages": GOOD, "message_loss_mask": [0, 0]}], "`message_loss_mask`.*each message"),
        ([{"messages": GOOD, "train_turns": [1]}], "has `train_turns`"),
        ([{"instruction": "a", "output": "b", "history": [["c"]]}], "pairs of strings"),
    ],
)
def test_a_bad_layout(layer, rows, message):
    for inputs in (rows, as_tensors(rows)):
        with pytest.raises(ValueError, match=message):
            layer(inputs)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"text": ["Hi"]}, r"\['text'\].*needs `messages`"),
        ({"messages": ["Hi"]}, "a list of messages"),
        ({"messages": tf.constant(["Hi"])}, "Messages are a dict of `role` and `content`"),
        ({"messages": [CHAT, None]}, "conversation 1: it has no message"),
        ([{"prompt": "a", "completion": "b"}, {"prompt": "c"}], "conversation 1.*a prompt alone"),
        (chat("Hi", None), "message 1 of `messages` has no content"),
        (chat("Hi", 4), "a string or a list of parts"),
        (chat("Hi", "\ud800"), "not valid Unicode"),
        (
            chat([{"type": "image_url", "image_url": {"url": "a"}}], "b"),
            "an image part.*image_processor",
        ),
        ([U1, A1 | {"train_detail": [{"begin_offset": 5}]}], "`train_detail` that is no list"),
        ([{"messages": GOOD, "label": True}, {"messages": BAD}], "conversation 1.*no `label`"),
        ({"prompt": ["a", "b"], "completion": ["c"]}, "2 examples of `prompt` and 1 of"),
    ],
)
def test_bad_input(layer, inputs, message):
    for route in (layer, layer.render)[: 1 + ("Messages are" not in message)]:
        with pytest.raises((TypeError, ValueError), match=message):
            route(inputs)


def test_the_graph_refuses_an_unknown_role():
    layer = layer_for(None, train_on=["assistant"])
    messages = [{"role": "Narrator", "content": "Hi"}, U1, A1]
    with pytest.raises(ValueError, match=r"\(Narrator\).*role is none of"):
        layer(messages)
    assert lists(layer.render(messages))["input_ids"] == expected_ids(messages)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_on": ["function_call"]}, "is read as a reply"),
        ({"train_on": "user"}, r"such as \['user'\]"),
        ({"train_on": []}, "1 to 8 roles"),
        ({"max_length": 0}, "`max_length` must be from 1"),
        ({"chat_template": "chatml"}, r"'chatml' is no template.*\['default'\]"),
        ({"keep_columns": "id"}, "list of strings"),
        ({"columns": {"prompt": "question"}}, "not 'prompt' to 'question'"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "Pass only one"),
        ({"date": "today"}, "`date` takes a day"),
        ({"chat_template_kwargs": {"tools": [len]}}, "JSON schema"),
        ({"tokenizer": "gpt2"}, "from_pretrained"),
        (
            {"tokenizer": kc.Tokenizer.from_vocabulary(["[UNK]", "[CLS]", "[SEP]"])},
            "no chat template",
        ),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kc.ChatTokenizer(**{"tokenizer": hub.ours("smollm2"), **options})


@pytest.mark.parametrize("role", ["assistnat", " assistant", "Agent"])
def test_an_unknown_role_is_an_error_until_it_is_mapped_or_left_out_of_train_on(role):
    meant = chat("q", "a", "r", "b")
    given = [meant[0], meant[1] | {"role": role}, *meant[2:]]
    with pytest.raises(ValueError, match=r"message 1 \(.*\) has a role that neither"):
        layer_for(CHATML).render(given)
    mapped = layer_for(CHATML, columns={role: "assistant"})
    assert lists(mapped.render(given)) == lists(mapped(given)) == lists(mapped.render(meant))
    kept = layer_for(CHATML, train_on=["assistant"]).render(given)
    assert replies(*lists(kept).values()) == ["b<|im_end|>"]


@pytest.mark.parametrize("row", [{"text": "q", "completion": "a"}, {"system": "s", "output": "a"}])
def test_an_answer_with_no_prompt_is_an_error(layer, row):
    tensors = {name: tf.constant([text]) for name, text in row.items()}
    for route, given in ((layer.render, [row]), (layer, tensors)):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="and no `prompt`"):
            route(given)


def test_a_mark_within_a_note_is_an_error_until_it_is_mapped(tmp_path):
    messages = chat("q", "wrong", "r", "right")
    messages[1]["metadata"] = {"masked": True, "source": "s"}
    (batch,) = kc.data.from_files(saved(tmp_path / "a.jsonl", [{"messages": messages}]), 1)
    mapped = layer_for(CHATML, columns={"metadata.masked": "masked"})
    for given in ([{"messages": messages}], batch):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="metadata.masked"):
            layer_for(CHATML)(given)
        ids, mask = (rows[0] for rows in lists(mapped(given)).values())
        assert replies(ids, mask) == ["right" + END]


@pytest.mark.parametrize("other", [{"role": "user", "content": "So"}, SYSTEM])
def test_a_pair_with_two_prompts_is_refused(layer, other):
    question, reply = chat("Hi", "Hello")
    rows = [{"chosen": [question, reply], "rejected": [other, question, reply]}]
    for given in (rows, as_tensors(rows)):
        with pytest.raises(ValueError, match="answer different prompts"):
            layer(given)
