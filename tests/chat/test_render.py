"""Tool calls, and whatever else only the template itself can do."""

import json
import re

import datasets
import pyarrow as pa
import pytest
import tensorflow as tf

import keras_collators as kc
from keras_collators.chat import sandbox
from tests import manual
from tests.chat import parity
from tests.chat.parity import decode, layer_for, lists, reference_ids, reference_text, replies
from tests.chat.samples import CHAT, CHATML, THINKING, TOOLS, chat, each

SCHEMA = {
    "name": "weather",
    "description": "Looks outside",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
TOOL_LIST = [{"type": "function", "function": SCHEMA}]


def with_call(city="Oslo", result='{"sky": "grey"}'):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    messages = chat("Is it wet?", "", result, "Soon.", roles="uata")
    messages[1]["tool_calls"] = [call]
    return messages


@pytest.fixture(scope="module")
def tool_layer():
    return layer_for(TOOLS)


def test_a_call_is_trained_on_and_its_result_is_not(tool_layer):
    ids, mask = lists(tool_layer.render(with_call(), tools=TOOL_LIST)).values()
    assert ids == reference_ids(reference_text(TOOLS, with_call(), tools=TOOL_LIST))
    call = '<call>{"name": "weather", "arguments": {"city": "Oslo"}}</call>'
    assert replies(ids, mask) == [call + "<|im_end|>", "Soon.<|im_end|>"]


QUESTION, CALLING, RESULT, ANSWER = with_call()
FUNCTION = CALLING["tool_calls"][0]["function"]
AS_TEXT = FUNCTION | {"arguments": '{"city":"Oslo"}'}
TURNS = {
    "human": "Is it wet?",
    "function_call": json.dumps(FUNCTION),
    "observation": '{"sky": "grey"}',
    "gpt": "Soon.",
}


def calling(result=RESULT, **reply):
    return {
        "messages": [QUESTION, {"role": "assistant", **reply}, result, ANSWER],
        "tools": TOOL_LIST,
    }


SPELLINGS = {
    "arguments as text": calling(content=None, tool_calls=[{"id": "1", "function": AS_TEXT}]),
    "a bare call": calling(tool_calls=[FUNCTION]),
    "function_call": calling(RESULT | {"role": "function"}, function_call=AS_TEXT)
    | {"tools": None, "functions": [SCHEMA]},
    "a typed part": calling(content=[{"type": "tool_call", "value": json.dumps(FUNCTION)}]),
    "a role": calling(role="tool_call", content=json.dumps(FUNCTION)),
    "an object as the result": calling(RESULT | {"content": {"sky": "grey"}}, **CALLING),
    "sharegpt": {
        "conversations": [{"from": role, "value": text} for role, text in TURNS.items()],
        "tools": json.dumps([SCHEMA]),
    },
}


@pytest.mark.parametrize("name", ["qwen2_5", "glm4moe", "llama3_1"])
def test_every_spelling_of_a_call(name):
    template = parity.templates()[name]
    features = layer_for(template).render(list(SPELLINGS.values()))
    expected = reference_ids(reference_text(template, with_call(), tools=TOOL_LIST))
    assert features["input_ids"].to_list() == [expected] * len(SPELLINGS)


def test_a_template_that_wants_arguments_as_text_gets_them():
    template = parity.templates()["deepseekv3"]
    row = calling(content="", tool_calls=[{"type": "function", "function": AS_TEXT}])["messages"]
    given, dumped = layer_for(template).render([row, with_call()])["input_ids"].to_list()
    assert given == reference_ids(reference_text(template, row))
    assert decode(dumped) == decode(given).replace('"city":', '"city": ')


def test_each_call_keeps_its_own_keys_through_arrow(tool_layer):
    rows = [{"messages": with_call()}, {"messages": with_call()}]
    rows[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"a": 1}
    other = SCHEMA | {"parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
    rows[0]["tools"], rows[1]["tools"] = TOOL_LIST, [{"type": "function", "function": other}]
    expected, dataset = lists(tool_layer.render(rows)), datasets.Dataset.from_list(rows)
    for form in (pa.Table.from_pylist(rows), dataset, list(dataset), dataset[:]):
        assert lists(tool_layer.render(form)) == expected
    assert '{"city": null}' in decode(lists(tool_layer.render(with_call(None)))["input_ids"])


def test_tools_take_the_tool_use_template():
    named = {
        "default": each("{{ m.content }}[SEP]"),
        "tool_use": "{{ tools | tojson }}" + each("{{ m.content }}[CLS]"),
    }
    tokenizer = kc.Tokenizer.from_vocabulary(
        ["[UNK]", "[CLS]", "[SEP]", *"ab"], chat_template=named
    )
    rows = [{"messages": chat("a", "b")}, {"messages": chat("a", "b"), "tools": [{"name": "b"}]}]
    plain, with_tools = kc.ChatTokenizer(tokenizer).render(rows)["input_ids"].to_list()
    assert (plain, with_tools[-4:]) == ([3, 2, 4, 2], [3, 1, 4, 1])
    assert (
        kc.ChatTokenizer(tokenizer, chat_template_kwargs={"tools": TOOL_LIST}).chat_template
        == named["tool_use"]
    )
    assert kc.ChatTokenizer(tokenizer, chat_template="tool_use").chat_template == named["tool_use"]


def test_the_layer_s_own_tools_reach_the_graph():
    options = {"chat_template_kwargs": {"tools": TOOL_LIST}}
    layer = layer_for(TOOLS, **options)
    assert lists(layer(CHAT)) == lists(layer.render(CHAT))
    assert lists(layer(CHAT))["input_ids"] == reference_ids(
        reference_text(TOOLS, CHAT, tools=TOOL_LIST)
    )
    with pytest.raises(ValueError, match="leaves out number 0 of its `tools`"):
        layer_for(CHATML, **options)(CHAT)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (with_call(), "it has `tool_calls`.*`render`"),
        ({"messages": CHAT, "tools": TOOL_LIST}, "`tools`.*`render`"),
        ({"messages": [CHAT], "tools": tf.constant(["[{}]"])}, "`tools`.*`render`"),
        ({"messages": CHAT, "chat_template_kwargs": {"a": 1}}, "`chat_template_kwargs`.*`render`"),
    ],
)
def test_the_graph_points_to_render(tool_layer, inputs, message):
    with pytest.raises(ValueError, match=message):
        tool_layer(inputs)


