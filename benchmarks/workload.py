"""Real token ids, cut into batches, in the form that each contender takes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import transformers

import keras_collators as kc
from benchmarks.harness import Options, Run, drain, flow

# Padded cells in one pass: of distinct batches, and of those repeated for a fast contender.
_DISTINCT_CELLS = 2**20
_REPEATED_CELLS = 2**25
_FEWEST_BATCHES, _MOST_BATCHES = 12, 2000

Example = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Shape:
    batch_size: int = 64
    width: int = 512
    padding: str = "max_length"

    def __str__(self) -> str:
        return f"{self.batch_size} x {self.width}, {'fixed' if self.is_fixed else 'longest'}"

    @property
    def is_fixed(self) -> bool:
        return self.padding == "max_length"

    @property
    def options(self) -> dict[str, Any]:
        """The length arguments, which we and Hugging Face spell alike."""
        return {"padding": "max_length", "max_length": self.width} if self.is_fixed else {}


def shapes(options: Options, headline: Shape) -> Iterator[Shape]:
    yield headline
    if options.grid:
        grid = itertools.product((8, 64, 512), (128, 512, 4096), ("max_length", "longest"))
        yield from (shape for shape in itertools.starmap(Shape, grid) if shape != headline)


@functools.cache
def hugging_face_tokenizer(name: str) -> Any:
    transformers.logging.set_verbosity_error()
    return transformers.AutoTokenizer.from_pretrained(name)


@functools.cache
def token_rows(options: Options, width: int) -> list[list[int]]:
    """A line a row, cut to `width`. Past 512, lines are joined so that rows grow with the width."""
    lines, join = options.lines(), max(width // 512, 1)
    texts = [" ".join(lines[start : start + join]) for start in range(0, len(lines), join)]
    tokenizer = hugging_face_tokenizer(options.tokenizer)
    return tokenizer(texts, truncation=True, max_length=width)["input_ids"]


class Workload:
    """Batches of examples that `make` builds from a row and the row after it."""

    def __init__(
        self,
        options: Options,
        shape: Shape,
        make: Callable[[list[int], list[int]], Example],
        cost: int = 1,
    ) -> None:
        cells = shape.batch_size * shape.width * cost
        rows = itertools.pairwise(itertools.cycle(token_rows(options, shape.width)))
        count = min(max(_DISTINCT_CELLS // cells, 2), _MOST_BATCHES // 10)
        self.batches = [
            list(itertools.starmap(make, itertools.islice(rows, shape.batch_size)))
            for _ in range(count)
        ]
        self._repeats = -(
            -min(max(_REPEATED_CELLS // cells, _FEWEST_BATCHES), _MOST_BATCHES) // count
        )

    @functools.cached_property
    def dataset(self) -> tf.data.Dataset:
        """The batches as ragged tensors, cached in memory."""
        examples = [example for batch in self.batches for example in batch]
        columns = {name: _ragged([example[name] for example in examples]) for name in examples[0]}
        dataset = tf.data.Dataset.from_tensor_slices(columns).batch(len(self.batches[0])).cache()
        drain(dataset)()
        return dataset

    def collated(self, layer: Any) -> Run:
        return flow(kc.data.collate(self.dataset.repeat(self._repeats), layer, seed=0))

    def mapped(self, function: Callable[..., Any], slow: bool = False) -> Run:
        """A parallel map with prefetch, as the guides to tf.data advise."""
        dataset = self.dataset.repeat(
            -(-_FEWEST_BATCHES // len(self.batches)) if slow else self._repeats
        )
        parallel = dataset.map(function, num_parallel_calls=tf.data.AUTOTUNE)
        return flow(parallel.prefetch(tf.data.AUTOTUNE))

    def looped(
        self, collator: Callable[..., Any], change: Callable[[Example], Example] = dict
    ) -> Run:
        """A Python collator on lists, after a `change` that isn't timed."""
        batches = [[change(example) for example in batch] for batch in self.batches]

        def run() -> int:
            for batch in batches:
                collator(batch)
            return len(batches)

        return run


def _ragged(rows: list[Any]) -> tf.RaggedTensor | tf.Tensor:
    if isinstance(rows[0], int):
        return tf.constant(rows)
    values = list(itertools.chain.from_iterable(rows))
    inner = _ragged(values) if isinstance(values[0], list) else tf.constant(values)
    return tf.RaggedTensor.from_row_lengths(inner, [len(row) for row in rows])
