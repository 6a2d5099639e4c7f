"""A KerasHub decoder's last layer: on all hidden states at once, or on a chunk at a time."""

import keras
import tensorflow as tf
from keras import ops

from keras_collators.ops import compilation
from keras_collators.ops.checks import require
from keras_collators.training.backend import Tensor
from keras_collators.training.packed.likeness import twin
from keras_collators.training.recomputation import (
    Recomputed,
    Size,
    Slices,
    Tensors,
    share_of,
    values_of,
)
from keras_collators.training.scoring.token_scores import best_tokens, token_log_probs

# 128 MB in float32. The backward pass of a chunk holds about three tensors of this size.
LOGITS_IN_A_CHUNK = 2**25


class LMHead:
    """Calls the backbone's own layer, so tying, LoRA, quantization and caps need no code here.

    Args:
        backbone: Its token embedding, in reverse, gives the logits.
        cap: Squashes them into this range by tanh, as Gemma 4's task does.
    """

    def __init__(self, backbone: keras.Model, cap: float | None) -> None:
        self._cap, self._text_model = cap, getattr(backbone, "language_model", None)
        text_model = self._text_model
        self.embedding = (
            text_model.embed_tokens.embedding if text_model else backbone.token_embedding
        )

    def logits(self, hidden: Tensor) -> Tensor:
        if self._text_model is None:
            logits = _differentiable(self.embedding)(hidden, reverse=True)
        elif not self.embedding.quantization_mode:
            logits = self._text_model.token_embedding(hidden, reverse=True)
        else:
            # Gemma 3n's own head multiplies by the stored integers. A look-up restores their scale.
            table = self.embedding(ops.arange(self.embedding.input_dim))
            logits = ops.matmul(hidden, ops.transpose(table))
            logits = _capped(logits, self._text_model.final_logit_soft_cap)
        return _capped(logits, self._cap)

    def scores(self, hidden: Tensor, tokens: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The `log_probs` and `best` of `TokenScores`, from hidden states `[rows, width, size]`."""
        rows, width, size = ops.shape(hidden)
        _check_shape(tokens, (rows, width))
        # Each chunk also pays for a gradient the size of the embedding, so it can't be too small.
        limit = max(LOGITS_IN_A_CHUNK // self.embedding.input_dim, size // 2, 1)
        if keras.distribution.distribution() is not None:
            # The rows lie on several devices, and each has its share of a chunk of columns.
            columns = ops.swapaxes(hidden, 0, 1), ops.transpose(tokens)
            found = [ops.transpose(x) for x in self._in_chunks(*columns, share_of(limit, rows))]
        else:
            flat = ops.reshape(hidden, (-1, size)), ops.reshape(tokens, (-1,))
            found_flat = self._where_wanted(*flat, ops.reshape(wanted, (-1,)), limit)
            found = [ops.reshape(x, (rows, width)) for x in found_flat]
        log_probs, best = (ops.where(wanted, x, ops.zeros_like(x)) for x in found)
        return log_probs, best

    def _where_wanted(self, hidden: Tensor, tokens: Tensor, wanted: Tensor, limit: int) -> Tensors:
        if not _shapes_may_follow_values():
            return self._in_chunks(hidden, tokens, limit)
        # The first position always counts, so that no op gets an empty batch.
        chosen = ops.logical_or(wanted, ops.arange(ops.shape(wanted)[0]) == 0)
        places = ops.nonzero(chosen)[0]
        found = self._in_chunks(_dense_take(hidden, places), _dense_take(tokens, places), limit)
        latest = ops.cumsum(ops.cast(chosen, "int32")) - 1
        return [_dense_take(x, latest) for x in found]

    def _in_chunks(self, hidden: Tensor, tokens: Tensor, limit: Size) -> Tensors:
        chunks, variables = Slices(ops.shape(hidden)[0], limit), self.embedding.variables
        if chunks.is_whole:
            return self._of_chunk(hidden, tokens)

        def of_chunk(weights: Tensors, inputs: Tensors) -> Tensors:
            with keras.StatelessScope(list(zip(variables, weights, strict=True))):
                return self._of_chunk(*inputs)

        recomputed = Recomputed(of_chunk, [variable.trainable for variable in variables])
        found = recomputed(values_of(variables), [chunks.split(hidden), chunks.split(tokens)])
        return [chunks.join(x) for x in found]

    def _of_chunk(self, hidden: Tensor, tokens: Tensor) -> Tensors:
        logits = self.logits(hidden)
        return [token_log_probs(tokens, logits), best_tokens(logits)]


def vocabulary_size(backbone: keras.Model) -> int | None:
    return getattr(backbone, "vocabulary_size", getattr(backbone, "text_vocab_size", None))


def _differentiable(embedding: keras.Layer) -> keras.Layer:
    """A quantized head rounds its input, which stops the gradient. Its twin passes that on."""
    quantizer = getattr(embedding, "inputs_quantizer", None)
    if not quantizer:
        return embedding

    def rounded(hidden: Tensor) -> tuple[Tensor, Tensor]:
        integers, scale = quantizer(ops.stop_gradient(hidden))
        value = ops.cast(ops.cast(integers, scale.dtype) / scale, hidden.dtype)
        return hidden + ops.stop_gradient(value - hidden), ops.ones((1,), hidden.dtype)

    return twin(embedding, inputs_quantizer=rounded)


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return ops.tanh(logits / cap) * cap if cap else logits


def _shapes_may_follow_values() -> bool:
    backend = keras.backend.backend()
    return backend == "torch" or (backend == "tensorflow" and not compilation.in_xla())


def _dense_take(values: Tensor, places: Tensor) -> Tensor:
    """The gradient of TensorFlow's plain gather is sparse, and the next op warns of that."""
    if keras.backend.backend() == "tensorflow":
        return tf.gather_nd(values, places[:, None])
    return values[places]


def _check_shape(tokens: Tensor, shape: tuple[Tensor, Tensor]) -> None:
    """Flattened, targets of another shape would be scored at the wrong positions."""
    got = ops.shape(tokens)
    require(
        len(got) == 2 and (got[0] == shape[0]) & (got[1] == shape[1]),
        "The model got targets that are not one for each of its {} rows of {} tokens. Map "
        "kc.FitFormat.for_model(model) over the batches.",
        *shape,
    )