def test_empty_tools_and_calls_are_none(tool_layer):
    example = {"messages": [m | {"tool_calls": []} for m in CHAT], "tools": "[]"}
    assert (
        lists(tool_layer(example)) == lists(tool_layer.render(example)) == lists(tool_layer(CHAT))
    )
    template = parity.templates()["llama3_1"]
    assert lists(layer_for(template).render(example))["input_ids"] == reference_ids(
        reference_text(template, CHAT)
    )


def test_special_tokens_in_tools_stay_text(tool_layer):
    end = "<|im_end|>"
    ids, mask = lists(tool_layer.render(with_call(end, end), tools=[{end: end}])).values()
    assert ids.count(2) == 5  # the list of tools, and four messages
    assert len(replies(ids, mask)) == 2


THOUGHTFUL = [QUESTION, ANSWER | {"reasoning_content": "Hm."}]


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("smollm2", {"messages": with_call()}, r"call 0 of message 1 \(assistant\)"),
        (
            "smollm2",
            calling(content=None, tool_calls=[FUNCTION]) | {"tools": []},
            "call 0 of message 1",
        ),
        ("smollm2", {"messages": CHAT, "tools": TOOL_LIST}, 'columns={"tools": None}'),
        ("smollm2", {"messages": CHAT, "documents": [{"text": "a"}]}, "`documents`"),
        ("smollm2", {"messages": THOUGHTFUL}, "reasoning of message 1.*drop_reasoning=True"),
        (
            "deepseek_r1_distill",
            {"messages": chat("a", "<think>b</think>c")},
            "drop_reasoning=True",
        ),
        ("gptoss", calling(tool_calls=[FUNCTION, FUNCTION]), "call 1 of message 1"),
        ("qwen3", {"messages": [{"role": "critic", "content": "a"}, *CHAT]}, "text of message 0"),
    ],
)
def test_what_the_template_leaves_out_is_an_error(name, row, message):
    with pytest.raises(ValueError, match=f"conversation 0: the template leaves out.*{message}"):
        layer_for(parity.templates()[name], train_on=["assistant"]).render([row])


