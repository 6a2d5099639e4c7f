"""Gives each placeholder of a row its part of the right image, for Gemma 3 and Gemma 4.

Slot n of a row belongs to its n-th run of placeholders, whichever document that lies in.

    vision_mask  0 1 1 0 0 1 1 1 0
    slot         . 0 0 . . 1 1 1 .
    token        . 0 1 . . 0 1 2 .
"""

import functools
import math
from collections.abc import Mapping

import keras
import tensorflow as tf
from keras import ops

from keras_collators.keys import PIXEL_POSITION_IDS, PIXEL_VALUES, VISION_MASK
from keras_collators.ops import compilation
from keras_collators.training.backend import Tensor, require_on_tensorflow
from keras_collators.training.packed.families import hub_classes
from keras_collators.training.recomputation import Recomputed, Slices, Tensors, share_of, values_of

_PIXEL_KEYS = {
    "Gemma3VisionEncoder": (PIXEL_VALUES,),
    "Gemma4VisionEncoder": (PIXEL_VALUES, PIXEL_POSITION_IDS),
}


def pixel_keys(backbone: keras.Model) -> tuple[str, ...]:
    """The features of an image that the backbone takes. None, unless we know its encoder."""
    names = hub_classes(getattr(backbone, "vision_encoder", None))
    return next((_PIXEL_KEYS[name] for name in names if name in _PIXEL_KEYS), ())


def embedded(
    owner: str,
    backbone: keras.Model,
    inputs: Mapping[str, Tensor],
    training: bool | None,
    remat: bool,
) -> Tensor:
    """`[batch, width, hidden]`, of which only the cells of placeholders mean anything."""
    pixels = _pixels(owner, backbone, inputs)
    encoder, flags = backbone.vision_encoder, ops.cast(inputs[VISION_MASK] != 0, "int32")
    rows, slots = ops.shape(pixels[0])[:2]
    opens = ops.maximum(flags - ops.pad(flags, [(0, 0), (1, 0)])[:, :-1], 0)
    slot = ops.cumsum(opens, axis=1) - 1
    in_slot = ops.cast(slot[:, :, None] == ops.arange(slots, dtype="int32"), "int32")
    counts = ops.sum(in_slot * flags[:, :, None], axis=1)
    earlier = ops.sum(in_slot * (ops.cumsum(counts, axis=1) - counts)[:, None], axis=2)
    token = ops.cumsum(flags, axis=1) - 1 - earlier

    wanted = encoder.num_vision_tokens_per_image
    if len(pixels) == 2:
        wanted = ops.sum(ops.cast(pixels[1][..., 0] >= 0, "int32"), axis=2) // encoder.pool_size**2
    fits = ops.all(ops.logical_or(counts == 0, counts == wanted))
    fits = ops.logical_and(fits, ops.all(slot < slots))
    require_on_tensorflow(
        fits,
        f"{owner} got a run of placeholders that has no image, or another number of tokens than "
        "the model makes of it. Give ChatTokenizer the processor that makes the pixels, from "
        "kc.ImageProcessor.for_model.",
    )

    images = [ops.reshape(each, (rows * slots, *each.shape[2:])) for each in pixels]
    number = ops.arange(rows, dtype="int32")[:, None] * slots + slot
    if keras.backend.backend() == "tensorflow" and not compilation.in_xla():
        # Where shapes may vary, free slots cost nothing. An encoder needs one image, if only blank.
        is_used = tf.reshape(counts > 0, [-1]) | (tf.range(rows * slots) == 0) & ~tf.reduce_any(
            counts > 0
        )
        images = [tf.boolean_mask(each, is_used) for each in images]
        number = tf.gather(tf.cumsum(tf.cast(is_used, tf.int32)) - 1, number * flags)
    found = _encoded(encoder, images, training, remat)
    index = ops.where(ops.logical_and(flags > 0, fits), number * found.shape[1] + token, 0)
    found = ops.take(ops.reshape(found, (-1, found.shape[-1])), index, axis=0)
    return found * ops.cast(ops.where(fits, 1.0, math.nan), found.dtype)


def encode(encoder: keras.Model, images: Tensors, training: bool | None = None) -> Tensor:
    """From the features of `[count]` images to their `[count, tokens, hidden]` embeddings."""
    pixels = ops.expand_dims(images[0], 1)
    if len(images) == 1:
        return encoder(pixels, training=training)
    places = ops.expand_dims(ops.cast(images[1], "int32"), 1)
    is_real = places[..., :1] >= 0
    # A free slot gets a place, so that its attention has something to look at.
    places = ops.where(ops.any(is_real, axis=2, keepdims=True), places, 0)
    block, pool, output = map(
        encoder.get_layer, ("image_encoder", "pooling", "vision_output_encoder")
    )
    patches = block(pixels, pixel_position_ids=places, training=training)
    # KerasHub pools as if each image were as wide as the batch's widest. So it is shown one line of
    # patches, in which those of a token lie together.
    size = encoder.pool_size
    x, y = places[..., :1] // size, places[..., 1:] // size
    line = (x + (ops.max(x, axis=2, keepdims=True) + 1) * y) * size
    in_line = ops.where(is_real, ops.concatenate([line, ops.zeros_like(line)], axis=-1), -1)
    found = output(pool(patches, pixel_position_ids=in_line))
    return ops.reshape(found, (-1, images[0].shape[1] // size**2, encoder.output_dim))


def _pixels(owner: str, backbone: keras.Model, inputs: Mapping[str, Tensor]) -> Tensors:
    name = type(backbone).__name__
    keys = pixel_keys(backbone)
    if not keys:
        raise ValueError(
            f"{owner} got images, which it takes for a Gemma3Backbone or a Gemma4Backbone with a "
            f"vision encoder, and not for this {name}."
        )
    missing = [key for key in (*keys, VISION_MASK) if key not in inputs]
    if missing:
        raise ValueError(
            f"{owner} got images without {missing}. Map kc.ImageProcessor.for_model(model) over "
            "the batches, and then kc.FitFormat.for_model(model)."
        )
    encoder, shape = backbone.vision_encoder, tuple(inputs[PIXEL_VALUES].shape)
    size = (3 * encoder.patch_size**2,) if len(keys) == 2 else (encoder.image_size,) * 2 + (3,)
    if shape[2 + (len(keys) == 2) :] != size:
        raise ValueError(
            f"{owner} got `pixel_values` of shape {shape}, and this {name} takes a row of images "
            f"whose last axes are {size}. Use kc.ImageProcessor.for_model(model)."
        )
    return [ops.convert_to_tensor(inputs[key]) for key in keys]


def _encoded(encoder: keras.Model, images: Tensors, training: bool | None, remat: bool) -> Tensor:
    """With `remat`, one image at a time. An encoder with dropout would draw the same for each."""
    variables = encoder.variables
    if not remat or any(variable.name == "seed_generator_state" for variable in variables):
        return encode(encoder, images, training)
    count = ops.shape(images[0])[0]
    is_local = share_of(1, count) is not None and keras.distribution.distribution() is None
    slices = Slices(count, 1 if is_local else None)
    run = functools.partial(_stateless, encoder, training)
    recomputed = Recomputed(run, [variable.trainable for variable in variables])
    return slices.join(recomputed(values_of(variables), list(map(slices.split, images)))[0])


def _stateless(
    encoder: keras.Model, training: bool | None, weights: Tensors, images: Tensors
) -> Tensors:
    with keras.StatelessScope(list(zip(encoder.variables, weights, strict=True))):
        return [encode(encoder, images, training)]
