"""Conversations in, ids and a loss mask out."""

import datetime
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import keras
import numpy as np
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.base_layer import TensorLayer
from keras_collators.chat import (
    chat_arguments,
    complaints,
    formatted_texts,
    image_vectors,
    message_formats,
    python_input,
    row_layouts,
    token_rows,
)
from keras_collators.chat import spellings as names
from keras_collators.chat.chat_arguments import ChatSettings
from keras_collators.chat.chat_rows import ChatRowEncoder
from keras_collators.chat.chat_table import FORMAT_VERSION, ChatTable
from keras_collators.chat.conversation import Refusal
from keras_collators.chat.host_route import RenderedRows
from keras_collators.chat.image_tokens import PALIGEMMA_TEMPLATE
from keras_collators.chat.python_input import PythonRows
from keras_collators.chat.routes import Routes
from keras_collators.features import conversion
from keras_collators.features.conversion import Feature
from keras_collators.keys import LABEL, LOSS_WEIGHTS
from keras_collators.keywords import LayerOptions
from keras_collators.media.image_processor import ImageProcessor
from keras_collators.migrations import chat_configs
from keras_collators.migrations.iterator_checkpoints import keep_map_sequential
from keras_collators.tokenizers.tokenizer import Tokenizer


@keras.saving.register_keras_serializable(package="keras_collators")
class ChatTokenizer(TensorLayer):
    """Turns conversations into the ids of the model's chat template, with a mask on the replies.

    Reads one example or a batch, in OpenAI's, ShareGPT's, Alpaca's, TRL's or LLaMA-Factory's
    layout, and gives ragged int32 `input_ids` and `completion_mask` `[batch, tokens]`, with
    `loss_weights` if messages have weights. The mask covers each reply and its end-of-turn token.
    Pairs give `prompt_ids`, `chosen_ids` and `rejected_ids`, with `chosen_assistant_masks` and
    `rejected_assistant_masks`. Unlike in transformers, a special token typed in a message stays
    text, and whatever the template leaves out is an error. A call runs inside the graph, and
    refuses what that can't express, such as a tool call: `render` takes everything.

    Args:
        tokenizer: A `Tokenizer`, or transformers' or KerasHub's.
        chat_template: Jinja source, or the name of one of the tokenizer's templates.
        columns: Maps the data's names of columns, fields and roles to ours, or to None to ignore.
        train_on: "assistant", "last" (the last reply), "all" (every token) or a list of roles.
        add_generation_prompt: End with the header of a reply, for serving.
        continue_final_message: End within the last message, or this field of it, for serving.
        max_length: Cuts the end of a conversation, so every reply that is left has its prompt.
        drop_reasoning: Train without the reasoning that the template leaves out.
        allow_empty_replies: Train on a reply with no text, which is otherwise an error.
        keep_columns: Other columns to pass through. The rest are dropped.
        chat_template_kwargs: Variables for the template, such as `enable_thinking` or `tools`.
        image_processor: An `ImageProcessor` of a family that sees images. Each image then becomes
            the model's span of tokens, `vision_mask` (for pairs `prompt_vision_mask`) is 1 on its
            placeholders, and `images` has each row's files, for that processor to decode later.
        prepend_images: Put the images of a row that marks none before its first question.
        date: The day that a template prints, as "2025-07-01". By default, the day of this call.

    >>> pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "user", "assistant", "hi", "hello"]
    >>> template = "{% for m in messages %}{{ m.role }} {{ m.content }}[SEP]{% endfor %}"
    >>> layer = kc.ChatTokenizer(kc.Tokenizer.from_vocabulary(pieces), chat_template=template)
    >>> features = layer({"prompt": ["Hi"], "completion": ["Hello"]})
    >>> features["input_ids"].to_list(), features["completion_mask"].to_list()
    ([[4, 6, 3, 5, 7, 3]], [[0, 0, 0, 0, 1, 1]])

    Input is Python lists and dicts, an Arrow table, a `datasets.Dataset`, or tensors as
    `from_files` gives them. Dense tensors are padded with empty roles, and a vector of messages as
    `prompt` has one for each row. One example gives vectors. With `add_generation_prompt=True`,
    prompts alone and bare strings are input too.

    The arguments have these further effects:

    - The tokenizer's own `max_length` and special-token settings are not used, so BOS appears only
      where the template puts it. Where there are tools, its `tool_use` template is the default.
    - A prompt beyond `max_length` is an error in serving, as is a row with no target left in
      `prepare`. In `render`, `continue_final_message` may also be "reasoning_content".
    - `date` doesn't advance, so a serving layer whose template prints one needs it to be traced or
      saved.

    Layouts are read as follows:

    - Names are read in any case style, and roles in any letter case. `human` is `user`; `gpt`,
      `bot` and `model` are `assistant`; `observation`, `function` and `ipython` are `tool`;
      `developer` is `system` unless the template knows it.
    - Alpaca's `input` follows the `instruction` after a newline, and the replies in its `history`
      are trained on. An answer that repeats its prompt has it once. A `completion` or an `output`
      with no prompt is an error.
    - The column `system` opens each conversation that has no system message. It is a string, or
      parts as Bedrock, Anthropic and Gemini have them. `system_prompt`, `system_instruction` and
      `system_message` are the same, unless `keep_columns` names them.
    - Reasoning is `reasoning_content`, `thinking`, `reasoning`, a part (also one with Gemini's
      `"thought": true`), or `<think>…</think>` in the content, which stays as typed where the
      template has other tags. Beside a `completion` or an `output`, it may be a column.
    - A `refusal` is the text of a reply that has no other. A `channel` other than `final`, a
      `recipient`, and a `prefix`, `partial`, `ipython` or `eot` that changes a message's meaning
      are errors.
    - A column that the template reads as a variable, such as `enable_thinking`, counts as part of
      the row's `chat_template_kwargs`.
    - A `label` of true or false, or 1 or 0, stays as a boolean. Beside `messages` or a `history` it
      judges the last reply, and only that is under the mask. With it comes `header_length`, the
      number of the template's tokens before the reply, for `UnpairedPreferenceCollator`. Another
      number, or a word of judgement such as "good" or "down", is an error, and other text is
      dropped. If `keep_columns` names the column, it stays as it is, and only a boolean judges.
    - In training, a string in `prompt` or an answer's column is an error if it is a conversation
      already: messages as JSON or Python prints them, or text that begins or ends with a well-known
      template's tag. As a message's `content`, the same string is text.
    - In ms-swift's pairs, `rejected_response` stands for all that follows the last user message, so
      the chosen calls are scored too. `rejected_messages` holds a whole conversation instead, as do
      Fireworks' `{"chosen": {"messages": [...]}, ...}`. `chosen_response` is `chosen`.
    - If `columns` maps a neutral name such as `response_a` to `chosen`, any other column may name
      the winner, and is an error until it is mapped or kept. In any pair, so is a false `label`,
      and a `winner` or a `tie` which says that `chosen` did not win.
    - A pair's prompt ends where the first reply that differs starts, or earlier if the two tokenize
      differently. Beside whole conversations, a string in `prompt` must be a copy. `train_on`
      doesn't apply to pairs.

    An empty value is never an error. A mapped column or field that would replace a row's own is
    one. Other unknown names are judged by their words:

    - An unknown field of a message or a part is an error, unless it is a note. A weight or a flag
      within a note is a field of its own, to map as in `columns={"metadata.masked": "masked"}`.
    - A message's field that stands as a column, such as `train`, is an error, and so is the
      reverse, also after `columns` has mapped it. A row's `loss_weights` is one number. That column
      always stays, as do `margin`, `ref_chosen_logps` and `ref_rejected_logps`.
    - A column that is not kept is an error if it has a word for media or training: image, video,
      audio, weight, loss, mask (but not `attention_mask`), masked, train or trainable. So is one
      that ends in `_tools`, or names content of one side of a pair, such as `rejected_system`.
    - So is a column with a word for content, such as system, prompt, question, context, answer,
      reasoning, tool, document or rejected, also one of another layout. It passes if it is a note,
      or if each of its texts is the whole text or reasoning of a message, as UltraChat's `prompt`
      is. A lone number or flag passes too, except under a bare name such as `answer`.
    - A note's name ends in a word such as id, time, model, source, count, score or signature, or
      begins with num, n, meta or metadata. A name with a word for media or training is never a
      note. `chat/spellings.py` lists all these words.

    At the edges of a reply, the mask follows these rules:

    - The tags around reasoning are part of the reply, whether they are typed or the template
      supplies them, and also where the generation prompt ends in `<think>`. A trained reply that
      opens with `<think>` and never closes it is an error.
    - A token that holds characters of both the header and the reply belongs to the reply. So does
      the header's last space where it is a token of its own, as before a digit.
    - A template that ends no reply with a token is an error, unless `train_on` is "all" or a list
      of roles.

    `render` runs the template on the conversation, and again with a placeholder for each text.
    Putting the texts back must give the first rendering, which shows where each lies and which are
    missing.

    For the graph, the layer renders about a thousand made-up conversations and reads off a table of
    the text around each message, while it watches what the template asks about a message's text. It
    then checks the table against the template on 200 random conversations and one longer than any
    number in the template, and removes whatever fails. This is a test and not a proof: a template
    written to defeat it could, and `render` is always the template's own text.

    Where the next header ends a turn, as GLM's `<|user|>` does, that token is trained on. No header
    follows the last reply, so a model learns to stop only from earlier replies. For data of single
    turns, pass a `chat_template` that ends with that token.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        chat_template: str | None = None,
        columns: Mapping[str, str | None] | None = None,
        train_on: str | Sequence[str] = "assistant",
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        max_length: int | None = None,
        drop_reasoning: bool = False,
        allow_empty_replies: bool = False,
        keep_columns: Sequence[str] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        date: str | None = None,
        image_processor: ImageProcessor | None = None,
        prepend_images: bool = False,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        stored = kwargs.pop("table", None)  # type: ignore[typeddict-item]
        kwargs.setdefault("dtype", "string")
        super().__init__(**kwargs)
        self.supports_jit = False
        check = Arguments(self)
        self.tokenizer = chat_arguments.to_tokenizer(tokenizer)
        self.spec = self.tokenizer.spec
        self.train_on = chat_arguments.check_train_on(train_on)
        self.add_generation_prompt = check.flag("add_generation_prompt", add_generation_prompt)
        self.continue_final_message = chat_arguments.check_continuation(
            continue_final_message, self.add_generation_prompt
        )
        self.max_length = check.optional("max_length", max_length)
        self.drop_reasoning = check.flag("drop_reasoning", drop_reasoning)
        self.allow_empty_replies = check.flag("allow_empty_replies", allow_empty_replies)
        self.keep_columns = chat_arguments.check_names("keep_columns", keep_columns)
        self.date = chat_arguments.check_date(date) or datetime.datetime.now().isoformat()
        self._is_undated = date is None
        # As one string, so that Keras neither tracks nor interprets the user's data.
        self._variables = chat_arguments.check_variables(chat_template_kwargs)
        self.image_processor = check.instance(
            "image_processor", image_processor, ImageProcessor | None, "a kc.ImageProcessor"
        )
        self.prepend_images = check.flag("prepend_images", prepend_images)
        if image_processor and image_processor.family == "paligemma" and chat_template is None:
            chat_template = PALIGEMMA_TEMPLATE
        self._given_template = chat_template
        self._routes = Routes(
            self.tokenizer,
            chat_template,
            chat_arguments.check_columns(columns),
            self.keep_columns,
            ChatSettings(*(getattr(self, name) for name in ChatSettings._fields)),
            self.chat_template_kwargs,
            self.date,
            None if stored is None else ChatTable.from_json(stored),
            image_processor,
        )
        self.chat_template = self._routes.source

    @property
    def columns(self) -> dict[str, str | None]:
        return dict(self._routes.spellings.columns)

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        return json.loads(self._variables)

    def _to_tensors(self, inputs: Any) -> dict[str, Any]:
        spellings, graph = self._routes.spellings, self._routes.graph
        columns = python_input.to_columns(inputs, spellings)
        with tf.device("CPU:0"):
            if columns is not None and python_input.holds_tensors(columns, spellings):
                if spellings.reads_images:
                    image_vectors.refuse_strays(columns, spellings)
                named = conversion.to_batch(spellings.of_row(columns))
                kept = conversion.to_batch(self._kept(columns))
                return {"chats": graph.from_tensors(named, spellings), "kept": kept}
            given = python_input.to_rows(inputs, spellings, self.keep_columns)
            rows, failures = python_input.parse(given, spellings, self._routes.settings)
            _raise_first(failures)
            chats = graph.from_rows(list(rows.values()), given.is_single)
            kept = self._kept_of(given.rows, list(rows))
        return {"chats": chats, "kept": _without_batch_axis(kept) if given.is_single else kept}

    def call(self, inputs: dict[str, Any]) -> dict[str, Feature]:
        if not tf.executing_eagerly():
            self._check_date()
        with tf.device("CPU:0"):
            if not self._routes.settings.is_serving:
                keep_map_sequential()
            return _merge(inputs["kept"], self._routes.graph(inputs["chats"]))

    def render(self, conversations: Any, *, tools: Any = None) -> dict[str, Feature]:
        """Gives what a call gives, by running the template itself, outside the graph.

        It takes the same values, with any role, tool calls, and an example's own `tools`,
        `documents` and `chat_template_kwargs`. `tools` here are for every example that has none.
        A conversation whose earlier replies the template changes becomes several examples, which
        are a batch even if one example was given.

        These need `render`, and a call of the layer refuses them by name:

        - tool calls, a row's own `tools`, `documents` or `chat_template_kwargs`, `train_detail`,
          and other fields of a message that the template reads;
        - a conversation that must become several examples;
        - roles other than system, user, assistant, tool, an opening developer, and those in
          `train_on`;
        - text that the template looks for and acts on, such as a second `</think>`;
        - a message that the template moves, such as a late system message for DeepSeek;
        - every conversation, if the template rewrites or numbers its messages, or reads only parts.

        Each template gets the form that it reads: arguments as an object, or as JSON text for
        DeepSeek V3; contents as strings, or as parts for Idefics. A text, reasoning, call,
        argument, tool or document that it leaves out or cuts is an error.

        - Tools reach the template as they are. Those in `functions`, and those in a `tools` that is
          one JSON text, are put in `{"type": "function", "function": ...}` if they lack it. Map a
          column of another name to `functions` to get that.
        - Gemini's and Anthropic's calls must be converted to OpenAI's layout.
        - A `function_call` turn, or ms-swift's `tool_call`, holds JSON, or words and then calls in
          `<tool_call>` tags, after any reasoning. ms-swift's `tool_response` is `tool`.
        - Such a turn joins the reply or the calls just before it, so it must have their weight, and
          no words or reasoning of its own. A trained call after a reply that is turned off stays a
          turn of its own. No other neighbours are joined.
        - A run of results is put in the order of its calls, if each names one by `tool_call_id`, or
          else by `name`.
        - What a template prints as JSON gives the same ids from a JSON file as from Python, or an
          error. An object that arrives as tensors is refused: name its key in `json_columns`, or
          for Parquet pass the table itself. A template's variable that is the JSON text of a list
          or an object is read as that.
        """
        given = python_input.to_rows(conversations, self._routes.spellings, self.keep_columns)
        features, sources, failures = self._render(given, tools)
        _raise_first(failures)
        return _without_batch_axis(features) if given.is_single and len(sources) == 1 else features

    def render_rows(self, rows: Any, *, tools: Any = None) -> RenderedRows:
        """As `render`, but a bad row is reported and left out, and the result is always a batch.

        Gives `features`, the number of each example's row as `sources`, and `failures`, which maps
        the number of each bad row to the cause.
        """
        given = python_input.to_rows(rows, self._routes.spellings, self.keep_columns)
        return self._render(given, tools)

    def last_roles(self, rows: Any) -> dict[int, str]:
        """By the number of each row that can be read, the role of its last message."""
        given = python_input.to_rows(rows, self._routes.spellings, self.keep_columns)
        parsed, _ = python_input.parse(given, self._routes.spellings, self._routes.settings)
        return {number: row.conversations[0][-1].role for number, row in parsed.items()}

    def check_prompts(self, rows: Any) -> None:
        """Refuses, as in training, each string in `prompt` that is a conversation already."""
        spellings = self._routes.spellings
        for number, row in enumerate(python_input.to_rows(rows, spellings, ()).rows):
            if isinstance(prompt := spellings.of_row(row).get("prompt"), str | bytes):
                try:
                    formatted_texts.refuse("prompt", message_formats.to_text(prompt).strip())
                except Refusal as refusal:
                    raise ValueError(complaints.about(number, refusal)) from None

    def row_encoder(self, columns: Any = None) -> ChatRowEncoder:
        """This layer as `kc.data.prepare` uses it, with that function's `columns`."""
        given = inspect.signature(ChatTokenizer.__init__).parameters.values()
        arguments = {p.name: getattr(self, p.name) for p in given if p.kind == p.KEYWORD_ONLY}
        arguments["chat_template"] = self._given_template
        arguments["date"] = None if self._is_undated else self.date
        return ChatRowEncoder(self, self._routes, arguments, columns)

    def _render(self, given: PythonRows, tools: Any) -> RenderedRows:
        try:
            shared = row_layouts.to_tools(tools) if tools is not None else []
        except Refusal as refusal:
            raise TypeError(f"ChatTokenizer: `tools` {refusal}.") from None
        rows, failures = python_input.parse(given, self._routes.spellings, self._routes.settings)
        with tf.device("CPU:0"):
            features, sources, later = self._routes.host(rows, shared)
            features = _merge(self._kept_of(given.rows, sources), features)
        return RenderedRows(features, sources, dict(sorted((failures | later).items())))

    def _kept(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        if missing := [name for name in self.keep_columns if name not in columns]:
            raise ValueError(
                f"ChatTokenizer: `keep_columns` names {missing}, and the input has only "
                f"{sorted(map(str, columns))}."
            )
        named = self._routes.spellings.of_row(columns)
        kept = {name: named[name] for name in names.KEPT if name in named}
        if python_input.is_label(label := named.get(LABEL)):
            kept[LABEL] = tf.cast(label, tf.bool) if isinstance(label, Feature) else bool(label)
        return kept | {name: columns[name] for name in self.keep_columns}

    def _kept_of(self, rows: Sequence[Any], numbers: Sequence[int] | np.ndarray) -> dict[str, Any]:
        """The columns that pass through, with a value for each of these rows."""
        return conversion.to_batch([self._kept(rows[n]) for n in numbers]) if len(numbers) else {}

    def _check_date(self) -> None:
        if self._is_undated and self._routes.settings.is_serving and self._routes.graph.table.dated:
            raise ValueError(
                "ChatTokenizer: this template prints the date, and a graph or a saved layer would "
                f'go on serving {self.date:.10}. Pass `date`, as in date="{self.date:.10}".'
            )

    def get_config(self) -> dict[str, Any]:
        """The table is stored, so that loading runs no template."""
        self._check_date()
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in ChatSettings._fields},
            "tokenizer": self.tokenizer.get_config(),
            "chat_template": self._given_template,
            "columns": json.dumps(self.columns),
            "keep_columns": self.keep_columns,
            "chat_template_kwargs": self._variables,
            "date": self.date,
            "table": self._routes.graph.table.to_json(),
            "format_version": FORMAT_VERSION,
            "image_processor": self.image_processor and self.image_processor.get_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ChatTokenizer":
        config = chat_configs.upgraded(config)
        if (version := config.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"ChatTokenizer: this layer was saved in format {version!r}, and this release "
                f"reads formats up to {FORMAT_VERSION}. Upgrade keras_collators."
            )
        if not isinstance(config.get("table"), str):
            raise ValueError("ChatTokenizer: this config has no `table`. Make the layer anew.")
        decoded = {name: json.loads(config[name]) for name in ("chat_template_kwargs", "columns")}
        if config.get("image_processor"):
            decoded["image_processor"] = ImageProcessor.from_config(config["image_processor"])
        return cls(**{**config, **decoded, "tokenizer": Tokenizer.from_config(config["tokenizer"])})


def _raise_first(failures: Mapping[int, str]) -> None:
    if failures:
        raise ValueError(complaints.about(*min(failures.items())))


def _without_batch_axis(features: dict[str, Any]) -> dict[str, Any]:
    return tf.nest.map_structure(lambda feature: feature[0], features)


def _merge(kept: dict[str, Feature], features: dict[str, Feature]) -> dict[str, Feature]:
    features = token_rows.wanted(features, LABEL in kept and kept[LABEL].dtype == tf.bool)
    if LOSS_WEIGHTS in kept and LOSS_WEIGHTS in features:
        kept = dict(kept)
        own, weights = tf.cast(kept.pop(LOSS_WEIGHTS), tf.float32), features[LOSS_WEIGHTS]
        features = {**features, LOSS_WEIGHTS: weights * own[..., None]}
    if taken := sorted(kept.keys() & features.keys()):
        raise ValueError(f"ChatTokenizer makes {taken} itself. Take it out of `keep_columns`.")
    return kept | features
