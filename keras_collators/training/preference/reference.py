"""The reference model's log-probabilities, computed once before training."""

import tempfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_collators.arguments import Arguments
from keras_collators.features import documents, roles
from keras_collators.keys import (
    ATTENTION_MASK,
    BRANCH_IDS,
    IMAGES,
    INPUT_IDS,
    KL_MASK,
    LABELS,
    LOSS_WEIGHTS,
    PIXEL_POSITION_IDS,
    PIXEL_VALUES,
    POSITION_IDS,
    REF_PER_TOKEN_LOGPS,
    VISION_INDICES,
    VISION_MASK,
)
from keras_collators.media.image_processor import ImageProcessor
from keras_collators.ops.checks import require
from keras_collators.ops.image_spans import ImageSpans
from keras_collators.training import signatures
from keras_collators.training.backend import Tensor
from keras_collators.training.batches import Batch, Collated
from keras_collators.training.fit_format import FitFormat
from keras_collators.training.packed import families
from keras_collators.training.packed.causal_lm import PackedCausalLM
from keras_collators.training.preference import sides
from keras_collators.training.preference.scored_answers import ScoredPairs
from keras_collators.training.scoring.scorer import NextTokenScorer
from keras_collators.training.tasks import PREFERENCE, ROLLOUTS, UNPAIRED

_OWNER = "add_reference_log_probs"
# All that the score of a pair of texts depends on.
_TEXT_KEYS = (
    INPUT_IDS,
    LABELS,
    ATTENTION_MASK,
    POSITION_IDS,
    LOSS_WEIGHTS,
    BRANCH_IDS,
    VISION_MASK,
)
_IMAGE_KEYS = (IMAGES, PIXEL_VALUES, PIXEL_POSITION_IDS)


def add_reference_log_probs(
    batches: tf.data.Dataset,
    model: keras.Model,
    *,
    image_processor: ImageProcessor | None = None,
    verbose: int = 1,
) -> tf.data.Dataset:
    """Scores every answer with `model` now, so that training needs no second model.

    Only the scores are kept. Each epoch reads `batches` anew, and a pair finds its scores by its
    content, in whichever batch it falls. If a second reading can't be relied on to give the same
    pairs, the batches of the first are kept in memory, and come in a new order in each epoch. So
    are packed batches and rollouts.

    Args:
        batches: A finite dataset of the batches of a `PreferenceCollator`, an
            `UnpairedPreferenceCollator` or a `RolloutCollator`.
        model: A causal LM that puts out logits, usually the policy before it is trained.
        image_processor: Decodes the batches' `images` for the model. The result still holds their
            files, which take far less room than pixels.
        verbose: As for `fit`: 0 is silent, 1 shows a progress bar, and 2 one line.

    Returns:
        The batches with `ref_chosen_logps` and `ref_rejected_logps`, float32 `[pairs]`, or on
        the tokens of packed rows. Unpaired ones get `ref_logps` and `ref_KL_logps`, and rollouts
        `ref_per_token_logps`.

    >>> model = keras.Sequential([keras.Input([None], dtype="int32")])
    >>> model.add(keras.layers.Embedding(2, 2, "zeros"))
    >>> batch = {"input_ids": [[0, 1, 1], [0, 1, 0]], "labels": [[-100, 1, 1], [-100, 1, -100]]}
    >>> [scored] = kc.add_reference_log_probs(tf.data.Dataset.from_tensors(batch), model, verbose=0)
    >>> [round(float(scored[key][0]), 2) for key in ("ref_chosen_logps", "ref_rejected_logps")]
    [-1.39, -0.69]
    """
    check = Arguments(_OWNER)
    check.instance("batches", batches, tf.data.Dataset, "a tf.data.Dataset")
    verbose = check.choice("verbose", verbose, (0, 1, 2))
    check.instance("image_processor", image_processor, ImageProcessor | None, "a kc.ImageProcessor")
    if batches.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError(f"{_OWNER} got an endless dataset. Call repeat() on the result instead.")
    if not isinstance(spec := batches.element_spec, Mapping):
        raise ValueError(f"{_OWNER} takes a collator's batches. Map FitFormat afterwards.")
    if (
        VISION_MASK in spec
        and IMAGES in spec
        and spec[IMAGES].dtype == tf.string
        and not image_processor
    ):
        raise ValueError(f"{_OWNER} got `images` that are still files. Pass `image_processor`.")

    # The first reading may be the only one, so it waits on disk until the second has been seen.
    with tempfile.TemporaryFile() as spool:
        keys, scores, mismatched = [], [], 0
        for batch, found in _scored(batches, model, image_processor, verbose):
            keys.append(_pair_keys(batch).numpy())
            scores += [] if _on_tokens(spec) else [found.T]
            mismatched += int(np.count_nonzero(batch.get(KL_MASK, 0)))
            for part in tf.nest.flatten(_with_scores(batch, found), expand_composites=True):
                np.save(spool, np.frombuffer(tf.io.serialize_tensor(part).numpy(), np.uint8))
        if not keys:
            raise ValueError(f"{_OWNER} got no batch. Check the data, and `drop_remainder`.")
        if _task(spec) == UNPAIRED and len(keys) > 1 and not mismatched:
            raise ValueError(
                f"{_OWNER} got batches of one example, from which KTO can't estimate its KL. Give "
                "UnpairedPreferenceCollator batches of at least two."
            )
        again = [_pair_keys(batch).numpy() for batch in batches]

        first, second = (np.concatenate([np.zeros(0, np.int64), *each]) for each in (keys, again))
        same_sizes = list(map(len, keys)) == list(map(len, again))
        same_order = same_sizes and np.array_equal(first, second)
        # Shuffled batches of one size have dropped a remainder, and may next drop another.
        may_drop = spec[LABELS].shape[0] is not None and not same_order
        same_pairs = np.array_equal(np.sort(first), np.sort(second))
        takes_more = spec.keys() & set(tf.nest.flatten(signatures.input_keys(model))) - {
            *_TEXT_KEYS,
            *_image_keys(spec),
        }
        if may_drop or takes_more or not same_pairs or _on_tokens(spec):
            # This seed is the same in each run exactly if the order that was read is.
            return _stored(spool, len(keys), spec, None if same_order else zlib.crc32(first.data))
    result = _looked_up(batches, first, np.concatenate(scores))
    if same_sizes and batches.cardinality() == tf.data.UNKNOWN_CARDINALITY:
        result = result.apply(tf.data.experimental.assert_cardinality(len(keys)))
    return result


