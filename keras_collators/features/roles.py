"""The role of a feature: what the user or a layer declares, or what its name says."""

import dataclasses
from collections.abc import Mapping

from keras_collators.features import table
from keras_collators.features.table import Role
from keras_collators.keys import (
    DECODER_INPUT_IDS,
    INPUT_IDS,
    LABEL,
    LOSS_WEIGHTS,
    PIXEL_POSITION_IDS,
    PROMPT_VISION_MASK,
    VISION_INDICES,
    VISION_MASK,
)
from keras_collators.ops.rows import Feature


@dataclasses.dataclass
class Declarations:
    """What the layers so far have said of a batch. A call that gets it as `declared` updates it.

    Attributes:
        features: The roles that the names alone would not tell.
        next_token_labels: Whether `labels` are the tokens themselves, if a layer wrote them.
    """

    features: dict[str, Role] = dataclasses.field(default_factory=dict)
    next_token_labels: bool | None = None


def role_of(
    name: str,
    batch: Mapping[str, Feature],
    features: Mapping[str, Role] | None = None,
    expected: Mapping[str, Role] | None = None,
) -> Role | None:
    """The role of `batch[name]`, or None if nothing says.

    The user's `features` go first, then what a layer has `expected`, and then the table of names.
    """
    features, expected = features or {}, expected or {}
    if name in features:
        return features[name]
    feature, key = batch[name], table.KEYS.get(name)
    role = expected.get(name, key.role if key else None)
    if role in (None, "position"):
        return role
    if name in table.IMAGE_KEYS and name not in expected and _is_media(feature, batch):
        return "media"
    # Some names, such as `labels`, are in use both for a sequence and for a single value.
    rank = feature.shape.rank
    if rank is not None and rank < (key.rank or 0 if key and role == "token" else 2):
        return "example"
    if name in table.LABEL_KEYS:
        # Floats are scores, unless the layer takes even `label` for a sequence.
        if LABEL not in expected and (name == LABEL or feature.dtype.is_floating):
            return "example"
        for_decoder = DECODER_INPUT_IDS in batch or INPUT_IDS not in batch
        return "target" if for_decoder and name not in expected else role
    if name == LOSS_WEIGHTS and name not in expected and (labels := table.label_key(batch)):
        return "target" if role_of(labels, batch, features, expected) == "target" else "token"
    return role


def _is_media(images: Feature, batch: Mapping[str, Feature]) -> bool:
    """Whether these are a list for each row, beside a mask of their tokens.

    The same names are in use for one image an example. KerasHub's `vision_indices` place each
    slot themselves, so there the slots must stay as they are.
    """
    axes = 0 if images.dtype.name == "string" else 2 if PIXEL_POSITION_IDS in batch else 3
    has_mask = VISION_MASK in batch or PROMPT_VISION_MASK in batch
    return has_mask and VISION_INDICES not in batch and images.shape.rank == 2 + axes
