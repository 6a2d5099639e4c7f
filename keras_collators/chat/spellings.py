"""The names that chat data goes by: of columns, of the fields of a message, and of roles."""

import functools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from keras_collators.keys import (
    IMAGE,
    IMAGES,
    LABEL,
    LOSS_WEIGHTS,
    MARGIN,
    REF_CHOSEN_LOGPS,
    REF_REJECTED_LOGPS,
)

DIALOGUES = ("messages", "conversations")
PAIR = ("chosen", "rejected")
ANSWERS = ("completion", "output", *PAIR)
# The first of these that the input has tells one example from a batch.
TEXT_COLUMNS = (*DIALOGUES, "prompt", "instruction", "input", *ANSWERS)
# Columns that a template reads beside the messages.
VARIABLES = ("tools", "functions", "documents", "chat_template_kwargs")
REASONING = "reasoning_content"
REASONING_FIELDS = (REASONING, "thinking", "reasoning")
# Whatever these hold must be in the conversation. Others' names for a part of one are among them:
# which part differs, so the user must say.
SAID = (
    *(*TEXT_COLUMNS, "system", "history", *REASONING_FIELDS),
    *("question", "query", "problem", "context", "answer", "response", "solution", "reply"),
    *("user", "assistant", "conversation", "thought", "rationale", "cot"),
)
COLUMNS = (*TEXT_COLUMNS, "system", "history", *REASONING_FIELDS, *VARIABLES, LABEL)
# As a `label`, such a text judges the reply, where another only describes the row.
VERDICTS = (
    *("true", "false", "yes", "no", "good", "bad", "0", "1", "0.0", "1.0", "+1", "-1", "👍", "👎"),
    *(thumb + way for thumb in ("", "thumbs_", "thumbs-", "thumbs ") for way in ("up", "down")),
    *("upvote", "downvote", "like", "dislike", "liked", "disliked", "positive", "negative"),
    *("chosen", "rejected", "accepted", "accept", "reject", "desirable", "undesirable"),
    *("correct", "incorrect", "wrong", "helpful", "unhelpful", "pass", "fail", "tie", "draw"),
)
# Columns that losses read, which stay without being named.
KEPT = (LOSS_WEIGHTS, MARGIN, REF_CHOSEN_LOGPS, REF_REJECTED_LOGPS)

# OpenAI's, LLaMA-Factory's and ms-swift's numbers; axolotl's and ms-swift's flags; torchtune's.
WEIGHTS = ("weight", "loss_weight", "loss_scale")
FLAGS = ("train", "training", "loss")
MASKED, DETAIL = "masked", "train_detail"
# OpenAI's field for the text of a reply that declines, which then has no content.
REFUSAL = "refusal"
CALL_FIELDS = ("tool_calls", "function_call")
FIELDS = ("role", "content", *REASONING_FIELDS, *WEIGHTS, *FLAGS, MASKED, DETAIL, *CALL_FIELDS)
# Harmony's, Mistral's, Kimi's and torchtune's fields, with the values that change nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "channel": ("final",),
    "recipient": ("all", "assistant"),
    **dict.fromkeys(("prefix", "partial", "ipython"), (False,)),
    **dict.fromkeys(("eot", "end_turn"), (True,)),
}

TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = ("reasoning", "thinking")
# The text of a part is under one of these.
PART_TEXTS = ("text", "value", "thinking")
# As a message's own `type`, such a value says that its content is a file's path.
MEDIA_TYPES = r"(?i)(input_)?(image|img|audio|video)(_url|_path|/[a-z0-9]+)?"
IMAGE_COLUMNS = (IMAGES, IMAGE)
IMAGE_PARTS = (IMAGE, "image_url", "input_image")
# The image of a part is under one of these, unless it is in the row's column.
PART_IMAGES = (IMAGE, "image_url", "url", "path")
NO_PROCESSOR = "and this layer reads only text unless it has an `image_processor`"
# Gemini's flag on a part whose text is reasoning.
THOUGHT = "thought"
# Beside its text, a part may have these, which don't change what it says.
PLAIN_PART_FIELDS = (
    *("type", "id", "index", "cache_control", "annotations", "citations", "logprobs"),
    *("signature", "thought_signature", "thoughtSignature", "detail"),
)
# The content of these roles is a call, as JSON.
CALL_ROLES = ("function_call", "tool_call")
# JSON text that holds nothing.
NOTHING = ("", "[]", "{}", "null")

