"""UL2's objective (Tay et al., 2023)."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.batch import Batch
from keras_collators.keys import ATTENTION_MASK, DENOISER, INPUT_IDS, LABELS
from keras_collators.layers import sentinels
from keras_collators.layers.collation import Outputs
from keras_collators.layers.denoising import Denoiser
from keras_collators.layers.options import RandomOptions
from keras_collators.layers.padder import Tensors
from keras_collators.ops import compaction, dropping, padding, rows, spans
from keras_collators.ops.draws import Draws

_OWNER = "MixtureOfDenoisersCollator"
_SHARES = 2**30

Setting = tuple[str, float | None, float]
UL2: tuple[Setting, ...] = (
    *(("R", 3, 0.15), ("R", 8, 0.15), ("S", None, 0.25)),
    *(("X", 3, 0.5), ("X", 8, 0.5), ("X", 64, 0.15), ("X", 64, 0.5)),
)


@keras.saving.register_keras_serializable(package="keras_collators")
class MixtureOfDenoisersCollator(Denoiser):
    """Corrupts each row with one of several denoisers, drawn at random.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too.
        denoisers: Each is `(mode, mean span length, noise density)`. A length of None makes one
            span that ends the row, as in `PrefixLMCollator`. The default is the paper's seven.
        denoiser_weights: How often each is drawn. The default is equally.
        mode_token_ids: For each mode, the id or ids that begin its inputs, after any BOS. They
            count towards `max_length`. The default is none.
        sentinel_start_id, num_sentinels: As for `SpanCorruptionCollator`.
        seed: Makes the series of draws repeatable for calls that pass no seed.

    Returns what `SpanCorruptionCollator` does, and `denoiser` `[batch]`: the index of the one that
    each row got, or -1 with `training=False`.

    >>> spec = kc.TokenizerSpec(20, 0, eos_token_id=1, sentinel_token_ids=[19, 18])
    >>> options = {"denoisers": [("S", None, 0.25)], "mode_token_ids": {"S": 17}}
    >>> batch = kc.MixtureOfDenoisersCollator(spec, **options)([[5, 6, 1]], seed=[0, 0])
    >>> batch["input_ids"].numpy().tolist(), batch["labels"][:, :3].numpy().tolist()
    ([[17, 5, 19, 1]], [[19, 6, 1]])
    """

    writes = {LABELS: "target", DENOISER: "example"}

    def __init__(
        self,
        tokenizer: Any,
        *,
        denoisers: Sequence[Setting] = UL2,
        denoiser_weights: Sequence[float] | None = None,
        mode_token_ids: Mapping[str, int | Sequence[int]] | None = None,
        sentinel_start_id: int | None = None,
        num_sentinels: int | None = None,
        **kwargs: Unpack[RandomOptions],
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        self.denoisers = _checked_denoisers(denoisers)
        self.denoiser_weights = _checked_weights(denoiser_weights, len(self.denoisers))
        self.mode_token_ids = self._checked_modes(mode_token_ids)
        self._sentinels = sentinels.choose(_OWNER, self.spec, sentinel_start_id, num_sentinels)
        self.sentinel_start_id, self.num_sentinels = self._sentinels[0], len(self._sentinels)
        self._require_padding()
        self._longest_mode = max(map(len, (self.mode_token_ids or {"": ()}).values()))
        if self.max_length and self.max_length <= self._longest_mode:
            raise ValueError(f"{_OWNER}: `mode_token_ids` fill all of `max_length`. Raise it.")

    def _checked_modes(self, given: Any) -> dict[str, tuple[int, ...]] | None:
        check, modes = Arguments(self), sorted({mode for mode, _, _ in self.denoisers})
        if check.instance("mode_token_ids", given, Mapping | None, "a dict") is None:
            return None
        if set(given) != set(modes):
            raise ValueError(
                f"{_OWNER}: `mode_token_ids` has the modes {list(given)}, and `denoisers` has "
                f"{modes}. Give ids for each of those."
            )
        listed = {mode: ids if isinstance(ids, Sequence) else [ids] for mode, ids in given.items()}
        last = self.spec.vocab_size - 1
        return {
            mode: tuple(check.integer("mode_token_ids", index, 0, last) for index in ids)
            for mode, ids in listed.items()
        }

    def prepare(self, batch: Batch, draws: Draws) -> Outputs:
        super().prepare(batch, draws)
        if not (self.max_length and self._longest_mode):
            return {}
        self._padder().refuse_cuts(rows.lengths(batch[INPUT_IDS]) + self._longest_mode)
        return dropping.cut(
            batch.tokens, self.max_length - self._longest_mode, self.truncation_side
        )

    def transform(self, batch: Batch, draws: Draws) -> Outputs:
        ids, real = batch[INPUT_IDS], batch.real
        mixture = spans.Mixture(self._noises(), self._choose(draws))
        noisy = first = tf.zeros_like(real)
        if draws.seed is not None:
            noisy, first = mixture.pick(draws.keys(), self._eligible(batch), real)
        marked = self._with_sentinels(batch, first, self._sentinels)
        kept = padding.between_ends(real) & (first | ~noisy)
        most = mixture.most_labels(rows.size(ids, 1)) + 1
        return {
            **self._renumbered(self._with_modes(marked, kept, mixture.choice)),
            LABELS: self._labels(ids, noisy, most, first, self._sentinels),
            DENOISER: tf.cast(mixture.choice[:, 0], ids.dtype),
        }

    def _noises(self) -> list[spans.Noise | spans.Suffix]:
        return [
            spans.Suffix(rate) if length is None else spans.Noise(rate, length, self.num_sentinels)
            for _, length, rate in self.denoisers
        ]

    def _choose(self, draws: Draws) -> tf.Tensor:
        """Each row's denoiser, as a column."""
        share = draws.integers(_SHARES, per="row")
        if draws.seed is None:
            return share - 1
        *sums, total = itertools.accumulate(self.denoiser_weights or [1] * len(self.denoisers))
        bounds = tf.constant([round(_SHARES * part / total) for part in sums], tf.int32)
        return rows.count(share >= bounds)

    def _with_modes(self, tokens: Tensors, kept: tf.Tensor, choice: tf.Tensor) -> Tensors:
        """The `kept` tokens, closed up around each row's mode."""
        width, layout = rows.size(kept, 1), self._layout
        if not (self.mode_token_ids and self._longest_mode):
            return self._moved(tokens, compaction.close_up(kept, width, layout.padding_side))
        modes = [self.mode_token_ids[mode] for mode, _, _ in self.denoisers]
        table = tf.constant([[*ids, *[-1] * (self._longest_mode - len(ids))] for ids in modes])
        has_mode = (choice >= 0) & (rows.count(kept) > 0)
        mode = tf.where(has_mode, tf.gather(table, tf.maximum(choice[:, 0], 0)), -1)
        bos = -1 if self.spec.bos_token_id is None else self.spec.bos_token_id
        so_far, added = rows.count_so_far(kept), rows.count(mode >= 0)
        lead = rows.count(kept & tf.equal(so_far, 1) & tf.equal(tokens[INPUT_IDS], bos))
        width, before = layout.width(width + self._longest_mode), tf.where(so_far > lead, added, 0)
        new = compaction.with_room(kept, before, added, width, layout.padding_side)
        mode_ids = rows.take(mode, new.place - lead, -1)
        moved = self._replaced(self._moved(tokens, new.source), new.is_new, mode_ids)
        mask = moved[ATTENTION_MASK]
        return {**moved, ATTENTION_MASK: mask + tf.cast(new.is_new, mask.dtype)}


def _checked_denoisers(denoisers: Any) -> tuple[Setting, ...]:
    check = Arguments(_OWNER)
    check.instance("denoisers", denoisers, Sequence, "a list")
    if not denoisers or not all(isinstance(d, Sequence) and len(d) == 3 for d in denoisers):
        raise ValueError(
            f"{_OWNER}: `denoisers` takes triples of a mode, a mean span length and a noise "
            f'density, such as [("R", 3, 0.15)], not {denoisers!r}.'
        )
    return tuple(
        (
            check.instance("denoisers: mode", mode, str, "a name"),
            None if length is None else check.number("denoisers: span length", length, 1, 1e6),
            check.number("denoisers: noise density", density, 1e-6),
        )
        for mode, length, density in denoisers
    )


def _checked_weights(weights: Any, count: int) -> tuple[float, ...] | None:
    check = Arguments(_OWNER)
    if check.instance("denoiser_weights", weights, Sequence | None, "a list") is None:
        return None
    checked = tuple(check.number("denoiser_weights", weight, 0, 1e9) for weight in weights)
    if len(checked) != count or not any(checked):
        raise ValueError(
            f"{_OWNER}: `denoiser_weights` is {list(checked)}. Give {count} of them, not all 0."
        )
    return checked
