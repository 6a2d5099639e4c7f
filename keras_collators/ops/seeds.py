"""Where a seed comes from when a call brings none."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

# A call's seed: two integers.
Seed: TypeAlias = Sequence[int | tf.Tensor] | np.ndarray | tf.Tensor

_PHILOX = 1
_watcher: contextvars.ContextVar[list[str]] = contextvars.ContextVar("unseeded_calls")


class SeedSeries(tf.Module):
    """A new seed for each call, also when calls run at the same moment or on replicas."""

    def __init__(self, owner: str, seed: int | None) -> None:
        super().__init__()
        self._owner, self._started = owner, True
        with tf.init_scope():
            if seed is None:
                try:
                    seed = tf.random.uniform([], maxval=tf.int64.max, dtype=tf.int64)
                except RuntimeError:  # Determinism is on. Calls may yet bring their own seeds.
                    seed, self._started = 0, False
            self.state = tf.Variable(tf.stack([0, 0, tf.cast(seed, tf.int64)]), trainable=False)

    def for_call(self, training: bool | None, seed: Seed | None) -> tf.Tensor | None:
        """The call's own seed, or else the next of the series. None in inference."""
        if training is not None and not training:
            return None
        if seed is None:
            return self.next()
        pair: tf.Tensor = seed if tf.is_tensor(seed) else tf.constant(np.asarray(seed))
        if not pair.dtype.is_integer or not pair.shape.is_compatible_with([2]):
            raise ValueError(
                f"{self._owner}: the `seed` of a call is two integers, such as [run, "
                f"step], not {pair.dtype.name} of shape {pair.shape}."
            )
        return tf.cast(tf.ensure_shape(pair, [2]), tf.int64)

    def next(self) -> tf.Tensor:
        if not self._started:
            raise needs_seed(self._owner)
        _watcher.get([]).append(self._owner)
        self.state.read_value()  # How `model.export()` learns that the variable is in use.
        # This op reads and advances under one lock. `assign_add` then a read would race.
        state = tf.raw_ops.RngReadAndSkip(
            resource=self.state.handle, alg=_PHILOX, delta=tf.constant(1, tf.uint64)
        )
        context = tf.distribute.get_replica_context()
        replica = 0 if context is None else context.replica_id_in_sync_group
        return tf.stack([state[2], state[0] + tf.cast(replica, tf.int64) * 2**48])


def with_one_tensor(options: dict[str, Any]) -> dict[str, Any]:
    """A call's options. Keras refuses a seed such as `[step, 0]`, of tensors and numbers."""
    seed = options.get("seed")
    if isinstance(seed, list | tuple) and any(map(tf.is_tensor, seed)):
        return {**options, "seed": tf.stack([tf.cast(part, tf.int64) for part in seed])}
    return options


def needs_seed(owner: str) -> ValueError:
    return ValueError(
        f"{owner} draws at random, and enable_op_determinism() is on, so it needs a `seed`. "
        "Give it one, such as seed=0, or call keras.utils.set_random_seed first."
    )


@contextlib.contextmanager
def unseeded_calls() -> Iterator[list[str]]:
    """Lists the layers that draw from a series of their own while the body runs."""
    owners: list[str] = []
    token = _watcher.set(owners)
    try:
        yield owners
    finally:
        _watcher.reset(token)
