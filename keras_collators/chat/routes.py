"""Sets up both routes for one tokenizer and its template."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras_collators.chat import chat_arguments, complaints, verification
from keras_collators.chat.chat_arguments import ChatSettings
from keras_collators.chat.chat_table import ChatTable
from keras_collators.chat.contexts import Planner
from keras_collators.chat.conversation import END_THINK, THINK, Message, Refusal
from keras_collators.chat.dialect import MARKS, PLAIN_PROBE
from keras_collators.chat.encoding import ChatEncoder
from keras_collators.chat.graph_route import GraphRoute
from keras_collators.chat.host_route import HostRoute
from keras_collators.chat.image_frames import ImageFrame, learn_frame
from keras_collators.chat.image_tokens import ImageTokens
from keras_collators.chat.rendering import Renderer
from keras_collators.chat.replies import ReplyFinder
from keras_collators.chat.sandbox import Sandbox
from keras_collators.chat.spellings import Spellings
from keras_collators.media.image_processor import ImageProcessor
from keras_collators.tokenizers.tokenizer import Tokenizer


class Routes:
    """With a stored table, no template runs until the host's route is used.

    Attributes:
        source: The template of the graph, and of rows that have no tools of their own.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        columns: Mapping[str, str | None],
        kept: Sequence[str],
        settings: ChatSettings,
        variables: Mapping[str, Any],
        date: str,
        table: ChatTable | None,
        processor: ImageProcessor | None,
    ) -> None:
        if processor and processor.family == "paligemma":  # Its image has but one place.
            settings = settings._replace(prepend_images=True)
        self._date = date
        self._special = [token.content for token in tokenizer.pipeline.added if token.special]
        self._shared = {
            name: variables[name] for name in ("tools", "documents") if variables.get(name)
        }
        self._variables = {
            **tokenizer.special_tokens_map,
            **variables,
            "add_generation_prompt": settings.add_generation_prompt,
        }
        self.source, self._tool_source = (
            chat_arguments.choose_template(tokenizer, template, has_tools)
            for has_tools in ("tools" in self._shared, True)
        )
        self._finders: dict[str, tuple[Sandbox, ReplyFinder]] = {}
        if table is None and "eos_token" in self.source and "eos_token" not in self._variables:
            raise ValueError(
                "ChatTokenizer: the template writes `eos_token`, and this tokenizer's files name "
                "none, so no reply would end. Give the Tokenizer an `eos_token`, or pass one in "
                "`chat_template_kwargs`."
            )
        roles = () if isinstance(settings.train_on, str) else settings.train_on
        sources = self.source + self._tool_source
        if table:
            self._read = [name for name in table.variables if name in sources]
        else:
            boxes = (Sandbox(source, {}, date) for source in {self.source, self._tool_source})
            read = {name for box in boxes for name in box.variable_names()}
            self._read = sorted(read - {*complaints.OWN_VARIABLES, *tokenizer.special_tokens_map})
        self.spellings = Spellings(columns, sources, kept, roles, self._read, bool(processor))

        def frame_of(token: str) -> ImageFrame:
            if table:
                return ImageFrame(*table.image_frame)
            sandbox, finder = self._finder(self.source)
            return learn_frame(sandbox, finder.dialect, token)

        self.images = images = processor and ImageTokens(processor, tokenizer.pipeline, frame_of)
        self.spellings.blind_roles = (
            tuple(map(self.spellings.role, images.frame.refused)) if images else ()
        )
        self._roles = tuple(map(self.spellings.role, roles))
        self.settings = settings = settings._replace(train_on=self._roles or settings.train_on)
        markup = table.markup if table else self._finder(self.source)[1].markup
        trains_replies = settings.train_on in ("assistant", "last") and not settings.is_serving
        if trains_replies and not table and not self._finder(self.source)[1].has_stop:
            raise ValueError(complaints.NO_STOP)
        self._encoder = ChatEncoder(tokenizer.pipeline, markup, images)
        self.graph = GraphRoute(self._encoder, settings, lambda: table or self._make_table())
        self.host = HostRoute(self._encoder, settings, self._renderer, self._shared)

    def _finder(self, source: str) -> tuple[Sandbox, ReplyFinder]:
        if source not in self._finders:
            sandbox = Sandbox(source, self._variables, self._date)
            self._finders[source] = sandbox, ReplyFinder(sandbox, self._special)
        return self._finders[source]

    def _renderer(self, has_tools: bool) -> Renderer:
        source = self._tool_source if has_tools else self.source
        return Renderer(*self._finder(source), self._encoder.guarded)

    def _make_table(self) -> ChatTable:
        roles = [self.spellings.role("developer"), *self._roles]
        table = verification.make_table(*self._finder(self.source), roles, self._special)
        table.variables, table.image_frame = self._read, self.images.frame if self.images else ()
        if table.entries and not self.settings.is_serving:
            table.prompts_keep_reasoning = self._prompts_keep_reasoning()
        if table.entries and self._shared:
            self._check_shared(table)
        return table

    def _prompts_keep_reasoning(self) -> bool:
        """Whether the last reply but one has its reasoning in a prompt, and not in the whole."""
        sandbox, finder = self._finder(self.source)
        mark, question = MARKS[4], PLAIN_PROBE[0]
        for reply in (
            Message("assistant", "a", mark),
            Message("assistant", THINK + mark + END_THINK + "a"),
        ):
            chat = finder.dialect.write([question, reply, *PLAIN_PROBE[2:]])
            prompt, whole = sandbox.run(
                [{"messages": chat[:3], "add_generation_prompt": True}, {"messages": chat}]
            )
            if mark in (prompt.text or "") and mark not in (whole.text or ""):
                return True
        return False

    def _check_shared(self, table: ChatTable) -> None:
        """The layer's tools and documents are fixed text to a table, so the host checks them."""
        renderer = self._renderer("tools" in self._shared)
        chat = [Message("user", "a", weight=0), Message("assistant", "b")] * 2
        try:
            whole = renderer.finish(renderer.draft(chat, self._shared))
            if len(Planner(whole, renderer, self.settings).examples(False, True)) > 1:
                table.max_messages = 3  # They move to the last question.
        except Refusal as refusal:
            table.entries, table.refusal = {}, str(refusal)
