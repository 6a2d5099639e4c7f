"""The base of all collators."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.base_layer import TensorLayer
from keras_collators.features import structs, table
from keras_collators.features.batch import Batch
from keras_collators.features.reader import Reader
from keras_collators.features.roles import Declarations
from keras_collators.features.table import Role
from keras_collators.keys import END_POSITIONS, INPUT_IDS, LABELS, START_POSITIONS
from keras_collators.keywords import LayerOptions
from keras_collators.layers import options
from keras_collators.layers.collation import Collation, Hook, Outputs
from keras_collators.layers.padder import Padder
from keras_collators.migrations import collator_configs
from keras_collators.ops import checks, compilation, labels
from keras_collators.ops.padding import Layout
from keras_collators.ops.rows import Feature, Fill
from keras_collators.ops.seeds import Seed
from keras_collators.tokenizers.spec import TokenizerSpec

_HOOKS = ("prepare", "transform")
_SIDES = ("right", "left")
_MODEL_READS = (INPUT_IDS, LABELS, START_POSITIONS, END_POSITIONS)


class Collator(TensorLayer):
    """The base of your own collator. It reads any form of batch, cuts it and pads it.

    A subclass declares its features and overrides `prepare`, `transform` or both. Its constructor
    takes the tokenizer first, and hands `PaddingCollator`'s arguments on.

    Attributes:
        reads: The features that a batch must have, with their roles.
        may_read: The roles of optional ones.
        writes: The roles of the features that the hooks make. One whose name begins with an
            underscore only goes from `prepare` to `transform`.
        next_token_labels: Whether the `labels` that it writes are the tokens themselves, to be
            shifted, so that packing must drop each document's first. None keeps what they were.
        moves_tokens: Whether a hook moves or drops tokens.
        jit_transform: Whether `transform` goes to XLA where the width is static.
        spec: The tokenizer's `TokenizerSpec`.

    >>> class LastToken(kc.Collator):
    ...     writes = {"labels": "token"}
    ...     next_token_labels = True
    ...
    ...     def transform(self, batch):
    ...         last = kc.ops.count_so_far(batch.real) == kc.ops.count(batch.real)
    ...         return {"labels": kc.ops.labels_where(last & batch.real, batch["input_ids"])}
    >>> LastToken(kc.TokenizerSpec(20, 0))([[5, 6, 7], [8, 9]])["labels"].numpy().tolist()
    [[-100, -100, 7], [-100, 9, -100]]

    A layer has `supports_jit = True` if its arguments make its shapes static, or once a Functional
    model has given it dense input. Otherwise Keras compiles no model that holds it, since ragged
    rows would take a compilation for each batch.
    """

    reads: ClassVar[Mapping[str, Role]] = {INPUT_IDS: "token"}
    may_read: ClassVar[Mapping[str, Role]] = {}
    writes: ClassVar[Mapping[str, Role]] = {}
    next_token_labels: ClassVar[bool | None] = False
    moves_tokens: ClassVar[bool] = False
    jit_transform: ClassVar[bool] = True
    uses_seed: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls, *args, **kwargs)
        # In a closure, Keras leaves lists and dicts as they are.
        given = options.given(cls, args, kwargs)
        vars(layer)["_given"] = lambda: given
        return layer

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
        max_images: int | None = None,
        pad_values: options.PadValues | None = None,
        features: Mapping[str, Role] | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        options.refuse_unknown(type(self), kwargs)
        super().__init__(**kwargs)
        check, title = Arguments(self), type(self).__name__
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
        self.max_images = check.optional("max_images", max_images)
        self.pad_values = options.checked_pad_values(title, pad_values)
        self.features = options.checked_features(title, features)
        table.checked_roles(title, {**self.reads, **self.may_read, **self.writes}, "writes")
        if self.padding == "max_length" and self.max_length is None:
            raise ValueError(f'{title}: padding="max_length" needs `max_length`. Give one.')
        if self.padding is False and self.pad_to_multiple_of:
            raise ValueError(f"{title}: `pad_to_multiple_of` pads. Remove padding=False.")
        # Otherwise Keras, on a host with a GPU, would compile a model anew for each width.
        self.supports_jit = self.padding == "max_length"
        self._option_names = tuple(options.names(type(self)))
        self._kernel = compilation.Kernel()

    def prepare(self, batch: Batch, *args: Any, **kwargs: Any) -> Outputs:
        """Works on ragged rows with no padding, before any cut. Checks on values belong here.

        `batch` has all features. Returns the new and changed ones, with None for one to remove.
        Whatever moves tokens must move all of `batch.tokens`. If it returns dense `input_ids`,
        with their `attention_mask`, they are not cut or padded again.
        """
        return {}

    def transform(self, batch: Batch, *args: Any, **kwargs: Any) -> Outputs:
        """Works on the padded token features, and returns as `prepare` does.

        `batch` has `attention_mask`, and the declared features of other roles, but no strings.
        """
        return {}

    def call(
        self,
        inputs: Any,
        training: bool | None = None,
        seed: Seed | None = None,
        declared: Declarations | None = None,
    ) -> dict[str, Any]:
        features, paths = structs.flatten(inputs)
        declared = declared or Declarations()
        with checks.collected() as conditions:
            batch = self._collate(features, paths, self._seed_for_call(training, seed), declared)
        if conditions:  # XLA can't raise, so a batch that fails a check says so in its values.
            good = tf.reduce_all(conditions)
            for name in [name for name in batch if name.endswith(_MODEL_READS)]:
                batch[name] = labels.invalid_unless(good, batch[name])
        batch.hand_on(declared)
        return structs.nest(batch, paths)

    def _collate(
        self,
        features: Mapping[str, Feature],
        paths: structs.Paths,
        seed: tf.Tensor | None,
        declared: Declarations,
    ) -> Batch:
        collation = self._collation(self._padder(paths, declared.features), paths)
        return collation.run(features, paths, seed, declared.next_token_labels)

    def _collation(self, padder: Padder, paths: structs.Paths | None = None) -> Collation:
        settings = [hash(self.spec), *(getattr(self, n, None) for n in self._option_names)]
        has = {hook: getattr(type(self), hook) is not getattr(Collator, hook) for hook in _HOOKS}
        return Collation(
            padder=padder,
            prepare=self._bound(self.prepare, padded=False) if has["prepare"] else None,
            transform=self._bound(self.transform, padded=True) if has["transform"] else None,
            reads=self.reads,
            writes=self.writes,
            next_token_labels=self.next_token_labels,
            moves_tokens=self.moves_tokens,
            return_position_ids=self.return_position_ids,
            position_ids_start=self.position_ids_start,
            max_images=self.max_images,
            kernel=self._kernel if self.jit_transform else None,
            settings=repr([*settings, paths]),
        )

    def compute_output_spec(self, inputs: Any, **kwargs: Any) -> Any:
        # Dense rows keep their width, so such a model compiles once for each shape that it is fed.
        if not self.moves_tokens and not any(tensor.ragged for tensor in tf.nest.flatten(inputs)):
            self.supports_jit = True
        return super().compute_output_spec(
            inputs, **kwargs, **collator_configs.declare_roles(self, inputs)
        )

    def roles(self, inputs: Any) -> dict[str, Role | None]:
        """The role in which this layer takes each feature of a batch, or None if it knows none."""
        features, paths = structs.flatten(self._to_tensors(inputs))
        return self._padder(paths).reader.with_roles(features).roles

    def pad_value(self, key: str) -> Fill:
        """The value that this layer pads the feature `key` with."""
        return self._padder().reader.pad_values.get(key, 0)

    def get_config(self) -> dict[str, Any]:
        own = {"tokenizer": self.spec.get_config(), "format_version": collator_configs.VERSION}
        config = {**super().get_config(), **own}
        if options.is_built_in(type(self)):
            kept = {name: getattr(self, name) for name in self._option_names}
            dicts = {name: dict(v) for name, v in kept.items() if isinstance(v, Mapping)}
            return {**config, **kept, **dicts}
        if self._given() is None:
            raise ValueError(
                f"{type(self).__name__} can't be saved: it got positional arguments that have no "
                "name. Name them in its constructor."
            )
        if not options.takes_any_keyword(type(self)):
            config = own
        return {**config, **self._given()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # A subclass may take arrays or layers, which Keras has stored as configs.
        own = () if options.is_built_in(cls) else {*options.names(cls)} - {*options.names(Collator)}
        arguments = {
            name: keras.saving.deserialize_keras_object(value) if name in own else value
            for name, value in config.items()
            if name not in ("tokenizer", "format_version")
        }
        layer = cls(TokenizerSpec.from_config(config.get("tokenizer", {})), **arguments)
        collator_configs.migrate(layer, config)
        return layer

    def _bound(self, hook: Callable[..., Outputs], padded: bool) -> Hook:
        return lambda batch, seed: hook(batch)

    def _seed_for_call(self, training: bool | None, seed: Seed | None) -> tf.Tensor | None:
        return None

    @property
    def _layout(self) -> Layout:
        side = self.padding_side or self.spec.padding_side
        return Layout(
            self.padding, self.max_length, self.pad_to_multiple_of, side, self.truncation_side
        )

    def _padder(
        self, paths: structs.Paths | None = None, handed: Mapping[str, Role] | None = None
    ) -> Padder:
        layout, pad_id = self._layout, self.spec.pad_token_id
        pad_values = structs.inherit(self.pad_values, paths or {})
        padded: dict[str, Role] = {name: "token" for name in pad_values if name not in table.KEYS}
        fills: dict[str, Fill] = {**table.pad_values(pad_id or 0), **pad_values}
        if LABELS not in pad_values:
            fills[LABELS] = getattr(self, "label_pad_token_id", fills[LABELS])
        expected = {**padded, **self.may_read, **self.reads}
        # A decoder can take any row of tokens for its target.
        earlier = {
            name: role
            for name, role in (handed or {}).items()
            if (role, expected.get(name)) != ("token", "target")
        }
        reader = Reader(
            type(self).__name__,
            {**earlier, **structs.inherit(self.features, paths or {})},
            expected,
            fills,
            None if pad_id == self.spec.eos_token_id else pad_id,
            layout.padding_side,
        )
        rearranges = bool(layout.max_length or layout.pad_to_multiple_of or self.padding_side)
        return Padder(reader, layout, rearranges, self.truncation, pad_id)

    def _require_token(self, role: str, otherwise: str = "") -> int:
        token_id = getattr(self.spec, f"{role.lower()}_token_id")
        if token_id is None:
            article = "an" if role == "EOS" else "a"
            raise ValueError(
                f"{type(self).__name__} needs {article} {role} token, and this tokenizer has none. "
                f"Give the TokenizerSpec {article} {role.lower()}_token_id{otherwise}."
            )
        return token_id

    def _refuse_xla(self, needed: str) -> None:
        if compilation.in_xla() and not self.supports_jit:
            raise ValueError(
                f"{type(self).__name__} has no static shape to compile. Give it {needed}."
            )
