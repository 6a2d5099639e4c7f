"""The base of collators that draw."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.layers.collator import Collator
from keras_collators.ops import draws


class RandomCollator(Collator):
    """Draws from the call's `seed`, or else from a series that the constructor's `seed` starts."""

    _draws = True

    def __init__(self, tokenizer: Any, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(tokenizer, **kwargs)
        self.seed = Arguments(self).optional("seed", seed, -(2**63), 2**63 - 1)
        self._seeds = draws.SeedSeries(self.seed)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, *extra: Any, **kwargs: Any) -> Any:
        seed = kwargs.get("seed")
        # Keras refuses a list such as `[step, 0]`, which mixes tensors and numbers.
        if isinstance(seed, list | tuple) and any(map(tf.is_tensor, seed)):
            kwargs["seed"] = tf.stack([tf.cast(part, tf.int64) for part in seed])
        return super().__call__(inputs, *extra, **kwargs)

    def _seed_for_call(self, training: bool | None, seed: Any) -> tf.Tensor | None:
        if training is not None and not training:
            return None
        if seed is None:
            return self._seeds.next()
        if not tf.is_tensor(seed):
            seed = tf.constant(np.asarray(seed))
        if not seed.dtype.is_integer or not seed.shape.is_compatible_with([2]):
            raise ValueError(
                f"{self._title}: the `seed` of a call is two integers, such as [run, step], not "
                f"{seed.dtype.name} of shape {seed.shape}."
            )
        return tf.cast(tf.ensure_shape(seed, [2]), tf.int64)
