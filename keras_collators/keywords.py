"""Shows the arguments that a function or a constructor hands on through `**kwargs`.

They are declared once, as `**kwargs: Unpack[SomeOptions]`, which editors and type checkers read.
`inspect.signature` and `help` don't, so this module spells them out for those two.
"""

import inspect
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypedDict, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class LayerOptions(TypedDict, total=False):
    """Keras's own arguments, which every layer and model takes."""

    name: str | None
    dtype: Any
    trainable: bool


class ConstructorSignature:
    """A class's `__signature__`. Without it, Python may show that of Keras's `__new__`."""

    def __get__(self, instance: object, owner: type) -> inspect.Signature | None:
        if instance is not None:  # The signature of a layer is that of its `__call__`.
            return None
        own, *inherited = (vars(c)["__init__"] for c in owner.__mro__ if "__init__" in vars(c))
        signature = _spelled_out(own, inherited)
        _, *parameters = signature.parameters.values()
        return signature.replace(parameters=parameters, return_annotation=signature.empty)


def spelled_out(function: Function) -> Function:
    """Gives a function a signature that names its unpacked options."""
    vars(function)["__signature__"] = _spelled_out(function, receivers=())
    return function


def _spelled_out(function: Any, receivers: Iterable[Any]) -> inspect.Signature:
    """An option has the default of the first receiver that names it, or else `...`."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    if typing.get_origin(rest.annotation) is not typing.Unpack:
        return signature
    defaults: dict[str, Any] = {"dtype": ...}  # Each class has its own, in place of Keras's.
    for receiver in receivers:
        for name, parameter in inspect.signature(receiver).parameters.items():
            defaults.setdefault(name, parameter.default)
    [options] = typing.get_args(rest.annotation)
    unpacked = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=defaults.get(name, ...), annotation=kind)
        for name, kind in typing.get_type_hints(options).items()
    ]
    unpacked.sort(key=lambda parameter: parameter.name in LayerOptions.__annotations__)
    return signature.replace(parameters=[*named, *unpacked])
