"""The base of collators that draw."""

from collections.abc import Callable
from typing import Any, Unpack

import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.batch import Batch
from keras_collators.keys import INPUT_IDS
from keras_collators.layers.collation import Hook, Outputs
from keras_collators.layers.collator import Collator
from keras_collators.layers.options import CollatorOptions
from keras_collators.ops import seeds
from keras_collators.ops.draws import Draws
from keras_collators.ops.seeds import Seed


class RandomCollator(Collator):
    """A `Collator` whose hooks also get `draws`, a `kc.ops.Draws`.

    They follow from the call's `seed`, or else from a series that the constructor's `seed` starts.
    With `training=False` no chance comes true.

    >>> class TokenDropout(kc.RandomCollator):
    ...     moves_tokens = True
    ...
    ...     def prepare(self, batch, draws):
    ...         return kc.ops.keep_tokens(batch.tokens, ~draws.chance(0.1))
    >>> layer = TokenDropout(kc.TokenizerSpec(20, 0))
    >>> layer([[5, 6, 7]], training=False)["input_ids"].numpy().tolist()
    [[5, 6, 7]]

    A draw is an integer hash of the seed, the row's number, the row's tokens and the position. The
    tokens count because all workers of the tf.data service get the same seeds. Under
    `enable_op_determinism()` a draw needs a `seed`, or `keras.utils.set_random_seed`.

    `layer(batch, seed=[a, b])` gives the same bits eagerly, in a graph, under XLA and in a
    SavedModel. The constructor's `seed` repeats the series of calls with no seed, but a parallel
    map may deal it out in another order, and a loaded .keras file starts it again.
    """

    uses_seed = True

    def __init__(
        self, tokenizer: Any, *, seed: int | None = None, **kwargs: Unpack[CollatorOptions]
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        self.seed = Arguments(self).seed(seed)
        self._seeds = seeds.SeedSeries(type(self).__name__, self.seed)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, *extra: Any, **kwargs: Any) -> Any:
        return super().__call__(inputs, *extra, **seeds.with_one_tensor(kwargs))

    def _bound(self, hook: Callable[..., Outputs], padded: bool) -> Hook:
        def run(batch: Batch, seed: tf.Tensor | None) -> Outputs:
            real = batch.real if padded else None
            return hook(batch, Draws(seed, batch.get(INPUT_IDS), real, salt=int(padded)))

        return run

    def _seed_for_call(self, training: bool | None, seed: Seed | None) -> tf.Tensor | None:
        return self._seeds.for_call(training, seed)
