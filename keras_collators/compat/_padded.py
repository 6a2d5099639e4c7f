"""The collators that pad and draw nothing."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from keras_collators import layers
from keras_collators.compat._shell import Columns, Shell, renamed
from keras_collators.compat.runner import Arrays

# A tokenizer with no limit reports 1e30.
_NO_MODEL_LIMIT = 10**9


class _Padded(Shell):
    padding: Any
    max_length: int | None
    pad_to_multiple_of: int | None

    def _length_options(self) -> dict[str, Any]:
        """Hugging Face's collators never cut, and use `max_length` only as a width."""
        padding, multiple = getattr(self.padding, "value", self.padding), self.pad_to_multiple_of
        if padding in (False, "do_not_pad"):
            return {"padding": False}
        if padding != "max_length":
            return {"padding": padding, "pad_to_multiple_of": multiple}
        width = self.max_length or getattr(self.tokenizer, "model_max_length", _NO_MODEL_LIMIT)
        if width >= _NO_MODEL_LIMIT:
            raise ValueError(f'{type(self).__name__}: padding="max_length" needs `max_length`.')
        width += -width % (multiple or 1)
        return {"padding": padding, "max_length": width, "truncation": False}


@dataclasses.dataclass
class DataCollatorWithPadding(_Padded):
    """Pads a list of examples with `kc.PaddingCollator`."""

    tokenizer: Any
    padding: Any = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "np"

    def _build(self) -> layers.PaddingCollator:
        return layers.PaddingCollator(self.tokenizer, **self._length_options())

    def _collate(self, columns: Columns) -> Arrays:
        labels = columns.get("labels", ())
        if len(labels) and len({np.shape(row) for row in labels}) == 1:
            # Labels of one shape are a vector for each example, as in multi-label tasks.
            rest = {name: column for name, column in columns.items() if name != "labels"}
            lengths = {len(row) for row in columns.get("input_ids", ())}
            if np.shape(labels[0])[:1] != tuple(lengths):
                return super()._collate(rest) | {"labels": np.array(labels)}
        return renamed(super()._collate(columns), "label", "label_ids")


@dataclasses.dataclass
class DataCollatorForTokenClassification(_Padded):
    """Pads examples and their labels with `kc.TokenClassificationCollator`."""

    tokenizer: Any
    padding: Any = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    label_pad_token_id: int = -100
    return_tensors: str = "np"

    def _build(self) -> layers.TokenClassificationCollator:
        return layers.TokenClassificationCollator(
            self.tokenizer, label_pad_token_id=self.label_pad_token_id, **self._length_options()
        )

    def _collate(self, columns: Columns) -> Arrays:
        return super()._collate(renamed(columns, "label"))

    def _wide_keys(self, batch: Arrays, are_dicts: bool) -> Collection[str]:
        return batch if "labels" in batch else ()


@dataclasses.dataclass
class DataCollatorForMultipleChoice(_Padded):
    """Pads each example's choices with `kc.MultipleChoiceCollator`."""

    tokenizer: Any
    padding: Any = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "np"

    _wide = ("labels",)
    _ragged_rank = 2

    def _build(self) -> layers.MultipleChoiceCollator:
        return layers.MultipleChoiceCollator(self.tokenizer, **self._length_options())

    def _collate(self, columns: Columns) -> Arrays:
        batch = renamed(super()._collate(columns), "label")
        if batch["choice_mask"].all():
            del batch["choice_mask"]
        return batch


@dataclasses.dataclass
class DataCollatorForSeq2Seq(_Padded):
    """Pads sources and labels with `kc.Seq2SeqCollator`.

    `decoder_input_ids` come from the model's `prepare_decoder_input_ids_from_labels`, or else
    from its `config.decoder_start_token_id`.
    """

    tokenizer: Any
    model: Any = None
    padding: Any = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    label_pad_token_id: int = -100
    return_tensors: str = "np"

    _wide = ("labels", "decoder_input_ids")

    def _build(self) -> layers.Seq2SeqCollator:
        config = getattr(self.model, "config", None)
        return layers.Seq2SeqCollator(
            self.tokenizer,
            label_pad_token_id=self.label_pad_token_id,
            decoder_start_token_id=getattr(config, "decoder_start_token_id", None),
            **self._length_options(),
        )

    def _collate(self, columns: Columns) -> Arrays:
        batch = super()._collate(renamed(columns, "label"))
        if "decoder_attention_mask" not in columns:
            batch.pop("decoder_attention_mask", None)
        # Some models, mBART among them, do more than shift.
        prepare = getattr(self.model, "prepare_decoder_input_ids_from_labels", None)
        if prepare and "labels" in batch:
            batch["decoder_input_ids"] = np.asarray(prepare(labels=batch["labels"]))
        return batch