def test_a_template_that_cuts_a_text_or_drops_a_number():
    cutting = layer_for(each("{{ m.content[:5] }}<|im_end|>"))
    with pytest.raises(ValueError, match="cuts or rewrites"):
        cutting.render(CHAT)
    names_only = layer_for(TOOLS.replace("call.function | tojson", "call.function.name"))
    with pytest.raises(ValueError, match="leaves out `city` from the arguments"):
        names_only.render(with_call(7))


def test_gemma_s_text_beside_a_call_is_trained_on():
    messages = [QUESTION, CALLING | {"content": "Let me see."}, RESULT]
    found = replies(*lists(layer_for(parity.templates()["gemma4"]).render(messages)).values())
    assert "Let me see.<turn|>" in found[1] and "Oslo" in found[0] and "grey" not in "".join(found)


def test_each_reply_has_its_true_context():
    template = parity.templates()["qwen3"]
    messages = chat("a", "<think>\none\n</think>\n\nb", "c", "d")
    messages[3]["content"] = [{"type": "reasoning", "value": "two"}, {"type": "text", "value": "d"}]
    rows = [{"messages": CHAT, "id": 5}, {"messages": []}, {"messages": messages, "id": 7}]
    features, sources, failures = layer_for(template, keep_columns=["id"]).render_rows(rows)
    assert (sources.tolist(), list(failures)) == ([0, 2, 2], [1])
    ids, (_, *masks) = features["input_ids"].to_list(), features["completion_mask"].to_list()
    assert features["id"].numpy().tolist() == [5, 7, 7]
    for at, example, mask, thought in zip((1, 3), ids[1:], masks, ("one", "two"), strict=True):
        reply = f"<think>\n{thought}\n</think>\n\n{'abcd'[at]}<|im_end|>"
        prompt = reference_text(template, messages[:at], add_generation_prompt=True)
        assert (decode(example), replies(example, mask)) == (prompt + reply + "\n", [reply])


def test_a_reply_follows_its_generation_prompt_where_the_template_would_drop_some_of_that():
    template = parity.templates()["gptoss"]
    messages = [QUESTION, CALLING | {"thinking": "Hm."}, RESULT, ANSWER]
    first, second = layer_for(template).render(messages)["input_ids"].to_list()
    assert decode(first) == reference_text(template, messages[:2])
    prompt = reference_text(template, messages[:3], add_generation_prompt=True)
    assert decode(second) == prompt + "<|channel|>final<|message|>Soon.<|return|>"


