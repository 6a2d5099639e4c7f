"""Continues rows of ids with a KerasHub task's own loop, and leaves the user's task as it is."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_collators.keys import (
    DOCUMENT_IDS,
    PADDING_MASK,
    PIXEL_POSITION_IDS,
    TOKEN_IDS,
    VISION_MASK,
)
from keras_collators.training import hub_tasks
from keras_collators.training.backend import Tensor
from keras_collators.training.generation.prompt_images import PromptImages, pooling_each_image
from keras_collators.training.packed import families, rewiring, vision
from keras_collators.training.packed.adapters import Documents
from keras_collators.training.packed.causal_lm import PackedCausalLM
from keras_collators.training.scoring.lm_head import LMHead, vocabulary_size
from keras_collators.training.scoring.scorer import NextTokenScorer

# Each width is traced once, so calls with prompts of similar lengths should share one.
_WIDTH_STEP = 64
# Logits over a lower temperature may overflow, and its samples are the best tokens anyway.
_COLDEST = 1e-5


class Sampling(NamedTuple):
    """A temperature of 0 is greedy."""

    temperature: float
    top_k: int | None
    top_p: float | None


class Continuer:
    """A task of our own on the model's weights, since a task keeps its sampler and its graph."""

    def __init__(self, model: keras.Model, sampling: Sampling) -> None:
        self._kind, backbone, self._options = hub_tasks.parts_of("generate", model)
        self._backbone = backbone
        self._is_eager = getattr(model, "compiled", False) and model.run_eagerly
        self._tasks: dict[bool, keras.Model] = {}
        positions = getattr(backbone, "position_embedding", None)
        positions = getattr(getattr(backbone, "embeddings", None), "position_embedding", positions)
        self._limit = getattr(positions, "sequence_length", None)
        self._vocabulary = vocabulary_size(backbone)
        top_k = sampling.top_k and min(sampling.top_k, self._vocabulary or sampling.top_k)
        self._sampler = _sampler(sampling._replace(top_k=top_k))

    def reseed(self, seed: int) -> None:
        for state in self._sampler.variables:
            state.assign(np.array([seed % 2**31, 0], state.dtype))

    def __call__(
        self,
        prompts: Sequence[Sequence[int]],
        stops: Sequence[int],
        count: int,
        batch_size: int,
        images: PromptImages | None = None,
    ) -> list[list[int]]:
        """Up to `count` new ids for each prompt. A stop, if one came, is the last of them."""
        if images:
            prompts = images.ready(self._backbone, prompts)
            # Past a batch's shortest prompt, PaliGemma's loop would read the others one way only.
            batch_size = 1 if images.precede_text else batch_size
        for number, prompt in enumerate(prompts):
            self._check(number, prompt)
        # The loop starts at the end of a batch's shortest prompt, so like lengths go together.
        order = sorted(range(len(prompts)), key=lambda at: len(prompts[at]))
        found: dict[int, list[int]] = {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            shown = images.take(batch) if images else None
            rows = self._continued([prompts[at] for at in batch], tuple(stops), count, shown)
            found.update(zip(batch, rows, strict=True))
        # The best of logits that are all NaN is id 0.
        if not all(map(any, found.values())) and _has_diverged(self._backbone):
            raise ValueError(
                "generate: some of this model's weights are NaN or infinite, so its training has "
                "diverged. Train it again, with a lower learning rate."
            )
        return [found[at] for at in range(len(prompts))]

    def log_probs(
        self, prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]], batch_size: int
    ) -> list[list[float]]:
        """Of each reply's tokens, as a training step computes them."""
        found: list[list[float]] = []
        texts = list(zip(prompts, replies, strict=True))
        mask = DOCUMENT_IDS if families.is_supported(self._backbone) else PADDING_MASK
        for start in range(0, len(prompts), batch_size):
            pairs = texts[start : start + batch_size]
            begins, ends = np.array([[len(a), len(a) + len(b)] for a, b in pairs]).T[..., None]
            columns = np.arange(self._width(int(ends.max())))
            real = (columns < ends).astype("int32")
            ids = np.zeros_like(real)
            ids[real > 0] = [token for pair in pairs for part in pair for token in part]
            wanted = (columns >= begins - 1) & (columns < ends - 1)
            scores = self._scorer.predict_on_batch(({TOKEN_IDS: ids, mask: real}, wanted * real))
            found += [row[own].tolist() for row, own in zip(scores, wanted, strict=True)]
        return found

    @functools.cached_property
    def _scorer(self) -> NextTokenScorer:
        if families.is_supported(self._backbone):
            cap = self._options.get("final_logit_cap")
            return NextTokenScorer(PackedCausalLM(self._backbone, final_logit_cap=cap))
        return NextTokenScorer(self._task(with_cache=True))

    def _width(self, needed: int) -> int:
        width = needed + -needed % _WIDTH_STEP
        return min(width, self._limit or width)

    def _check(self, number: int, prompt: Sequence[int]) -> None:
        if not prompt:
            raise ValueError(f"generate: prompt {number} has no token to continue. Give it a text.")
        if self._limit and len(prompt) >= self._limit:
            raise ValueError(
                f"generate: prompt {number} has {len(prompt)} tokens, and this model has "
                f"{self._limit} positions for it and its reply. Shorten it."
            )
        if self._vocabulary and max(prompt) >= self._vocabulary:
            raise ValueError(
                f"generate: prompt {number} has the id {max(prompt)}, and this model has "
                f"{self._vocabulary} embeddings. Use the model's own tokenizer."
            )

    def _continued(
        self,
        prompts: Sequence[Sequence[int]],
        stops: tuple[int, ...],
        count: int,
        images: PromptImages | None,
    ) -> list[list[int]]:
        lengths = np.array(list(map(len, prompts)))
        width = self._width(int(lengths.max()) + count)
        given = np.arange(width) < lengths[:, None]
        # The loop ends when each row holds a new stop. No row may start with one in its padding.
        ids = np.full(given.shape, min(set(range(len(stops) + 1)) - set(stops)), "int32")
        ids[given] = np.concatenate(prompts)
        inputs = {TOKEN_IDS: ids, PADDING_MASK: given}
        inputs |= images.inputs(self._backbone, ids) if images else {}
        # With a cache, Gemma 4 reads an image one way only.
        is_two_way = getattr(self._backbone, "use_vision_bidirectional_attention", False)
        with_cache = not (is_two_way and VISION_MASK in inputs)
        task = self._task(with_cache and _cache_is_right(self._backbone, int(lengths.min()), width))
        run = task.make_generate_function()
        found = run(keras.tree.map_structure(ops.convert_to_tensor, inputs), stops or None)
        rows = ops.convert_to_numpy(found[TOKEN_IDS]).tolist()
        return [_up_to(stops, row[at : at + count]) for row, at in zip(rows, lengths, strict=True)]

    def _task(self, with_cache: bool) -> keras.Model:
        if with_cache not in self._tasks:
            task = self._kind(backbone=self._backbone, preprocessor=None, **self._options)
            task.compile(sampler=self._sampler, run_eagerly=self._is_eager)
            if not with_cache:
                task.generate_step = functools.partial(_without_cache, task)
            elif PIXEL_POSITION_IDS in vision.pixel_keys(self._backbone):
                step = type(task).generate_step
                task.generate_step = functools.partial(step, pooling_each_image(task))
            self._tasks[with_cache] = task
        return self._tasks[with_cache]


