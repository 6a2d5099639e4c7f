"""Every collator, as the contract tests see it. A new one joins with a row."""

import numpy as np

import keras_collators as kc
from tests.layers.common import BOS, EOS, Row

_rng = np.random.default_rng(0)


def _rows(*lengths):
    return [_rng.integers(5, 90, length).tolist() for length in lengths]


IDS = [[BOS, *row, EOS] for row in _rows(9, 2, 18)] + [[]]
WORDS = [[-1, *(place // 2 for place in range(len(row) - 2)), -1] for row in IDS[:3]] + [[]]
FLAGS = [[int(place > 1) for place in range(len(row))] for row in IDS]
OFFSETS = [[[2 * word, 2 * word + 1] if word >= 0 else [0, 0] for word in row] for row in WORDS]
TEXT = {"input_ids": IDS}
SEEN = [[int(place in (2, 3, 12, 13)) * (len(row) > 4) for place in range(len(row))] for row in IDS]
SLOTS = {"max_images": 2, "features": {"pixel_values": "media"}}
PICTURED = {**TEXT, "vision_mask": SEEN, "pixel_values": [[7], [], [8, 9], []]}
STATIC = {"padding": "max_length", "max_length": 16}
LEFT = {**STATIC, "padding_side": "left", "truncation_side": "left", "return_position_ids": True}
MASKING = {**STATIC, "seed": 0, "mlm_probability": 0.5, "random_replace_prob": 0.2}
WHOLE_WORDS = {**MASKING, "whole_word_mask": True}

TABLE = {
    "padding": Row(
        kc.PaddingCollator,
        {**STATIC, "return_position_ids": True, "pad_values": {"extra": 7}},
        {**TEXT, "extra": FLAGS, "label": [0, 1, 1, 0]},
    ),
    "causal_lm": Row(kc.CausalLMCollator, STATIC, {**TEXT, "completion_mask": FLAGS}),
    "masked_lm": Row(kc.MaskedLMCollator, MASKING, TEXT),
    "whole_words": Row(
        kc.MaskedLMCollator, {**WHOLE_WORDS, "min_predictions": 2, "max_predictions": 5}, TEXT
    ),
    "chinese_words": Row(
        kc.MaskedLMCollator, WHOLE_WORDS, {**TEXT, "chinese_ref": [[2, 3], [], [5], []]}
    ),
    "token_classification": Row(
        kc.TokenClassificationCollator,
        {**STATIC, "label_all_tokens": True, "b_to_i": [0, 2, 2]},
        {**TEXT, "word_ids": WORDS, "word_labels": [[0, 1, 2, 1, 0], [1], [1] * 9, []]},
    ),
    "seq2seq": Row(
        kc.Seq2SeqCollator,
        {**STATIC, "max_target_length": 6, "decoder_start_token_id": BOS},
        {**TEXT, "labels": _rows(3, 8, 0, 1)},
    ),
    "multiple_choice": Row(
        kc.MultipleChoiceCollator,
        {**STATIC, "num_choices": 3},
        {"input_ids": [_rows(3, 20), _rows(1, 2, 4), _rows(5), _rows(2, 2)], "label": [1, 2, 0, 0]},
    ),
    "sentence_order": Row(
        kc.SentenceOrderCollator,
        {**STATIC, "seed": 0},
        {"first_ids": _rows(3, 12, 0, 9), "second_ids": _rows(2, 4, 1, 9)},
    ),
    "permutation_lm": Row(
        kc.PermutationLMCollator, {**STATIC, "seed": 0, "plm_probability": 0.5}, TEXT
    ),
    "span_corruption": Row(
        kc.SpanCorruptionCollator, {**STATIC, "seed": 0, "noise_density": 0.4}, TEXT
    ),
    "question_answering": Row(
        kc.QuestionAnsweringCollator,
        LEFT,
        {
            **TEXT,
            "offset_mapping": OFFSETS,
            "answer_start": [4, 0, 0, -1],
            "answer_end": [9, 1, 3, -1],
        },
    ),
    "prefix_lm": Row(kc.PrefixLMCollator, {**STATIC, "seed": 0}, TEXT),
    "denoisers": Row(
        kc.MixtureOfDenoisersCollator,
        {**STATIC, "seed": 0, "mode_token_ids": {"R": 5, "S": [6, 7], "X": 8}},
        TEXT,
    ),
    "infilling": Row(
        kc.TextInfillingCollator, {**STATIC, "seed": 0, "sentence_end_ids": [*range(5, 30)]}, TEXT
    ),
    "text_columns": Row(
        kc.TextColumnsCollator,
        {**STATIC, "max_lengths": {"negatives": 4}, "num_texts": {"negatives": 3}},
        {**TEXT, "negatives_input_ids": [[[5, 6], [7] * 6], [[8]], [[9], [9, 5], [6]], [[7]]]},
    ),
    "preference": Row(
        kc.PreferenceCollator,
        LEFT,
        {
            "prompt_ids": _rows(3, 14, 0, 1),
            "chosen_ids": _rows(2, 5, 1, 0),
            "rejected_ids": _rows(4, 1, 1, 2),
        },
    ),
    "shared_prompt": Row(
        kc.PreferenceCollator,
        {**LEFT, "share_prompt": True},
        {
            "prompt_ids": [[5, 6, 7], [8] * 14, [9], [5]],
            "chosen_ids": [[8, 9], [5] * 5, [6] * 20, []],
            "rejected_ids": [[5] * 4, [6], [7] * 9, [8, 9]],
        },
    ),
    "unpaired": Row(
        kc.UnpairedPreferenceCollator,
        STATIC,
        {**TEXT, "completion_mask": FLAGS, "label": [1, 0, 0, 1]},
    ),
    "rollouts": Row(
        kc.RolloutCollator,
        {**STATIC, "scale_rewards": "none", "mask_truncated_completions": True},
        {
            "prompt_ids": [[5, 6, 7], [8], [9, 5], [6]],
            "completion_ids": [[[7, EOS], [8, 9, 5]], [[EOS], [6, EOS]], [[5], [6]], [[7, EOS]]],
            "rewards": [[1, 0], [2, 2], [0, 3], [1]],
        },
    ),
    "flattening": Row(
        kc.FlatteningCollator,
        {
            "max_tokens": 40,
            "max_documents": 6,
            "return_offsets": True,
            "return_seq_idx": True,
            "return_flash_attn_kwargs": True,
        },
        {**TEXT, "completion_mask": FLAGS},
    ),
    "flattening_on_eos": Row(
        kc.FlatteningCollator,
        {
            "max_tokens": 40,
            "max_documents": 6,
            "split_on": "eos",
            "max_length": 12,
            "overlong": "truncate",
        },
        TEXT,
    ),
    "best_fit": Row(
        kc.PackingCollator, {"max_length": 16, "num_rows": 4}, {**TEXT, "completion_mask": FLAGS}
    ),
    "images": Row(kc.CausalLMCollator, {**STATIC, **SLOTS}, PICTURED),
    "packed_images": Row(kc.PackingCollator, {"max_length": 16, "num_rows": 4, **SLOTS}, PICTURED),
    "wrap": Row(kc.PackingCollator, {"max_length": 8, "num_rows": 5, "strategy": "wrap"}, TEXT),
}
