"""Several stores in given shares of tokens."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_collators import keys
from keras_collators.arguments import Arguments
from keras_collators.data.provenance import Noted
from keras_collators.data.store import shuffling
from keras_collators.data.store.interleaving import Interleaving
from keras_collators.data.store.packed_rows import PackedRows
from keras_collators.data.store.run_steps import MAX_STEPS, RunSteps, rows_of_steps
from keras_collators.data.store.token_store import TokenStore

Weights = Sequence[float] | Mapping[int, Sequence[float]]


def blend(stores: Sequence[TokenStore], weights: Weights) -> "Blend":
    """Mixes the packed rows of several stores, so that each has its share of the tokens.

    Args:
        stores: Stores of one vocabulary. Plain text and chats may be mixed.
        weights: A number for each store, or a schedule: a dict from a step to the numbers that hold
            from that step on, which starts at step 0.

    >>> import pyarrow as pa, tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> tokenizer = kc.Tokenizer.from_vocabulary("[PAD] [UNK] [CLS] [SEP] a b".split())
    >>> a, b = (
    ...     kc.data.prepare(pa.table({"text": [t] * 6}), tokenizer, folder=f"{folder.name}/{t}")
    ...     for t in "ab"
    ... )
    >>> mixed = kc.data.blend([a, b], [3, 1])
    >>> len(mixed.packed(3, 4)), mixed.epochs(3, 4)
    (6, [3.0, 1.0])
    >>> folder.cleanup()

    A Megatron pair names no tokenizer, so only a sample of its ids is checked against the others'
    vocabulary.
    """
    return Blend(stores, weights)


class Blend:
    """What `kc.data.blend` returns."""

    def __init__(self, stores: Sequence[TokenStore], weights: Weights) -> None:
        check = Arguments("blend")
        self.stores = [
            check.instance("stores", store, TokenStore, "a list of TokenStores")
            for store in check.instance("stores", stores, list | tuple, "a list of TokenStores")
        ]
        schedule = weights if isinstance(weights, Mapping) else {0: weights}
        self.weights = {
            check.integer("weights", step, 0, MAX_STEPS): self._shares(schedule[step])
            for step in schedule
        }
        self.weights = dict(sorted(self.weights.items()))
        if 0 not in self.weights:
            raise ValueError("blend: the schedule must say what holds from step 0, as {0: [...]}.")
        known = [(s.path, s.view.contents.facts.get("tokenizer")) for s in self.stores]
        by_vocabulary = {facts["vocabulary"]: path for path, facts in known if facts}
        if len(by_vocabulary) > 1:
            raise ValueError(
                f"blend: the stores {list(by_vocabulary.values())} have different vocabularies, so "
                "an id would mean two things. Prepare them with one tokenizer."
            )
        size = next((facts["vocab_size"] for _, facts in known if facts), np.inf)
        for store, (path, facts) in zip(self.stores, known, strict=True):
            if not facts and (largest := _largest_sampled_id(store)) >= size:
                raise ValueError(
                    f"blend: '{path}' has the id {largest}, and the prepared stores' vocabulary "
                    f"has {size} pieces. Prepare them with the tokenizer that made that pair."
                )

    def packed(
        self,
        max_length: int,
        global_batch_size: int,
        *,
        steps: int | None = None,
        strategy: str = "best_fit",
        overlong: str = "split",
        max_images: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        repeat: bool = False,
        start_step: int = 0,
        num_shards: int = 1,
        shard_index: int = 0,
    ) -> tf.data.Dataset:
        """As `TokenStore.packed`. A store that has been read through starts its next epoch.

        Args:
            steps: The length of the run. By default it ends once each store that has a share at the
                schedule's end has been read whole.
            repeat: True for no end.
        """
        if Arguments("packed").flag("repeat", repeat) and steps is not None:
            raise ValueError("packed: `steps` ends a blend, and repeat=True says that none does.")
        run = RunSteps("packed", shuffle, seed, repeat, start_step, num_shards, shard_index)
        shard = run.shard_of(global_batch_size)
        sources, order = self._plan(max_length, global_batch_size, strategy, overlong, max_images)
        length = MAX_STEPS if repeat else self._length(sources, order, global_batch_size, steps)

        slots = max(source.slots for source in sources)

        def read(numbers: tf.Tensor, run_keys: tf.Tensor | None) -> dict[str, tf.Tensor]:
            rows, row_keys = rows_of_steps(numbers, run_keys, global_batch_size, shard)
            store, turn = order.in_graph(rows)
            wheres, batches = [], []
            for number, source in enumerate(sources):
                where = tf.where(tf.equal(store, number))[:, 0]
                own, count = tf.gather(turn, where), source.plan.num_rows
                epochs = own // count * len(sources) + number + 1
                own_keys = (
                    shuffling.subkeys(tf.gather(row_keys, where), epochs) if shuffle else None
                )
                batches.append(_with_slots(source.read(own % count, own_keys), slots))
                wheres.append(tf.cast(where, tf.int32))
            return {
                name: tf.reshape(tf.dynamic_stitch(wheres, own), [rows.shape[0], own[0].shape[1]])
                for name, own in _common_features(batches).items()
            }

        cap: dict[str, Any] = {"max_images": max_images} if max_images else {}
        contents = [store.view.contents for store in self.stores]
        return Noted(
            run.dense_dataset(contents, length, read, len(shard) * max(s.cells for s in sources)),
            "blend",
            data=[store.fingerprint for store in self.stores],
            weights=self.weights,
            max_length=max_length,
            global_batch_size=global_batch_size,
            strategy=strategy,
            overlong=overlong,
            shuffle=shuffle,
            seed=seed,
            **cap,
        )

    def epochs(
        self,
        max_length: int,
        global_batch_size: int,
        *,
        steps: int | None = None,
        strategy: str = "best_fit",
        overlong: str = "split",
        max_images: int | None = None,
    ) -> list[float]:
        """How many times `packed` reads each store, with these arguments."""
        Arguments("epochs").integer("global_batch_size", global_batch_size)
        sources, order = self._plan(max_length, global_batch_size, strategy, overlong, max_images)
        turns = order.turns(
            self._length(sources, order, global_batch_size, steps) * global_batch_size
        )
        return [own / source.plan.num_rows for own, source in zip(turns, sources, strict=True)]

    def _shares(self, weights: Any) -> list[float]:
        check = Arguments("blend")
        check.instance("weights", weights, list | tuple | np.ndarray, "a list of numbers")
        numbers = [check.number("weights", weight, 0, 1e300) for weight in weights]
        if len(numbers) != len(self.stores) or not sum(numbers):
            raise ValueError(
                f"blend needs a weight for each of its {len(self.stores)} stores, not all of them "
                f"0, and got {numbers}."
            )
        return [number / sum(numbers) for number in numbers]

    def _plan(
        self, max_length: int, rows: int, strategy: str, overlong: str, max_images: int | None
    ) -> tuple[list[PackedRows], Interleaving]:
        sources = [
            PackedRows(s.view, s.features, max_length, strategy, overlong, max_images)
            for s in self.stores
        ]
        # A store whose rows are less full needs more of them for its share of the tokens.
        rows_a_token = np.array([s.plan.num_rows / s.plan.num_tokens for s in sources])
        phases = {step * rows: rows_a_token * shares for step, shares in self.weights.items()}
        return sources, Interleaving(phases)

    def _length(
        self, sources: list[PackedRows], order: Interleaving, rows: int, steps: int | None
    ) -> int:
        if steps is not None:
            return Arguments("blend").integer("steps", steps, 1, MAX_STEPS)
        last = max(self.weights)
        due = [s.plan.num_rows * (w > 0) for s, w in zip(sources, self.weights[last], strict=True)]

        def is_whole(steps: int) -> bool:
            return all(map(int.__ge__, order.turns(steps * rows), due))

        return bisect.bisect_left(range(MAX_STEPS), True, last + 1, key=is_whole)


def _largest_sampled_id(store: TokenStore) -> int:
    """A Megatron pair doesn't name its tokenizer. A document's last id is often the largest."""
    examples = (store[at][keys.INPUT_IDS] for at in range(0, len(store), len(store) // 256 + 1))
    return max((int(ids.max(initial=0)) for ids in examples), default=0)


def _with_slots(batch: dict[str, tf.Tensor], slots: int) -> dict[str, tf.Tensor]:
    """Gives each row as many slots for images as the other stores' rows have."""
    if not slots:
        return batch
    images = batch.get(keys.IMAGES, tf.zeros_like(batch[keys.INPUT_IDS], tf.string)[:, :0])
    return batch | {
        keys.IMAGES: tf.pad(images, [[0, 0], [0, slots - images.shape[1]]], constant_values="")
    }


def _common_features(batches: list[dict[str, tf.Tensor]]) -> dict[str, list[tf.Tensor]]:
    """Each feature of every store. Plain text has a mask and weights of 1, and 0 for the rest."""
    found = {}
    for name, dtype in {n: v.dtype for batch in batches for n, v in batch.items()}.items():
        is_weight = name == keys.LOSS_WEIGHTS
        found[name] = [
            tf.cast(batch.get(name, _stand_in(batch, name)), tf.float32 if is_weight else dtype)
            for batch in batches
        ]
    return found


def _stand_in(batch: dict[str, tf.Tensor], name: str) -> tf.Tensor:
    if name in (keys.COMPLETION_MASK, keys.LOSS_WEIGHTS, *batch):
        return batch.get(keys.COMPLETION_MASK, batch[keys.ATTENTION_MASK])
    if name in (keys.TOKEN_TYPE_IDS, keys.SPECIAL_TOKENS_MASK, keys.VISION_MASK):
        return tf.zeros_like(batch[keys.ATTENTION_MASK])
    raise ValueError(f"blend: only some stores have {name!r}. Blend store.without({name!r}).")
