"""Stand-ins that hand a decoder's layers each document's own mask and positions.

Each takes the real layer, the `Documents` and the arguments that the layer was about to get.
Rotary and ALiBi positions are relative, so a row's own would do in exact arithmetic. In float32
they are off by more than 1e-4 some thousand tokens into the row.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_collators.keys import DECODER_PADDING_MASK, TOKEN_IDS
from keras_collators.training.backend import Tensor
from keras_collators.training.packed.attention import branch_mask, document_attention_mask

Call = Callable[..., Tensor]


@dataclasses.dataclass
class Documents:
    """The documents of a batch.

    Attributes:
        ids: `[batch, width]`, 0 at padding.
        positions: `[batch, width]`, from 0 in each document.
        branches: `[batch, width]` or None. A token sees those of branch 0 and of its own.
        vision_mask, images: None for text alone. Otherwise `[batch, width]`, 1 on placeholders, and
            their embeddings `[batch, width, hidden]`.
        masks_given: How many attention layers have got the mask.
    """

    ids: Tensor
    positions: Tensor
    branches: Tensor | None = None
    vision_mask: Tensor | None = None
    images: Tensor | None = None
    masks_given: int = 0

    @functools.cached_property
    def mask(self) -> Tensor:
        """`[batch, query, key]`, true within a document. The layers add causality and windows."""
        return branch_mask(document_attention_mask(self.ids), self.branches)

    def within(self, window: int) -> Tensor:
        """`[batch, query, key]`, true where the key is fewer than `window` positions away."""
        return ops.abs(self.positions[:, :, None] - self.positions[:, None, :]) < window

    def give_mask(self) -> Tensor:
        self.masks_given += 1
        return self.mask


def _block(layer: Call, documents: Documents, *args: Tensor, **kwargs: Any) -> Tensor:
    return layer(*args, **kwargs, decoder_attention_mask=documents.give_mask())


def _mixtral_block(layer: Call, documents: Documents, *args: Tensor, **kwargs: Any) -> Tensor:
    """Its load-balancing loss leaves out what the padding mask does."""
    kwargs[DECODER_PADDING_MASK] = ops.cast(ops.not_equal(documents.ids, 0), "int32")
    return _block(layer, documents, *args, **kwargs)


def _gemma_attention(
    layer: Call, documents: Documents, hidden: Tensor, attention_mask: Tensor, **kwargs: Any
) -> Tensor:
    """Gemma's blocks take no mask, so theirs is narrowed on its way to the attention layer."""
    mask = ops.logical_and(ops.cast(attention_mask, "bool"), documents.give_mask())
    return layer(hidden, attention_mask=mask, **kwargs)


def _learned_positions(
    layer: keras.Layer, documents: Documents, tokens: Tensor, **_: Any
) -> Tensor:
    embeddings = layer(tokens, positions=documents.positions)
    # XLA would quietly reuse the last position's embedding.
    known = ops.expand_dims(documents.positions < layer.sequence_length, -1)
    return ops.where(known, embeddings, ops.full_like(embeddings, float("nan")))


def _rotary(layer: Call, documents: Documents, heads: Tensor, **_: Any) -> Tensor:
    return layer(heads, positions=documents.positions)


def _rotary_tables(layer: Call, documents: Documents, heads: Tensor, **_: Any) -> Tensor:
    """SmolLM3's layer gives the cosines and sines of each column."""
    return tuple(ops.take(table[0], documents.positions, axis=0) for table in layer(heads))


