"""What both readers, and both routes, say of the same fault."""

from collections.abc import Iterable, Sequence

from keras_collators.chat import spellings as names

OWN_VARIABLES = ("messages", "add_generation_prompt")

PROMPT_ALONE = (
    "it has a prompt alone. To train, add a `completion`, or `chosen` and `rejected`, or name them "
    'as in columns={"response": "completion"}. To generate from it, pass add_generation_prompt=True'
)
SERVED_PAIR = (
    "it is a pair, which has no one end to go on from. To generate, give its prompt alone. To "
    "train, remove add_generation_prompt or continue_final_message"
)
NO_STOP = (
    "ChatTokenizer: this template ends no reply with a token, so a model would never learn to "
    "stop. Pass a `chat_template` that writes EOS after a reply, such as this one with "
    "{{ eos_token if not add_generation_prompt }} at its end. To train on the replies' texts "
    'alone, pass train_on=["assistant"].'
)
ANSWER_ALONE = (
    "it has an answer and no `prompt` or `instruction`. Name the column of prompts, as in "
    'columns={"task": "prompt"}, or give the row `messages` if its reply follows nothing'
)
NO_PROMPT = (
    "with no `prompt`, `chosen` and `rejected` must be whole conversations, as messages. Name the "
    'column of prompts with `columns`, or split a transcript ("Human: ...") into its messages. '
    "If `messages` holds the prompt, remove the reply at its end"
)
MIXED = "pairs and chats are mixed, which no loss can take. Keep them in separate files"
TWO_PROMPTS = (
    "`chosen` and `rejected` part at a question or a system message, so they answer different "
    "prompts. Check that the two columns line up, and give both the same prompt"
)
WEIGHED_PAIR = (
    "each side of a pair needs a reply to score, and a message's weight can't scale that. To weigh "
    "whole pairs, use a column `loss_weights`"
)
BAD_LABEL = (
    "its `label` must be true or false, as a boolean or as the number 1 or 0, to judge the reply. "
    'If it means something else, pass columns={"label": None}, or name it in `keep_columns`'
)
JUDGED_PAIR = (
    "it is a pair with a `label` of false or 0, which may say that the other answer is the better. "
    'Put the better one in `chosen`, and pass columns={"label": None}'
)
REPEATED_REPLY = "repeats the reply that its prompt ends with. Remove that one from the prompt"
ROW_WEIGHT = (
    "`loss_weights` takes one number for each example. To weigh its replies, give each message a "
    "`weight`, or `train`"
)
HISTORY = "`history` must be a list of pairs of strings, each a question and its reply"
EMPTY_REPLY = "is an empty reply. Drop the row or, to train on it, pass allow_empty_replies=True"
UNCLOSED_REASONING = (
    "opens with <think> and has no </think>, so it was cut off in its reasoning. Drop the row, or "
    "end the reasoning with </think>, which lets it be scored as a bad reply. In a chat with no "
    "`label`, a `weight` of 0 leaves it out"
)
STRINGS = (
    "is a list of strings, which doesn't say who speaks. Give it one string, or convert the row to "
    '`messages`, with each question as {"role": "user", "content": "Hi"} and then its reply with '
    'the role "assistant". If they are replies to one prompt, make a row for each pair of them, '
    "with a `chosen` and a `rejected`"
)
IMAGE_COUNT = (
    "it shows {} images, as parts or as <image> in its text, and gives {}. Give each image one "
    "marker. If no row marks its images, prepend_images=True puts them before the first question"
)
IMAGES_TWICE = (
    "it has different images in two of `images`, `image`, a column mapped to them, and its parts. "
    'Give them in one place, or ignore a column, as in columns={"image": None}'
)
BLIND_ROLE = (
    "has an image, which the template moves or drops in this role. Put it in a message of the user"
)
OTHER_MARKER = (
    "its text marks an image as another model does, with a tag such as <img>, <image_1> or "
    "<ImageHere>. Write <image> there, and put the file in the column `images`. If the text is "
    "messages as JSON, parse it first"
)
IMAGES_OF_PAIR = "the images of a pair belong in the prompt that both of its answers follow"
IMAGE_IN_REASONING = "it has <image> in a reply's reasoning, which a template may drop. Move it"
UNTRAINED_ROLE = "is marked for training, and its role is not trained on. Add that to `train_on`"


