"""Checks of the arguments that the dataset functions share."""

import numbers
from typing import Any

import tensorflow as tf


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_count(function: str, name: str, value: Any, minimum: int = 1) -> None:
    if not _is_integer(value) or value < minimum:
        raise ValueError(
            f"{function}: {name} must be an integer of at least {minimum}, got {value!r}."
        )


def check_seed(function: str, seed: Any) -> None:
    if seed is not None and not _is_integer(seed):
        raise ValueError(f"{function}: seed must be an integer or None, got {seed!r}.")


def check_dataset(function: str, dataset: Any) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            f"{function} needs a tf.data.Dataset, got {type(dataset).__name__}. Read an Arrow "
            "table or a Hugging Face Dataset with kc.data.from_arrow, and lists of ids with "
            "tf.data.Dataset.from_tensor_slices(tf.ragged.constant(rows))."
        )


def check_tokenizer(function: str, tokenizer: Any) -> None:
    if not hasattr(tokenizer, "leading_ids"):
        raise TypeError(
            f"{function} tokenizes in the graph, so it needs a kc.Tokenizer, got "
            f"{type(tokenizer).__name__}. Load one with kc.Tokenizer.from_pretrained(name)."
        )