def _long_rope(layer: keras.Layer, documents: Documents, heads: Tensor, **_: Any) -> Tensor:
    """Phi-3 turns a sequence past its pretraining length more slowly: each document decides."""
    limit, half = layer.pretraining_sequence_length, heads.shape[-1] // 2
    unit = ops.cast(ops.arange(2 * half) < half, heads.dtype)

    def turned_units(length: Tensor, positions: Tensor) -> Tensor:
        """Turning (1, 0) gives (cosine, sine)."""
        table = layer(ops.broadcast_to(unit, (1, length, 1, 2 * half)))[0]
        return ops.take(table, positions, axis=0)

    short = turned_units(limit, ops.minimum(documents.positions, limit - 1))
    long = turned_units(limit + ops.shape(heads)[1], documents.positions)
    is_long = ops.sum(ops.cast(documents.mask, "int32"), axis=-1) > limit
    cosine, sine = ops.split(ops.where(is_long[..., None, None], long, short), 2, axis=-1)
    x, y = ops.split(heads, 2, axis=-1)
    return ops.concatenate([x * cosine - y * sine, y * cosine + x * sine], axis=-1)


def _bloom_alibi(layer: Call, documents: Documents, scores: Tensor) -> Tensor:
    # Of two keys, the first is one step before the query.
    slopes = layer(ops.zeros((1, scores.shape[1], 1, 2), scores.dtype))[..., :1]
    steps = documents.positions[:, None, :, None] - documents.positions[:, None, None, :]
    return scores + slopes * ops.cast(ops.maximum(steps, 0), slopes.dtype)


def _falcon_attention(layer: Call, documents: Documents, alibi: Tensor, **kwargs: Any) -> Tensor:
    """`alibi` is `[batch, heads, 1, key]`, and alike in all rows."""
    biases = ops.take(ops.transpose(alibi[0, :, 0]), documents.positions, axis=0)
    return layer(alibi=ops.transpose(biases, (0, 2, 1))[:, :, None], **kwargs)


def _text_only(
    layer: Call, documents: Documents, inputs: dict[str, Tensor], **kwargs: Any
) -> Tensor:
    return layer({TOKEN_IDS: inputs[TOKEN_IDS]}, **kwargs)


def _no_media(layer: keras.Layer, documents: Documents, *args: Tensor, **_: Any) -> Tensor:
    return ops.zeros((), layer.compute_dtype)


def _images(layer: keras.Layer, documents: Documents, *args: Tensor, **_: Any) -> Tensor:
    return _no_media(layer, documents) if documents.images is None else documents.images


def _interleaved(
    layer: Call, documents: Documents, image_embeddings: Tensor, text_embeddings: Tensor, **_: Any
) -> Tensor:
    """Gemma 4 has such a layer for sound too, which gets what `_no_media` gives."""
    if documents.vision_mask is None or not len(image_embeddings.shape):
        return text_embeddings
    images = ops.cast(image_embeddings, text_embeddings.dtype)
    return ops.where(documents.vision_mask[..., None] > 0, images, text_embeddings)


def _each(adapter: Call, names: str) -> dict[str, Call]:
    return dict.fromkeys(names.split(), adapter)


# By the name of the KerasHub class that each stands in for.
ADAPTERS: dict[str, Call] = {
    **_each(
        _block,
        "TransformerDecoder BloomDecoder FalconTransformerDecoder GPTNeoXDecoder Phi3Decoder "
        "GptOssTransformerDecoder LlamaTransformerDecoder MistralTransformerDecoder "
        "QwenTransformerDecoder Qwen3TransformerDecoder QwenMoeTransformerDecoder "
        "Qwen3MoeTransformerDecoder SmolLM3DecoderLayer",
    ),
    "MixtralTransformerDecoder": _mixtral_block,
    **_each(
        _gemma_attention,
        "CachedGemmaAttention CachedGemma3Attention Gemma3nTextAttention Gemma4TextAttention",
    ),
    "PositionEmbedding": _learned_positions,
    "RotaryEmbedding": _rotary,
    "SmolLM3RotaryEmbedding": _rotary_tables,
    "Phi3SuScaledRotaryEmbedding": _long_rope,
    "AlibiBias": _bloom_alibi,
    "FalconAttention": _falcon_attention,
    "Gemma3nMultimodalEmbeddingProcessor": _text_only,
    "Gemma4AudioEncoder": _no_media,
    **_each(_images, "Gemma3VisionEncoder Gemma4VisionEncoder"),
    **_each(_interleaved, "Gemma3InterleaveEmbeddings Gemma4InterleaveEmbeddings"),
}
