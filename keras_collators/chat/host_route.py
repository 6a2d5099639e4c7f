"""From rows to features by the template itself, outside the graph."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_collators.chat import spellings as names
from keras_collators.chat.chat_arguments import ChatSettings
from keras_collators.chat.contexts import Planner, Stretches
from keras_collators.chat.conversation import (
    CONTINUATION,
    IMAGE_MARKER,
    ChatRow,
    Image,
    Message,
    Refusal,
)
from keras_collators.chat.encoding import ChatEncoder
from keras_collators.chat.image_tokens import ChatImages
from keras_collators.chat.rendering import Draft, RenderedChat, Renderer
from keras_collators.chat.sandbox import Rendering, RunawayTemplate
from keras_collators.chat.stencils import Stencil, shape_of
from keras_collators.chat.token_rows import ChatStrings, TokenRows
from keras_collators.tokenizers.text import indexing

# Enough to hide the cost of a request, or of a call of the tokenizer, and little enough for caches.
_ROWS_IN_A_REQUEST = 128
_BYTES_IN_A_CALL = 2**20
_MOST_STENCILS = 10_000


class RenderedRows(NamedTuple):
    """What a batch of rows became.

    Attributes:
        features: A batch with an element for each example.
        sources: For each example, the number of its row. A row may give several.
        failures: For each row that gave none, its number and the cause with the way out.
    """

    features: dict[str, Any]
    sources: np.ndarray
    failures: dict[int, str]


class HostRoute:
    def __init__(
        self,
        encoder: ChatEncoder,
        settings: ChatSettings,
        renderer_for: Callable[[bool], Renderer],
        shared: dict[str, Any],
    ) -> None:
        """`renderer_for` takes whether there are tools. `shared` has the layer's own."""
        self._encoder, self._settings = encoder, settings
        self._renderer_for = functools.cache(renderer_for)
        self._shared = shared
        self._stencils: dict[Hashable, list[Stencil]] = {}

    def __call__(self, rows: Mapping[int, ChatRow], tools: Sequence[Any]) -> RenderedRows:
        """`tools` are for the rows that have none."""
        failures: dict[int, str] = {}
        is_pair = any(row.is_pair for row in rows.values())
        is_weighted = any(row.is_weighted for row in rows.values())
        numbers: list[int] = []
        batches, shown = [], []
        for batch in _by_size(self._examples(rows, tools, failures)):
            strings = _to_strings([example for _, example in batch])
            images = None
            if self._encoder.images:
                shown += [rows[n].images[: _markers(example)] for n, example in batch]
                images = ChatImages.of(shown[len(numbers) :])
            tokens, problems = self._encoder(strings, self._settings, is_pair, is_weighted, images)
            for (number, _), problem in zip(batch, problems.numpy(), strict=True):
                numbers.append(number)
                if problem:
                    failures[number] = problem.decode()
            batches.append(tokens)
        good = np.flatnonzero([number not in failures for number in numbers])
        order = np.concatenate([good[::2], good[1::2]]) if is_pair else good
        tokens = _concat(batches)
        if is_pair or len(good) < len(numbers):
            tokens = tokens.take(tf.constant(order, tf.int32))
        images = ChatImages.of([shown[at] for at in order]) if self._encoder.images else None
        features = self._encoder.features(tokens, self._settings.max_length, is_pair, images)
        sources = np.array(numbers, np.int64)[good[::2] if is_pair else good]
        return RenderedRows(features, sources, failures)

    def _examples(
        self, rows: Mapping[int, ChatRow], tools: Sequence[Any], failures: dict[int, str]
    ) -> Iterator[tuple[int, Stretches]]:
        """The examples in the order of their rows. A pair gives its chosen side, then the other."""
        numbers = list(rows)
        is_plain = not tools and not self._settings.is_serving
        for start in range(0, len(numbers), _ROWS_IN_A_REQUEST):
            own = numbers[start : start + _ROWS_IN_A_REQUEST]
            shapes = {number: shape_of(rows[number]) if is_plain else None for number in own}
            found = self._from_stencils(rows, shapes)
            jobs: dict[int, _Job] = {}
            for number in itertools.filterfalse(found.__contains__, own):
                with _recording(failures, number):
                    jobs[number] = self._job(rows[number], tools)
            renderings = _render_together(jobs)
            for number, job in jobs.items():
                with _recording(failures, number):
                    found[number] = self._finish(job, renderings.get(number))
                    self._remember(shapes[number], found[number], rows[number])
            for number in filter(found.__contains__, own):
                if self._encoder.images:
                    with _recording(failures, number):
                        _check_shown(found[number][-1], rows[number].images)
                if number not in failures:
                    yield from ((number, example) for example in found[number])

    def _from_stencils(
        self, rows: Mapping[int, ChatRow], shapes: Mapping[int, Hashable]
    ) -> dict[int, list[Stretches]]:
        """The examples of the rows that fit a stencil. The full route names any fault."""
        known = {number: self._stencils.get(shape) for number, shape in shapes.items()}
        chats = [
            (number, stencil, messages)
            for number, stencils in known.items()
            for stencil, messages in zip(stencils or (), rows[number].conversations, strict=False)
        ]
        found: dict[int, list[Any]] = {}
        if not chats:
            return found
        renderer = self._renderer_for(bool(self._shared.get("tools")))
        write = renderer.finder.dialect.write
        requests = [{**self._shared, "messages": write(messages)} for _, _, messages in chats]
        try:
            for (number, stencil, messages), real in zip(
                chats, renderer.sandbox.run(requests), strict=True
            ):
                found.setdefault(number, []).append(stencil.filled(messages, real.text))
        except (RunawayTemplate, UnicodeEncodeError):
            return {}
        return {number: examples for number, examples in found.items() if all(examples)}

    def _remember(self, shape: Hashable, examples: list[Stretches], row: ChatRow) -> None:
        if shape is None or len(self._stencils) >= _MOST_STENCILS:
            return
        if len(examples) == len(row.conversations):
            stencils = [own for own in map(Stencil.of, examples, row.conversations) if own]
            if len(stencils) == len(examples):
                self._stencils[shape] = stencils

    def _job(self, row: ChatRow, tools: Sequence[Any]) -> "_Job":
        own = {"tools": tools, **row.variables} if tools else row.variables
        variables = self._shared | own
        renderer = self._renderer_for(bool(variables.get("tools")))
        conversations = map(self._marked_for_continuation, row.conversations)
        return _Job(renderer, [renderer.draft(chat, variables) for chat in conversations], not own)

    def _finish(self, job: "_Job", renderings: list[list[Rendering]] | None) -> list[Stretches]:
        examples = []
        for side, draft in enumerate(job.drafts):
            chat = job.renderer.finish(draft, renderings[side] if renderings else None)
            if self._encoder.images:
                _check_order(chat)
            planner = Planner(chat, job.renderer, self._settings)
            examples += planner.examples(len(job.drafts) == 2, job.trusts_variables)
        return [_cut_open(*examples)] if self._settings.continue_final_message else examples

    def _marked_for_continuation(self, messages: list[Message]) -> list[Message]:
        if not (field := self._settings.continue_final_message):
            return messages
        last = messages[-1]
        if field in names.REASONING_FIELDS and last.reasoning:
            last = last._replace(reasoning=last.reasoning + CONTINUATION)
        elif field in names.REASONING_FIELDS or last.text is None:
            raise Refusal("its last message has no such text for `continue_final_message`. Add one")
        else:
            last = last._replace(text=last.text + CONTINUATION)
        return [*messages[:-1], last]


