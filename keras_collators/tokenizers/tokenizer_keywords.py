"""The arguments that a `Tokenizer`'s loaders hand on, for editors and type checkers."""

from collections.abc import Mapping, Sequence

from keras_collators.keywords import LayerOptions


class TokenizerOptions(LayerOptions, total=False):
    """The constructor's arguments, which overrule what a loader finds."""

    add_special_tokens: bool
    add_bos_token: bool | None
    add_eos_token: bool | None
    max_length: int | None
    truncation: str
    truncation_side: str
    return_overflowing_tokens: bool
    stride: int
    text_columns: Sequence[str] | None
    is_split_into_words: bool
    words_have_spaces: bool
    split_special_tokens: bool
    return_token_type_ids: bool | None
    return_sequence_ids: bool | None
    return_special_tokens_mask: bool
    return_word_ids: bool
    return_offsets_mapping: bool
    pad_token: str | None
    mask_token: str | None
    bos_token: str | None
    eos_token: str | None
    padding_side: str
    model_max_length: int | None
    chat_template: str | Mapping[str, str] | None
    special_tokens_map: Mapping[str, str | None] | None


class PretrainedOptions(TokenizerOptions, total=False):
    """Those, and the settings that stand in for entries of a tokenizer_config.json."""

    add_prefix_space: bool | None
    do_lower_case: bool | None
    src_lang: str | None
    language: str | None
    task: str | None
    predict_timestamps: bool | None
    pattern: str | None
