"""Runs a pipeline, the truncation and the template on texts of any rank."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_collators.features.conversion import Feature
from keras_collators.keys import OVERFLOW_TO_SAMPLE_MAPPING as SAMPLES
from keras_collators.keys import WINDOW_SPAN
from keras_collators.ops import rows as row_ops
from keras_collators.ops.pairing import Stretch
from keras_collators.tokenizers import text_inputs
from keras_collators.tokenizers.pipeline import Pipeline
from keras_collators.tokenizers.processors import template
from keras_collators.tokenizers.processors.truncation import CutReport, Truncation
from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.trace_cache import TraceCache

# Tracing and optimising the graph takes as long as about ten small calls that run op by op.
_UNTRACED_CALLS = 4


class Request(NamedTuple):
    """How rows are laid out and cut, and which of their features are wanted."""

    parts: tuple[template.Part, ...]
    truncation: Truncation | None
    names: tuple[str, ...]
    context: int | None = None  # The text whose `window_span` is wanted.


class TextEncoder:
    def __init__(self, pipeline: Pipeline, takes_words: bool) -> None:
        self._pipeline, self._takes_words = pipeline, takes_words
        self._traces = TraceCache(_UNTRACED_CALLS)

    def encode(
        self, texts: Sequence[Feature], is_split_into_words: bool, request: Request
    ) -> dict[str, Feature]:
        """The features of a text or a pair, with a batch axis or without."""
        ranks = [text.shape.rank for text in texts]
        if len(set(ranks)) > 1:
            raise ValueError(
                f"Tokenizer: `text` and `text_pair` have the ranks {ranks}. Give both in one form."
            )
        batches = [text_inputs.to_batch(text, is_split_into_words) for text in texts]
        if len(batches[0]) == 2 and not self._takes_words:
            raise ValueError(
                "Tokenizer got pre-split words, and this one would run them together, for it puts "
                "no space before a word. Load it with add_prefix_space=True or, if the words hold "
                "their spaces or need none, with words_have_spaces=True."
            )
        with tf.control_dependencies(text_inputs.check(batches)), explain_missing_kernels():
            key = (len(batches[0]), request)
            found, report = self._traces.run(key, lambda *b: self._features(b, request), batches)
        if request.truncation and (required := request.truncation.check(report, len(texts) == 2)):
            with tf.control_dependencies(required):
                found = {name: tf.identity(rows) for name, rows in found.items()}
        names = [*request.names, *(name for name in (SAMPLES, WINDOW_SPAN) if name in found)]
        if ranks[0] == len(batches[0]) or SAMPLES in found:
            return {name: found[name] for name in names}
        return {
            name: found[name][0] if name == WINDOW_SPAN else found[name].values for name in names
        }

    def encode_columns(self, texts: Mapping[str, Feature], request: Request) -> dict[str, Feature]:
        """Each column's features under its name. Rows of a column are texts, not words."""
        found = {}
        for column, text in texts.items():
            is_nested = text.shape.rank == 2
            if is_nested and not isinstance(text, tf.RaggedTensor):
                text = tf.RaggedTensor.from_tensor(text)
            features = self.encode([text.values if is_nested else text], False, request)
            for name, rows in features.items():
                if is_nested:
                    splits = tf.cast(text.row_splits, tf.int64)
                    rows = tf.RaggedTensor.from_row_splits(rows, splits, validate=False)
                found[f"{column}_{name}"] = rows
        return found

    def _features(
        self, batches: Sequence[tuple[tf.Tensor, ...]], request: Request
    ) -> tuple[dict[str, Feature], CutReport | None]:
        encode: Callable[..., template.Tokens] = (
            self._pipeline.encode if len(batches[0]) == 1 else self._pipeline.encode_words
        )
        texts = [encode(*batch) for batch in batches]
        windows, report = {}, None
        if request.truncation is None:
            kept = [Stretch(text.splits[:-1], indexing.lengths_of(text.splits)) for text in texts]
        else:
            kept, samples, report = request.truncation.cut([text.splits for text in texts])
            windows = {} if request.truncation.stride is None else {SAMPLES: samples}
            if request.context is not None:
                windows[WINDOW_SPAN] = _span(texts[request.context], kept[request.context], samples)
        found = template.assemble(request.parts, texts, kept)
        return {name: found[name] for name in request.names} | windows, report


def _span(text: template.Tokens, kept: Stretch, samples: tf.Tensor) -> tf.Tensor:
    """The characters between the tokens left out. A cut may fall among one character's tokens."""
    first, stop = kept.start, kept.start + kept.length
    start = row_ops.gather(
        text.offsets[:, 1], first - 1, first > tf.gather(text.splits, samples), 0
    )
    end = row_ops.gather(
        text.offsets[:, 0], stop, stop < tf.gather(text.splits, samples + 1), tf.int32.max
    )
    return tf.stack([start, end], axis=1)


def repeat(features: dict[str, Feature], samples: tf.Tensor, is_batch: bool) -> dict[str, Feature]:
    """The features of each window's example."""

    def gather(values: Feature) -> Feature:
        if not is_batch:
            return tf.gather(tf.expand_dims(values, 0), samples)
        return values if values.shape.rank == 0 else tf.gather(values, samples)

    return tf.nest.map_structure(gather, features)


@contextlib.contextmanager
def explain_missing_kernels() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "tensorflow_text":
            raise
        raise ModuleNotFoundError(
            "This Tokenizer needs the tensorflow-text package, which is not installed. Install "
            "it. It has no build for Windows: there, use WSL, or tokenize with transformers and "
            "give the ids to a collator.",
            name=error.name,
        ) from None
