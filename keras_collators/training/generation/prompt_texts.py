"""The text on either side of generation: a prompt's ids, what ends a reply, and a reply's text."""

import datetime
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.chat.chat_tokenizer import ChatTokenizer
from keras_collators.keys import COMPLETION_MASK, IMAGES, INPUT_IDS, VISION_MASK
from keras_collators.tokenizers.detokenizer import Detokenizer
from keras_collators.tokenizers.tokenizer import Tokenizer, to_tokenizer
from keras_collators.training.generation.prompt_images import PromptImages

# The ids of each prompt, and their images if any has one.
Encoded = tuple[list[list[int]], PromptImages | None]
_QUESTION, _ANSWER = {"role": "user", "content": "what"}, {"role": "assistant", "content": "that"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}}
_TOOL = {"name": "f", "description": "f", "parameters": _PARAMETERS}
_CALLING = {"role": "assistant", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": "call00001", "content": "1"}
_TOOLS = {"tools": [{"type": "function", "function": _TOOL}]}
_PROBES = [
    {"messages": [_QUESTION, _ANSWER] * 2},
    {"messages": [_QUESTION, _ANSWER | {"reasoning_content": "so"}]},
    {"messages": [_QUESTION, _CALLING], **_TOOLS},
    {"messages": [_QUESTION, _CALLING, _RESULT, _ANSWER], **_TOOLS},
]
# Llama's models end any call with one of these, and their templates only a built-in tool's.
_ENDS_OF_A_CALL = ("<|eom_id|>", "<|eom|>")


class PlainPrompts:
    """Texts that a model with no chat template goes on with.

    Attributes:
        stops: The ids that end a reply.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer)
        eos = tokenizer.spec.eos_token_id
        self.stops = [] if eos is None else [eos]

    def encode(self, texts: Any, tools: Any, is_trained: bool) -> Encoded:
        texts = [texts] if isinstance(texts, str) else texts
        is_list = isinstance(texts, Sequence | np.ndarray)
        if tools is not None or not is_list or not all(isinstance(x, str) for x in texts):
            raise ValueError(
                "generate: this tokenizer has no chat template, so it takes a list of texts and no "
                "tools. For conversations, pass kc.ChatTokenizer(tokenizer, chat_template=...)."
            )
        leading = list(self._tokenizer.leading_ids) if self._tokenizer.add_special_tokens else []
        return [leading + row for row in self._tokenizer.encode(list(texts)).to_list()], None

    def decode(self, prompts: list[list[int]], replies: list[list[int]]) -> list[str]:
        """Decoded alone, a continuation could lose the space that it starts with."""
        wholes = self._texts([a + b for a, b in zip(prompts, replies, strict=True)])
        pairs = zip(wholes, self._texts(prompts), strict=True)
        return [whole[len(os.path.commonprefix([whole, start])) :] for whole, start in pairs]

    def _texts(self, rows: list[list[int]]) -> list[str]:
        # A model may have more embeddings than its tokenizer has pieces.
        pieces = self._tokenizer.pipeline.pieces
        known = [[at for at in row if at < len(pieces) and pieces[at]] for row in rows]
        texts = self._detokenizer(tf.ragged.constant(known, tf.int32, ragged_rank=1))
        return [text.decode() for text in texts.numpy()]


class ChatPrompts(PlainPrompts):
    """Conversations. A reply ends as the replies that the model was trained on do."""

    def __init__(self, tokenizer: Tokenizer, continues: bool | str = False, **options: Any) -> None:
        super().__init__(tokenizer)
        opening: dict[str, Any] = {
            "continue_final_message": continues,
            "add_generation_prompt": not continues,
        }
        self._layer = ChatTokenizer(tokenizer, **options, **opening)
        options |= {"columns": None, "image_processor": None}
        probed = ChatTokenizer(tokenizer, train_on=["assistant"], **options).render_rows(_PROBES)
        rows, masks = (probed.features[key].to_list() for key in (INPUT_IDS, COMPLETION_MASK))
        trained = [
            (token, following)
            for row, mask in zip(rows, masks, strict=True)
            for token, own, following in zip(row, mask, [*mask[1:], 0], strict=True)
            if own
        ]
        # GPT-OSS ends an earlier reply with the token that also parts reasoning from its answer.
        within = {token for token, following in trained if following}
        ends = {token for token, following in trained if not following} - within
        # Where no token of its own ends a turn, the next turn's header does.
        whole = self._texts(rows[:1])[0] if rows else ""
        between = whole.partition(_ANSWER["content"])[2].partition(_QUESTION["content"])[0]
        self._header = between.rstrip()
        stops = {
            x.id
            for x in tokenizer.pipeline.added
            if x.content in _ENDS_OF_A_CALL
            or (x.id in ends and (x.special or (x.content.strip() and x.content in between)))
        }
        self.stops = sorted({*self.stops, *stops})

    def encode(self, conversations: Any, tools: Any, is_trained: bool) -> Encoded:
        if isinstance(conversations, list | tuple):
            forms = {isinstance(each, str) - isinstance(each, Mapping) for each in conversations}
            conversations = list(map(_as_row, conversations)) if len(forms) > 1 else conversations
        features = self._layer.render(conversations, tools=tools)
        if is_trained:
            self._layer.check_prompts(conversations)
        if not self._layer.continue_final_message:
            for number, role in self._layer.last_roles(conversations).items():
                if role == "assistant":
                    raise ValueError(
                        f"generate: conversation {number} ends with a reply, which the model would "
                        "read before it answers. Leave that out, or to go on with it pass "
                        "kc.ChatTokenizer(tokenizer, continue_final_message=True)."
                    )
        found = {
            key: value.to_list() if isinstance(value, tf.RaggedTensor) else [value.numpy().tolist()]
            for key, value in features.items()
            if key in (INPUT_IDS, VISION_MASK, IMAGES)
        }
        if not (processor := self._layer.image_processor) or not any(found[IMAGES]):
            return found[INPUT_IDS], None
        return found[INPUT_IDS], PromptImages(processor, found[VISION_MASK], found[IMAGES])

    def decode(self, prompts: list[list[int]], replies: list[list[int]]) -> list[str]:
        if self._layer.continue_final_message:
            texts = super().decode(prompts, replies)
        else:
            texts = self._texts(replies)
        return [x.partition(self._header)[0] for x in texts] if self._header.strip() else texts


def _as_row(conversation: Any) -> Any:
    if isinstance(conversation, Mapping):
        return conversation
    return {"prompt" if isinstance(conversation, str) else "messages": conversation}


def prompts_for(tokenizer: Any) -> PlainPrompts:
    """Those of the last call, whose graphs take a second to build. Other tokenizers may change."""
    if not isinstance(tokenizer, Tokenizer | ChatTokenizer):
        return _new_prompts(tokenizer)
    return _kept_prompts(tokenizer, repr(tokenizer.chat_template), datetime.date.today())


@functools.lru_cache(maxsize=1)
def _kept_prompts(tokenizer: Any, *_template_and_day: object) -> PlainPrompts:
    return _new_prompts(tokenizer)


def _new_prompts(tokenizer: Any) -> PlainPrompts:
    if not isinstance(tokenizer, ChatTokenizer):
        tokenizer = to_tokenizer(Arguments("generate"), tokenizer)
        return (ChatPrompts if tokenizer.chat_template else PlainPrompts)(tokenizer)
    chat, own = tokenizer, tokenizer.tokenizer.chat_template
    # Given no template, a layer takes the tokenizer's `tool_use` one for a row with tools.
    is_default = isinstance(own, dict) and chat.chat_template == own.get("default")
    return ChatPrompts(
        chat.tokenizer,
        chat.continue_final_message,
        chat_template=None if is_default else chat.chat_template,
        columns=chat.columns,
        chat_template_kwargs=chat.chat_template_kwargs,
        date=chat.date,
        image_processor=chat.image_processor,
        prepend_images=chat.prepend_images,
    )
