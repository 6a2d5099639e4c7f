"""Bare strings that are a conversation already, and so must not become one message."""

import re

from keras_collators.chat.conversation import Refusal
from keras_collators.chat.spellings import ANSWERS

COLUMNS = ("prompt", *ANSWERS)
_ROLE = r"""["'](role|from)["']\s*:\s*["'](?i:system|user|assistant|human|gpt)["']"""
_TEXT = r"""["'](content|value)["']\s*:"""
_WRAPPER = r"""\{\s*["'](messages|conversations)["']\s*:\s*"""
_PRINTED_MESSAGES = rf"(?s)\s*({_WRAPPER})?(\[\s*)?\{{\s*({_ROLE}.*{_TEXT}|{_TEXT}.*{_ROLE}).*"
_OPENING_TAG = (
    r"<\|(im_start|begin_of_text|start_header_id|start|system|user)\|>|<\|turn>|<start_of_turn>"
    r"|<bos>|(<s>\s*)?\[INST\]|<｜(begin▁of▁sentence|User)｜>"
)
_CLOSING_TAG = (
    r"<\|(im_end|eot_id|end_of_text|endoftext|end|return|assistant)\|>|<turn\|>|<end_of_turn>"
    r"|<eos>|</s>|\[/INST\]|<｜(end▁of▁sentence|Assistant)｜>"
    r"|(\n|### )Assistant:|ASSISTANT:|### Response:"
)
_TEMPLATED = rf"(?s)\s*({_OPENING_TAG}).*|.*({_CLOSING_TAG})\s*"
_AS_TEXT = "If it is meant as text, give it as the `content` of a message"
# What is wrong with a string that fits each pattern, which is for Python and for the graph alike.
PROBLEMS = {
    _PRINTED_MESSAGES: (
        "is messages that were saved as text, as in a CSV, and would be trained on as such. Parse "
        f"them, or save the data as JSON Lines or Parquet. {_AS_TEXT}"
    ),
    _TEMPLATED: (
        "begins or ends with a template's tag or header, so it would get a template twice. Remove "
        f"those, and give each turn as a message. {_AS_TEXT}"
    ),
}
# One of the patterns can fit only a text that begins or ends so.
_FIRSTS, _LASTS = ("[", "{", "<"), (">", "]", ":")


def refuse(column: str, stripped: str) -> None:
    if not stripped.startswith(_FIRSTS) and not stripped.endswith(_LASTS):
        return
    # Python would seek a closing tag at every character, and only the ends matter.
    text = stripped if stripped.startswith(("[", "{")) else f"{stripped[:50]} {stripped[-50:]}"
    for pattern, problem in PROBLEMS.items():
        if re.fullmatch(pattern, text, re.ASCII):
            raise Refusal(f"`{column}` {problem}")
