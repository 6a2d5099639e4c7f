"""What the dataset functions need of a layer."""

from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Collating(Protocol):
    """Takes a dict of features. If it `uses_seed`, a call also takes `seed`, two integers."""

    uses_seed: bool

    def __call__(self, inputs: Any, **options: Any) -> Any: ...

    def pad_value(self, key: str) -> int | float | str:
        """What fills the feature `key`."""


@runtime_checkable
class Packing(Collating, Protocol):
    """Puts documents into as many rows as they need, if `num_rows` is None.

    A call on a batch with the feature `table.ORPHANED` may replace it by a flag for each row: that
    row holds part of a document which can't be packed again without the rest.
    """

    num_rows: int | None

    def documents(self, inputs: Any) -> dict[str, Any]:
        """The batch with ragged token features, and every role settled."""