class _Job(NamedTuple):
    renderer: Renderer
    drafts: list[Draft]
    trusts_variables: bool


@contextlib.contextmanager
def _recording(failures: dict[int, str], number: int) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        failures[number] = str(refusal)
    except RunawayTemplate as error:
        failures[number] = f"the template can't run on it, as {error.cause}. Drop the row"
    except UnicodeEncodeError as error:
        failures[number] = f"a text is not valid Unicode ({error.reason}). Repair or drop it"
    except RecursionError:
        failures[number] = "its values are nested too deeply"


def _render_together(jobs: Mapping[int, _Job]) -> dict[int, list[list[Rendering]]]:
    """The renderings of each job's drafts. If a request fails, each job is left to make its own."""
    found = {}
    for renderer in {job.renderer for job in jobs.values()}:
        own = {number: job for number, job in jobs.items() if job.renderer is renderer}
        requests = [r for job in own.values() for draft in job.drafts for r in draft.requests]
        with contextlib.suppress(RunawayTemplate):
            results = iter(renderer.sandbox.run(requests))
            for number, job in own.items():
                found[number] = [[next(results) for _ in draft.requests] for draft in job.drafts]
    return found


def _markers(example: Stretches) -> int:
    typed = itertools.compress(example.values, example.typed)
    return sum(value.count(IMAGE_MARKER.encode()) for value in typed)