def test_reasoning_is_dropped_only_on_purpose():
    end, thoughts = "<|im_end|>", chat("a", "<think>one</think> b", "c", "<think>two</think>d")
    separate = [*thoughts[:3], {"role": "assistant", "content": "d", "reasoning_content": "two"}]
    layer, dropping = layer_for(THINKING), layer_for(THINKING, drop_reasoning=True)
    for messages, last in [
        (thoughts, "<think>two</think>d"),
        (separate, "<think>two</think>d"),
        (chat(*"abcd"), "d"),
    ]:
        for route in (dropping, dropping.render):
            assert replies(*lists(route(messages)).values()) == ["b" + end, last + end]
    with pytest.raises(ValueError, match="message 1.*drop_reasoning=True.*`render`"):
        layer(thoughts)
    with pytest.raises(ValueError, match="can be split.*drop_reasoning=True"):
        layer.render({"chosen": thoughts, "rejected": chat("a", "e")})
    in_prompt = {"prompt": thoughts[:3], "completion": thoughts[3:]}
    assert lists(layer(in_prompt)) == lists(layer.render(in_prompt))


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_the_work_is_linear_in_the_conversation(name, monkeypatch):
    """Counts the messages that the template is given."""
    layer, run, counts = layer_for(parity.templates()[name]), sandbox.Sandbox.run, []

    def counting(self, requests, watch=False):
        counts.extend(len(request["messages"]) for request in requests)
        return run(self, requests, watch)

    monkeypatch.setattr(sandbox.Sandbox, "run", counting)
    turns = [m | {"content": f" {m['content']} "} for m in with_call()] * 500
    ids, mask = lists(layer.render(turns)).values()
    assert len(replies(ids, mask)) == 1000
    assert sum(counts) < 5 * len(turns)


def test_errors(tool_layer):
    with pytest.raises(TypeError, match="no symbolic tensors"):
        tf.data.Dataset.from_tensors({"prompt": ["a"], "completion": ["b"]}).map(tool_layer.render)
    with pytest.raises(ValueError, match="is no JSON"):
        tool_layer.render([{"from": "function_call", "value": "call me"}])
    strict = layer_for(TOOLS + "{{ raise_exception('Too short') if messages | length < 3 }}")
    with pytest.raises(ValueError, match=r"conversation 1: the template rejects it \(Too short"):
        strict.render([CHAT, CHAT[:2]])


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("qwen3", "<tool_call>", "</tool_call><|im_end|>"),
        ("llama3_1", '{"name"', "}}<|eot_id|>"),
        ("gptoss", " to=functions.weather", "}<|call|>"),
        ("glm4moe", "<tool_call>", "</tool_call><|observation|>"),
    ],
)
def test_calls_in_a_published_template(name, start, end):
    template = parity.templates()[name]
    ids, mask = lists(layer_for(template).render(with_call(), tools=TOOL_LIST)).values()
    assert ids == reference_ids(reference_text(template, with_call(), tools=TOOL_LIST))
    call, answer = replies(ids, mask)
    assert start in call[: len(start) + 2] and end in call[-len(end) - 1 :]
    assert "grey" not in call + answer and "Soon." in answer


def test_contents_in_parts():
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content[0].text }}<|im_end|>{% endfor %}"
    messages = chat(*([{"type": "text", "text": text}] for text in ("Hi", "<|im_end|>")))
    ids, mask = lists(layer_for(template).render(messages)).values()
    assert ids.count(2) == 2
    assert replies(ids, mask) == ["<|im_end|><|im_end|>"]


def test_the_manual_s_layouts():
    page = (manual.ROOT / "docs" / "chat.md").read_text(encoding="utf-8")
    rows = [json.loads(row) for row in re.findall(r"^\| .* \| `(\{.*\})` \|$", page, re.MULTILINE)]
    layer = layer_for(parity.templates()["qwen3"])
    assert len(rows) == 14
    for row in rows:
        features = lists(layer.render(row))
        ids = features.get("input_ids") or features["rejected_ids"]
        mask = features.get("completion_mask") or features["rejected_assistant_masks"]
        assert re.search("Hello|Go away|add", replies(ids, mask)[0])


def test_an_earlier_conversation_with_the_same_roles_changes_nothing():
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ '!' if 'loud' in m.content }}\\n"
        "{{ m.content | trim }}<|im_end|>{% endfor %}"
    )
    texts = ["calm", "other", "loud", " padded ", "<|im_end|>.", "calm again"]
    rows = [{"prompt": "Hi", "completion": text} for text in texts]
    layer = layer_for(template)
    in_turn = [lists(layer.render(row)) for row in rows * 2]
    assert in_turn == [lists(layer_for(template).render(row)) for row in rows] * 2
    assert replies(*in_turn[1].values()) == ["other<|im_end|>"]
