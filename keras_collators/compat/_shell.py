"""Hugging Face's calling convention."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from keras_collators.compat.runner import Arrays, ExampleRunner, to_columns
from keras_collators.layers.collator import Collator

Columns = dict[str, Any]


class Shell:
    """Holds a layer built from a dataclass's fields, and builds it anew when one changes."""

    tokenizer: Any
    return_tensors: str
    # The features that Hugging Face returns as int64 in TensorFlow. Other integers are int32.
    _wide: ClassVar[Collection[str]] = ()
    _ragged_rank: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_framework(type(self).__name__, self.return_tensors)
        self._runner()

    def __call__(
        self, features: Sequence[Any], return_tensors: str | None = None
    ) -> dict[str, Any]:
        framework = check_framework(type(self).__name__, return_tensors or self.return_tensors)
        check_examples(type(self).__name__, features)
        are_dicts = isinstance(features[0], Mapping)
        columns = to_columns(features)
        batch = self._collate(columns)
        # `tokenizer.pad` adds a mask only to dicts, and only if the model takes one.
        takes_mask = "attention_mask" in getattr(self.tokenizer, "model_input_names", batch)
        if (
            not self._always_masks()
            and "attention_mask" not in columns
            and not (are_dicts and takes_mask)
        ):
            batch.pop("attention_mask", None)
        return in_framework(batch, framework, self._wide_keys(batch, are_dicts))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the traced graphs behind, so worker processes can take a copy."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _build(self) -> Collator:
        raise NotImplementedError

    def _collate(self, columns: Columns) -> Arrays:
        return self._runner()(columns)

    def _always_masks(self) -> bool:
        return False

    def _wide_keys(self, batch: Arrays, are_dicts: bool) -> Collection[str]:
        return self._wide

    def _runner(self) -> ExampleRunner:
        # Scripts often set the pad token or the side after they make the collator.
        live = [getattr(self.tokenizer, name, None) for name in ("pad_token_id", "padding_side")]
        settings = [*self.__getstate__().values(), *live]
        built = vars(self).get("_built")
        if built is None or built[0] != settings:
            built = self._built = (settings, ExampleRunner(self._build(), self._ragged_rank))
        return built[1]


def check_framework(owner: str, return_tensors: Any) -> str:
    framework = getattr(return_tensors, "value", return_tensors)
    if framework not in ("np", "tf"):
        raise ValueError(f'{owner}: `return_tensors` must be "np" or "tf", not {framework!r}.')
    return framework


def check_examples(owner: str, features: Any) -> None:
    if isinstance(features, Mapping) or not len(features):
        found = "a dict" if isinstance(features, Mapping) else "an empty one"
        raise ValueError(f"{owner} takes a list of examples, not {found}.")


def in_framework(batch: Arrays, framework: str, wide: Collection[str]) -> dict[str, Any]:
    if framework == "np":
        return batch
    return {name: _to_tensor(array, name in wide) for name, array in batch.items()}


def _to_tensor(array: np.ndarray, wide: bool) -> tf.Tensor:
    if array.dtype == np.float64:
        return tf.constant(array, tf.float32)
    if array.dtype == np.int64 and not wide:
        narrow = array.astype(np.int32)
        array = narrow if np.array_equal(narrow, array) else array
    return tf.constant(array)


def only(batch: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: batch[name] for name in names if name in batch}


def renamed(batch: dict[str, Any], *aliases: str) -> dict[str, Any]:
    """The batch with each of `aliases` called `labels`."""
    return {"labels" if name in aliases else name: value for name, value in batch.items()}