def no_number(name: str) -> str:
    return f"its `{name}` is text. Write it as a number, or give a CSV's reader `number_columns`"


def one_side(missing: str) -> str:
    return f"it has only one side of a pair. Add `{missing}`, or name its column with `columns`"


def unordered(columns: Sequence[str]) -> str:
    ignored = ", ".join(f'"{name}": None' for name in columns)
    return (
        f"one of its columns {list(columns)} may say which answer is the better, and `columns` "
        "takes the same one for `chosen` in every row. Put each row's better answer in `chosen`, "
        f"and leave out ties. If they are in order already, add {{{ignored}}} to `columns`"
    )


def upset(name: str) -> str:
    return (
        f"its `{name}` says that `chosen` is not the better answer. Swap the two or drop the row, "
        f'or pass columns={{"{name}": None}} to train on it as it is'
    )


def stray_image(name: str) -> str:
    return (
        f'its `{name}` looks like an image, and is not read. Pass columns={{"{name}": "images"}} '
        f'to read it, or columns={{"{name}": None}} to go without'
    )


def typed_as_media(name: str) -> str:
    return (
        f"has a `{name}` which says that its content is a file, and no text. Give an image as a "
        'part of the content, as in [{"type": "image", "path": "a.png"}]'
    )


def unused(name: str) -> str:
    return (
        f"its layout has no place for `{name}`, which is no copy of a message. Map it, as in "
        'columns={"context": "input", "response": "output", "cot": "reasoning"}, or pass '
        f'columns={{"{name}": None}} to go without. Beside a `prompt`, a context can only be '
        "`system`. A variable for the template belongs in `chat_template_kwargs`"
    )


def rebuilt(what: str) -> str:
    return (
        f"has {what} as tensors, which don't keep an object's own keys, their order or its empty "
        "values. Read a JSON file with that key in `json_columns`, store it as JSON text, or give "
        "`render` Python rows, an Arrow table or a `datasets.Dataset`"
    )


def not_neutral(name: str) -> str:
    return (
        f"has a `{name}` other than {names.NEUTRAL[name][0]!r}, which this layer can't express. "
        "Give reasoning as `reasoning_content` and calls as `tool_calls`, go on with a reply by "
        f'`continue_final_message`, or pass columns={{"{name}": None}} to read it as a plain turn'
    )


def no_message(columns: Iterable[object]) -> str:
    read = sorted(name for name in map(str, columns) if name in names.COLUMNS)
    return (
        "it has no message. The layer needs `messages`, `conversations`, `instruction` with "
        "`output`, or `prompt` with `completion` or with `chosen` and `rejected`, and reads only "
        f'{read} here. Map other names as in columns={{"question": "prompt"}}'
    )


def unknown_role(role: str) -> str:
    return (
        "has a role that neither this layer nor the template knows, so it may be a reply. Map it, "
        f'as in columns={{{role[:40]!r}: "assistant"}}, or keep it as it is by listing the roles '
        'to train on, as in train_on=["assistant"]. If it is one side of a pair, move the message '
        "to the row's `chosen` or `rejected`"
    )


def no_reply(roles: Iterable[str]) -> str:
    return (
        f"it has nothing to train on: no message outside its prompt has a role of {list(roles)}. "
        "Drop the row, or change `train_on`. To generate from it, pass add_generation_prompt=True"
    )


def about(row: object, problem: object) -> str:
    return f"ChatTokenizer can't use conversation {row}: {problem}."
