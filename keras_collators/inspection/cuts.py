"""The tokens that cutting took. A batch doesn't show them, so something must tell."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from keras_collators.features import conversion
from keras_collators.inspection.texts import Audited


def by_features(batch: Audited) -> int | None:
    """From each row's `num_truncated_tokens`, or from its `length` before the cut."""
    text = batch.texts.get("input_ids")
    if (counts := batch.array("num_truncated_tokens")).ndim == 1 and counts.size:
        return int(np.maximum(counts, 0).sum())
    lengths = batch.array("length")
    if text is None or batch.is_packed or lengths.shape != text.ids.shape[:1] or not lengths.size:
        return None
    return int(np.maximum(lengths - text.real.sum(axis=1), 0).sum())


def tokens_in(source: Iterable[object], limit: int) -> int | None:
    """The tokens of examples, or of batches of them. None if there are more than `limit`."""
    total = 0
    for index, element in enumerate(itertools.islice(source, limit + 1)):
        if index == limit:
            return None
        features = element if isinstance(element, Mapping) else {"input_ids": element}
        if "input_ids" not in features:
            raise ValueError(
                f"describe: `source` needs `input_ids`, and has only {sorted(features)}. Pass the "
                "examples as they are after tokenizing and before the collator."
            )
        has_mask = "attention_mask" in features
        key = "attention_mask" if has_mask else "input_ids"
        values = conversion.to_tensor(key, features[key])
        if values.dtype == tf.string:
            raise TypeError("describe: `source` holds strings. Pass it after tokenizing.")
        total += int(
            tf.math.count_nonzero(getattr(values, "flat_values", values))
            if has_mask
            else tf.size(values)
        )
    return total
