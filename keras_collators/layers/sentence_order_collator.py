"""ALBERT's sentence-order prediction."""

from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.batch import Batch
from keras_collators.features.lengths import PAIR_SPECIAL_TOKENS
from keras_collators.keys import FIRST_IDS, SECOND_IDS, SENTENCE_ORDER_LABEL, TOKEN_TYPE_IDS
from keras_collators.layers.collation import Outputs
from keras_collators.layers.options import RandomOptions
from keras_collators.layers.random_collator import RandomCollator
from keras_collators.layers.segments import Segments
from keras_collators.ops import pairing
from keras_collators.ops.draws import Draws, chance, draw, row_keys


@keras.saving.register_keras_serializable(package="keras_collators")
class SentenceOrderCollator(RandomCollator):
    """Joins two neighbouring segments as BOS A EOS B EOS, in their order or swapped.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too. `max_length` cuts
            the longer segment first, and never the three special tokens.
        swap_probability: How often the segments change places.
        seed: Makes the series of draws repeatable for calls that pass no seed.

    Reads `first_ids` and `second_ids` `[batch, tokens]`, without special tokens. Returns
    `input_ids` and `token_type_ids` `[batch, width]`, and `sentence_order_label` `[batch]`, 1 where
    swapped. Follow it with `MaskedLMCollator` for ALBERT's batch.

    >>> spec = kc.TokenizerSpec(20, 0, bos_token_id=1, eos_token_id=2)
    >>> collator = kc.SentenceOrderCollator(spec, swap_probability=1)
    >>> collator({"first_ids": [[5, 6]], "second_ids": [[7]]})["input_ids"].numpy().tolist()
    [[1, 7, 2, 5, 6, 2]]
    """

    reads = {FIRST_IDS: "target", SECOND_IDS: "target"}
    writes = {TOKEN_TYPE_IDS: "token", SENTENCE_ORDER_LABEL: "example"}

    def __init__(
        self, tokenizer: Any, *, swap_probability: float = 0.5, **kwargs: Unpack[RandomOptions]
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.swap_probability = check.number("swap_probability", swap_probability)
        check.optional("max_length", self.max_length, PAIR_SPECIAL_TOKENS + 2)
        self._require_token("BOS")
        self._require_token("EOS")

    def prepare(self, batch: Batch, draws: Draws) -> Outputs:
        padder = self._padder()
        segments = Segments(padder.reader, batch, ("first", "second"))
        first, second = segments.stretches
        lengths = first.length + second.length + PAIR_SPECIAL_TOKENS
        width = padder.width(lengths, segments.longest(lengths, [(0, 1)], PAIR_SPECIAL_TOKENS))
        if self.max_length:
            kept = pairing.longest_first(
                first.length,
                second.length,
                self.max_length - PAIR_SPECIAL_TOKENS,
                odd_to_first=True,
            )
            first = first.cut(kept[0], self.truncation_side)
            second = second.cut(kept[1], self.truncation_side)

        swapped = tf.zeros_like(lengths, tf.bool)
        if draws.seed is not None:
            keys = row_keys(draws.seed, *segments.sample([first, second]))
            swapped = chance(draw(keys, 0, stream=3), self.swap_probability)[:, 0]
        one = tf.ones_like(lengths)
        bos, eos = (pairing.Stretch(one * (segments.size + index), one) for index in (0, 1))
        a, b = pairing.choose(swapped, second, first), pairing.choose(swapped, first, second)
        added = [self._require_token("BOS"), self._require_token("EOS")]
        is_b = segments.join([bos, a, eos], [b, eos], padder.layout, width, added)
        return {
            TOKEN_TYPE_IDS: tf.cast(is_b, segments.dtype),
            SENTENCE_ORDER_LABEL: tf.cast(swapped, segments.dtype),
        }
