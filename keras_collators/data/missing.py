"""What stands in for a value that an example lacks."""

import tensorflow as tf

from keras_collators import keys
from keras_collators.features import table

Value = str | bytes | int | float | bool
# Rows of chats leave these columns out where they have nothing to say, or use the other layout.
OPTIONAL_COLUMNS = (
    *("system", "input", "history", "tools", "functions", "chat_template_kwargs"),
    *("messages", "conversations"),
)
# Only some messages or parts have these keys, so they are read as floats, with NaN for "not given".
OPTIONAL_MARKS = (
    *("weight", "loss_weight", "loss_scale"),
    *("train", "training", "masked", "mask", "loss", "thought"),
)
# Losses read these as real numbers, however they are written, and would take a blank of -1 for one.
QUANTITIES = (
    *(keys.LOSS_WEIGHTS, keys.REWARDS, *table.ANSWER_VALUES),
    *(keys.OLD_PER_TOKEN_LOGPS, keys.REF_PER_TOKEN_LOGPS),
)


def is_label(path: str) -> bool:
    return path.rpartition(".")[2].casefold() in table.LABEL_KEYS


def lacks_blank(path: str, dtype: tf.DType) -> bool:
    """Whether each value of the type is an id or a class, so that a missing one needs int64."""
    return dtype.is_unsigned or (dtype.is_bool and is_label(path))


def missing_value(name: str, dtype: tf.DType) -> Value:
    """Empty text, NaN, False, or an integer that is no id or class: -100 for labels, else -1."""
    if dtype == tf.string:
        return ""
    if dtype.is_floating:
        return float("nan")
    if dtype.is_bool:
        return False
    if dtype.is_unsigned or name == keys.MARGIN:
        return 0
    key = table.KEYS.get(name.rpartition(".")[2].casefold() if is_label(name) else name)
    return min(key.pad or 0, -1) if key else -1
