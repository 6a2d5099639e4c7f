"""A template's text for one conversation, with all that we know of where things lie in it."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_collators.chat import replies, skeleton
from keras_collators.chat.conversation import END_THINK, THINK, Message, Refusal, name_of
from keras_collators.chat.replies import TAG, Opening, ReplyFinder
from keras_collators.chat.sandbox import (
    FIRST_PLACEHOLDER,
    PLACEHOLDER,
    PLACEHOLDERS,
    Rendering,
    Request,
    Sandbox,
    placeholder,
)
from keras_collators.chat.skeleton import ANSWER, NAME, OTHER, REASONING, Item, Skeleton, Slot

_PLACEHOLDER = re.compile(PLACEHOLDER)
_MOST_HEADERS = 10_000


def _overlap(a: str, b: str) -> bool:
    """Whether the two strings could share characters in some text."""
    edges = (a.endswith(b[:n]) or a.startswith(b[-n:]) for n in range(1, len(b)))
    return a in b or b in a or any(edges)


class Draft(NamedTuple):
    """A conversation, and the two things to render for it: itself, and its skeleton."""

    messages: Sequence[Message]
    variables: Mapping[str, Any]
    skeleton: Skeleton
    requests: list[Request]


class Renderer:
    """Runs one template on conversations."""

    def __init__(self, sandbox: Sandbox, finder: ReplyFinder, guarded: Sequence[str]) -> None:
        self.sandbox, self.finder = sandbox, finder
        # Most guarded tokens look like tags, and a vocabulary may have thousands of them.
        odd = [token for token in guarded if token.strip() and not re.fullmatch(TAG, token)]
        self._markup = re.compile(rf"[<>\[\]|]|{PLACEHOLDER}|{skeleton.any_of(odd)}")
        self._guarded = [t for t in guarded if t.strip() and t not in (THINK, END_THINK)]
        self._headers: dict[tuple[Any, ...], str] = {}

    def draft(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        kept: Mapping[Item, set[str]] | None = None,
    ) -> Draft:
        dialect = self.finder.dialect
        bones = Skeleton(messages, variables, self._markup, dialect.arguments_as_text, kept or {})
        real = {**variables, "messages": dialect.write(messages)}
        outline = {**bones.variables, "messages": dialect.write(bones.messages)}
        return Draft(messages, variables, bones, [real, outline])

    def finish(self, draft: Draft, renderings: Sequence[Rendering] | None = None) -> "RenderedChat":
        """`renderings` are those of the draft's requests, if they were made along with others."""
        real, outline = renderings or self.sandbox.run(draft.requests)
        if real.text is None:
            raise Refusal(f"the template rejects it ({real.error}). Change it, or `chat_template`")
        slots = None if outline.text is None else draft.skeleton.align(real.text, outline.text)
        if slots is None:
            draft, slots = self._with_sought_strings(draft, real.text, outline.text or "")
        return RenderedChat(draft, real.text, slots, self)

    def header(self, draft: Draft, at: int, joint: str) -> str:
        """The joint that a plain message would have in the place of this one, which has `joint`."""
        messages = draft.skeleton.messages
        message, following = messages[at], messages[at + 1 : at + 2]
        # Joints recur, but for the id of a tool's result. So few need a rendering of their own.
        result_id = str(messages[at - 1].fields.get("tool_call_id", ""))
        blanked = joint.replace(result_id, "\0" * len(result_id))
        key = (blanked, message.role, bool(message.calls), *(m.role for m in following))
        if not joint or key not in self._headers:
            mark = placeholder(PLACEHOLDERS - 1)
            plain = Message(message.role, mark, fields=message.fields)
            rest = [] if message.calls else messages[at + 1 :]  # A result needs its call.
            written = self.finder.dialect.write([*messages[:at], plain, *rest])
            (found,) = self.sandbox.run([{**draft.skeleton.variables, "messages": written}])
            header = _PLACEHOLDER.split((found.text or "").partition(mark)[0])[-1]
            if not joint:
                return header
            if len(self._headers) == _MOST_HEADERS:
                self._headers = {}
            self._headers[key] = header.replace(result_id, "\0" * len(result_id))
        return self._headers[key].replace("\0" * len(result_id), result_id)

    def _with_sought_strings(
        self, draft: Draft, text: str, hidden: str
    ) -> tuple[Draft, list[Slot]]:
        """The template acted on some text, so the skeleton must show it what it looks for.

        `hidden` is the outline in which every text was hidden.
        """
        kept: dict[Item, set[str]] = {}
        for attempt in range(5):
            (found,) = self.sandbox.run(draft.requests[1:], watch=True)
            if attempt and (slots := draft.skeleton.align(text, found.text or "")) is not None:
                shown = {string.lower() for strings in kept.values() for string in strings}
                for token in self._guarded:
                    # A flag may make the template write a token of its own, as SmolLM3's does.
                    more = (found.text or "").count(token) > hidden.count(token)
                    if more and any(_overlap(string, token.lower()) for string in shown):
                        raise Refusal(f"the template would pass a typed {token} on. Remove it")
                return draft, slots
            fragments = draft.skeleton.fragments
            for mark, string in found.sought:
                if (number := ord(mark) - FIRST_PLACEHOLDER) < len(fragments):
                    kept.setdefault(fragments[number].item, set()).add(string)
            if attempt == 2:  # Python picks the quotes around a string by those that it holds.
                for fragment in fragments:
                    kept.setdefault(fragment.item, set()).update("'\"")
            draft = self.draft(draft.messages, draft.variables, kept)
        raise Refusal(
            "the template cuts or rewrites its texts, so that they can't be found in what it "
            "writes. Pass a `chat_template` that keeps them"
        )


