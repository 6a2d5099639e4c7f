"""The collators that need no tokenizer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_collators import layers
from keras_collators.compat import _shell
from keras_collators.compat.runner import ANY_TOKENIZER, Arrays, to_columns

_LONGEST = ("max_length_q", "max_length_k")


def default_data_collator(features: Sequence[Any], return_tensors: str = "np") -> dict[str, Any]:
    """Stacks examples of one shape. `label` becomes `labels`, and strings are left out."""
    framework = _shell.check_framework("default_data_collator", return_tensors)
    _shell.check_examples("default_data_collator", features)
    columns = to_columns([f if isinstance(f, Mapping) else vars(f) for f in features])
    batch, keep_type = {}, {"labels"}
    for name, column in columns.items():
        if isinstance(column[0], str):
            continue
        try:
            array = np.array(column)
        except ValueError as error:
            raise ValueError(
                f"default_data_collator: `{name}` differs in shape between examples. "
                "Use DataCollatorWithPadding."
            ) from error
        if name in ("label", "label_ids"):
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        if isinstance(column[0], np.ndarray | tf.Tensor):
            keep_type.add(name)
        batch[name] = array
    return _shell.in_framework(_shell.renamed(batch, "label", "label_ids"), framework, keep_type)


@dataclasses.dataclass
class DefaultDataCollator:
    """`default_data_collator` as an object."""

    return_tensors: str = "np"

    def __post_init__(self) -> None:
        _shell.check_framework(type(self).__name__, self.return_tensors)

    def __call__(
        self, features: Sequence[Any], return_tensors: str | None = None
    ) -> dict[str, Any]:
        return default_data_collator(features, return_tensors or self.return_tensors)


@dataclasses.dataclass
class DataCollatorWithFlattening(_shell.Shell):
    """Joins examples into one row with `kc.FlatteningCollator`."""

    return_tensors: str = "np"
    _: dataclasses.KW_ONLY
    return_position_ids: bool = True
    separator_id: int = -100
    return_flash_attn_kwargs: bool = False
    return_seq_idx: bool = False

    tokenizer = None
    _wide = ("input_ids", "labels", "position_ids")

    def __call__(
        self,
        features: Sequence[Any],
        return_tensors: str | None = None,
        separator_id: int | None = None,
    ) -> dict[str, Any]:
        if separator_id is not None and separator_id != self.separator_id:
            return self._with_separator(separator_id)(features, return_tensors)
        batch = super().__call__(features, return_tensors)
        return {name: int(value) if name in _LONGEST else value for name, value in batch.items()}

    def _with_separator(self, separator_id: int) -> "DataCollatorWithFlattening":
        """A twin for a call's own separator, kept so that it is traced once."""
        twin = vars(self).get("_twin")
        wanted = {**self.__getstate__(), "separator_id": separator_id}
        if twin is None or twin.__getstate__() != wanted:
            twin = self._twin = dataclasses.replace(self, separator_id=separator_id)
        return twin

    def _build(self) -> layers.FlatteningCollator:
        return layers.FlatteningCollator(
            ANY_TOKENIZER,
            return_position_ids=self.return_position_ids,
            separator_id=self.separator_id,
            return_flash_attn_kwargs=self.return_flash_attn_kwargs,
            return_seq_idx=self.return_seq_idx,
        )

    def _collate(self, columns: _shell.Columns) -> Arrays:
        batch = super()._collate(_shell.only(columns, "input_ids", "labels"))
        del batch["document_ids"]
        return batch
