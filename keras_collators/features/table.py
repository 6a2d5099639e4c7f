"""Every key that the package knows: its role, its pad value and its type."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Literal, get_args

from keras_collators import keys
from keras_collators.ops import labels
from keras_collators.ops.labels import IGNORED

Role = Literal["token", "target", "example", "position", "media"]
ROLES: tuple[Role, ...] = get_args(Role)


@dataclasses.dataclass(frozen=True)
class Key:
    """What a feature of some name is.

    Attributes:
        role: What cutting, padding, moving and packing do to it.
        pad: What fills it. None stands for the tokenizer's pad id.
        like_ids: Integers and flags take the type of the ids.
        rank: A token feature with fewer axes is per example, or with None an error.
    """

    role: Role
    pad: int | None = 0
    like_ids: bool = False
    rank: int | None = 2


def _each(key: Key, *names: str) -> dict[str, Key]:
    """A string may hold several names, if no other module speaks of them."""
    return dict.fromkeys(" ".join(names).split(), key)


# The cell that each token came from, as a layer and as `pack` number them.
SOURCE, PACKED_SOURCE = "_source_cell", "_source_of_token"
# The image that each placeholder stands for, from 1, while a layer moves tokens.
IMAGE_NUMBER = "_image_number"

# What a loss reads for a pair of answers. Packing puts these on the pair's tokens.
ANSWER_VALUES = (
    *(keys.REF_CHOSEN_LOGPS, keys.REF_REJECTED_LOGPS, keys.MARGIN),
    *(keys.REF_LOGPS, keys.REF_KL_LOGPS),
)
# A row with one of these is scored by whole answers, so no layer may cut it.
ANSWER_MARKS = (keys.BRANCH_IDS, keys.KL_MASK, keys.ADVANTAGES)

KEYS: dict[str, Key] = {
    SOURCE: Key("token", -1),
    PACKED_SOURCE: Key("token", -1),
    IMAGE_NUMBER: Key("token"),
    # Text. `roles.py` has the rules by which labels and their weights take other roles.
    keys.INPUT_IDS: Key("token", None, like_ids=True, rank=None),
    keys.LABELS: Key("token", IGNORED, like_ids=True),
    keys.LABEL_IDS: Key("token", IGNORED),
    keys.LABEL: Key("example", IGNORED),
    keys.LOSS_WEIGHTS: Key("token"),
    **_each(
        Key("token", like_ids=True, rank=None),
        keys.ATTENTION_MASK,
        keys.TOKEN_TYPE_IDS,
        keys.POSITION_IDS,
        keys.DOCUMENT_IDS,
        keys.COMPLETION_MASK,
        keys.ASSISTANT_MASKS,
    ),
    keys.SPECIAL_TOKENS_MASK: Key("token", 1, like_ids=True, rank=None),
    keys.WORD_IDS: Key("token", -1, like_ids=True, rank=None),
    keys.SEQ_IDX: Key("token", -1, rank=None),
    keys.OFFSET_MAPPING: Key("token", rank=None),
    keys.SEQUENCE_IDS: Key("token", -1),
    "shift_labels": Key("token", IGNORED),
    "p_mask": Key("token", 1),
    **_each(
        Key("token"),
        keys.PREFIX_MASK,
        "global_attention_mask mm_token_type_ids input_shape_ids input_pronunciation_ids "
        "numeric_values numeric_values_scale",
    ),
    keys.DECODER_INPUT_IDS: Key("target", None),
    keys.WORD_LABELS: Key("target", IGNORED),
    **_each(
        Key("target"),
        keys.DECODER_ATTENTION_MASK,
        keys.FIRST_IDS,
        keys.SECOND_IDS,
        "overflowing_tokens entity_ids entity_attention_mask entity_token_type_ids",
    ),
    **_each(
        Key("position", IGNORED),
        keys.START_POSITIONS,
        keys.END_POSITIONS,
        keys.MASK_POSITIONS,
        "cls_index mc_token_ids",
    ),
    keys.CHINESE_REF: Key("target", -1),
    **_each(Key("position", -1), "entity_position_ids entity_start_positions entity_end_positions"),
    **_each(
        Key("example"),
        keys.OVERFLOW_TO_SAMPLE_MAPPING,
        keys.SENTENCE_ORDER_LABEL,
        keys.CHOICE_MASK,
        keys.PERM_MASK,
        keys.TARGET_MAPPING,
        keys.CU_SEQ_LENS_Q,
        keys.CU_SEQ_LENS_K,
        keys.MAX_LENGTH_Q,
        keys.MAX_LENGTH_K,
        "length num_truncated_tokens next_sentence_label mc_labels is_impossible",
    ),
    keys.DECODER_COMPLETION_MASK: Key("target"),
    **_each(Key("example"), keys.DENOISER, "id idx example_id"),
    # Question answering. `answers` is SQuAD's struct.
    keys.CONTEXT_MASK: Key("token"),
    **_each(Key("example", -1), keys.ANSWER_START, keys.ANSWER_END, "answers.answer_start"),
    **_each(Key("example"), keys.CONTEXT, keys.ANSWER_TEXT, keys.WINDOW_SPAN, "answers.text"),
    # Layout, vision and speech processors. `roles.py` says when images are media.
    keys.VISION_MASK: Key("token"),
    keys.PROMPT_VISION_MASK: Key("target"),
    keys.PIXEL_POSITION_IDS: Key("example", -1),
    **_each(Key("token", rank=3), "bbox xpath_tags_seq xpath_subs_seq cross_attention_mask"),
    **_each(Key("target"), "qformer_input_ids qformer_attention_mask"),
    **_each(
        Key("example"),
        keys.INPUT_FEATURES,
        keys.INPUT_VALUES,
        *(keys.IMAGE, keys.IMAGES, keys.PIXEL_VALUES),
        "pixel_values_videos pixel_mask pixel_attention_mask image_sizes "
        "image_grid_thw video_grid_thw aspect_ratio_ids aspect_ratio_mask flattened_patches "
        "input_features_mask feature_attention_mask audio_attention_mask is_longer "
        "speaker_embeddings",
    ),
    # TRL.
    **_each(
        Key("target"),
        keys.PROMPT_IDS,
        keys.CHOSEN_IDS,
        keys.REJECTED_IDS,
        keys.CHOSEN_ASSISTANT_MASKS,
        keys.REJECTED_ASSISTANT_MASKS,
        keys.COMPLETION_IDS,
        "prompt_input_ids completion_input_ids chosen_input_ids rejected_input_ids",
    ),
    **_each(Key("example"), keys.SEQ_LENGTHS, keys.HEADER_LENGTH, *ANSWER_VALUES),
    **_each(Key("token", like_ids=True, rank=None), keys.BRANCH_IDS, keys.KL_MASK),
    **_each(Key("token"), keys.ADVANTAGES, keys.OLD_PER_TOKEN_LOGPS, keys.REF_PER_TOKEN_LOGPS),
    # KerasHub.
    **_each(Key("token", None), keys.TOKEN_IDS, "encoder_token_ids"),
    **_each(
        Key("token"),
        keys.PADDING_MASK,
        keys.RESPONSE_MASK,
        "segment_ids encoder_padding_mask audio_mask",
    ),
    keys.DECODER_TOKEN_IDS: Key("target", None),
    **_each(Key("target"), keys.DECODER_PADDING_MASK, "mask_ids mask_weights"),
    **_each(Key("position", IGNORED), keys.VISION_INDICES, "audio_indices"),
    **_each(Key("example"), "encoder_features audio_mel audio_mel_mask"),
}

# In the order in which they claim the name `labels`.
LABEL_KEYS = (keys.LABELS, keys.LABEL, keys.LABEL_IDS)
# Where the loss is limited to an answer.
COMPLETION_KEYS = labels.COMPLETION_KEYS
# Under TRL's names, which tokens of a sampled answer the model wrote.
WRITTEN_MASKS = (keys.COMPLETION_MASK, keys.ASSISTANT_MASKS, keys.TOOL_MASK, "env_mask")
# What a speech model reads in place of ids.
AUDIO_KEYS = (keys.INPUT_FEATURES, keys.INPUT_VALUES)
# A row's images, encoded or as a model reads them.
IMAGE_KEYS = (keys.IMAGES, keys.PIXEL_VALUES, keys.PIXEL_POSITION_IDS)
# Where an answer begins in its context, in characters.
ANSWER_STARTS = (keys.ANSWER_START, "answers.answer_start")
# These describe the columns of one batch, so moving its tokens makes them stale.
OFFSET_KEYS = (
    keys.OFFSETS,
    keys.CU_SEQ_LENS_Q,
    keys.CU_SEQ_LENS_K,
    keys.MAX_LENGTH_Q,
    keys.MAX_LENGTH_K,
)
SQUARE_KEYS = (keys.PERM_MASK, keys.TARGET_MAPPING)

# KerasHub's name for a feature, and the collators'.
KERAS_HUB_NAMES = {
    keys.TOKEN_IDS: keys.INPUT_IDS,
    keys.PADDING_MASK: keys.ATTENTION_MASK,
    "segment_ids": keys.TOKEN_TYPE_IDS,
    "encoder_token_ids": keys.INPUT_IDS,
    "encoder_padding_mask": keys.ATTENTION_MASK,
    "encoder_features": keys.INPUT_FEATURES,
    "encoder_input_values": keys.INPUT_VALUES,
    keys.DECODER_TOKEN_IDS: keys.DECODER_INPUT_IDS,
    keys.DECODER_PADDING_MASK: keys.DECODER_ATTENTION_MASK,
}


def fixed_role(name: str) -> Role | None:
    """The role that a name always has. That of labels and their weights depends on the batch."""
    return (
        KEYS[name].role if name in KEYS and name not in (*LABEL_KEYS, keys.LOSS_WEIGHTS) else None
    )


def pad_values(pad_id: int) -> dict[str, int]:
    """The filler of each key for which it isn't 0."""
    return {name: pad_id if k.pad is None else k.pad for name, k in KEYS.items() if k.pad != 0}


def checked_roles(
    owner: str, roles: Mapping[str, Role] | None, argument: str = "features"
) -> dict[str, Role]:
    roles = {} if roles is None else roles
    if not isinstance(roles, Mapping) or not all(
        isinstance(name, str) and isinstance(role, str) and role in ROLES
        for name, role in roles.items()
    ):
        listed = ", ".join(map(repr, ROLES))
        raise ValueError(f"{owner}: `{argument}` maps names to one of {listed}, and got {roles!r}.")
    return dict(roles)


def label_key(names: Collection[str]) -> str | None:
    """The name that a batch's labels go by."""
    return next((name for name in LABEL_KEYS if name in names), None)


def null_is_padding(name: str) -> bool:
    """Whether None stands for -1, as `tokenizers` marks special tokens. A prefix is allowed."""
    return name.endswith((keys.WORD_IDS, keys.SEQUENCE_IDS))
