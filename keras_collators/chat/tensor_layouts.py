"""Columns of tensors, in any layout, as one run of messages. `row_layouts` has the same rules."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_collators.chat import complaints, formatted_texts
from keras_collators.chat import spellings as names
from keras_collators.chat.chat_arguments import ChatSettings
from keras_collators.chat.conversation import END_THINK, THINK
from keras_collators.chat.message_vectors import (
    MessageVectors,
    ReadIn,
    as_ragged,
    concat,
    from_fields,
    holds_anything,
    holds_text,
    is_set,
    marks_image,
    one_a_row,
)
from keras_collators.chat.spellings import Spellings
from keras_collators.chat.table_lookup import SPACE
from keras_collators.keys import LABEL, LOSS_WEIGHTS
from keras_collators.ops import checks
from keras_collators.tokenizers.text import indexing

_OPENERS = ("system", "developer")
_ALPACA = ("instruction", "input")


class TensorLayouts:
    """Reads each row by the columns that hold anything in it, as a file's gaps arrive empty.

    Attributes:
        is_single: The input has no batch axis.
        is_weighted: Once it is read, whether some message has a field with a number for a weight.
        rows: The number of examples.
    """

    def __init__(
        self,
        columns: Mapping[str, Any],
        spellings: Spellings,
        settings: ChatSettings,
        read_in: ReadIn,
    ) -> None:
        """`columns` have our names."""
        columns = dict(columns)
        if isinstance(columns.get("input"), Mapping):  # OpenAI's pairs
            columns |= spellings.of_row(columns.pop("input"))
        self._spellings, self._settings, self._read_in = spellings, settings, read_in
        self.columns, self.is_weighted = columns, False
        self._messages = functools.cache(self._read_messages)
        self.is_pair = any(name in columns for name in names.PAIR)
        first = next((name for name in names.TEXT_COLUMNS if name in columns), None)
        if first is None:
            raise ValueError(complaints.about(0, complaints.no_message(columns)))
        # A vector of messages is one conversation, but a vector of prompts is one for each row.
        leaf = self._leaf(first)
        is_dialogue = isinstance(columns[first], Mapping) and first != "prompt"
        self.is_single = leaf.shape.rank == is_dialogue
        counts = {
            name: tf.constant(1) if self.is_single else _height(self._leaf(name))
            for name in (*names.TEXT_COLUMNS, "system")
            if name in columns
        }
        required = []
        for name, count in counts.items():
            message = f"ChatTokenizer got {{}} examples of `{first}` and {{}} of `{name}`."
            required += checks.require(count == counts[first], message, counts[first], count)
        with tf.control_dependencies(required):
            self.rows = tf.identity(counts[first])

    def read(self) -> tuple[MessageVectors, tf.Tensor]:
        """The messages, and the length of each conversation: chosen ones, then rejected ones."""
        for name in (unread := list(filter(self._spellings.is_unread_column, self.columns))):
            problem = f"ChatTokenizer: a row {names.unread(name, unread)}."
            checks.require(~holds_anything(self.columns[name]), problem)
        for weights in tf.nest.flatten(self._batched(self.columns.get(LOSS_WEIGHTS, ()))):
            if weights.shape.rank != 1 or weights.dtype == tf.string:
                raise ValueError(complaints.about(0, complaints.ROW_WEIGHT))
        for name in names.KEPT:
            if holds_text(self.columns.get(name), (0, 1)):
                raise ValueError(complaints.about(0, complaints.no_number(name)))
        if self.is_pair:
            self._check_order()
        is_judged = self._is_judged()
        if self.is_pair and is_judged and LABEL not in self._spellings.kept:
            self._require(tf.cast(self.batched(LABEL), tf.bool), complaints.JUDGED_PAIR)
        sides = self._pair() if self.is_pair else [self._chat(is_judged)]
        sides = [self._weighed(side) for side in sides]
        for side in sides if self._spellings.blind_roles else ():
            shows = marks_image(side.content)
            side.require(
                ~(shows & side.has_role(self._spellings.blind_roles)), complaints.BLIND_ROLE
            )
        self._refuse_unused(concat(*sides, by_row=False))
        lengths = tf.concat([self._count(side) for side in sides], 0)
        return concat(*sides, by_row=False), lengths

    def batched(self, name: str) -> Any:
        return self._batched(self.columns[name]) if name in self.columns else None

    def _check_order(self) -> None:
        """Refuses a pair whose other columns put in doubt that `chosen` is the better answer."""
        for name in (deciding := list(filter(self._spellings.may_name_winner, self.columns))):
            problem = complaints.unordered([name, *(own for own in deciding if own != name)])
            self._require(~is_set(self.batched(name)), problem)
        for name in self.columns:
            values = (
                self.batched(name) if (pattern := self._spellings.upset_pattern(name)) else None
            )
            if isinstance(values, tf.Tensor) and values.shape.rank == 1:
                texts = values if values.dtype == tf.string else tf.as_string(values)
                is_upset = tf.strings.regex_full_match(tf.strings.lower(texts), pattern)
                self._require(~is_upset, complaints.upset(name))

    def _is_judged(self) -> bool:
        label = self.columns.get(LABEL)
        if label is None or isinstance(label, Mapping):
            return False
        if label.dtype == tf.bool or LABEL in self._spellings.kept:
            return label.dtype == tf.bool
        values = tf.reshape(getattr(label, "flat_values", label), [-1, 1])
        if label.dtype == tf.string:
            is_good = tf.reduce_all(tf.strings.lower(tf.strings.strip(values)) != names.VERDICTS, 1)
            if LABEL in self._spellings.columns.values():
                is_good = ~is_set(values)
        else:
            is_good = tf.reduce_any(tf.cast(values, tf.float32) == [0.0, 1.0], 1)
        problem = complaints.about("{}", complaints.BAD_LABEL)
        checks.require_each(is_good, problem, tf.range(tf.size(is_good)))
        return label.dtype != tf.string

    def _refuse_unused(self, messages: MessageVectors) -> None:
        """Whichever layout was chosen, each column's texts must have arrived."""
        columns = list(filter(self._spellings.is_said_column, self.columns))
        if len(columns) < 2:
            return
        said = tf.concat([_keys(messages, messages.content), _keys(messages, messages.thought)], 0)

        def lacks(own: MessageVectors) -> tf.Tensor:
            # `unique` numbers the strings in the order in which it meets them.
            ids = tf.unique(tf.concat([said, _keys(own, own.content)], 0)).idx
            is_new = ids[tf.size(said) :] > tf.reduce_max(ids[: tf.size(said)])
            return self._any(own, is_new & (tf.strings.strip(own.content) != ""))

        for name in (name for name in columns if name not in self._spellings.kept):
            column = self._batched(self.columns[name])
            fields = self._spellings.of_message(column) if isinstance(column, Mapping) else {}
            if name == "history":
                is_lost = lacks(history) if (history := self._history()) else False
            elif holds_text(column, (2,)):
                rows = as_ragged(column)
                row = tf.cast(rows.value_rowids(), tf.int32)
                is_lost = lacks(one_a_row("", rows.values)._replace(row=row))
            elif holds_text(column, (1,)):
                is_lost = lacks(one_a_row("", column)) & is_set(column)
            elif name in (*names.TEXT_COLUMNS, "system") or {"role", "content"} <= fields.keys():
                is_lost = lacks(self._messages(name))
            else:
                is_number = not isinstance(column, Mapping) and column.shape.rank == 1
                is_lost = is_set(column) & (name in names.SAID or not is_number)
            if name in _ALPACA:
                is_lost &= lacks(self._instruction())
            self._require(~(tf.zeros([self.rows], tf.bool) | is_lost), complaints.unused(name))

    def _chat(self, is_judged: bool) -> MessageVectors:
        dialogue = self._first_of(*names.DIALOGUES)
        answer, asked = self._first_of("completion", "output"), self._asked()
        if dialogue and is_judged:
            dialogue = dialogue._replace(in_prompt=~dialogue.is_last())
        if not answer:
            if dialogue:
                return self._with_system(
                    self._either(self._any(dialogue), dialogue, asked) if asked else dialogue
                )
            if not self._settings.is_serving:
                raise ValueError(complaints.about(0, complaints.PROMPT_ALONE))
            return self._with_system(concat(self._history(), asked))
        for name in (name for name in names.REASONING_FIELDS if name in self.columns):
            is_free = answer.is_last() & (answer.role == "assistant") & (answer.thought == "")
            thought = tf.gather(self._texts(name), answer.row)
            answer = answer._replace(thought=tf.where(is_free, thought, answer.thought))
        history = self._history()
        if history and is_judged:  # The label says nothing of the earlier replies.
            history = history.as_prompt()
        if dialogue:
            is_alone = self._any(dialogue) & ~(self._is_open(dialogue) & self._filled(answer))
            asked = self._either(self._any(dialogue), dialogue.as_prompt(), asked)
            history = self._either(self._any(dialogue), None, history)
        is_asked = self._any(asked) if asked else False
        self._require(
            ~self._any(answer) | self._is_whole(answer) | is_asked, complaints.ANSWER_ALONE
        )
        messages = concat(history, self._follow(asked, answer, None))
        return self._with_system(
            self._either(is_alone, dialogue, messages) if dialogue else messages
        )

    def _pair(self) -> list[MessageVectors]:
        if self._settings.is_serving:
            raise ValueError(complaints.about(0, complaints.SERVED_PAIR))
        dialogue = self._first_of(*names.DIALOGUES)
        if "chosen" not in self.columns and dialogue:  # ms-swift's pairs
            self._require(~self._is_open(dialogue), complaints.one_side("chosen"))
            at, row = tf.range(tf.size(dialogue.row)), dialogue.row
            users = tf.where(dialogue.has_role(self._spellings.users), at, -1)
            asked = tf.gather(tf.math.unsorted_segment_max(users, row, self.rows), row)
            replies = tf.where((at > asked) & (dialogue.role == "assistant"), at, tf.int32.max)
            start = tf.gather(tf.math.unsorted_segment_min(replies, row, self.rows), row)
            prompt, every = dialogue.where(at < start), tf.fill([self.rows], True)
            sides = [dialogue, self._follow(prompt.as_prompt(), self._messages("rejected"), every)]
        elif missing := [name for name in names.PAIR if name not in self.columns]:
            raise ValueError(complaints.about(0, complaints.one_side(missing[0])))
        else:
            sides = self._both_answers(dialogue)
        sides = [self._with_system(side) for side in sides]
        shared = self._shared(*(side.where(~side.is_last()) for side in sides))
        chosen, rejected = (self._question_at(side, shared) for side in sides)
        self._require(
            (chosen == rejected) | ~self._any(sides[0]) | ~self._any(sides[1]),
            complaints.TWO_PROMPTS,
        )
        return [
            side._replace(in_prompt=side.in_prompt | (side.places() < tf.gather(shared, side.row)))
            for side in sides
        ]

    def _question_at(self, messages: MessageVectors, places: tf.Tensor) -> tf.Tensor:
        """Each row's message at its place, if that is the user's or the system's, or else ""."""
        is_there = messages.places() == tf.gather(places, messages.row)
        own = messages.where(is_there & messages.has_role([*self._spellings.users, *_OPENERS]))
        texts = own.role + " " + tf.strings.strip(own.content)
        return tf.strings.unsorted_segment_join(texts, own.row, self.rows)

    def _both_answers(self, dialogue: MessageVectors | None) -> list[MessageVectors]:
        answers = [self._messages(name) for name in names.PAIR]
        prompt = concat(self._history(), self._asked())
        is_text = tf.fill([self.rows], not isinstance(self.columns.get("prompt"), Mapping))
        is_pair = self._filled(answers[0]) | self._filled(answers[1])
        for other in filter(None, [dialogue, self._first_of("completion", "output")]):
            self._require(is_pair | ~self._filled(other), complaints.MIXED)
        if dialogue:
            is_open = self._is_open(dialogue)
            prompt, is_text = self._either(is_open, dialogue, prompt), is_text & ~is_open
        is_whole = self._is_whole(answers[0]) & self._is_whole(answers[1])
        self._require(is_whole | self._any(prompt) if prompt else is_whole, complaints.NO_PROMPT)
        prompt = prompt and prompt.as_prompt()
        return [self._follow(prompt, answer, is_text) for answer in answers]

    def _instruction(self) -> MessageVectors:
        texts = [self._texts(name) for name in _ALPACA if name in self.columns]
        gap = tf.where((texts[0] != "") & (texts[-1] != ""), "\n", "")
        return one_a_row("user", texts[0] + gap + texts[1] if len(texts) == 2 else texts[0])

    def _asked(self) -> MessageVectors | None:
        prompt = self._first_of("prompt")
        if self.columns.keys() & _ALPACA:
            asked = self._instruction()
            if prompt:
                is_alpaca = ~self._filled(prompt) & self._filled(asked)
                if {"instruction", "output"} <= self.columns.keys():
                    is_asked = self._texts("instruction") != ""
                    is_alpaca |= is_asked & self._filled(self._messages("output"))
                asked = self._either(is_alpaca, asked, prompt)
            prompt = asked
        return prompt and prompt.as_prompt()

    def _history(self) -> MessageVectors | None:
        if "history" not in self.columns:
            return None
        column = self._batched(self.columns["history"])
        if not holds_text(column, (3,)):
            checks.require(~holds_anything(column), f"ChatTokenizer: {complaints.HISTORY}.")
            return None
        rows = as_ragged(column)
        pairs = as_ragged(rows.values)
        checks.require(
            tf.reduce_all(pairs.row_lengths() == 2), f"ChatTokenizer: {complaints.HISTORY}."
        )
        roles = tf.gather(["user", "assistant"], tf.range(tf.size(pairs.values)) % 2)
        row = tf.cast(tf.gather(rows.value_rowids(), pairs.value_rowids()), tf.int32)
        return one_a_row("", pairs.values)._replace(row=row, role=roles)

    def _with_system(self, messages: MessageVectors) -> MessageVectors:
        if "system" not in self.columns:
            return messages
        system = self._messages("system").as_prompt()
        wanted = self._filled(system) & self._any(messages) & ~self._opens(messages, _OPENERS)
        return concat(self._either(wanted, system, None), messages)

    def _follow(
        self, prompt: MessageVectors | None, answer: MessageVectors, is_copy: tf.Tensor | None
    ) -> MessageVectors:
        """An answer after its prompt, which it may repeat. `is_copy` says that a whole one does."""
        has_roles = any(isinstance(self.columns.get(name), Mapping) for name in names.ANSWERS)
        if not prompt or not has_roles:
            return concat(prompt, answer)
        asked, told = (side.where(~side.has_role(_OPENERS)) for side in (prompt, answer))
        count, is_whole = self._count(asked), self._is_whole(answer)
        repeats = is_whole & (count > 0) & (self._shared(asked, told) == count)
        copied = tf.where(repeats, count + self._count(answer) - self._count(told), 0)
        if is_copy is not None:
            repeats, copied = repeats | (is_whole & is_copy), tf.where(is_copy, 0, copied)
        lends_system = prompt.has_role(_OPENERS) & ~tf.gather(
            self._opens(answer, _OPENERS), prompt.row
        )
        answer = answer._replace(in_prompt=answer.places() < tf.gather(copied, answer.row))
        return concat(prompt.where(~tf.gather(repeats, prompt.row) | lends_system), answer)

    def _weighed(self, messages: MessageVectors) -> MessageVectors:
        """Gives the weight 0 to all that is not trained on."""
        settings = self._settings
        self._require(self._any(messages), complaints.no_message(self.columns))
        is_reply, texts = messages.role == "assistant", messages.content
        follows_reply = indexing.previous(
            is_reply & messages.in_prompt & ~messages.is_last(), False
        )
        is_copy = is_reply & ~messages.in_prompt & (texts == indexing.previous(texts, ""))
        messages.require(~(follows_reply & is_copy & (texts != "")), complaints.REPEATED_REPLY)
        train_on = "assistant" if self.is_pair else settings.train_on
        roles = ("assistant",) if isinstance(train_on, str) else train_on
        chosen = ~messages.in_prompt & messages.has_role(roles) | (train_on == "all")
        is_plain = messages.note == ""
        if not settings.is_serving:
            has_reply = self._any(messages, chosen | ~is_plain)
            is_known = messages.has_role(sorted(self._spellings.known_roles))
            problem = complaints.about("{}", "message {} ({}) " + complaints.unknown_role("..."))
            places = (messages.row, messages.places(), messages.role)
            named = checks.require_each(
                is_known | tf.gather(has_reply, places[0]), problem, *places
            )
            with tf.control_dependencies(named):
                self._require(has_reply, complaints.no_reply(roles))
        trained = chosen & (messages.weight > 0)
        if train_on == "last":
            counts = indexing.splits_of(tf.cast(trained, tf.int32))
            ends = indexing.search(messages.row, messages.row, "right")
            trained &= counts[1:] == tf.gather(counts, ends)
        if self.is_pair:
            is_scaled = self._any(messages, trained & (messages.weight != 1))
            self._require(self._any(messages, trained) & ~is_scaled, complaints.WEIGHED_PAIR)
        is_unheard = messages.wants_training & ~chosen & ~messages.in_prompt
        messages.require(~is_unheard, complaints.UNTRAINED_ROLE)
        if settings.refuses_empty:
            is_empty = trained & is_plain & (messages.role == "assistant")
            for texts in (messages.content, messages.thought):
                is_empty &= tf.strings.regex_full_match(texts, f"{SPACE}*")
            messages.require(~is_empty, complaints.EMPTY_REPLY)
        if not settings.is_serving:
            is_cut = trained & (messages.role == "assistant") & (messages.thought == "")
            is_cut &= tf.strings.regex_full_match(messages.content, rf"{SPACE}*{THINK}\C*")
            opened = tf.where(is_cut, messages.content, "")
            is_cut &= ~tf.strings.regex_full_match(opened, rf"\C*{END_THINK}\C*")
            messages.require(~is_cut, complaints.UNCLOSED_REASONING)
        return messages._replace(weight=tf.where(trained, messages.weight, 0.0))

    def _read_messages(self, name: str) -> MessageVectors:
        if not isinstance(self.columns[name], Mapping):
            role = {"prompt": "user", "system": "system"}.get(name, "assistant")
            texts = self._texts(name)
            if name in formatted_texts.COLUMNS and not self._settings.is_serving:
                for pattern, problem in formatted_texts.PROBLEMS.items():
                    self._require(
                        ~tf.strings.regex_full_match(texts, pattern), f"`{name}` {problem}"
                    )
            return one_a_row(role, texts)
        column = self._batched(self.columns[name])
        fields = self._spellings.of_message(column)
        if name == "system" and self._spellings.is_part(column):
            fields = {"role": tf.fill([self.rows], name), "content": column}
        roles, contents = fields["role"], fields.get("content")
        if not holds_text(roles, (1, 2)) or contents is None:
            raise TypeError(self._describe(name))
        if roles.shape.rank == 1:
            row = tf.range(self.rows)
        else:
            lengths = as_ragged(roles).row_lengths()
            others = as_ragged(tf.nest.flatten(contents)[0]).row_lengths()
            message = f"ChatTokenizer: `{name}` must have a content for each role."
            with tf.control_dependencies(checks.require(tf.reduce_all(lengths == others), message)):
                row = indexing.repeat(tf.range(self.rows), tf.cast(lengths, tf.int32))
            fields = tf.nest.map_structure(lambda field: as_ragged(field).values, fields)
        self.is_weighted |= not self.is_pair and not fields.keys().isdisjoint(names.WEIGHTS)
        messages = from_fields(row, fields, self._spellings, self._read_in)
        if messages is None:
            raise TypeError(self._describe(name))
        messages = messages.where((messages.role != "") | (messages.content != ""))  # padding
        if name == "prompt" and roles.shape.rank == 1:
            problem = (
                "is a `prompt` of one message, and not the user's. If this is one example, give it "
                "a batch axis"
            )
            messages.require(messages.role == "user", problem)
        return messages

    def _first_of(self, *columns: str) -> MessageVectors | None:
        """For each row, the first that holds anything, or else the first that is there."""
        found = [self._messages(name) for name in columns if name in self.columns]
        if len(found) < 2:
            return found[0] if found else None
        return self._either(~self._filled(found[0]) & self._filled(found[1]), found[1], found[0])

    def _either(self, rows: tf.Tensor, first: Any, second: Any) -> MessageVectors:
        """The messages of `first` in these rows, and of `second` in the others."""
        return concat(
            first and first.where(tf.gather(rows, first.row)),
            second and second.where(~tf.gather(rows, second.row)),
        )

    def _shared(self, first: MessageVectors, second: MessageVectors) -> tf.Tensor:
        """With how many equal messages each row of both opens."""
        counts = tf.minimum(self._count(first), self._count(second))
        first, second = (m.where(m.places() < tf.gather(counts, m.row)) for m in (first, second))
        differs = tf.reduce_any([a != b for a, b in zip(first[1:4], second[1:4], strict=True)], 0)
        places = tf.where(differs, first.places(), tf.int32.max)
        return tf.minimum(tf.math.unsorted_segment_min(places, first.row, self.rows), counts)

    def _count(self, messages: MessageVectors, flags: tf.Tensor | None = None) -> tf.Tensor:
        ones = tf.ones_like(messages.row) if flags is None else tf.cast(flags, tf.int32)
        return indexing.scatter(messages.row, ones, self.rows)

    def _any(self, messages: MessageVectors, flags: tf.Tensor | None = None) -> tf.Tensor:
        return self._count(messages, flags) > 0

    def _filled(self, messages: MessageVectors) -> tf.Tensor:
        texts = (messages.content, messages.thought, messages.note)
        return self._any(messages, tf.reduce_any([text != "" for text in texts], 0))

    def _opens(self, messages: MessageVectors, roles: Sequence[str]) -> tf.Tensor:
        return self._any(messages, (messages.places() == 0) & messages.has_role(roles))

    def _is_whole(self, answer: MessageVectors) -> tf.Tensor:
        return self._opens(answer, ("user", *_OPENERS))

    def _is_open(self, dialogue: MessageVectors) -> tf.Tensor:
        return self._any(dialogue, dialogue.is_last() & (dialogue.role != "assistant"))

    def _require(self, good_rows: tf.Tensor, problem: str) -> None:
        checks.require_each(good_rows, complaints.about("{}", problem), tf.range(self.rows))

    def _batched(self, column: Any) -> Any:
        add_axis = functools.partial(tf.expand_dims, axis=0)
        return tf.nest.map_structure(add_axis, column) if self.is_single else column

    def _texts(self, name: str) -> tf.Tensor:
        column = self._batched(self.columns[name])
        if name in names.DIALOGUES or not holds_text(column, (1,)):
            raise TypeError(self._describe(name))
        return column

    def _leaf(self, name: str) -> Any:
        leaf = self.columns[name]
        if isinstance(leaf, Mapping):
            is_parts = name == "system" and self._spellings.is_part(leaf)
            leaf = leaf["text"] if is_parts else self._spellings.of_message(leaf).get("role")
        if not holds_text(leaf, (0, 1, 2)):
            raise TypeError(self._describe(name))
        return leaf

    def _describe(self, name: str) -> str:
        column = self.columns[name]
        found = tf.nest.map_structure(lambda v: f"{v.dtype.name}{v.shape}", column)
        is_message = isinstance(column, Mapping)
        text = self._spellings.of_message(column).get("content") if is_message else column
        if getattr(text, "dtype", tf.string) != tf.string:
            return (
                f"ChatTokenizer: `{name}` is {found}, with numbers or flags where text belongs. "
                'Write them as strings in the data, as "4", or convert them with tf.as_string.'
            )
        if name not in names.DIALOGUES and holds_text(column, (1, 2)):
            return f"ChatTokenizer: `{name}` {complaints.STRINGS}."
        return (
            f"ChatTokenizer: `{name}` is {found}. Messages are a dict of `role` and `content` (or "
            "`from` and `value`), strings of shape [batch, messages] or [messages]; a prompt or an "
            "answer may also be one string for each example. Map other names with `columns`."
        )


def _keys(messages: MessageVectors, texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.join([tf.as_string(messages.row), tf.strings.strip(texts)], " ")


def _height(column: Any) -> tf.Tensor:
    if isinstance(column, tf.RaggedTensor):
        return column.nrows(tf.int32)
    return tf.shape(column)[0] if column.shape.rank else tf.constant(1)