def _check_order(chat: RenderedChat) -> None:
    written = (chat.draft.skeleton.fragments[slot.number] for slot in chat.slots)
    order = [fragment.item.at for fragment in written if IMAGE_MARKER in fragment.text]
    if order != sorted(order):
        raise Refusal(
            "the template writes its images in another order than its messages have them, as "
            "Gemma 4's does a reply that calls a tool. Move such an image to another message"
        )


def _check_shown(longest: Stretches, images: Sequence[Image]) -> None:
    """A row's shorter examples take its first images, which is right if the longest has all."""
    if images and _markers(longest) != len(images):
        raise Refusal(
            f"the template writes {_markers(longest)} markers for its {len(images)} images. Keep "
            "<image> out of tools, and pass a `chat_template` that writes every message whole"
        )


def _cut_open(example: Stretches) -> Stretches:
    """Ends the text before the mark. A template that strips the mark's space strips more."""
    text, mark = b"".join(example.values), CONTINUATION.encode()
    end = text.rfind(mark.rstrip())
    if end < 0:
        raise Refusal("the template leaves out the text that `continue_final_message` continues")
    if not text.startswith(mark, end):
        end = len(text[:end].decode().rstrip().encode())
    starts = itertools.accumulate(map(len, example.values), initial=0)
    values = [
        value[: max(end - start, 0)] for value, start in zip(example.values, starts, strict=False)
    ]
    return example._replace(values=values)


def _by_size(examples: Iterator[tuple[int, Stretches]]) -> Iterator[list[tuple[int, Stretches]]]:
    """At least one batch, so that no rows give features too."""
    batch: list[tuple[int, Stretches]] = []
    size = 0
    for number, example in examples:
        own = sum(map(len, example.values))
        if batch and size + own > _BYTES_IN_A_CALL:
            yield batch
            batch, size = [], 0
        batch.append((number, example))
        size += own
    yield batch


def _to_strings(examples: Sequence[Stretches]) -> ChatStrings:
    values, typed, weights = (
        np.array([*itertools.chain.from_iterable(own[field] for own in examples)], dtype)
        for field, dtype in enumerate((object, bool, np.float32))
    )
    splits = np.cumsum([0, *(len(example.values) for example in examples)], dtype=np.int32)
    return ChatStrings(tf.constant(values, tf.string), *map(tf.constant, (typed, weights, splits)))


def _concat(batches: Sequence[TokenRows]) -> TokenRows:
    ids, masks, splits, headers = zip(*batches, strict=True)
    lengths = tf.concat([indexing.lengths_of(own) for own in splits], 0)
    return TokenRows(
        tf.concat(ids, 0), tf.concat(masks, 0), indexing.splits_of(lengths), tf.concat(headers, 0)
    )
