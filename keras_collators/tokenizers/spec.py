"""The facts that a collator needs about a tokenizer."""

import base64
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_collators.arguments import Arguments
from keras_collators.tokenizers import foreign

MAX_VOCAB_SIZE = 2**31

_ROLES = ("pad_token_id", "mask_token_id", "bos_token_id", "eos_token_id")


@dataclasses.dataclass(frozen=True, init=False)
class TokenizerSpec:
    """A tokenizer's size and special ids: plain, serialisable, and all that a collator keeps.

    Args:
        vocab_size: Ids run from 0 to `vocab_size - 1`. At most 2**31.
        pad_token_id: What fills short rows.
        mask_token_id: What hides a token in masked language modelling.
        bos_token_id: The start of a text, also used as CLS.
        eos_token_id: The end of a text, also used as SEP.
        special_token_ids: Ids that are never corrupted or substituted. The four above always are.
        padding_side: "right" or "left".
        continuation_ids: Pieces that continue a word, for whole-word masking without `word_ids`.
        sentinel_token_ids: The ids of <extra_id_0>, <extra_id_1> and so on. They are special too.

    >>> kc.TokenizerSpec(100, pad_token_id=0, mask_token_id=3).special_token_ids
    (0, 3)
    """

    vocab_size: int
    pad_token_id: int | None
    mask_token_id: int | None
    bos_token_id: int | None
    eos_token_id: int | None
    special_token_ids: tuple[int, ...]
    padding_side: str
    sentinel_token_ids: tuple[int, ...] = dataclasses.field(repr=False)
    # A bit for each id, lowest first: a list of a large vocabulary's would swamp every config.
    continuation_bits: bytes = dataclasses.field(repr=False)

    def __init__(
        self,
        vocab_size: int,
        pad_token_id: int | None = None,
        mask_token_id: int | None = None,
        bos_token_id: int | None = None,
        eos_token_id: int | None = None,
        special_token_ids: Iterable[int] = (),
        padding_side: str = "right",
        *,
        continuation_ids: Iterable[int] = (),
        sentinel_token_ids: Iterable[int] = (),
    ) -> None:
        check = Arguments("TokenizerSpec")
        size = check.integer("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)

        def ids(name: str, values: Iterable[int]) -> list[int]:
            check.instance(name, values, Iterable, "a list of ids")
            given = list(values)
            if set(map(type, given)) == {int} and min(given) >= 0 and max(given) < size:
                return given
            return [check.integer(name, value, 0, size - 1) for value in given]

        given = zip(_ROLES, (pad_token_id, mask_token_id, bos_token_id, eos_token_id), strict=True)
        roles = {name: check.optional(name, index, 0, size - 1) for name, index in given}
        sentinels = ids("sentinel_token_ids", sentinel_token_ids)
        special = {*ids("special_token_ids", special_token_ids), *sentinels}
        special.update(index for index in roles.values() if index is not None)
        continuing = np.array(ids("continuation_ids", continuation_ids), np.int64)
        continuing = continuing[~np.isin(continuing, list(special))]
        flags = np.zeros(continuing.max(initial=-1) + 1, bool)
        flags[continuing] = True
        vars(self).update(
            roles,
            vocab_size=size,
            special_token_ids=tuple(sorted(special)),
            padding_side=check.choice("padding_side", padding_side, ("right", "left")),
            sentinel_token_ids=tuple(sentinels),
            continuation_bits=np.packbits(flags, bitorder="little").tobytes(),
        )

    @property
    def continuation_ids(self) -> tuple[int, ...]:
        """The pieces that continue a word."""
        return tuple(_set_bits(self.continuation_bits))

    @classmethod
    def from_tokenizer(cls, tokenizer: object) -> "TokenizerSpec":
        """Reads a tokenizer of ours, transformers' or KerasHub's, or a preprocessor that has one.

        A spec is returned as it is.
        """
        spec = getattr(tokenizer, "spec", tokenizer)
        if isinstance(spec, cls):
            return spec
        wanted = "a kc.Tokenizer, a kc.TokenizerSpec, or a transformers or KerasHub tokenizer"
        adapter = foreign.adapt(tokenizer, f"`tokenizer` must be {wanted}")
        spec = cls(**adapter.spec_arguments())
        if isinstance(adapter, foreign.KerasHubAdapter):
            adapter.check_padding(spec.pad_token_id, spec.eos_token_id)
        return spec

    def get_config(self) -> dict[str, Any]:
        """The spec as JSON values."""
        config = dataclasses.asdict(self)
        config["special_token_ids"] = list(self.special_token_ids)
        config["continuations"] = base64.b64encode(config.pop("continuation_bits")).decode("ascii")
        if sentinels := config.pop("sentinel_token_ids"):
            config["sentinel_token_ids"] = list(sentinels)
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TokenizerSpec":
        """The spec that `get_config` described."""
        try:
            arguments = dict(config)
            bits = base64.b64decode(arguments.pop("continuations", ""), validate=True)
            return cls(**arguments, continuation_ids=_set_bits(bits))
        except (TypeError, ValueError) as error:
            raise ValueError(f"This TokenizerSpec config is damaged: {error}") from error


def _set_bits(bits: bytes) -> list[int]:
    return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")).tolist()