def _has_diverged(model: keras.Model) -> bool:
    return not all(ops.all(ops.isfinite(ops.cast(x, "float32"))) for x in model.weights)


def _cache_is_right(backbone: keras.Model, shortest: int, width: int) -> bool:
    """With a cache, some of KerasHub's decoders give other logits than they were trained with."""
    names = families.hub_classes(backbone)
    if "Phi3Backbone" in names and backbone.rope_scaling_type:
        # LongRoPE picks its factors by the padded width, and never turns the cached keys again.
        return not shortest <= backbone.pretraining_sequence_length < width
    if not {"QwenBackbone", "QwenMoeBackbone"}.isdisjoint(names):
        return not backbone.use_sliding_window_attention  # With a cache it can't be traced.
    if "Gemma3nBackbone" in names:
        return not LMHead(backbone, None).embedding.quantization_mode
    return "GPTNeoXBackbone" not in names  # It turns each new query as if it were the first.


def _without_cache(
    task: keras.Model, inputs: dict[str, Tensor], stop_token_ids: tuple[int, ...] | None = None
) -> dict[str, Tensor]:
    """As a task's `generate_step`, but reads the whole row again for each token."""
    head = LMHead(task.backbone, getattr(task, "final_logit_cap", None))
    ids, given = inputs[TOKEN_IDS], inputs[PADDING_MASK]
    columns = ops.cumsum(ops.ones_like(ids), axis=1) - 1
    mask, images = inputs.get(VISION_MASK), None
    if mask is not None:
        images = vision.embedded("generate", task.backbone, inputs, False, remat=False)

    def following(prompt: Tensor, cache: Tensor, index: Tensor) -> tuple[Tensor, None, Tensor]:
        documents = Documents(ops.cast(columns < index, "int32"), columns, None, mask, images)
        hidden = rewiring.hidden_states(task.backbone, prompt, documents, False, remat=False)
        return head.logits(ops.take(hidden, index - 1, axis=1)), None, cache

    first = ops.min(ops.sum(ops.cast(given, "int32"), axis=1))
    options = {"mask": given, "stop_token_ids": stop_token_ids, "model": task}
    return {TOKEN_IDS: task.sampler(following, ids, index=first, **options)}


def _up_to(stops: Sequence[int], ids: list[int]) -> list[int]:
    return ids[: next((at + 1 for at, token in enumerate(ids) if token in stops), None)]


def _sampler(sampling: Sampling) -> Any:
    from keras_hub import samplers

    class Nucleus(samplers.TopPSampler):
        def get_next_token(self, probabilities: Tensor) -> Tensor:
            """As in transformers, `top_p` is a share of what `top_k` has left."""
            if self.k is not None:
                probabilities /= ops.sum(ops.top_k(probabilities, self.k)[0], -1, keepdims=True)
            return super().get_next_token(probabilities)

    temperature, top_k, top_p = sampling
    if temperature < _COLDEST:
        return samplers.GreedySampler()
    if top_p is not None:
        return Nucleus(top_p, top_k, temperature=temperature)
    if top_k is not None:
        return samplers.TopKSampler(top_k, temperature=temperature)
    return samplers.RandomSampler(temperature=temperature)


_CONTINUERS: weakref.WeakKeyDictionary[keras.Model, tuple[object, Continuer]]
_CONTINUERS = weakref.WeakKeyDictionary()


def continuer_for(model: keras.Model, sampling: Sampling) -> Continuer:
    """The one of the last call, with its graph, unless LoRA or the like has changed the model."""
    _, backbone, options = hub_tasks.parts_of("generate", model)
    key = sampling, options, list(map(id, backbone.variables))
    known, continuer = _CONTINUERS.get(model, (None, None))
    if continuer is None or known != key:
        continuer = Continuer(model, sampling)
        if model is not backbone:  # It holds its backbone, which could then never be freed.
            _CONTINUERS[model] = key, continuer
    return continuer
