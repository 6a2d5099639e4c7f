"""From conversations to a model's replies."""

import math
from typing import Any

import keras

from keras_collators.arguments import Arguments
from keras_collators.keys import COMPLETION_IDS, COMPLETIONS, OLD_PER_TOKEN_LOGPS, PROMPT_IDS
from keras_collators.training.generation.continuations import Sampling, continuer_for
from keras_collators.training.generation.prompt_texts import prompts_for


def generate(
    model: keras.Model,
    tokenizer: Any,
    conversations: Any,
    *,
    max_new_tokens: int = 256,
    tools: Any = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    batch_size: int = 8,
    num_return_sequences: int = 1,
    return_dict: bool = False,
) -> Any:
    """The model's reply to each conversation, up to the template's end of turn or EOS.

    A tool call comes as the text that the model wrote. With no chat template, texts are continued.

    Args:
        model: A KerasHub `CausalLM` or its backbone, a `PackedCausalLM` or a `DPOModel`. Its own
            preprocessor and sampler are neither used nor changed.
        tokenizer: A `Tokenizer`, transformers' or KerasHub's; or a `ChatTokenizer`, for its
            template and its other arguments, such as `columns` and `image_processor`.
        conversations: Users' prompts as strings, lists of messages, or rows in any layout that
            `ChatTokenizer.render` takes. One alone gives a list of one reply.
        max_new_tokens: The most tokens in a reply.
        tools: The definitions for each conversation that has none of its own.
        temperature, top_k, top_p: With any of them, tokens are sampled. A temperature of 0, or
            none of them, is greedy.
        seed: Makes the samples the same for the same conversations and `batch_size`.
        batch_size: The conversations that are continued at once.
        num_return_sequences: So many replies are sampled for each conversation, and follow each
            other in the list.
        return_dict: Returns what `RolloutCollator` takes, but for the rewards: `prompt_ids`, and
            with a list for each conversation the texts `completions`, their `completion_ids`,
            which end with the stop token if one came, and `old_per_token_logps` at temperature 1.
            As in other training data, a prompt's string may then not be a conversation already.

    >>> import keras_hub
    >>> tokenizer = kc.Tokenizer.from_vocabulary(["hi", "[UNK]", "[CLS]", "[SEP]"])
    >>> backbone = keras_hub.models.LlamaBackbone(4, 1, 2, 8, 16, 1)
    >>> backbone.set_weights([0 * weight for weight in backbone.get_weights()])
    >>> kc.generate(backbone, tokenizer, ["hi", "hi hi"], max_new_tokens=2)
    [' hi hi', ' hi hi']

    A reply is the text that the model wrote after the header, reasoning and spaces included,
    without padding, mask tokens or ids that the tokenizer lacks. It also ends after a call, and at
    the model's last position. If no token ends a turn, the text is cut at the next turn's header. A
    conversation that already ends with a reply is an error, unless it is to be continued.
    `temperature`, `top_k` and `top_p` apply in that order, as in transformers.

    With its cache, KerasHub computes other logits than in training for GPT-NeoX, for Phi-3 across
    LongRoPE's limit, for a quantized Gemma 3n and for a Gemma 4 that reads images both ways, and
    fails for Qwen 2 with a sliding window. So these read the whole row again for each token, which
    is slow.
    """
    check = Arguments("generate")
    count = check.integer("max_new_tokens", max_new_tokens)
    batch_size, seed = check.integer("batch_size", batch_size), check.seed(seed)
    if temperature is None:
        temperature = 0 if top_k is None and top_p is None else 1
    sampling = Sampling(
        check.number("temperature", temperature, 0, math.inf),
        check.optional("top_k", top_k),
        None if top_p is None else check.number("top_p", top_p),
    )
    size = check.integer("num_return_sequences", num_return_sequences)
    if size > 1 and not temperature:
        raise ValueError(
            f"generate: the {size} replies of `num_return_sequences` would all be the same. Pass "
            "temperature=1.0 to sample them."
        )
    continuer, texts = continuer_for(model, sampling), prompts_for(tokenizer)
    is_empty = isinstance(conversations, list | tuple) and not conversations
    distinct, images = ([], None) if is_empty else texts.encode(conversations, tools, return_dict)
    if check.flag("return_dict", return_dict) and images:
        raise ValueError("generate: `return_dict` gives rollouts of text, and these have images.")
    images = images and images.take([at // size for at in range(size * len(distinct))])
    prompts = [prompt for prompt in distinct for _ in range(size)]
    if seed is not None:
        continuer.reseed(seed)
    replies = continuer(prompts, texts.stops, count, batch_size, images)
    spoken = [[at for at in row if at not in texts.stops] for row in replies]
    decoded = texts.decode(prompts, spoken) if prompts else []
    if not return_dict:
        return decoded
    scores = continuer.log_probs(prompts, replies, batch_size)
    each: dict[str, list[Any]] = {
        COMPLETIONS: decoded,
        COMPLETION_IDS: replies,
        OLD_PER_TOKEN_LOGPS: scores,
    }
    starts = range(0, len(prompts), size)
    groups = {key: [values[at : at + size] for at in starts] for key, values in each.items()}
    return {PROMPT_IDS: distinct, **groups}
