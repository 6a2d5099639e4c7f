"""Checks a Tokenizer's options, and works out which tokens play which role."""

import reprlib
from collections.abc import Iterable
from typing import Any

from keras_collators.tokenizers.pipeline import Pipeline
from keras_collators.tokenizers.spec import TokenizerSpec

# For the roles that neither the caller nor the files fill.
_USUAL_NAMES = {
    "pad_token": ("[PAD]", "<pad>"),
    "mask_token": ("[MASK]", "<mask>"),
    "bos_token": ("[CLS]", "<s>", "<|endoftext|>"),
    "eos_token": ("[SEP]", "</s>", "<|endoftext|>"),
}


def check(layer: Any, flags: Iterable[str], definition: Any) -> None:
    def expect(holds: bool, name: str, wanted: str) -> None:
        if not holds:
            value = reprlib.repr(getattr(layer, name))
            raise ValueError(f"Tokenizer: `{name}` must be {wanted}, not {value}.")

    if not isinstance(definition, str) or not definition.lstrip().startswith("{"):
        raise ValueError(
            f"Tokenizer: `definition` must be the text of a tokenizer.json, not "
            f"{reprlib.repr(definition)}. To load a name or a folder, use `from_pretrained`."
        )
    for name in flags:
        expect(isinstance(getattr(layer, name), bool), name, "True or False")
    expect(
        isinstance(layer.return_token_type_ids, bool | None),
        "return_token_type_ids",
        "True, False or None",
    )
    for name in ("padding_side", "truncation_side"):
        expect(getattr(layer, name) in ("right", "left"), name, '"right" or "left"')
    length = layer.max_length
    expect(
        length is None or (type(length) is int and 0 < length < 2**31),
        "max_length",
        "a positive int32 or None",
    )


def resolve_roles(pipeline: Pipeline, given: dict[str, Any]) -> dict[str, str | None]:
    """A role goes to the token given, else to the template's, else to one with a usual name."""
    single = pipeline.template.single
    ends = {"bos_token": single[0], "eos_token": single[-1]}
    special = {token.content for token in pipeline.added if token.special}
    roles = {}
    for role, token in given.items():
        if token is None and role in ends and ends[role].text is None:
            token = pipeline.pieces[ends[role].token_id] or None
        elif token is None:
            token = next((name for name in _USUAL_NAMES[role] if name in special), None)
        elif not isinstance(token, str) or token not in pipeline.vocabulary:
            raise ValueError(
                f"Tokenizer: {role}={reprlib.repr(token)} is not in the vocabulary. Pass one "
                f"that is, such as one of the special tokens {reprlib.repr(sorted(special))}."
            )
        roles[role] = token
    return roles


def make_spec(pipeline: Pipeline, roles: dict[str, str | None], padding_side: str) -> TokenizerSpec:
    special = {token.id for token in pipeline.added if token.special}
    parts = (*pipeline.template.single, *pipeline.template.pair)
    special.update(part.token_id for part in parts if part.text is None)
    if pipeline.model.unknown_id is not None:
        special.add(pipeline.model.unknown_id)
    ids: dict[str, Any] = {
        f"{role}_id": pipeline.vocabulary[token]
        for role, token in roles.items()
        if token is not None
    }
    return TokenizerSpec(
        len(pipeline.pieces),
        **ids,
        special_token_ids=special,
        padding_side=padding_side,
        continuation_ids=set(pipeline.continuation_ids()) - {token.id for token in pipeline.added},
    )
