"""A collator's arguments: which its class takes, and which its config must hold."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

import keras

from keras_collators.features import table
from keras_collators.features.table import Role
from keras_collators.keys import ATTENTION_MASK, INPUT_IDS
from keras_collators.keywords import LayerOptions
from keras_collators.ops.rows import Fill

KERAS_OPTIONS = ("name", "dtype", "trainable", "autocast")
PadValues = Mapping[str, Fill]


class PackingOptions(LayerOptions, total=False):
    """The arguments of `Collator` that `PackingCollator` hands on."""

    truncation: bool
    pad_to_multiple_of: int | None
    truncation_side: str
    position_ids_start: int
    max_images: int | None
    pad_values: PadValues | None
    features: Mapping[str, Role] | None


class FlatteningOptions(PackingOptions, total=False):
    """The arguments of `Collator` that `FlatteningCollator` hands on."""

    max_length: int | None


class CollatorOptions(FlatteningOptions, total=False):
    """All arguments of `Collator`, for the collators that pad each row."""

    padding: str | bool
    padding_side: str | None
    return_position_ids: bool


class RandomOptions(CollatorOptions, total=False):
    """All arguments of `RandomCollator`."""

    seed: int | None


def names(cls: type) -> list[str]:
    """The named arguments of a class's constructor and of those that it inherits."""
    bases = cls.__mro__[: cls.__mro__.index(keras.layers.Layer)]
    return sorted(
        {
            parameter.name
            for base in bases
            if "__init__" in vars(base)
            for parameter in list(inspect.signature(vars(base)["__init__"]).parameters.values())[2:]
            if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        }
        - set(KERAS_OPTIONS)
    )


def given(cls: type, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """A constructor call's arguments after the tokenizer, or None if some have no name."""
    _, *parameters = inspect.signature(inspect.getattr_static(cls, "__init__")).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(args) > max(len(positional), 1):
        return None
    named = {**dict(zip(positional[1:], args[1:], strict=False)), **kwargs}
    return {
        name: value for name, value in named.items() if name not in ("tokenizer", *positional[:1])
    }


def is_built_in(cls: type) -> bool:
    """Whether the constructor is one of ours, which keep each argument as an attribute."""
    return inspect.getattr_static(cls, "__init__").__module__.startswith("keras_collators.")


def takes_any_keyword(cls: type) -> bool:
    return inspect.getfullargspec(inspect.getattr_static(cls, "__init__")).varkw is not None


def refuse_unknown(cls: type, options: Mapping[str, Any]) -> None:
    for name in options.keys() - set(KERAS_OPTIONS):
        known = names(cls)
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean `{close[0]}`?" if close else f"It takes {', '.join(known)}."
        raise ValueError(f"{cls.__name__} has no option `{name}`. {hint}")


def checked_pad_values(owner: str, pad_values: PadValues | None) -> dict[str, Fill]:
    pad_values = {} if pad_values is None else pad_values
    if not isinstance(pad_values, Mapping) or not all(
        isinstance(key, str) and isinstance(value, Fill) for key, value in pad_values.items()
    ):
        raise TypeError(
            f"{owner}: `pad_values` maps feature names to a number or a string, "
            f"and got {pad_values!r}."
        )
    if reserved := {INPUT_IDS, ATTENTION_MASK} & pad_values.keys():
        raise ValueError(
            f"{owner}: `pad_values` can't name {sorted(reserved)}. Ids are padded with "
            "the tokenizer's pad token, and the mask with 0."
        )
    return dict(pad_values)


def checked_features(owner: str, features: Mapping[str, Role] | None) -> dict[str, Role]:
    features = table.checked_roles(owner, features)
    if features.get(INPUT_IDS, "token") != "token":
        raise ValueError(f'{owner}: `features` can\'t give `input_ids` a role but "token".')
    return features
