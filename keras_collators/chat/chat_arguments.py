"""Checks a ChatTokenizer's arguments."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_collators.arguments import Arguments
from keras_collators.chat import complaints, message_formats
from keras_collators.chat import spellings as names
from keras_collators.chat.conversation import Refusal
from keras_collators.chat.sandbox import MAX_TEMPLATE_CHARACTERS
from keras_collators.keys import IMAGES
from keras_collators.tokenizers.tokenizer import Tokenizer
from keras_collators.tokenizers.tokenizer import to_tokenizer as adopt

_CHECK = Arguments("ChatTokenizer")
# Each role multiplies the contexts to probe.
_MAX_ROLES = 8


class ChatSettings(NamedTuple):
    """The arguments that both routes go by."""

    train_on: str | tuple[str, ...]
    add_generation_prompt: bool
    continue_final_message: bool | str
    max_length: int | None
    drop_reasoning: bool
    allow_empty_replies: bool
    prepend_images: bool

    @property
    def is_serving(self) -> bool:
        return self.add_generation_prompt or bool(self.continue_final_message)

    @property
    def refuses_empty(self) -> bool:
        return not self.allow_empty_replies and not self.is_serving

    @property
    def base_weight(self) -> float:
        """The weight of the template's own text."""
        return float(self.train_on == "all")


def to_tokenizer(tokenizer: Any) -> Tokenizer:
    """Ours, finding the special tokens that the template writes."""
    tokenizer = adopt(_CHECK, tokenizer)
    if tokenizer.split_special_tokens:
        return Tokenizer.from_config(tokenizer.get_config() | {"split_special_tokens": False})
    return tokenizer


def choose_template(tokenizer: Tokenizer, given: str | None, has_tools: bool) -> str:
    """As in transformers, tools take the tokenizer's `tool_use` template unless one is given."""
    _CHECK.instance("chat_template", given, str | None, "a string")
    own = tokenizer.chat_template
    named = dict(own) if isinstance(own, Mapping) else {"default": own} if own else {}
    usual = "tool_use" if has_tools and "tool_use" in named else "default"
    source = named.get(usual if given is None else given, given)
    if source is None or ("{{" not in source and "{%" not in source):
        found = f"{given!r:.80} is no template, and " if given is not None else ""
        raise ValueError(
            f"ChatTokenizer: {found}this tokenizer has {list(named) or 'no chat template'}. Pass "
            "the text of a Jinja template as `chat_template`, or load a chat model's tokenizer."
        )
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise ValueError(
            f"ChatTokenizer: `chat_template` has {len(source)} characters, over the limit of "
            f"{MAX_TEMPLATE_CHARACTERS}."
        )
    return source


def check_train_on(value: Any) -> str | tuple[str, ...]:
    if isinstance(value, str):
        if value not in ("assistant", "last", "all"):
            raise ValueError(
                'ChatTokenizer: `train_on` must be "assistant", "last", "all" or a list of roles, '
                f"such as [{value!r}], not {value!r}."
            )
        return value
    roles = check_names("train_on", value)
    if not 0 < len(roles) <= _MAX_ROLES:
        raise ValueError(f"ChatTokenizer: `train_on` takes 1 to {_MAX_ROLES} roles, not {value}.")
    if calls := [role for role in roles if role.lower() in names.CALL_ROLES]:
        raise ValueError(
            f"ChatTokenizer: a {calls[0]!r} turn is read as a reply, so `train_on` takes "
            '"assistant" for it. To train on calls alone, give the other replies a `weight` of 0.'
        )
    return roles


def check_names(name: str, values: Any) -> tuple[str, ...]:
    is_list = isinstance(values, Sequence) and not isinstance(values, str)
    if not is_list or not all(isinstance(value, str) for value in values):
        raise TypeError(f"ChatTokenizer: `{name}` takes a list of strings, not {values!r}.")
    return tuple(values)


def check_date(value: Any) -> str | None:
    try:
        return None if value is None else datetime.datetime.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError(
            f'ChatTokenizer: `date` takes a day such as "2025-07-01", not {value!r}.'
        ) from None


def check_variables(variables: Any) -> str:
    variables = _CHECK.instance("chat_template_kwargs", variables, Mapping | None, "a dict") or {}
    if own := sorted(variables.keys() & complaints.OWN_VARIABLES):
        raise ValueError(f"ChatTokenizer sets {own} itself. Take it out of `chat_template_kwargs`.")
    try:
        return json.dumps(message_formats.plain(variables), ensure_ascii=False)
    except Refusal as refusal:
        raise TypeError(f"ChatTokenizer: `chat_template_kwargs` {refusal}.") from None


def check_columns(columns: Any) -> dict[str, str | None]:
    columns = dict(_CHECK.instance("columns", columns, Mapping | None, "a dict") or {})
    fields = (*names.FIELDS, "name", "tool_call_id")
    known = list(dict.fromkeys([*names.COLUMNS, *names.KEPT, IMAGES, *fields, *names.ROLES]))
    for name, meant in columns.items():
        if not isinstance(name, str) or (meant is not None and meant not in known):
            raise ValueError(
                "ChatTokenizer: `columns` maps a name in the data to None or to one of ours, "
                f'as in {{"question": "prompt"}}, and not {name!r} to {meant!r}. Those are '
                f"{', '.join(known)}."
            )
    if list(columns.values()).count(IMAGES) > 1:
        raise ValueError(
            "ChatTokenizer: `columns` maps several columns to `images`. Join them into one list, "
            "in the order of their markers."
        )
    return columns


def check_continuation(value: Any, add_generation_prompt: bool) -> bool | str:
    name = "continue_final_message"
    if isinstance(value, str):
        value = _CHECK.choice(name, value, ("content", *names.REASONING_FIELDS))
    else:
        value = _CHECK.flag(name, value)
    if value and add_generation_prompt:
        raise ValueError(
            f"ChatTokenizer: `{name}` goes on with the last message, and `add_generation_prompt` "
            "starts a new one. Pass only one."
        )
    return value
