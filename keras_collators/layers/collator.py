"""The base of all collators."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.base_layer import TensorLayer
from keras_collators.features.conversion import Feature
from keras_collators.layers import _features
from keras_collators.layers._features import Batch
from keras_collators.ops import checks, compilation, padding, rows
from keras_collators.tokenizers.spec import TokenizerSpec

Tensors = dict[str, tf.Tensor]

_KERAS_OPTIONS = ("name", "dtype", "trainable", "autocast")
_SIDES = ("right", "left")


class Collator(TensorLayer):
    """Reads a batch, cuts and pads it, and leaves the rest to `_derive`.

    Each keyword argument of a subclass is kept as an attribute of the same name, which is where
    `get_config` finds it. `PaddingCollator` documents the arguments.
    """

    _token_labels: ClassVar[bool] = False
    # Tells `kc.data.collate` whether a seed is worth making.
    _draws: ClassVar[bool] = False
    # False where `_complete` is less work than a call into XLA.
    _has_kernel: ClassVar[bool] = True

    def __init__(
        self,
        tokenizer: Any,
        *,
        padding: str | bool = "longest",
        max_length: int | None = None,
        truncation: bool = True,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        truncation_side: str = "right",
        return_position_ids: bool = False,
        position_ids_start: int = 0,
        pad_values: Mapping[str, int | float | str] | None = None,
        **kwargs: Any,
    ) -> None:
        self._refuse_unknown(kwargs)
        super().__init__(**kwargs)
        check = Arguments(self)
        self.spec = TokenizerSpec.from_tokenizer(tokenizer)
        padding = check.choice("padding", padding, ("longest", "max_length", True, False))
        self.padding = "longest" if padding is True else padding
        self.max_length = check.optional("max_length", max_length)
        self.truncation = check.flag("truncation", truncation)
        self.pad_to_multiple_of = check.optional("pad_to_multiple_of", pad_to_multiple_of)
        self.padding_side = check.choice("padding_side", padding_side, (*_SIDES, None))
        self.truncation_side = check.choice("truncation_side", truncation_side, _SIDES)
        self.return_position_ids = check.flag("return_position_ids", return_position_ids)
        self.position_ids_start = check.integer("position_ids_start", position_ids_start, 0)
        self.pad_values = self._checked_pad_values(pad_values)
        if self.padding == "max_length" and self.max_length is None:
            raise ValueError(f'{self._title}: padding="max_length" needs `max_length`. Give one.')
        if self.padding is False and self.pad_to_multiple_of:
            raise ValueError(f"{self._title}: `pad_to_multiple_of` pads. Remove padding=False.")
        self._kernel = compilation.Kernel(self._complete)

    def call(self, inputs: Any, training: bool | None = None, seed: Any = None) -> Tensors:
        outputs = self._collate(inputs, self._seed_for_call(training, seed))
        return {
            name: padding.to_dense(feature, self._reader.fill(name, feature))
            if isinstance(feature, tf.RaggedTensor)
            else feature
            for name, feature in outputs.items()
        }

    def pad_value(self, key: str) -> int | float | str:
        """The value that this layer pads the feature `key` with."""
        return self._reader.pad_values.get(key, 0)

    def get_config(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._option_names()}
        options["pad_values"] = dict(self.pad_values)
        return {**super().get_config(), "tokenizer": self.spec.get_config(), **options}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Collator":
        return cls(
            **{**config, "tokenizer": TokenizerSpec.from_config(config.get("tokenizer", {}))}
        )

    def _collate(self, inputs: Mapping[str, Feature], seed: tf.Tensor | None) -> dict[str, Feature]:
        batch = self._read(inputs)
        tokens, lengths = self._pad(batch.tokens, self._layout, self._reader)
        return {**batch.others, **self._finish(tokens, lengths, seed)}

    def _read(self, inputs: Mapping[str, Feature]) -> Batch:
        return self._reader.read(inputs, token_labels=self._token_labels)

    def _derive(self, tokens: Tensors, real: tf.Tensor, seed: tf.Tensor | None) -> Tensors:
        """New and changed features, from padded ones. No `seed` means: corrupt nothing."""
        return {}

    def _seed_for_call(self, training: bool | None, seed: Any) -> tf.Tensor | None:
        return None

    def _pad(
        self, tokens: Mapping[str, Feature], layout: padding.Layout, reader: _features.Reader
    ) -> tuple[Tensors, tf.Tensor | None]:
        """Dense features, and the row lengths before cutting unless they came padded."""
        ids = tokens["input_ids"]
        is_ragged = isinstance(ids, tf.RaggedTensor)
        rearranges = bool(layout.max_length or layout.pad_to_multiple_of or self.padding_side)
        if not is_ragged and not rearranges:
            return dict(tokens), None
        ragged = reader.real_rows(tokens) if rearranges else tokens
        lengths = rows.lengths(ragged["input_ids"])
        width = layout.width(rows.largest(rows.lengths(ids)) if is_ragged else rows.size(ids, 1))
        self._check_lengths(lengths, width, layout)
        return {
            name: layout.pad(feature, width, reader.fill(name, feature))
            for name, feature in ragged.items()
        }, lengths

    def _check_lengths(self, lengths: tf.Tensor, width: Any, layout: padding.Layout) -> None:
        self._refuse_cuts(lengths, layout.max_length)
        if layout.padding is False:
            problem = "has padding=False", 'Use padding="longest"'
        elif self.spec.pad_token_id is None:
            problem = "has a tokenizer with no pad token", "Give it one (EOS will do)"
        else:
            return
        message = f"{self._title} {problem[0]}, and rows of {{}} tokens need padding to {{}}. "
        full = tf.reduce_all(tf.equal(layout.cap(lengths), width))
        checks.require(full, f"{message}{problem[1]}, or give rows of one length.", lengths, width)

    def _refuse_cuts(self, lengths: tf.Tensor, limit: int | None) -> None:
        if not self.truncation and limit is not None:
            longest = rows.largest(lengths)
            message = (
                f"{self._title} has truncation=False and a `max_length` of {limit}, and a row has "
                "{} tokens. Raise the limit, or allow truncation."
            )
            checks.require(longest <= limit, message, longest)

    def _refuse_xla(self, needed: str) -> None:
        if compilation.in_xla() and not self.supports_jit:
            raise ValueError(f"{self._title} has no static shape to compile. Give it {needed}.")

    def _finish(
        self, tokens: Tensors, lengths: tf.Tensor | None, seed: tf.Tensor | None
    ) -> Tensors:
        numeric = {name: value for name, value in tokens.items() if value.dtype != tf.string}
        static = tokens["input_ids"].shape[1] is not None
        return {**tokens, **self._run_kernel(static, numeric, lengths, seed)}

    def _run_kernel(self, static: bool, *args: Any) -> Tensors:
        """Runs `_complete`, under XLA where shapes repeat. Eager shapes only look static."""
        if not (static and self._has_kernel) or tf.executing_eagerly():
            return self._complete(*args)
        settings = [getattr(self, name) for name in self._option_names()]
        return self._kernel(*args, settings=repr((hash(self.spec), settings)))

    def _complete(
        self, tokens: Tensors, lengths: tf.Tensor | None, seed: tf.Tensor | None
    ) -> Tensors:
        """All the work on padded features, as one function for XLA to fuse."""
        ids = tokens["input_ids"]
        if lengths is None or "attention_mask" in tokens:
            real = self._reader.real(tokens)
        else:
            real = self._layout.real(lengths, rows.size(ids, 1))
        outputs = {"attention_mask": tf.cast(real, ids.dtype), **self._derive(tokens, real, seed)}
        if self.return_position_ids and "position_ids" not in tokens:
            real = tf.not_equal(outputs["attention_mask"], 0)
            positions = padding.positions(real, self.position_ids_start)
            outputs["position_ids"] = tf.cast(positions, ids.dtype)
        return outputs

    @property
    def _title(self) -> str:
        return type(self).__name__

    @property
    def _layout(self) -> padding.Layout:
        side = self.padding_side or self.spec.padding_side
        return padding.Layout(
            self.padding, self.max_length, self.pad_to_multiple_of, side, self.truncation_side
        )

    @property
    def _reader(self) -> _features.Reader:
        pad_id = self.spec.pad_token_id
        pad_values = {**self._default_pad_values(), **self.pad_values}
        telltale = None if pad_id == self.spec.eos_token_id else pad_id
        return _features.Reader(self._title, pad_values, telltale, self._layout.padding_side)

    def _default_pad_values(self) -> dict[str, int]:
        pad_id = self.spec.pad_token_id or 0
        return {**_features.PAD_VALUES, "input_ids": pad_id, "decoder_input_ids": pad_id}

    def _require_token(self, role: str, otherwise: str = "") -> int:
        token_id = getattr(self.spec, f"{role.lower()}_token_id")
        if token_id is None:
            article = "an" if role == "EOS" else "a"
            raise ValueError(
                f"{self._title} needs {article} {role} token, and this tokenizer has none. Give "
                f"the TokenizerSpec {article} {role.lower()}_token_id{otherwise}."
            )
        return token_id

    def _checked_pad_values(self, pad_values: Any) -> dict[str, int | float | str]:
        pad_values = {} if pad_values is None else pad_values
        if not isinstance(pad_values, Mapping) or not all(
            isinstance(key, str) and isinstance(value, int | float | str)
            for key, value in pad_values.items()
        ):
            raise TypeError(
                f"{self._title}: `pad_values` maps feature names to a number or a string, "
                f"and got {pad_values!r}."
            )
        if reserved := {"input_ids", "attention_mask"} & pad_values.keys():
            raise ValueError(
                f"{self._title}: `pad_values` can't name {sorted(reserved)}. Ids are padded with "
                "the tokenizer's pad token, and the mask with 0."
            )
        return dict(pad_values)

    @classmethod
    def _option_names(cls) -> list[str]:
        constructors = (
            vars(base).get("__init__") for base in cls.__mro__ if issubclass(base, Collator)
        )
        return sorted(
            {
                parameter.name
                for constructor in filter(None, constructors)
                for parameter in inspect.signature(constructor).parameters.values()
                if parameter.kind is parameter.KEYWORD_ONLY
            }
        )

    def _refuse_unknown(self, options: Mapping[str, Any]) -> None:
        for name in options.keys() - set(_KERAS_OPTIONS):
            known = self._option_names()
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"It takes {', '.join(known)}."
            raise ValueError(f"{self._title} has no option `{name}`. {hint}")
