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

    The same rules hold in every collator:

    - Dense input stays as it is, unless `max_length`, `pad_to_multiple_of` or `padding_side` is
      given.
    - In dense ids with no mask, the run of pad ids on the padding side is taken for padding, unless
      the pad id is also EOS. In any other input it is an error if a row would train on two pad ids
      at either end, or on four where they are EOS.
    - KerasHub's `padding_mask` counts as the mask. A 0 in the mask between two real tokens is no
      padding: that token stays, masked and with no target.
    - KerasHub gives GPT-2 the pad id 0, which is the token "!", so such a tokenizer pads with EOS.
      One whose `sequence_length` pads with an id that may be a real token is refused.
    - Ids, labels and masks keep the ids' type, int32 or int64. Narrower and unsigned ids widen, so
      that -100 fits. Lists give int32, or int64 if a value needs it. Float labels stay float, and
      mixed precision changes nothing. `dtype` only sets the input type that `keras.Sequential`
      assumes.
    - The pad value is 0, but -100 for `labels`, -1 for `word_ids`, `sequence_ids` and `seq_idx`,
      and 1 for `special_tokens_mask`. `position_ids` count real tokens, anew in each document, with
      0 at padding.
    - A feature with no role is an error if its rows are as long as the ids and the layer cuts, pads
      or moves those, or if it holds integers that all point at tokens, and one of these moves.
    - A layer that writes its own `labels` keeps an example's as `label`.
    - Each field of a struct is a feature called `column.field`. What `features` or `pad_values`
      says of the column holds for its fields.
    - After a cut, `seq_lengths` is counted again, and `position_ids` begin where they began. A
      layer that would move the columns which `offsets`, `cu_seq_lens_q`, `perm_mask` or
      `chinese_ref` describe refuses the batch.
    - `max_length` and other counts are at most 2**27. A padded batch must fit in memory, and have
      fewer than 2**31 cells.
    """
