"""A batch's images, laid out as KerasHub's own tasks take them. Our models need no other layout."""

from collections.abc import Collection
from typing import NamedTuple

import tensorflow as tf

from keras_collators.keys import (
    ATTENTION_MASK,
    IMAGES,
    INPUT_IDS,
    PIXEL_POSITION_IDS,
    PIXEL_VALUES,
    RESPONSE_MASK,
    VISION_INDICES,
    VISION_MASK,
)
from keras_collators.ops import rows
from keras_collators.ops.checks import require
from keras_collators.training.batches import Collated

Features = dict[str, tf.Tensor]
_OTHER_PROCESSOR = (
    "FitFormat got a run of placeholders that has no image, or another number of tokens than the "
    "model makes of it. Give ChatTokenizer the processor that makes the pixels, from "
    "kc.ImageProcessor.for_model."
)


class ImageLayout(NamedTuple):
    """Gemma 3 and PaliGemma have an image's tokens, and Gemma 4 the side of a token's patches."""

    image_seq_length: int | None = None
    pooling_kernel_size: int | None = None

    def laid_out(self, batch: Collated, taken: Collection[str], model: str) -> Features:
        """The batch for a model that takes these keys. `model` names it in an error."""
        features = dict(batch.batch)
        is_encoded = IMAGES in batch and getattr(features[IMAGES], "dtype", None) == tf.string
        if VISION_MASK not in batch or not (is_encoded or PIXEL_VALUES in batch):
            return features
        is_known = any(self) or PIXEL_VALUES in taken and VISION_INDICES not in taken
        if taken and not is_known and VISION_INDICES not in batch:
            raise ValueError(
                f"FitFormat got a batch with images, and {model} takes {list(taken)}. Images train "
                "KerasHub's Gemma 3, Gemma 4 and PaliGemma, with a vision encoder. Make the format "
                "with FitFormat.for_model of one of those."
            )
        if is_encoded and PIXEL_VALUES not in batch:
            raise ValueError(
                "FitFormat got `images` that are still files. Map the ImageProcessor over the "
                "batches first, as in batches.map(image_processor).map(fit_format)."
            )
        if not any(self) or VISION_INDICES in batch:
            return features
        if RESPONSE_MASK in taken:
            return _for_paligemma(batch, self.image_seq_length or 0)
        if self.pooling_kernel_size:
            _require_one_width(batch.dense(PIXEL_POSITION_IDS))
        return features | self.for_gemma(batch)

    def for_gemma(self, batch: Collated) -> Features:
        """`vision_indices` has the column of each token of each slot, or 0, which means none."""
        flags, pixels = batch.dense(VISION_MASK) != 0, batch.dense(PIXEL_VALUES)
        slots, size = rows.size(pixels, 1), self.image_seq_length or 0
        wanted = size
        if self.pooling_kernel_size:
            area, places = self.pooling_kernel_size**2, batch.dense(PIXEL_POSITION_IDS)
            size = rows.size(pixels, 2) // area
            wanted = tf.reduce_sum(tf.cast(places[..., 0] >= 0, tf.int32), 2) // area
        opens = flags & ~rows.previous(flags, False)
        slot = rows.count_so_far(opens) - 1
        columns = tf.zeros_like(slot) + rows.columns(slot)
        slot = tf.where(flags & (slot < slots), slot, -1)
        counts = rows.scatter(tf.ones_like(slot), slot, slots)
        fits = tf.reduce_all((counts == 0) | (counts == wanted)) & tf.reduce_all(
            ~flags | (slot >= 0)
        )
        require(fits, _OTHER_PROCESSOR)
        starts = rows.scatter(columns, tf.where(opens, slot, -1), slots)
        tokens = tf.range(size)
        indices = tf.where(tokens < counts[..., None], starts[..., None] + tokens, 0)
        ids = batch.dense(INPUT_IDS)
        return {
            # A placeholder's id may lie beyond the embeddings.
            INPUT_IDS: tf.where(flags, tf.zeros_like(ids), ids),
            IMAGES: pixels,
            VISION_INDICES: tf.reshape(indices, [rows.size(slot, 0), slots * size]),
        }


def _require_one_width(places: tf.Tensor) -> None:
    if places.shape[1] is None:
        raise ValueError(
            "FitFormat: in a graph, KerasHub's Gemma 4 needs a fixed number of images in a row. "
            "Give the collator `max_images`, or fit kc.PackedCausalLM(model)."
        )
    widths = tf.reduce_max(places[..., 0], axis=2)
    require(
        tf.reduce_all((widths < 0) | (widths == tf.reduce_max(widths))),
        "FitFormat got images of several widths, and KerasHub's Gemma 4 pools them all as if they "
        "were as wide as the widest. Fit kc.PackedCausalLM(model), which pools each by its own.",
    )


def _for_paligemma(batch: Collated, size: int) -> Features:
    """It puts the image before the text itself, and reads all before the response both ways."""
    flags, real = (batch.dense(key) != 0 for key in (VISION_MASK, ATTENTION_MASK))
    require(
        tf.reduce_all(flags == ((rows.columns(flags) < size) & tf.reduce_any(real, 1, True))),
        f"FitFormat: each of PaliGemma's rows opens with the {size} placeholders of its one image. "
        "Pad on the right, pack nothing, and use kc.ImageProcessor.for_model(model).",
    )
    features = {
        key: value[:, size:] if key == batch.labels_key or batch.role(key) == "token" else value
        for key, value in batch.batch.items()
        if key != VISION_MASK
    }
    real = real[:, size:]
    targets = features[batch.labels_key] >= 0 if batch.labels_key in batch else real & False
    response = tf.cast((rows.count_so_far(targets) > 0) & real, tf.int32)
    return features | {IMAGES: features.pop(PIXEL_VALUES)[:, 0], RESPONSE_MASK: response}
