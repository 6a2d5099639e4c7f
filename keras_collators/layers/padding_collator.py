"""Padding alone."""

import keras

from keras_collators.layers.collator import Collator


@keras.saving.register_keras_serializable(package="keras_collators")
class PaddingCollator(Collator):
    """Cuts and pads every per-token feature, and adds `attention_mask`.

    Every collator takes these arguments.

    Args:
        tokenizer: A `kc.Tokenizer`, a `kc.TokenizerSpec`, or a Hugging Face or KerasHub tokenizer.
        padding: "longest", "max_length" for a static width, or False for rows of one length.
        max_length: The most tokens in a row, and the width with `padding="max_length"`.
        truncation: False refuses a longer row instead of cutting it.
        pad_to_multiple_of: Rounds the width up.
        padding_side: "right" or "left". The default is the tokenizer's.
        truncation_side: The end that a long row loses.
        return_position_ids: Adds `position_ids`, unless the batch has them.
        position_ids_start: The position of a row's first real token.
        max_images: The slots for each row's images, for a static shape. More are an error.
        pad_values: The filler of each named feature. An unknown one named here is per-token.
        features: The role of each named feature: "token", "target", "example", "position" or
            "media".

    Reads `input_ids` `[batch, tokens]` and returns `[batch, width]`. Unlike Hugging Face's
    collator it pads extra per-token features too, and cuts at `max_length`.

    >>> spec = kc.TokenizerSpec(20, pad_token_id=0)
    >>> batch = kc.PaddingCollator(spec)([[5, 6, 7], [8]])
    >>> batch["input_ids"].numpy().tolist(), batch["attention_mask"].numpy().tolist()
    ([[5, 6, 7], [8, 0, 0]], [[1, 1, 1], [1, 0, 0]])
    """
