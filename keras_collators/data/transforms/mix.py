"""One stream of examples from several datasets, in given shares."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.data.epoch_seeds import epoch_draws
from keras_collators.data.missing import Value
from keras_collators.data.provenance import Noted
from keras_collators.data.transforms.reconcile import (
    ID_KEYS,
    Features,
    Specs,
    features_of,
    reconcile,
)
from keras_collators.data.transforms.streams import (
    as_element,
    batch_examples,
    check_dataset,
    no_autograph,
)
from keras_collators.features.table import Role, checked_roles
from keras_collators.keys import ATTENTION_MASK, INPUT_IDS

# The axes of one example's feature.
_RANKS = {**dict.fromkeys((*ID_KEYS, "messages", "conversations"), 1), "text": 0}
# A turn is this many tokens. A chunk has as many examples, so that it fills at least one turn.
_TURN = _CHUNK = 64
_ROUND = 64  # Choices that hold each source in its share.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def mix(
    datasets: Sequence[tf.data.Dataset],
    weights: Sequence[float] | None = None,
    *,
    by: str = "examples",
    seed: int | None = None,
    stop: str = "first",
    fill_values: Mapping[str, Value] | None = None,
    features: Mapping[str, Role] | None = None,
    batched: bool | None = None,
) -> tf.data.Dataset:
    """Draws examples from several datasets, each in its own order, and keeps to their shares.

    A feature gets the widest type that it has in any dataset. One that a dataset lacks gets the
    value that its absence implies, such as a `completion_mask` of ones.

    Args:
        datasets: Examples, each a dict of features or ids alone; or batches of them.
        weights: Each dataset's share, on any scale; equal by default. 0 leaves a dataset out.
        by: Whether the shares are of `"examples"` or of `"tokens"`.
        seed: Makes every epoch's order the same on a rerun.
        stop: `"first"` ends when any dataset does, so the shares hold throughout. `"all"` goes on
            with the others, and gives every example once. `"never"` starts each one over.
        fill_values: The value, for each token or example, of a feature that some datasets lack.
        features: The role of such a feature, if its name doesn't tell.
        batched: Whether the elements are batches; needed only if their shapes don't tell.

    Returns:
        A dataset of single examples, for `collate` or `pack`.

    >>> short = tf.data.Dataset.from_tensors([5] * 10)
    >>> long = tf.data.Dataset.from_tensors([6] * 90)
    >>> mixed = kc.data.mix([short, long], [1, 1], by="tokens", stop="never", seed=0)
    >>> ids = np.concatenate(list(mixed.take(2000)))
    >>> print(f"{np.mean(ids == 5):.1f}")
    0.5

    A dataset that is known to be empty is an error, except with `stop="all"`. With "never", one
    that turns out to have no example, as after a filter, leaves its share to the others.

    An axis whose size differs becomes ragged. A missing feature with no entry in `fill_values` is
    treated as follows:

    - `attention_mask`, `completion_mask`, `assistant_masks`, `loss_weights` and `document_ids` are
      1, and `token_type_ids` and `special_tokens_mask` are 0.
    - One for each example, or a key of a message, is empty text, an empty list, -1 (but -100 for a
      label), NaN or False.
    - `labels`, or any other with a value for each token, is an error.
    - A list of unknown name beside `input_ids` needs its role in `features`. If its length varies,
      a fill value says that it has a value for each token.
    - Ids that only some datasets have are an error, as are labels that are called `label` in one
      and `labels` in another.
    """
    check = Arguments("mix")
    check.instance("datasets", datasets, Sequence, "a list of tf.data datasets")
    for dataset in datasets:
        check_dataset("mix", dataset)
    shares = _shares(check, weights, len(datasets))
    by = check.choice("by", by, ("examples", "tokens"))
    stop = check.choice("stop", stop, ("first", "all", "never"))
    fills = check.instance("fill_values", fill_values or {}, Mapping, "a dict")
    batched = check.choice("batched", batched, (None, True, False))
    choices = _choices(shares[shares > 0], check.seed(seed))

    chunks = []
    for index, dataset in enumerate(datasets):
        if shares[index] and stop != "all" and tf.get_static_value(dataset.cardinality()) == 0:
            raise ValueError(f"mix: datasets[{index}] is empty. Give it a weight of 0.")
        if stop == "never":
            dataset = dataset.repeat()
        if _holds_batches(dataset.element_spec, index) if batched is None else batched:
            dataset = dataset.unbatch()
        chunks.append(batch_examples(dataset, _CHUNK, False))
    chunks = reconcile(chunks, fills, checked_roles("mix", features))
    chunks = [chunk for chunk, share in zip(chunks, shares, strict=True) if share]

    turns = [(_in_turns(chunk) if by == "tokens" else chunk).unbatch() for chunk in chunks]
    mixed = tf.data.Dataset.choose_from_datasets(
        turns, choices, stop_on_empty_dataset=stop == "first"
    )
    if by == "tokens":
        mixed = mixed.batch(256).map(_examples_of_turns).unbatch()
    return Noted(mixed, "mix", weights=shares.round(9).tolist(), by=by, stop=stop)


def _shares(check: Arguments, weights: Sequence[float] | None, count: int) -> np.ndarray:
    weights = [1] * count if weights is None else weights
    check.instance("weights", weights, Iterable, "a list of numbers")
    values = np.array([check.number("weights", weight, high=math.inf) for weight in weights])
    if len(values) != count or not 0 < values.sum() < math.inf:
        raise ValueError(
            f"mix: `weights` needs a finite number for each of the {count} datasets, and one above "
            f"0, got {values.tolist()}."
        )
    return values / values.sum()


def _holds_batches(spec: Specs, index: int) -> bool:
    leaves = tf.nest.flatten(spec)
    if any(leaf.shape.rank == 0 or getattr(leaf, "ragged_rank", None) == 0 for leaf in leaves):
        return False
    features = features_of(spec)
    for key, rank in _RANKS.items():
        own = tf.nest.flatten(features.get(key, []))
        if own and (key not in ID_KEYS or own[0].dtype.is_integer):
            return min(leaf.shape.rank for leaf in own) > rank
    raise ValueError(
        f"mix: the elements of datasets[{index}] may be examples or batches: {spec}. Say which "
        "with batched=True or batched=False."
    )


def _choices(shares: np.ndarray, seed: int | None) -> tf.data.Dataset:
    """Endless numbers of datasets. Independent draws would stray 2% in one run of thirty."""
    bounds = np.cumsum(shares)[None, :-1]

    @no_autograph
    def rounds(draw: tf.Tensor) -> tf.Tensor:
        # A round lays evenly spaced points over the shares, and shuffles what they hit. The golden
        # ratio spreads the rounds' offsets, so a share too small for every round is also kept.
        keys = tf.random.stateless_uniform([_ROUND, _ROUND], [draw, 1], 0, 2**30, tf.int32)
        first = tf.cast(keys[0, 0] % 2**15, tf.float64) / 2**15
        offsets = (first + np.arange(_ROUND)[:, None] * _GOLDEN_RATIO) % 1
        points = (tf.cast(tf.argsort(keys), tf.float64) + offsets) / _ROUND
        return tf.math.count_nonzero(tf.reshape(points, [-1, 1]) >= bounds, axis=1)

    return epoch_draws("mix", seed).map(rounds).unbatch()


def _in_turns(chunks: tf.data.Dataset) -> tf.data.Dataset:
    """Groups each chunk's examples by the turn that holds their middle, so turns weigh alike.

    A long example leaves the turns beside its own empty. With turns of 4 tokens:

        lengths  2 12  2  1  ->  [[2], [], [12], [2, 1]]
        middles  1  8 15 16
        turns    0  2  3  3      (the 17th token is carried to the next chunk)
    """

    @no_autograph
    def step(carried: tf.Tensor, chunk: Features) -> tuple[tf.Tensor, Features]:
        lengths = tf.maximum(_token_counts(features_of(chunk)), 1)
        ends = carried + tf.cumsum(lengths)
        count = tf.maximum(ends[-1] // _TURN, 1)
        turns = tf.minimum((ends - (lengths + 1) // 2) // _TURN, count - 1)
        splits = tf.searchsorted(turns, tf.range(count + 1), out_type=tf.int64)
        return ends[-1] % _TURN, tf.nest.map_structure(
            lambda feature: tf.RaggedTensor.from_row_splits(feature, splits, validate=False), chunk
        )

    return chunks.scan(tf.constant(0, tf.int64), step)


def _token_counts(features: Mapping) -> tf.Tensor:
    rows = [features[key] for key in ID_KEYS if key in features]
    if not rows or any(not ids.dtype.is_integer or ids.shape.rank < 2 for ids in rows):
        raise ValueError(
            f"mix: by='tokens' counts the ids in {ID_KEYS}, and the examples have none among "
            f"{list(features)}. Tokenize before mixing."
        )
    mask = features.get(ATTENTION_MASK) if INPUT_IDS in features else None
    real = [tf.ones_like(ids, tf.int64) for ids in rows] if mask is None else [mask]
    return sum(tf.reduce_sum(tf.cast(x, tf.int64), list(range(1, x.shape.rank))) for x in real)


@no_autograph
def _examples_of_turns(*turns: Features) -> Features:
    return tf.nest.map_structure(lambda feature: feature.values, as_element(turns))