class RenderedChat:
    """A conversation's text.

    Attributes:
        slots: Where its fragments lie, in the order of the text.
        missing: The items that the template left out, wholly or in part.
    """

    def __init__(self, draft: Draft, text: str, slots: list[Slot], renderer: Renderer) -> None:
        self.draft, self.text, self.slots, self._renderer = draft, text, slots, renderer
        fragments = draft.skeleton.fragments
        written: set[int] = set()
        # The slots that show a message. A tool's name, say, recurs in the header of its result.
        self._shown: list[tuple[int, Item]] = []
        for index, slot in enumerate(slots):
            item = fragments[slot.number].item
            if item.kind != OTHER and not (item.kind == NAME and slot.number in written):
                self._shown.append((index, item))
            written.add(slot.number)
        absent = (f.item for n, f in enumerate(fragments) if n not in written)
        self.missing = {item for item in absent if item.kind != OTHER}
        # For each message, its runs of slots that no other message breaks, as places in `_shown`.
        self._runs: dict[int, list[tuple[int, int]]] = {}
        end = 0
        for at, run in itertools.groupby(item.at for _, item in self._shown):
            start, end = end, end + len(list(run))
            self._runs.setdefault(at, []).append((start, end))

    def gaps(self, ignores_reasoning: bool) -> dict[int, int]:
        """For each message, how many earlier items are not before it. -1 if a later one is."""
        ignored = (OTHER, REASONING) if ignores_reasoning else (OTHER,)
        items = {f.item for f in self.draft.skeleton.fragments if f.item.kind not in ignored}
        counts = [0] * (len(self.draft.messages) + 1)
        for item in items:
            counts[item.at + 1] += 1
        earlier = list(itertools.accumulate(counts))
        gaps: dict[int, int] = {}
        seen: set[Item] = set()
        latest = -1
        for _, item in self._shown:
            gaps.setdefault(item.at, -1 if latest > item.at else earlier[item.at] - len(seen))
            latest = max(latest, item.at)
            if item in items and item not in self.missing:
                seen.add(item)
        return gaps

    def seam_with(self, prompt: "RenderedChat") -> tuple[int, int] | None:
        """Where the last text before the last message ends, here and in that message's prompt."""
        runs = self._runs.get(len(self.draft.messages) - 1)
        if not runs or not runs[0][0] or not prompt._shown:
            return None
        (here, item), (there, other) = self._shown[runs[0][0] - 1], prompt._shown[-1]
        return (self.slots[here].end, prompt.slots[there].end) if item == other else None

    def spans(self, at: int) -> list[tuple[int, int]]:
        """What a message's author writes: from its start to the end of its end-of-turn token.

        There are several if the template puts another message inside it, as Gemma 4 does a result.
        """
        runs = self._runs.get(at)
        if runs is None:
            return [self._span_without_text(at)]
        return [(self._start(at, start), self._end(at, end)) for start, end in runs]

    def place_of(self, at: int, offset: int) -> int:
        """Where the character at `offset` of a message's `text` lies."""
        own = [
            (self.slots[index], self.draft.skeleton.fragments[self.slots[index].number])
            for start, end in self._runs.get(at, ())
            for index, item in self._shown[start:end]
            if item in (Item(at, ANSWER), Item(at, REASONING, 1))
        ]
        if not own or any(slot.origin is None for slot, _ in own):
            raise Refusal(
                f"{self._name(at)} is trained in part, and the template changes its text. Train "
                "on all of it, or pass another `chat_template`"
            )
        slot, fragment = ([pair for pair in own if pair[1].offset <= offset] or own[:1])[-1]
        inside = min(max(offset - fragment.offset, 0), len(fragment.text))
        # Between the fragments are tags and other strings that the template looks for.
        beyond = offset - fragment.offset - inside
        return min(max((slot.origin or 0) + inside, slot.start), slot.end) + beyond

    def _start(self, at: int, first: int) -> int:
        index, item = self._shown[first]
        since = self.slots[index - 1].end if index else 0
        joint = self.text[since : self.slots[index].start]
        is_first = first == self._runs[at][0][0]
        opening = self._opening(at, item) if is_first or item.kind != ANSWER else "text"
        # A joint may also hold messages that have no text, which makes it one of a kind.
        is_usual = bool(index) and at - 1 in self._runs
        return since + self._finder_start(at, joint, opening, joint if is_usual else "")

    def _finder_start(self, at: int, joint: str, opening: Opening, key: str) -> int:
        def header() -> str:
            return self._renderer.header(self.draft, at, key)

        return self._renderer.finder.start(joint, opening, header)

    def _opening(self, at: int, first: Item | None) -> Opening:
        if first == Item(at, REASONING):  # It was given apart, so tags in the content are text.
            return replies.opening_of(False, False, thinks=True, reasoning_is_first=True)
        content = self.draft.skeleton.messages[at].text or ""
        thought, tag, answer = content.rpartition(END_THINK)
        kind = first.kind if first else None
        is_closed = bool(tag) and not thought.lstrip().startswith(THINK)
        thinks = kind == REASONING or bool(_PLACEHOLDER.search(thought))
        opening = replies.opening_of(bool(tag), is_closed, thinks, kind == REASONING)
        own = {ANSWER: answer, REASONING: thought}.get(kind) if kind is not None else None
        is_bare = opening in ("text", "reasoning")
        return "markup" if is_bare and not _PLACEHOLDER.match(own or "") else opening

    def _end(self, at: int, end: int) -> int:
        index, item = self._shown[end - 1]
        position, finder = self.slots[index].end, self._renderer.finder
        limit = self.slots[self._shown[end][0]].start if end < len(self._shown) else len(self.text)
        message = self.draft.skeleton.messages[at]
        if item.kind in (ANSWER, REASONING):
            rest = _PLACEHOLDER.split(message.text or "")[-1] if item.kind == ANSWER else ""
            for kept in (rest, rest.rstrip()):
                if self.text.startswith(kept, position, limit):
                    return finder.end(self.text, position + len(kept), limit)
        found = finder.end_after_markup(self.text, position, limit)
        if found is None:
            raise Refusal(
                f"the template doesn't show where {self._name(at)} ends. Pass another "
                "`chat_template`"
            )
        return found

    def _span_without_text(self, at: int) -> tuple[int, int]:
        later = (index for index, item in self._shown if item.at > at)
        index = next(later, len(self.slots))
        since = self.slots[index - 1].end if index else 0
        limit = self.slots[index].start if index < len(self.slots) else len(self.text)
        start = since + self._finder_start(at, self.text[since:limit], self._opening(at, None), "")
        content = self.draft.skeleton.messages[at].text or ""
        kept = next(k for k in (content, content.strip(), "") if self.text.startswith(k, start))
        return start, self._renderer.finder.end(self.text, min(start + len(kept), limit), limit)

    def _name(self, at: int) -> str:
        return name_of(at, self.draft.messages[at].role)
