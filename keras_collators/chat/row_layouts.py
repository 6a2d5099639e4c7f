"""A row of Python values, in any layout, as a `ChatRow`. `tensor_layouts` keeps the same rules."""

import contextlib
import itertools
import math
import numbers
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_collators.chat import complaints, formatted_texts, message_formats, row_images
from keras_collators.chat import spellings as names
from keras_collators.chat.chat_arguments import ChatSettings
from keras_collators.chat.conversation import IMAGE_MARKER, ChatRow, Message, Refusal, name_of
from keras_collators.chat.message_formats import Parsed, is_set, shown
from keras_collators.chat.spellings import Spellings
from keras_collators.keys import LABEL, LOSS_WEIGHTS

_OPENERS = ("system", "developer")
_SPEAKERS = ("user", "assistant", *_OPENERS)
_ALPACA = ("instruction", "input")


class RowReader:
    """Reads one row by its own keys."""

    def __init__(
        self, row: Mapping[str, Any], spellings: Spellings, settings: ChatSettings, from_table: bool
    ) -> None:
        """`row` has our names. `from_table` says that it is known to come from Arrow."""
        if isinstance(request := row.get("input"), Mapping):  # OpenAI's pairs
            row = {**row, "input": None, **spellings.of_row(request)}
        # pandas marks a missing value as NaN.
        self._row = {
            name: value
            for name, value in row.items()
            if value is not None and not (isinstance(value, float) and math.isnan(value))
        }
        self._spellings, self._settings = spellings, settings
        self._parsed: dict[str, list[Parsed]] = {}
        self._from_table = from_table or any(map(_is_null_filled, self._row.values()))

    def read(self) -> ChatRow:
        unread = filter(self._spellings.is_unread_column, self._row)
        if held := [name for name in unread if is_set(self._row[name])]:
            raise Refusal(f"it {names.unread(held[0], held)}")
        if not isinstance(self._row.get(LOSS_WEIGHTS, 1), numbers.Real | np.bool_):
            raise Refusal(complaints.ROW_WEIGHT)
        for name in names.KEPT:
            if isinstance(self._row.get(name), str | bytes):
                raise Refusal(complaints.no_number(name))
        if is_pair := any(name in self._row for name in names.PAIR):
            self._check_order()
        is_judged = self._is_judged()
        if is_pair and is_judged and LABEL not in self._spellings.kept and not self._row[LABEL]:
            raise Refusal(complaints.JUDGED_PAIR)
        sides = self._pair() if is_pair else [self._chat(is_judged)]
        is_weighted = any(parsed.is_weighted for side, _ in sides for parsed in side)
        conversations = [self._weighed(*side, is_pair) for side in sides]
        self._refuse_unused(conversations)
        if not self._spellings.reads_images and any(m.images for own in conversations for m in own):
            raise Refusal(f"it has an image part, {names.NO_PROCESSOR}")
        if self._spellings.reads_images:
            for at, message in (own for messages in conversations for own in enumerate(messages)):
                if message.role in self._spellings.blind_roles and IMAGE_MARKER in (
                    message.text or ""
                ):
                    raise Refusal(f"{name_of(at, message.role)} {complaints.BLIND_ROLE}")
            columns = [self._row.get(name) for name in names.IMAGE_COLUMNS]
            conversations = row_images.attached(
                conversations, columns, self._settings.prepend_images
            )
        return ChatRow(
            tuple(map(_in_call_order, conversations)),
            self._variables(),
            is_weighted and not is_pair,
            is_judged,
        )

    def _check_order(self) -> None:
        """Refuses a pair whose other columns put in doubt that `chosen` is the better answer."""
        deciding = filter(self._spellings.may_name_winner, self._row)
        if held := [name for name in deciding if is_set(self._row[name])]:
            raise Refusal(complaints.unordered(held))
        for name, value in self._row.items():
            pattern = self._spellings.upset_pattern(name)
            if pattern and re.fullmatch(
                pattern, str(message_formats.plain(value, notes=True)).lower()
            ):
                raise Refusal(complaints.upset(name))

    def _is_judged(self) -> bool:
        label = message_formats.plain(self._row.get(LABEL), notes=True)
        if isinstance(label, bool) or LABEL in self._spellings.kept:
            return isinstance(label, bool)
        is_number = isinstance(label, int | float)
        is_meant = is_set(label) and LABEL in self._spellings.columns.values()
        is_meant |= str(label).strip().lower() in names.VERDICTS
        if label not in (0, 1) if is_number else is_meant:
            raise Refusal(complaints.BAD_LABEL)
        return is_number

    def _refuse_unused(self, conversations: Sequence[list[Message]]) -> None:
        """Whichever layout was chosen, each column's texts must have arrived."""
        columns = list(filter(self._spellings.is_said_column, self._row))
        if len(columns) < 2:
            return
        texts = (text for side in conversations for m in side for text in (m.text, m.reasoning))
        said = {"", *map(_stripped, texts)}
        for name in columns:
            if name in self._spellings.kept or not is_set(self._row[name]):
                continue
            with contextlib.suppress(Refusal):
                if name in _ALPACA and _stripped(self._instruction()) in said:
                    continue
                if said.issuperset(map(_stripped, self._texts_of(name))):
                    continue
            raise Refusal(complaints.unused(name))

    def _texts_of(self, name: str) -> list[str | None]:
        column = self._row[name]
        if name not in names.SAID and isinstance(column, numbers.Number | np.bool_):
            return []
        if _is_list(column) and all(isinstance(item, str | bytes) for item in column):
            return list(map(message_formats.to_text, column))
        own = self._history() if name == "history" else self._messages(name, "user")
        return [parsed.message.text for parsed in own]

    def _chat(self, is_judged: bool) -> tuple[list[Parsed], int]:
        """The messages, and how many of them are the prompt."""
        dialogue, answer = self._dialogue(), self._first_of("completion", "output")
        if dialogue and not (_is_open(dialogue) and self._has(answer)):
            return self._with_system(dialogue, len(dialogue) - 1 if is_judged else 0)
        history, prompt = ([], dialogue) if dialogue else (self._history(), self._asked())
        if prompt and answer not in self._row and not self._settings.is_serving:
            raise Refusal(complaints.PROMPT_ALONE)
        told = self._messages(answer, "assistant")
        if told and not (prompt or _is_whole(told)):
            raise Refusal(complaints.ANSWER_ALONE)
        messages, start = _follow(prompt, told, False)
        thought = self._first_of(*names.REASONING_FIELDS)
        last = messages[-1].message if len(messages) > start else None
        if self._has(thought) and last and last.role == "assistant" and not last.reasoning:
            last = last._replace(reasoning=self._text(thought))
            messages[-1] = messages[-1]._replace(message=last)
        if is_judged:  # The label says nothing of the earlier replies.
            return self._with_system(history + messages, len(history) + start)
        if not history or self._settings.train_on == "all":
            return self._with_system(history + messages, start)
        # Alpaca's earlier replies are trained on, as in LLaMA-Factory, but the prompt is not.
        prompt = [Parsed(parsed.message._replace(weight=0.0)) for parsed in messages[:start]]
        return self._with_system(history + prompt + messages[start:], 0)

    def _pair(self) -> list[tuple[list[Parsed], int]]:
        if self._settings.is_serving:
            raise Refusal(complaints.SERVED_PAIR)
        dialogue = self._dialogue()
        if "chosen" not in self._row and dialogue and not _is_open(dialogue):  # ms-swift's pairs
            roles, users = [parsed.message.role for parsed in dialogue], self._spellings.users
            asked = max((at for at, role in enumerate(roles) if role in users), default=0)
            prompt = dialogue[: roles.index("assistant", asked)]
            other = _follow(prompt, self._messages("rejected", "assistant"), True)
            sides = [(dialogue, 0), other]
        elif missing := [name for name in names.PAIR if name not in self._row]:
            raise Refusal(complaints.one_side(missing[0]))
        else:
            is_open = _is_open(dialogue)
            prompt = dialogue if is_open else self._history() + self._asked()
            is_text = not is_open and isinstance(self._row.get("prompt", ""), str | bytes)
            answers = [self._messages(name, "assistant") for name in names.PAIR]
            if not prompt and not all(map(_is_whole, answers)):
                raise Refusal(complaints.NO_PROMPT)
            sides = [_follow(prompt, answer, is_text) for answer in answers]
        sides = [self._with_system(*side) for side in sides]
        (chosen, _), (rejected, _) = sides
        shared = _shared(chosen[:-1], rejected[:-1])
        asking = (*self._spellings.users, *_OPENERS)
        parting = (parsed.message for side in (chosen, rejected) for parsed in side[shared:][:1])
        if len({(m.role, _stripped(m.text)) if m.role in asking else None for m in parting}) > 1:
            raise Refusal(complaints.TWO_PROMPTS)
        return [(messages, max(start, shared)) for messages, start in sides]

    def _dialogue(self) -> list[Parsed]:
        return self._messages(self._first_of(*names.DIALOGUES), None)

    def _asked(self) -> list[Parsed]:
        is_alpaca = self._has("instruction") and self._has("output")
        if not is_alpaca and (self._has("prompt") or not any(map(self._has, _ALPACA))):
            return self._messages(self._first_of("prompt", "instruction", "input"), "user")
        return [_said("user", self._instruction())]

    def _instruction(self) -> str:
        return "\n".join(self._text(name) for name in _ALPACA if self._has(name))

    def _history(self) -> list[Parsed]:
        pairs = self._row["history"] if self._has("history") else ()
        if not _is_list(pairs) or not all(_is_list(pair) and len(pair) == 2 for pair in pairs):
            raise Refusal(complaints.HISTORY)
        return [
            _said(role, self._text("history", text))
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def _with_system(self, messages: list[Parsed], start: int) -> tuple[list[Parsed], int]:
        if not messages or messages[0].message.role in _OPENERS or not self._has("system"):
            return messages, start
        system = self._messages("system", "system")
        return system + messages, start + len(system)

    def _has(self, name: str) -> bool:
        value = self._row.get(name, "")
        return not hasattr(value, "__len__") or len(value) > 0

    def _first_of(self, *columns: str) -> str:
        """The first that holds anything, or else the first that is there."""
        there = [name for name in columns if name in self._row]
        return next(filter(self._has, there), (there or columns)[0])

    def _text(self, name: str, value: Any = None) -> str:
        try:
            return message_formats.to_text(self._row[name] if value is None else value)
        except Refusal as refusal:
            raise Refusal(f"`{name}` {refusal}") from None

    def _messages(self, name: str, role: str | None) -> list[Parsed]:
        """A column's messages. A string is one message of this `role`."""
        column = self._row.get(name, ())
        if role and isinstance(column, str | bytes):
            text = self._text(name)
            if name in formatted_texts.COLUMNS and not self._settings.is_serving:
                formatted_texts.refuse(name, _stripped(text))
            return [_said(role, text)]
        if isinstance(column, Mapping):
            column = [column]
        if not _is_list(column):
            if not self._has(name):
                return []
            wanted = "a string or a list" if role else "a list"
            if isinstance(column, str) and column.lstrip().startswith("["):
                raise Refusal(f"`{name}` is JSON text, as in a CSV. Parse it, or use JSON Lines")
            raise Refusal(
                f"`{name}` is {shown(column)}. Give it {wanted} of messages such as "
                '{"role": "user", "content": "Hi"}'
            )
        if name in self._parsed:
            return self._parsed[name]
        if role and len(column) and all(isinstance(item, str | bytes) for item in column):
            raise Refusal(f"`{name}` {complaints.STRINGS}. It holds {shown(column)}")
        spellings, first = self._spellings, next(iter(column), None)
        if name == "system" and isinstance(first, Mapping) and spellings.is_part(first):
            column = [{"role": "system", "content": column}]
        messages: list[Parsed] = []
        for at, given in enumerate(column):
            try:
                _append(messages, message_formats.parse(given, spellings, self._from_table, column))
            except Refusal as refusal:
                raise Refusal(f"message {at} of `{name}` {refusal}") from None
        self._parsed[name] = messages
        return messages

    def _weighed(self, messages: list[Parsed], start: int, is_pair: bool) -> list[Message]:
        """Gives the weight 0 to all that is not trained on, such as the first `start` messages."""
        if not messages:
            raise Refusal(complaints.no_message(self._row))
        if start and start < len(messages):
            last, first = (parsed.message for parsed in messages[start - 1 : start + 1])
            if last.role == first.role == "assistant" and last.text and last.text == first.text:
                raise Refusal(f"{name_of(start, first.role)} {complaints.REPEATED_REPLY}")
        settings = self._settings
        train_on = "assistant" if is_pair else settings.train_on
        roles = ("assistant",) if isinstance(train_on, str) else train_on
        chosen = [
            at
            for at, parsed in enumerate(messages)
            if train_on == "all" or (at >= start and parsed.message.role in roles)
        ]
        if settings.train_on in ("assistant", "last") and not settings.is_serving:
            for at, role in enumerate(parsed.message.role for parsed in messages):
                if role not in self._spellings.known_roles:
                    raise Refusal(f"{name_of(at, role)} {complaints.unknown_role(role)}")
        if not chosen and not settings.is_serving:
            raise Refusal(complaints.no_reply(roles))
        trained = [at for at in chosen if messages[at].message.weight]
        weighed = {*trained[-1:]} if train_on == "last" else {*trained}
        if is_pair and {messages[at].message.weight for at in weighed} != {1}:
            raise Refusal(complaints.WEIGHED_PAIR)
        found = []
        for at, (message, _, wants_training, _) in enumerate(messages):
            if at not in weighed:
                if wants_training and at >= start and message.role not in roles:
                    raise Refusal(f"{name_of(at, message.role)} {complaints.UNTRAINED_ROLE}")
                message = Message(*message[:4], 0.0, *message[5:])
            elif settings.refuses_empty and message.is_empty_reply():
                raise Refusal(f"{name_of(at, message.role)} {complaints.EMPTY_REPLY}")
            elif not settings.is_serving and message.ends_in_reasoning():
                raise Refusal(f"{name_of(at, message.role)} {complaints.UNCLOSED_REASONING}")
            found.append(message)
        return found

    def _variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        for name in (*self._spellings.variables, *reversed(names.VARIABLES)):
            try:
                variables |= self._variable(name, self._row[name]) if self._has(name) else {}
            except Refusal as refusal:
                raise Refusal(f"`{name}` {refusal}") from None
        return variables

    def _variable(self, name: str, given: Any) -> dict[str, Any]:
        """A file gives objects as JSON text, so nothing here may tell the two forms apart."""
        value = message_formats.plain(given, self._from_table)
        is_text = isinstance(value, str)
        if name in names.VARIABLES:
            value = message_formats.from_json(value, "text", False)
        elif is_text and value.startswith(("{", "[")):
            with contextlib.suppress(Refusal):
                value = message_formats.from_json(value, "text", False)
        if value in (None, [], {}):
            return {}
        if name in ("tools", "functions"):
            # The exception is ShareGPT's text, which `from_files` never makes under this name.
            is_sharegpt = is_text and "tools" not in self._spellings.columns.values()
            return {"tools": _tools(value, is_sharegpt or name == "functions")}
        if name == "documents" and not isinstance(value, list | dict):
            raise Refusal("must be a list")
        if name != "chat_template_kwargs":
            return {name: value}
        if not isinstance(value, dict) or value.keys() & complaints.OWN_VARIABLES:
            raise Refusal(f"must be a dict without {complaints.OWN_VARIABLES}")
        return {key: item for key, item in value.items() if item is not None}


def to_tools(given: Any) -> list[Any]:
    return _tools(message_formats.from_json(given, "text", False), isinstance(given, str | bytes))


def _tools(tools: Any, wraps: bool) -> list[Any]:
    """`wraps` gives ShareGPT's and OpenAI's older bare functions the form that templates read."""
    found = []
    for item in tools if isinstance(tools, list) else [tools]:
        tool = message_formats.from_json(item, "text", False) if isinstance(item, str) else item
        if isinstance(tool, list) and isinstance(item, str):  # ShareGPT's text, by `json_columns`
            found += _tools(tool, True)
            continue
        if not isinstance(tool, dict):
            raise Refusal(f"holds {tool!r:.100}, where a tool's JSON schema belongs")
        function = tool.get("function", tool)
        if isinstance(function, dict) and isinstance(text := function.get("parameters"), str):
            function["parameters"] = message_formats.from_json(text, "`parameters`", False)
        if _has_null_parameter(tool):
            tool = message_formats.plain(tool, from_table=True)
        is_bare = wraps and "function" not in tool
        found.append({"type": "function", "function": tool} if is_bare else tool)
    return found


def _has_null_parameter(tool: Any) -> bool:
    """No schema has one, so Arrow has given this tool the parameters of others."""
    for key in ("function", "parameters", "properties"):
        tool = tool.get(key, tool) if isinstance(tool, dict) else None
    return isinstance(tool, dict) and None in tool.values()


def _append(messages: list[Parsed], parsed: Parsed) -> None:
    """A turn of calls joins the reply before it, which would otherwise teach to stop too soon."""
    call = parsed.message
    reply = messages[-1].message if messages and parsed.is_call_alone else None
    # No stop is learned from a reply that is turned off.
    if not reply or reply.role != "assistant" or (call.weight and not reply.weight):
        messages.append(parsed)
    elif call.weight != reply.weight:
        raise Refusal("is a call of the reply before it, with another weight. Give both the same")
    elif _stripped(call.text) or call.reasoning:
        raise Refusal("is a call of the reply before it. Move its words and reasoning to that one")
    else:
        reply = reply._replace(calls=reply.calls + call.calls)
        messages[-1] = messages[-1]._replace(message=reply)


def _in_call_order(messages: list[Message]) -> list[Message]:
    """Sorts each run of results, as many templates pair them with their calls by place alone."""
    for at, reply in enumerate(messages):
        if len(reply.calls) < 2:
            continue
        run = list(itertools.takewhile(lambda m: m.role not in _SPEAKERS, messages[at + 1 :]))
        ids, tools = [c.fields.get("id") for c in reply.calls], [c.name for c in reply.calls]
        for field, keys in (("tool_call_id", ids), ("name", tools)):
            own = [result.fields.get(field) for result in run]
            if all(key is not None and keys.count(key) == 1 for key in own):
                run.sort(key=lambda result: keys.index(result.fields[field]))  # noqa: B023
                messages[at + 1 : at + 1 + len(run)] = run
                break
    return messages


def _follow(prompt: list[Parsed], answer: list[Parsed], is_copy: bool) -> tuple[list[Parsed], int]:
    """An answer after its prompt, which it may repeat. `is_copy` says that a whole one does."""
    if _is_whole(answer):
        asked, told = (
            [m for m in side if m.message.role not in _OPENERS] for side in (prompt, answer)
        )
        if is_copy or (asked and _shared(asked, told) == len(asked)):
            has_system = answer[0].message.role in _OPENERS
            system = [] if has_system else [m for m in prompt if m.message.role in _OPENERS]
            start = 0 if is_copy else len(system) + len(answer) - len(told) + len(asked)
            return system + answer, start
    return prompt + answer, len(prompt)


def _shared(first: Sequence[Parsed], second: Sequence[Parsed]) -> int:
    same = (a.message.says_the_same(b.message) for a, b in zip(first, second, strict=False))
    return [*same, False].index(False)


def _stripped(text: str | None) -> str:
    return (text or "").strip(string.whitespace)


def _said(role: str, text: str) -> Parsed:
    return Parsed(Message(role, text))


def _is_open(dialogue: Sequence[Parsed]) -> bool:
    return bool(dialogue) and dialogue[-1].message.role != "assistant"


def _is_whole(answer: Sequence[Parsed]) -> bool:
    return bool(answer) and answer[0].message.role in ("user", *_OPENERS)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _is_null_filled(column: Any) -> bool:
    """Whether Arrow has been at a conversation: only it gives a user's message `tool_calls`."""
    return _is_list(column) and any(
        type(message) is dict
        and message.get("tool_calls", ()) is None
        and message.get("role") == "user"
        for message in column[:2]
    )
