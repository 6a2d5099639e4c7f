"""T5's objective."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import table
from keras_collators.features.batch import Batch
from keras_collators.layers.collation import Outputs
from keras_collators.layers.random_collator import RandomCollator
from keras_collators.ops import (
    labels,
    padding,
    rows,
    selection,
    spans,
    vocabulary,
)
from keras_collators.ops.draws import Draws

_T5_SENTINELS = 100


@keras.saving.register_keras_serializable(package="keras_collators")
class SpanCorruptionCollator(RandomCollator):
    """Replaces spans of the input by sentinels, and makes the spans the labels.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too. `max_length` caps the
            row before corruption.
        noise_density: The share of a row's ordinary tokens that go into spans.
        mean_noise_span_length: The mean length of a span.
        sentinel_start_id: The first sentinel; the next ones count down. The default is the
            tokenizer's <extra_id_0>, or else its last id if that is a special one.
        num_sentinels: How many there are. A row that wants more spans gets fewer, longer ones.
            The default is all <extra_id_…>, the run of special ids from the first down, or 100.
        seed: Makes the series of draws repeatable for calls that pass no seed.

    Returns `input_ids` `[batch, width]`, and `labels` `[batch, target width]`: each sentinel and
    its span, then EOS. The target width follows from the width alone. Special tokens stay in the
    input. Unlike in T5's code, a span may lie anywhere, the start of the row included.

    >>> spec = kc.TokenizerSpec(20, 0, eos_token_id=1, special_token_ids=[18, 19])
    >>> batch = kc.SpanCorruptionCollator(spec, noise_density=0.5)([[5, 5, 1]], seed=[0, 0])
    >>> sorted(batch["input_ids"][0].numpy().tolist()), batch["labels"][0, :3].numpy().tolist()
    ([1, 5, 19], [19, 5, 1])
    """

    writes = {"labels": "target"}
    moves_tokens = True

    def __init__(
        self,
        tokenizer: Any,
        *,
        noise_density: float = 0.15,
        mean_noise_span_length: float = 3,
        sentinel_start_id: int | None = None,
        num_sentinels: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.noise_density = check.number("noise_density", noise_density, 1e-6)
        self.mean_noise_span_length = check.number(
            "mean_noise_span_length", mean_noise_span_length, 1, 1e6
        )
        named = self.spec.sentinel_token_ids
        if named and sentinel_start_id in (None, named[0]):
            # Some vocabularies count upwards, or leave gaps.
            self._sentinels: Sequence[int] = named
            self.sentinel_start_id = named[0]
            count = len(named) if num_sentinels is None else num_sentinels
            self.num_sentinels = check.integer("num_sentinels", count, 1, len(named))
        else:
            self._count_down(sentinel_start_id, num_sentinels)
        self._require_token("pad")
        if self.padding is False:
            raise ValueError(
                "SpanCorruptionCollator shortens rows, so it can't have padding=False."
            )

    def _count_down(self, sentinel_start_id: int | None, num_sentinels: int | None) -> None:
        check, last_id = Arguments(self), self.spec.vocab_size - 1
        if sentinel_start_id is None and not self._reserved_from(last_id):
            raise ValueError(
                f"SpanCorruptionCollator: the last id, {last_id}, is not a spare special token. "
                "Give `sentinel_start_id`, the id of <extra_id_0>."
            )
        start = last_id if sentinel_start_id is None else sentinel_start_id
        self.sentinel_start_id = check.integer("sentinel_start_id", start, 0, last_id)
        room = self._room_from(self.sentinel_start_id)
        if not room:
            raise ValueError(
                f"SpanCorruptionCollator: `sentinel_start_id` {start} is the pad, mask, BOS or "
                "EOS id. Give the id of <extra_id_0>."
            )
        if num_sentinels is None:
            num_sentinels = self._reserved_from(start) or min(_T5_SENTINELS, room)
        self.num_sentinels = check.integer("num_sentinels", num_sentinels, 1, room)
        self._sentinels = range(start, start - self.num_sentinels, -1)

    def _room_from(self, start: int) -> int:
        """How many ids there are from `start` down to one that has a role."""
        spec = self.spec
        roles = (spec.pad_token_id, spec.mask_token_id, spec.bos_token_id, spec.eos_token_id)
        return start - max((i for i in roles if i is not None and i <= start), default=-1)

    def _reserved_from(self, start: int) -> int:
        special = set(self.spec.special_token_ids)
        countdown = range(start, start - self._room_from(start), -1)
        return len(list(itertools.takewhile(special.__contains__, countdown)))

    def prepare(self, batch: Batch, draws: Draws) -> Outputs:
        for name, feature in batch.tokens.items():
            if feature.dtype == tf.string or name in ("document_ids", "loss_weights"):
                raise ValueError(
                    f"SpanCorruptionCollator moves tokens between input and labels, and can't "
                    f"take `{name}` along. Remove the feature."
                )
        return {}

    def transform(self, batch: Batch, draws: Draws) -> Outputs:
        ids, real, side = batch["input_ids"], batch.real, self._layout.padding_side
        width = rows.size(ids, 1)
        noise = spans.Noise(self.noise_density, self.mean_noise_span_length, self.num_sentinels)
        noisy = tf.zeros_like(real)
        if draws.seed is not None:
            eligible = selection.ordinary_tokens(batch, self.spec.special_token_ids)
            noisy = spans.pick(draws.keys(), eligible, noise)
        first = noisy & ~rows.previous(noisy, False)
        sentinels = tf.cast(
            vocabulary.nth(rows.count_so_far(first) - 1, self._sentinels), ids.dtype
        )

        marked = {**batch.tokens, "input_ids": tf.where(first, sentinels, ids)}
        if table.SOURCE in marked:
            marked[table.SOURCE] = labels.only(~first, marked[table.SOURCE], -1)
        source = spans.close_up(padding.between_ends(real) & (first | ~noisy), width, side)
        reader = self._padder().reader
        outputs = {
            name: rows.take(rows.as_ragged(feature), source, reader.fill(name, feature))
            for name, feature in marked.items()
        }
        if "position_ids" in outputs:
            positions = padding.positions(outputs["attention_mask"] > 0, self.position_ids_start)
            outputs["position_ids"] = tf.cast(positions, ids.dtype)

        targets, kept = spans.targets(ids, noisy, first, sentinels, self.spec.eos_token_id)
        target_width = padding.round_up(sum(noise.bounds(width)) + 1, self.pad_to_multiple_of)
        source = spans.close_up(kept, target_width, side)
        outputs["labels"] = rows.take(rows.as_ragged(targets), source, self.pad_value("labels"))
        return outputs
