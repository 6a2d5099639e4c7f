"""The collators that make their own labels."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from keras_collators import layers
from keras_collators.compat._shell import Columns, Shell, only
from keras_collators.compat.runner import Arrays
from keras_collators.layers.collator import Collator


@dataclasses.dataclass
class DataCollatorForLanguageModeling(Shell):
    """Masks with `kc.MaskedLMCollator`, or with `mlm=False` labels with `kc.CausalLMCollator`.

    `tf_experimental_compile` changes nothing: widths vary here, and each would be compiled anew.
    """

    tokenizer: Any
    mlm: bool = True
    whole_word_mask: bool = False
    mlm_probability: Any = 0.15
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1
    pad_to_multiple_of: int | None = None
    tf_experimental_compile: bool = False
    return_tensors: str = "np"
    seed: int | None = None

    def _build(self) -> Collator:
        if self.mlm:
            return layers.MaskedLMCollator(
                self.tokenizer,
                whole_word_mask=self.whole_word_mask,
                mlm_probability=self.mlm_probability,
                mask_replace_prob=self.mask_replace_prob,
                random_replace_prob=self.random_replace_prob,
                pad_to_multiple_of=self.pad_to_multiple_of,
                seed=self.seed,
            )
        if self.whole_word_mask:
            raise ValueError(f"{type(self).__name__}: `whole_word_mask` needs mlm=True.")
        return layers.CausalLMCollator(self.tokenizer, pad_to_multiple_of=self.pad_to_multiple_of)

    def _collate(self, columns: Columns) -> Arrays:
        # Words come from `word_ids` or the vocabulary, so offsets need not be converted.
        columns = {name: column for name, column in columns.items() if name != "offset_mapping"}
        if "labels" in columns and not np.ndim(columns["labels"][0]):
            columns["label"] = columns.pop("labels")
        batch = super()._collate(columns)
        batch.pop("special_tokens_mask", None)
        if not self.mlm and "attention_mask" not in columns:
            # Such examples may have been padded already, and only the id tells.
            spec = self._runner().layer.spec
            if spec.pad_token_id not in (None, spec.eos_token_id):
                batch["labels"][batch["input_ids"] == spec.pad_token_id] = -100
        return batch

    def _wide_keys(self, batch: Arrays, are_dicts: bool) -> Collection[str]:
        return ("input_ids", "labels") if self.mlm or not are_dicts else ()


@dataclasses.dataclass
class DataCollatorForWholeWordMask(DataCollatorForLanguageModeling):
    """Masks whole words, and returns `input_ids` and `labels` alone."""

    def __post_init__(self) -> None:
        self.mlm = self.whole_word_mask = True
        super().__post_init__()

    def _collate(self, columns: Columns) -> Arrays:
        read = only(
            columns, "input_ids", "attention_mask", "special_tokens_mask", "word_ids", "chinese_ref"
        )
        return only(super()._collate(read), "input_ids", "labels")


@dataclasses.dataclass
class DataCollatorForSOP(DataCollatorForLanguageModeling):
    """Pads and masks examples that already hold `token_type_ids` and a `sentence_order_label`."""

    def _collate(self, columns: Columns) -> Arrays:
        needed = ("input_ids", "token_type_ids", "sentence_order_label")
        if missing := [name for name in needed if name not in columns]:
            raise ValueError(
                f"DataCollatorForSOP needs {missing} in each example. To make pairs from text, use "
                "kc.data.sentence_pairs and kc.SentenceOrderCollator."
            )
        return super()._collate(only(columns, *needed, "attention_mask", "special_tokens_mask"))

    def _always_masks(self) -> bool:
        return True

    def _wide_keys(self, batch: Arrays, are_dicts: bool) -> Collection[str]:
        return batch


@dataclasses.dataclass
class DataCollatorForPermutationLanguageModeling(Shell):
    """Makes XLNet's batch with `kc.PermutationLMCollator`."""

    tokenizer: Any
    plm_probability: float = 1 / 6
    max_span_length: int = 5
    return_tensors: str = "np"

    _wide = ("input_ids", "labels")

    def _build(self) -> layers.PermutationLMCollator:
        return layers.PermutationLMCollator(
            self.tokenizer,
            plm_probability=self.plm_probability,
            max_span_length=self.max_span_length,
        )

    def _collate(self, columns: Columns) -> Arrays:
        batch = super()._collate(
            only(columns, "input_ids", "attention_mask", "special_tokens_mask")
        )
        return only(batch, "input_ids", "perm_mask", "target_mapping", "labels")
