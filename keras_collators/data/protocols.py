"""What the dataset functions need of a layer."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from keras_collators.features.roles import Declarations


@runtime_checkable
class Collating(Protocol):
    """Takes a dict of features. If it `uses_seed`, a call also takes `seed`, two integers.

    A call also takes `declared`, the `Declarations` of the layers before, and adds its own.
    """

    uses_seed: bool

    def __call__(self, inputs: Any, **options: Any) -> Any: ...

    def pad_value(self, key: str) -> int | float | str:
        """What fills the feature `key`."""


@runtime_checkable
class Packing(Collating, Protocol):
    """Puts documents into as many rows as they need, if `num_rows` is None."""

    num_rows: int | None

    def documents(self, inputs: Any, declared: Declarations) -> dict[str, Any]:
        """The batch with ragged token features. `declared` gets the roles."""


class RowEncoder(Protocol):
    """Turns rows of Python values into examples for a store. It pickles as its configuration.

    Attributes:
        config: JSON values that decide every id: the layer's `class`, its `tokenizer` and others.
        tokenizer_facts: What a store records under `tokenizer`.
    """

    config: dict[str, Any]
    tokenizer_facts: dict[str, Any]

    def reads(self, column: str) -> bool:
        """Whether a column of the data bears on the result."""

    def keeps(self, column: str) -> bool:
        """Whether a column of the data is stored as it is, and so may hold numbers."""

    def read(self, row: Mapping[str, Any]) -> tuple[str, bytes, dict[str, Any], Any]:
        """A row's layout in words, its content, the values to keep, and what `encode` takes.

        A bad row raises a `ValueError` with the cause.
        """

    def encode(
        self, rows: Sequence[Any], kept: Collection[str]
    ) -> tuple[dict[str, Any], Any, dict[int, str]]:
        """For rows of one layout: the features, each example's row, and the causes of failures."""


@runtime_checkable
class ImageEncoder(RowEncoder, Protocol):
    """If it `reads_images`, its rows must hold their images, and not only name them."""

    reads_images: bool

    def image_columns(self, columns: Iterable[str]) -> list[str]:
        """Those of the data's columns that hold a row's images."""

    def inlined(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row with a data: URL for each image that is a Python object."""


@runtime_checkable
class Preparing(Protocol):
    def row_encoder(self, columns: Any = None) -> RowEncoder: ...
