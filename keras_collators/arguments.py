"""Checks on arguments. Each returns the value as a plain Python one."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# Widths and counts are summed in int32.
MAX_LENGTH = 2**27


class Arguments:
    """Checks that name their `owner`: an object, for its class, or a function's name."""

    def __init__(self, owner: object) -> None:
        self._owner = owner if isinstance(owner, str) else type(owner).__name__

    def integer(self, name: str, value: Any, low: int = 1, high: int = MAX_LENGTH) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{self._owner}: `{name}` takes an integer, not {value!r}.")
        if not low <= int(value) <= high:
            raise ValueError(f"{self._owner}: `{name}` must be from {low} to {high}, not {value}.")
        return int(value)

    def optional(self, name: str, value: Any, low: int = 1, high: int = MAX_LENGTH) -> int | None:
        return None if value is None else self.integer(name, value, low, high)

    def seed(self, value: Any) -> int | None:
        return self.optional("seed", value, -(2**63), 2**63 - 1)

    def label(self, name: str, value: Any) -> int:
        return self.integer(name, value, -(2**31), 2**31 - 1)

    def labels(self, name: str, values: Any) -> tuple[int, ...]:
        if not isinstance(values, Iterable):
            raise TypeError(f"{self._owner}: `{name}` takes a list of integers, not {values!r}.")
        return tuple(self.label(name, value) for value in values)

    def number(self, name: str, value: Any, low: float = 0, high: float = 1) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{self._owner}: `{name}` takes a number, not {value!r}.")
        if not low <= float(value) <= high:
            raise ValueError(f"{self._owner}: `{name}` must be from {low} to {high}, not {value}.")
        return float(value)

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{self._owner}: `{name}` takes True or False, not {value!r}.")
        return bool(value)

    def instance(self, name: str, value: Any, kind: Any, wanted: str, fix: str = "") -> Any:
        """`wanted` says in words what `kind`, a type or a union of types, is."""
        if not isinstance(value, kind):
            message = f"{self._owner}: `{name}` takes {wanted}, not {type(value).__name__}. {fix}"
            raise TypeError(message.strip())
        return value

    def choice(self, name: str, value: Any, choices: Sequence[Any]) -> Any:
        for choice in choices:
            if isinstance(value, type(choice)) and value == choice:
                return choice
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{self._owner}: `{name}` must be one of {listed}, not {value!r}.")
