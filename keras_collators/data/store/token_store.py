"""A prepared folder, or a Megatron pair, as a source of batches."""

import functools
import operator
import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import tensorflow as tf

from keras_collators import keys
from keras_collators.arguments import Arguments
from keras_collators.data.provenance import Noted
from keras_collators.data.store import shuffling, summary
from keras_collators.data.store.contents import open_contents
from keras_collators.data.store.packed_rows import PackedRows
from keras_collators.data.store.run_steps import RunSteps, rows_of_steps
from keras_collators.data.store.views import StoreView


class TokenStore:
    """Examples that were tokenized once, on a disk. `print(store)` gives a report.

    `store[i]` is a dict of NumPy arrays, so a store is also a source for Grain or for a torch
    `DataLoader`.

    Args:
        path: A folder that `kc.data.prepare` wrote, or the prefix of a Megatron `.bin` and `.idx`.

    >>> import pyarrow as pa, tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> tokenizer = kc.Tokenizer.from_vocabulary("[PAD] [UNK] [CLS] [SEP] a b".split())
    >>> _ = kc.data.prepare(pa.table({"text": ["a b", "b"]}), tokenizer, folder=folder.name)
    >>> store = kc.data.TokenStore(folder.name)
    >>> len(store), store.num_tokens, store[1]["input_ids"].tolist()
    (2, 7, [2, 5, 3])
    >>> [batch["input_ids"].numpy().tolist() for batch in store.packed(8, 1, shuffle=False)]
    [[[2, 4, 5, 3, 2, 5, 3, 0]]]
    >>> folder.cleanup()
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        Arguments(self).instance("path", path, str | os.PathLike, "a folder or a prefix")
        self.view = StoreView(open_contents(os.fspath(path)))
        self.features = tuple(self.view.contents.features)

    @property
    def path(self) -> str:
        return self.view.contents.path

    @functools.cached_property
    def num_tokens(self) -> int:
        """The ids of all examples."""
        return sum(int(own.sum()) for own in self.view.each(self.view.contents.tokens))

    @functools.cached_property
    def num_targets(self) -> int:
        """The tokens that a causal model is trained on: of replies, or all but a text's first."""
        return sum(int(own.sum()) for own in self.view.each(self.view.contents.targets))

    def __len__(self) -> int:
        return self.view.in_order.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[operator.index(index)]
        example = int(self.view.in_order.on_host(np.array(index)))
        return {name: self.view.contents.features[name].item(example) for name in self.features}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        # Grain compares this when it restores a checkpoint, so it holds no path.
        return f"<TokenStore {self.fingerprint}: {len(self):,} examples>"

    def __str__(self) -> str:
        return summary.report(self.view, self.features, self.num_tokens, self.num_targets)

    def __getstate__(self) -> tuple:
        """Another process opens the files for itself."""
        return self.path, self.view.contents.identity, self.view.splits, self.features

    def __setstate__(self, state: tuple) -> None:
        path, identity, splits, self.features = state
        self.view = StoreView(open_contents(path), splits)
        if self.view.contents.identity != identity:
            raise ValueError(
                f"TokenStore: another store has replaced the one that was at '{path}'."
            )

    @property
    def fingerprint(self) -> str:
        """Equal for stores that hold the same examples, wherever they lie."""
        sides = (f"{'+' if own else '-'}{share}/{seed}" for share, seed, own in self.view.splits)
        return f"{self.view.contents.identity:08x}{''.join(sides)}"

    def split(self, share: float, *, seed: int = 0) -> tuple[Self, Self]:
        """The rest of the examples, and about this share of them, with no copy.

        An example's side follows from the content of its row. So equal rows never straddle the
        split, nor do the examples of one conversation, and new rows move no old one. Pairs and
        judged replies go by their prompt alone, so that no held-out prompt is trained on.
        """
        check = Arguments("split")
        share, seed = check.number("share", share), check.integer("seed", seed, -(2**63), 2**63 - 1)
        splits = [(*self.view.splits, (share, seed, side)) for side in (False, True)]
        rest, held = (self._with(StoreView(self.view.contents, s), self.features) for s in splits)
        if not (len(rest) and len(held)):
            raise ValueError(
                f"split: a share of {share} takes {len(held):,} of these {len(self):,} examples, "
                "which leaves one side empty. Each row falls on a side by chance, and with it "
                "equal rows and the other pairs of its prompt. Give a larger share, another "
                "`seed`, or more rows: a text file is one, unless prepare has "
                'documents="paragraph" or "line".'
            )
        return rest, held

    def without(self, *names: str) -> Self:
        """The same examples without some columns that were kept, such as `label`."""
        contents = self.view.contents
        fixed = {*contents.ids, keys.COMPLETION_MASK, *{keys.LOSS_WEIGHTS} & {*contents.aligned}}
        if contents.has_images:
            fixed |= {keys.IMAGES, keys.VISION_MASK, keys.PROMPT_VISION_MASK}
        spare = [name for name in self.features if name not in fixed]
        if unknown := [name for name in names if name not in spare]:
            raise ValueError(f"without: this store can do without {spare}, and not {unknown}.")
        names += (keys.HEADER_LENGTH,) * (keys.LABEL in names)
        return self._with(self.view, tuple(name for name in self.features if name not in names))

    def verify(self) -> None:
        """Reads every byte, and raises if one has changed. Opening reads up to 128 MiB of them."""
        self.view.contents.verify()

    def packed(
        self,
        max_length: int,
        global_batch_size: int,
        *,
        strategy: str = "best_fit",
        overlong: str = "split",
        max_images: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        repeat: bool | int = False,
        start_step: int = 0,
        num_shards: int = 1,
        shard_index: int = 0,
    ) -> tf.data.Dataset:
        """Packs the examples into batches with the features of `kc.data.pack`, in the graph.

        Args:
            max_length: The tokens in a row.
            global_batch_size: The rows of a step, over all shards. Empty rows fill an epoch's last.
            strategy, overlong: As in `PackingCollator`, over the whole store at once. "wrap" plans
                a store of chats in Python, at about 25 µs a row.
            max_images: The most images that best fit puts in a row, and the slots that each row
                has in `images`. By default best fit has no cap, and its fullest row sets the slots.
            shuffle: Draws each epoch's rows from the whole store, in a new order.
            seed: With the store and the other arguments, it decides every step.
            repeat: A number of epochs, or True for no end.
            start_step: The first step to give, counted over all epochs. It is reached at once.
            num_shards: Divides each step's rows into this many equal runs.
            shard_index: The run to give, from 0.

        Returns:
            A dataset of known length, of `[global_batch_size / num_shards, max_length]` features.
        """
        run = RunSteps("packed", shuffle, seed, repeat, start_step, num_shards, shard_index)
        shard = run.shard_of(global_batch_size)
        rows = PackedRows(self.view, self.features, max_length, strategy, overlong, max_images)

        def read(steps: tf.Tensor, epoch_keys: tf.Tensor | None) -> dict[str, tf.Tensor]:
            return rows.read(*rows_of_steps(steps, epoch_keys, global_batch_size, shard))

        per_epoch = -(-rows.plan.num_rows // global_batch_size)
        batches = run.dense_dataset([self.view.contents], per_epoch, read, len(shard) * rows.cells)
        sizes = {"max_length": max_length, "global_batch_size": global_batch_size}
        sizes |= {"max_images": max_images} if max_images else {}
        is_one_epoch = repeat is not True and (repeat or 1, start_step, num_shards) == (1, 0, 1)
        source = self if is_one_epoch else None
        return self._noted(batches, run, source, **sizes, strategy=strategy, overlong=overlong)

    def examples(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        repeat: bool | int = False,
        start_step: int = 0,
        num_shards: int = 1,
        shard_index: int = 0,
    ) -> tf.data.Dataset:
        """Ragged batches of the stored features, for `kc.data.collate`, in the graph.

        Each shard gets `batch_size` examples a step, and its share of an epoch's last, smaller
        step. The other arguments are those of `packed`.
        """
        run = RunSteps("examples", shuffle, seed, repeat, start_step, num_shards, shard_index)
        size = Arguments("examples").integer("batch_size", batch_size) * num_shards
        contents, count = self.view.contents, len(self)

        def read(step: tf.Tensor, key: tf.Tensor | None) -> dict[str, Any]:
            first = step * size
            taken = tf.minimum(count - first, size)
            ends = (first - (-taken * at // num_shards) for at in (shard_index, shard_index + 1))
            places = tf.range(*ends)
            if key is not None:
                places = shuffling.permuted(places, count, key)
            examples = self.view.in_order.in_graph(places)
            return {name: contents.features[name].take(examples) for name in self.features}

        batches = run.dataset([contents], -(-count // size), read)
        return self._noted(batches, run, None, global_batch_size=size)

    def _noted(
        self, batches: tf.data.Dataset, run: RunSteps, source: Self | None, **settings: Any
    ) -> tf.data.Dataset:
        order: dict[str, Any] = {"shuffle": run.shuffle, "seed": run.seed}
        return Noted(batches, run.owner, source, data=self.fingerprint, **order, **settings)

    def _with(self, view: StoreView, features: tuple[str, ...]) -> Self:
        store = object.__new__(type(self))
        store.view, store.features = view, features
        return store