_COLUMN_ALIASES = {
    **dict.fromkeys(("chosen_messages", "chosen_response", "preferred_output"), "chosen"),
    **dict.fromkeys(("rejected_messages", "rejected_response", "non_preferred_output"), "rejected"),
    "kto_tag": LABEL,
}
# Fireworks gives each side of a pair, and Gemini a system prompt, as an object with this key.
_WRAPPERS = {**dict.fromkeys(("prompt", *PAIR), "messages"), "system": "parts"}
_SYSTEM_PROMPT = re.compile("sys(tem)?_?(prompt|instruction|message|msg)s?")
_FIELD_ALIASES = {"from": "role", "value": "content", "training_detail": DETAIL}
ROLES = ("system", "user", "assistant", "tool")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "ipython", "function"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_MEDIA = "image|video|audio"
_TRAINING = "weight|loss|(?<!attention_)mask|masked|train|trainable"
_FAMILIES = "|".join(
    [name.removesuffix("s") for name in (*SAID, *VARIABLES) if name not in PAIR]
    + ["sys|preamble|think|analysis|dialog|dialogue|doc|passage|queries|replies|histories"]
)
# These patterns are for names in snake case. A column of the first kind is an error.
_UNREAD_COLUMN = re.compile(
    rf"(.*_)?({_MEDIA}|{_TRAINING})s?(_.*)?|.*_tools"
    rf"|(chosen|rejected)_(.*_)?({_FAMILIES}|call|content|text|part|turn)s?"
)
# For a layer that reads images, so is one that may hold them, or ms-swift's boxes in them.
_PICTURE_COLUMN = re.compile(
    "(.*_)?(img|pic|picture|photo|screenshot|frame|jpe?g|png)s?(_.*)?|file_?name|objects|b?box(es)?"
)
# A column that is mapped to `chosen` under a name with none of these words may hold either answer.
_PREFERRED = re.compile("(^|_)(chosen|accept|prefer|better|best|good|win|pos(?!t)|correct|gold)")
# Beside answers in any order, such a value under such a name says that `chosen` did not win.
_OUTCOME_COLUMNS = ("winner", "preference", "preferred", "verdict", "tie", "is_tie", "tied")
_UPSET = r"rejected|ties?|tie[ _(].*|draw|equal|same|both.*|neither"
_SAID_COLUMN = re.compile(rf"(.*_)?(({_FAMILIES})s?){{1,3}}(_.*)?")
_SIDE = re.compile("(^|_)(chosen|rejected)(?=_|$)")
# A note about the data is told by its last word, which says what a thing is, as in `prompt_id`.
_NOTE = re.compile(
    rf"(?!(.*_)?({_MEDIA}|{_TRAINING})s?(_|$))((num|n|meta|metadata)_.*|(.*_)?("
    "id|uuid|uid|identifier|idx|index|hash|fingerprint|signature|number|turn|step|version"
    "|time|timestamp|date|datetime|created|updated|at|duration|latency|ms"
    "|name|author|model|provider|source|dataset|split|license|url|ip|country|state|header"
    "|token|count|counter|length|len|usage|cost|logprob|temperature|top_p|seed|config"
    "|(finish|stop)_reason|status|cache_control|annotation|citation|meta|metadata"
    "|lang|language|type|category|categories|topic|domain|tag|difficulty"
    "|rating|score|rank|reward|vote|quality|valid|toxic|redacted|moderation"
    r")s?(_\d+)?)"
)
_WORD_BREAK = re.compile(r"[\s.-]+|(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_NOTICED = frozenset((*COLUMNS, *SAID, *KEPT))
_REPLACED = ", replaced by "
_MARKS = (*WEIGHTS, *FLAGS, MASKED)
_OWN_FIELDS = frozenset((*FIELDS, *NEUTRAL, "name", "tool_call_id"))


class Spellings:
    """Reads names as one layer means them.

    Attributes:
        columns: The user's names for columns, fields and roles, each with ours or None.
        roles: The role that each lower-case name stands for.
        known_roles: Ours, and the words that the template may take for one.
        users: The roles in which the user speaks.
        variables: The columns beside `VARIABLES` that the template reads as variables.
        reads_images: Whether `images`, or `image`, is a column of ours.
        blind_roles: Those in whose messages the template moves or drops an image.
        read_fields: The fields for which the template's source asks a message.
    """

    def __init__(
        self,
        columns: Mapping[str, str | None],
        template: str,
        kept: Collection[str],
        trained_roles: Collection[str],
        variables: Collection[str],
        reads_images: bool,
    ) -> None:
        self.columns, self.kept, self.reads_images = dict(columns), kept, reads_images
        self.blind_roles: tuple[str, ...] = ()
        self._quoted = set(re.findall(r"""(?<=['"])\w+(?=['"])""", template))
        self.read_fields = _fields_read_by(template)
        own_variables = {*variables} - _NOTICED - {*FIELDS}
        self.variables = sorted(n for n in own_variables if not _SYSTEM_PROMPT.fullmatch(n))
        self._noticed = _NOTICED.union(self.variables, IMAGE_COLUMNS * reads_images)
        self.roles = {role: role for role in (*ROLES, *CALL_ROLES)} | {
            alias: alias if alias in self._quoted and role not in self._quoted else role
            for alias, role in _ROLE_ALIASES.items()
        }
        # OpenAI's newer name for the system message.
        self.roles["developer"] = "developer" if "developer" in self._quoted else "system"
        self.roles = {role.lower(): role for role in trained_roles} | self.roles
        self.roles |= {
            n.lower(): self.roles[meant] for n, meant in columns.items() if meant in ROLES
        }
        sides = [name for name, meant in columns.items() if meant == "chosen"]
        self._is_unordered = not all(_PREFERRED.search(_snake(name)) for name in sides)
        self.users = ("user", self.roles["human"])
        self.known_roles = {*self.roles.values(), *self._quoted}

    def role(self, given: str) -> str:
        return self.roles.get(given.lower(), given)

    def of_row(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        """The columns that bear on the result, by our names."""
        return {
            name: _unwrapped(value, _WRAPPERS[name]) if name in _WRAPPERS else value
            for name, value in self._renamed(row, _COLUMN_ALIASES, self._noticed).items()
            if name in self._noticed
            or self.is_said_column(name)
            or self.is_unread_column(name)
            or self.bears_on_order(name)
        }

    def of_message(self, message: Mapping[Any, Any]) -> dict[str, Any]:
        """A mark within a note, as Functionary's is, becomes a field: `metadata.masked`."""
        marks = {
            f"{name}.{key}": note[key]
            for name, note in message.items()
            if name not in _OWN_FIELDS and isinstance(note, Mapping)
            if self.columns.get(name, "") is not None
            for key in _MARKS
            if key in note
        }
        return self._renamed(
            {**message, **marks} if marks else message, _FIELD_ALIASES, _OWN_FIELDS
        )

    def is_part(self, given: Mapping[Any, Any]) -> bool:
        """Bedrock, Anthropic and Gemini give a system prompt as parts, with no role."""
        return "text" in given and "role" not in self.of_message(given)

    def ignored(self, row: Mapping[Any, Any]) -> list[Any]:
        """The columns that nothing reads, and that the user has not spoken of."""
        named = (*self.columns, *self.kept)
        return [name for name in row if name not in named and not self.of_row({name: True})]

    def is_image_column(self, name: str) -> bool:
        return not self.of_row({name: True}).keys().isdisjoint(IMAGE_COLUMNS)

    def is_said_column(self, name: str) -> bool:
        """Whether its name speaks of a part of a conversation, so that its texts must be there."""
        if name in self._noticed:
            return name in SAID
        if _is_named(_SAID_COLUMN, name):
            return not _is_named(_NOTE, name)
        # Another answer, as in `rejected_2`, and no note on one, as in `score_chosen`.
        rest, sides = _SIDE.subn("", _snake(name))
        return bool(sides) and not _is_named(_NOTE, rest.strip("_"))

    def may_name_winner(self, name: str) -> bool:
        """Beside answers in no order, any column may: votes go by names such as `annotator1`."""
        is_open = name == LABEL or name not in self._noticed
        return self._is_unordered and is_open and name not in self.kept

    def upset_pattern(self, name: str) -> str | None:
        """Fits the values, as lower-case text, by which a column denies that `chosen` has won."""
        if name in self.kept or (snake := _snake(name)) not in _OUTCOME_COLUMNS:
            return None
        return r"true|yes|1(\.0*)?" if "tie" in snake else _UPSET

    def bears_on_order(self, name: str) -> bool:
        """Whether it is read only to check that a pair's answers are in order."""
        return self.may_name_winner(name) or bool(self.upset_pattern(name))

    def is_unread_column(self, name: str) -> bool:
        if name in self.kept or name in self._noticed:
            return False
        if _REPLACED in name:
            return True
        if self.reads_images and _is_named(_PICTURE_COLUMN, name):
            return True
        return _snake(name) in FIELDS or name in self.columns or _is_named(_UNREAD_COLUMN, name)

    def is_unread_field(self, name: str) -> bool:
        """Whether nothing reads it, and it is not known to be a mere note."""
        if name in _OWN_FIELDS or name in self.read_fields:
            return False
        is_mark = name.rpartition(".")[2] in _MARKS or _REPLACED in name
        return is_mark or name in self.columns or not _is_named(_NOTE, name)

    def _renamed(
        self, given: Mapping[Any, Any], aliases: Mapping[str, str], ours: Collection[str]
    ) -> dict[str, Any]:
        """A name that the user maps goes before our own, and that before another spelling of it.

        One whose target is taken, or belongs to the other of row and message, stays as it is. Our
        own gets a name that nothing reads, so that it is an error wherever it holds anything.
        """
        found, mapped, sources = {}, {}, {}
        for name, value in given.items():
            if value is None or (target := self.columns.get(name, "")) is None:
                continue
            if target in ours and target not in mapped:
                mapped[target], sources[target] = value, name
            elif name in ours:
                found[name] = value
            else:
                meant = aliases.get(snake := _snake(str(name)), snake)
                if _is_named(_SYSTEM_PROMPT, snake) and name not in self.kept:
                    meant = "system"
                if meant not in ours or meant in found or given.get(meant) is not None:
                    found[str(name)] = value
                elif self.columns.get(meant, "") is not None:  # An error gives our name for it.
                    found[meant] = value
        # No image replaces another. Under our two names, both are read, and they must agree.
        for target in IMAGE_COLUMNS:
            if target in mapped and target in found:
                free = [n for n in IMAGE_COLUMNS if n not in found and n not in mapped]
                found[(*free, str(sources[target]))[0]] = mapped.pop(target)
        for target in (mapped.keys() & found.keys()) - {*self.kept}:
            found[f"{target}{_REPLACED}{sources[target]}"] = found.pop(target)
        return found | mapped if mapped else found


@functools.lru_cache(4096)
def _snake(name: str) -> str:
    return _WORD_BREAK.sub("_", name.replace("CoT", "Cot")).lower()


@functools.lru_cache(4096)
def _is_named(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(_snake(name)[-200:]))


def _fields_read_by(template: str) -> set[str]:
    """What it asks of a part or a tool, such as `text`, doesn't count."""
    loops = re.findall(r"\b(?:for|set)\s+(\w+)\s*(?:in\s|=)\s*[\w.]*(?:messages|msgs)", template)
    owner = "|".join([r"\w{0,40}(?:message|msg|previtem|nextitem)s?", *loops])
    owner = rf"""\b(?:{owner})\b(?:\[[^\]'"]{{1,40}}\])?"""
    asked = rf"""(?:(?:{owner}(?:\[|\.get\()|attr\()\s*['"]|{owner}\.)(\w+)"""
    sought = rf"""['"](\w+)['"]\s+(?:not\s+)?in\s+{owner}(?![.\[])"""
    return set(map("".join, re.findall(f"{asked}|{sought}", template)))


def _unwrapped(column: Any, key: str) -> Any:
    if not isinstance(column, Mapping) or key not in column:
        return column
    others = column.keys() - {key, "role" if key == "parts" else key}
    return column[key] if all(_is_named(_NOTE, str(other)) for other in others) else column


def is_type_field(name: str) -> bool:
    return _snake(name) in ("type", "content_type", "message_type", "modality")


def unread(name: str, others: Iterable[str]) -> str:
    """The error for a column or a field that is unread. The way out also covers the `others`."""
    own, _, mapped = name.partition(_REPLACED)
    if mapped:
        return (
            f"has its own `{own}`, which `columns` would replace by `{mapped}`. Join the two in "
            f'the data, or go without its own, as in columns={{"{mapped}": "{own}", "{own}": None}}'
        )
    if name in ("objects", "bbox", "bboxes", "box", "boxes"):
        cause = "which this layer doesn't write into the text"
    elif re.fullmatch("(chosen|rejected)_images?", name):
        cause = "and both answers of a pair must follow the same images, in the row's `images`"
    elif name in IMAGE_COLUMNS:
        cause = (
            "and this layer reads images only if it has an `image_processor`, and only from the "
            "row's `images` or a message's parts. If a message has this field, move it to the row"
        )
    elif IMAGE in name.lower() or _is_named(_PICTURE_COLUMN, name):
        cause = (
            "and this layer reads images only if it has an `image_processor`, and only from the "
            "row's `images`, each marked by <image> in a text, or a message's parts. Move a "
            f'message\'s to the row, and map a column as in columns={{"{name}": "images"}}'
        )
    elif re.search(_MEDIA, name.lower()):
        cause = "and this layer reads only text and images"
    else:
        cause = (
            "which may change its meaning, and which this layer doesn't read there: `train`, "
            "`weight` and `reasoning_content` belong in each message, `loss_weights`, `system` and "
            "`tools` in the row. A list with an entry for each message must be copied into them"
        )
    quoted = (
        json.dumps(each, ensure_ascii=False)
        for each in dict.fromkeys([name, *others])
        if _REPLACED not in each
    )
    return (
        f"has `{name}`, {cause}. Map such a name to one that the layer knows with `columns`, or "
        f"ignore it: columns={{{', '.join(f'{each}: None' for each in quoted)}}}"
    )
