"""Fill in the middle (Bavarian et al., 2022)."""

from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.base_layer import TensorLayer
from keras_collators.keys import INPUT_IDS
from keras_collators.keywords import LayerOptions
from keras_collators.ops import middles, seeds
from keras_collators.ops.draws import Draws
from keras_collators.ops.rows import Feature
from keras_collators.ops.seeds import Seed
from keras_collators.tokenizers import text_inputs, token_names
from keras_collators.tokenizers.parts import PartEncoder
from keras_collators.tokenizers.tokenizer import Tokenizer, to_tokenizer

_SENTINELS = ("prefix_token_id", "suffix_token_id", "middle_token_id")


@keras.saving.register_keras_serializable(package="keras_collators")
class FillInTheMiddle(TensorLayer):
    """Cuts texts at two random characters, moves the middle to the end, and tokenizes them.

    PSM is `PRE prefix SUF suffix MID middle`, and SPM is `PRE SUF suffix MID prefix middle`. The
    tokenizer's template goes around either, so give it `add_eos_token=True`: EOS is how a model
    learns that a middle has ended. No row is cut, and a sentinel typed in a text stays text.

    Args:
        tokenizer: A `Tokenizer`, or transformers' fast one, or KerasHub's.
        rate: The share of texts that are rearranged. With `training=False` none is.
        spm_rate: The share of those that get the order SPM.
        prefix_token_id, suffix_token_id, middle_token_id: The sentinels. By default they are
            found by their usual names, such as `<|fim_prefix|>`.
        seed: Makes the series of draws repeatable for calls that pass no seed.

    Reads strings, or a dict with `text` whose other features pass through. Gives ragged int32
    `input_ids` `[batch, tokens]`, for a collator or `pack`.

    >>> pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "<PRE>", "<SUF>", "<MID>", "a"]
    >>> layer = kc.FillInTheMiddle(kc.Tokenizer.from_vocabulary(pieces), rate=1)
    >>> sorted(layer(["a"], seed=[0, 0])["input_ids"].to_list()[0])
    [2, 3, 4, 5, 6, 7]

    The parts are tokenized apart. With a lossless tokenizer their ids rejoin to the text, since
    SentencePiece's leading space goes on the first part only. Packing the rows as plain text gives
    the paper's document-level FIM.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        rate: float = 0.5,
        spm_rate: float = 0.5,
        prefix_token_id: int | None = None,
        suffix_token_id: int | None = None,
        middle_token_id: int | None = None,
        seed: int | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        kwargs.setdefault("dtype", "string")
        super().__init__(**kwargs)
        self.supports_jit = False
        check = Arguments(self)
        self.tokenizer = to_tokenizer(check, tokenizer)
        self.spec = self.tokenizer.spec
        self.rate = check.number("rate", rate)
        self.spm_rate = check.number("spm_rate", spm_rate)
        self.seed = check.seed(seed)
        sentinels = self._sentinels(prefix_token_id, suffix_token_id, middle_token_id)
        self.prefix_token_id, self.suffix_token_id, self.middle_token_id = sentinels
        self._seeds = seeds.SeedSeries("FillInTheMiddle", self.seed)
        self._encoder = PartEncoder(self.tokenizer, sentinels)

    def _sentinels(self, *given: int | None) -> list[int]:
        named = token_names.fim_ids(self.tokenizer.pipeline.vocabulary)
        sentinels = []
        for name, own, usual in zip(_SENTINELS, given, named, strict=True):
            if own is None and usual is None:
                raise ValueError(
                    "FillInTheMiddle needs three sentinels, and this tokenizer has none with a "
                    f"name such as <|fim_prefix|>. Give `{name}`: a token that no text uses."
                )
            chosen = usual if own is None else own
            sentinels.append(Arguments(self).integer(name, chosen, 0, self.spec.vocab_size - 1))
        if len(set(sentinels)) < 3:
            raise ValueError(f"FillInTheMiddle: the sentinels {sentinels} must differ. Change one.")
        return sentinels

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, *extra: Any, **kwargs: Any) -> Any:
        return super().__call__(inputs, *extra, **seeds.with_one_tensor(kwargs))

    def _to_tensors(self, inputs: Any) -> Any:
        return text_inputs.to_tensors(inputs)

    def call(
        self, inputs: Any, training: bool | None = None, seed: Seed | None = None
    ) -> dict[str, Feature]:
        others = dict(inputs) if isinstance(inputs, dict) else {"text": inputs}
        given = others.pop("text")
        if given.shape.rank > 1 or {"text_pair", INPUT_IDS} & others.keys():
            raise ValueError(
                "FillInTheMiddle takes one string for each example, and no `text_pair` or "
                f"`input_ids`. It got `text` of shape {given.shape} beside {sorted(others)}."
            )
        texts = tf.reshape(given, [-1])
        with tf.control_dependencies(text_inputs.check([(texts,)])):
            content = tf.strings.to_hash_bucket_fast(texts, 2**31 - 1)[:, tf.newaxis]
        draws = Draws(self._seeds.for_call(training, seed), content, content >= 0)
        moved, spm = (draws.chance(rate, "row") for rate in (self.rate, self.spm_rate))
        parts = self._encoder(middles.cut(texts, draws, moved))
        has_ends = self.tokenizer.add_special_tokens
        ends = (self.tokenizer.leading_ids, self.tokenizer.trailing_ids) if has_ends else ((), ())
        sentinels = [getattr(self, name) for name in _SENTINELS]
        ids = middles.arrange(parts, moved, spm, sentinels, *ends)
        return others | {INPUT_IDS: ids if given.shape.rank else ids.values}

    def get_config(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("rate", "spm_rate", "seed", *_SENTINELS)}
        return {**super().get_config(), **options, "tokenizer": self.tokenizer.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FillInTheMiddle":
        return cls(**{**config, "tokenizer": Tokenizer.from_config(config["tokenizer"])})