def _task(batch: Batch) -> str:
    return sides.marked_task(batch) or PREFERENCE


def _on_tokens(batch: Batch) -> bool:
    return _task(batch) == ROLLOUTS or documents.are_marked(batch)


def _scored(
    batches: tf.data.Dataset, model: keras.Model, processor: ImageProcessor | None, verbose: int
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Each batch, with a row of scores for each of the task's keys."""
    spec = batches.element_spec
    is_packed = BRANCH_IDS in spec or documents.are_marked(spec) or bool(_image_keys(spec))
    if is_packed and not hasattr(model, "fit_task") and families.is_supported(model):
        model = PackedCausalLM(model)
    media = signatures.empty_media(model)
    fit_format = FitFormat(
        _task(spec),
        signatures.input_keys(model),
        empty_media=media,
        **signatures.image_options(model),
    )
    scorer, size, done = NextTokenScorer(model), int(batches.cardinality()), 0
    if verbose:
        print("Scoring the answers with the reference model.", flush=True)
    bar = keras.utils.Progbar(size if size > 0 else None, verbose=verbose, unit_name="batch")
    for done, batch in enumerate(batches, 1):
        x, y, weights = fit_format(_without_pair_weights(processor(batch) if processor else batch))
        yield batch, _summed(batch, y, weights, scorer.predict_on_batch((x, weights)))
        bar.update(done, finalize=False)
    bar.target = max(done, 1)
    bar.update(done, finalize=True)


def _summed(batch: Batch, y: Tensor, weights: Tensor, log_probs: np.ndarray) -> np.ndarray:
    if _task(batch) == ROLLOUTS:  # Back under their own tokens, where the labels lie.
        return np.roll(log_probs, 1, axis=1)[None]
    pairs = ScoredPairs(_OWNER, _task(batch), y, None, weights)
    totals = ops.convert_to_numpy(pairs.totals(ops.convert_to_tensor(log_probs)))
    if BRANCH_IDS not in batch:
        return totals
    by_slot = totals.reshape(2, *log_probs.shape)
    if not _on_tokens(batch):
        return by_slot[..., 0]
    return np.take_along_axis(by_slot, sides.slots(Collated(_OWNER, batch)).numpy()[None], axis=2)


def _without_pair_weights(batch: Batch) -> Batch:
    """A pair of weight 0 has its scores too, so only the weights of tokens count."""
    by_pair = LOSS_WEIGHTS in batch and roles.role_of(LOSS_WEIGHTS, batch) == "example"
    return {key: batch[key] for key in batch if key != LOSS_WEIGHTS or not by_pair}


def _with_scores(batch: Batch, totals: Tensor) -> dict[str, Any]:
    keys = sides.REFERENCE_KEYS.get(_task(batch), (REF_PER_TOKEN_LOGPS,))
    return {**batch, **{key: totals[side] for side, key in enumerate(keys)}}


def _score_spec(spec: Batch) -> tf.TensorSpec:
    shape = spec[LABELS].shape
    pairs = shape[0] and shape[0] // _rows_of_a_pair(spec)
    return tf.TensorSpec(shape if _on_tokens(spec) else [pairs], tf.float32)


def _rows_of_a_pair(batch: Batch) -> int:
    return 1 if BRANCH_IDS in batch or _on_tokens(batch) else 2


def _pair_keys(batch: Batch) -> tf.Tensor:
    """A 64-bit hash of each pair, which padding on the right doesn't change.

    Padding on the left does, since it moves the tokens, and so changes some models' scores.
    """
    batch = _without_pair_weights(batch)
    labels = batch[LABELS]
    columns = tf.zeros_like(labels, tf.int32) + tf.range(tf.shape(labels)[1])
    features = [columns, *(batch[key] for key in _TEXT_KEYS if key in batch)]
    tokens = tf.stack([tf.cast(each, tf.float64) for each in features], -1)
    hashes = tf.reshape(_hashed(tf.reshape(tokens, [-1, len(features)])), tf.shape(labels))
    is_real = tf.cast(batch.get(ATTENTION_MASK, 1) != 0, tf.int64)
    of_rows = tf.reduce_sum(hashes * is_real, axis=1)
    for key in _image_keys(batch):
        of_rows += _image_hashes(batch[key], ImageSpans(batch[VISION_MASK]).counts())
    return _hashed(tf.stack(tf.split(of_rows, _rows_of_a_pair(batch)), -1))


def _image_keys(batch: Batch) -> list[str]:
    """Those that have a slot for each run of placeholders. KerasHub's own layout may not."""
    is_ours = VISION_MASK in batch and VISION_INDICES not in batch
    return [key for key in _IMAGE_KEYS if key in batch and is_ours]


def _image_hashes(images: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """Of each row's images in their order, which free slots don't change."""
    shape = tf.shape(images)
    hashes = tf.reshape(_hashed(tf.reshape(images, [shape[0] * shape[1], -1])), shape[:2])
    slots = tf.range(shape[1])
    return tf.reduce_sum(
        hashes * tf.cast(tf.where(slots < counts[:, None], 2 * slots + 1, 0), tf.int64), 1
    )


def _hashed(rows: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.fingerprint(rows), tf.int64)


def _looked_up(batches: tf.data.Dataset, keys: np.ndarray, scores: np.ndarray) -> tf.data.Dataset:
    unique, places = np.unique(keys, return_index=True)
    known, table = tf.constant(unique), tf.constant(scores[places])
    shape = [2, *_score_spec(batches.element_spec).shape]

    def add(batch: Batch) -> dict[str, Any]:
        wanted = _pair_keys(batch)
        found = tf.minimum(tf.searchsorted(known, wanted), len(unique) - 1)
        checked = require(
            tf.reduce_all(tf.gather(known, found) == wanted),
            f"{_OWNER} has no scores for a pair, since the dataset did not give it when it was "
            "scored. Call cache() on the batches first, or fit kc.DPOModel(policy, reference).",
        )
        with tf.control_dependencies(checked):
            totals = tf.transpose(tf.gather(table, found))
        return _with_scores(batch, tf.ensure_shape(totals, shape))

    return batches.map(tf.autograph.experimental.do_not_convert(add))


def _stored(spool: IO[bytes], count: int, spec: Batch, seed: int | None) -> tf.data.Dataset:
    """The scored batches from memory, shuffled if there is a seed."""
    spec = _with_scores(spec, [_score_spec(spec)] * 2)
    part_specs = tf.nest.flatten(spec, expand_composites=True)
    spool.seek(0)
    texts = [[np.load(spool).tobytes() for _ in part_specs] for _ in range(count)]

    def restore(own: tf.Tensor) -> dict[str, Any]:
        parts = [
            tf.ensure_shape(tf.io.parse_tensor(own[index], part.dtype), part.shape)
            for index, part in enumerate(part_specs)
        ]
        return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)

    result = tf.data.Dataset.from_tensor_slices(np.array(texts, object))
    return (result if seed is None else result.shuffle(count, seed=seed)).map(restore)
