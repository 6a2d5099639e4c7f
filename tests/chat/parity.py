"""Compares ChatTokenizer with `apply_chat_template`, on the templates that the trl package ships.

    python -m tests.chat.parity chats.jsonl [TEMPLATE ...]

The tests run this on some templates; the command runs it on all. Give it a few dozen `messages`:
each is rendered 12 ways for each template.
"""

import collections
import functools
import importlib.util
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import transformers

import keras_collators as kc
from keras_collators.chat import encoding, routes
from tests.tokenizers import hub

REASONING = "<think>\nLet me see.\n</think>\n\n"


@functools.cache
def templates():
    spec = importlib.util.find_spec("trl")  # Its files are enough: importing it needs torch.
    paths = Path(spec.origin).parent.glob("chat_templates/*.jinja")
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(paths)}


@functools.cache
def peer():
    return transformers.AutoTokenizer.from_pretrained(hub.NAMES["smollm2"])


def reference_text(template, messages, **options):
    """None where the template rejects the conversation."""
    try:
        return peer().apply_chat_template(
            messages, chat_template=template, tokenize=False, **options
        )
    except Exception:
        return None


def reference_ids(text):
    return hub.peer("smollm2").encode(text, add_special_tokens=False).ids


def variants(chat):
    """The conversation, changed in each way that templates are known to mind."""

    def edit(change, roles, which=slice(None)):
        chosen = [i for i, m in enumerate(chat) if m["role"] in roles][which]
        return [
            m | {"content": change(m["content"])} if i in chosen else m for i, m in enumerate(chat)
        ]

    both, last = ("user", "assistant"), slice(-1, None)
    return {
        "plain": chat,
        "system": [{"role": "system", "content": "Be brief."}, *chat],
        "empty system": [{"role": "system", "content": ""}, *chat],
        "spaces": edit(lambda text: f"\n {text} \n", both),
        "repeated": [chat[0], *chat[:2], *chat[1:], chat[-1]],
        "reply first": chat[1:] or chat,
        "empty": edit(lambda text: "", both, slice(1, 3)),
        "empty reply": edit(lambda text: "", ["assistant"], last),
        "reasoning": edit(lambda text: REASONING + text, ["assistant"]),
        "no reasoning": edit(lambda text: "<think>\n\n</think>\n\n" + text, ["assistant"]),
        "reasoning apart": [
            m | {"reasoning_content": "Hm."} if m["role"] == "assistant" else m for m in chat
        ],
        "closed reasoning": edit(lambda text: "Hm.\n</think>\n\n" + text, ["assistant"]),
    }


@functools.cache
def _encoder():
    return encoding.ChatEncoder(hub.ours("smollm2").pipeline, "", None)


def layer_for(template, **options):
    """A layer on SmolLM2's vocabulary. All share one trace of it, which saves a second each."""
    with mock.patch.object(routes, "ChatEncoder", lambda *_: _encoder()):
        return kc.ChatTokenizer(hub.ours("smollm2"), chat_template=template, **options)


def lists(features):
    return {
        name: rows.to_list() if hasattr(rows, "to_list") else rows.numpy().tolist()
        for name, rows in features.items()
    }


def decode(ids):
    return hub.peer("smollm2").decode(ids, skip_special_tokens=False)


def replies(ids, mask):
    """The text of each masked run."""
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [decode([token for token, _ in run]) for is_masked, run in runs if is_masked]


def outcome(layer, chats):
    """How both routes compare with transformers, and with each other, on a batch."""
    options = {"add_generation_prompt": layer.add_generation_prompt}
    texts = [reference_text(layer.chat_template, chat, **options) for chat in chats]
    results = []
    for route in (layer, layer.render):
        try:
            results.append(lists(route(chats)))
        except ValueError as error:
            assert "render" in str(error) or "the template" in str(error)
            results.append(None)
    graph, host = results
    if None in texts:
        return "the template refuses" if graph is host is None else "WRONG: accepted"
    if host is None or host["input_ids"] != list(map(reference_ids, texts)):
        return "WRONG: render"
    return "render only" if graph is None else "equal" if graph == host else "WRONG: graph"


def main(path, *names):
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    cases = [variants(json.loads(line)["messages"]) for line in lines]
    totals = collections.Counter()
    for name in names or templates():
        layer = layer_for(templates()[name], drop_reasoning=True, allow_empty_replies=True)
        found = {kind: outcome(layer, [case[kind] for case in cases]) for kind in cases[0]}
        totals.update(found.items())
        print(name, {kind: o for kind, o in found.items() if o != "equal"}, flush=True)
    for (kind, result), count in sorted(totals.items()):
        print(f"{kind}: {result} for {count} templates")


if __name__ == "__main__":
    main(*sys.argv[1:])
