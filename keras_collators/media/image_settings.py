"""A processor's checked arguments, and the sizes that follow from them."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.media import image_resizing
from keras_collators.media.image_resizing import ResizedAxis

FAMILIES = ("gemma3", "gemma4", "paligemma")
GEMMA4_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280}

_PILLOW_FILTERS = dict(enumerate(("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")))
_MAX_SIZE = 2**13
# ConvNeXT stops cropping at this size.
_WARPED_FROM = 384

_check = Arguments("ImageProcessor")


@dataclasses.dataclass(frozen=True)
class ImageSettings:
    """`ImageProcessor` describes each field."""

    size: dict[str, int] | None
    resample: str
    crop_size: dict[str, int] | None
    crop_pct: float | None
    do_center_crop: bool
    do_rescale: bool
    rescale_factor: float
    do_normalize: bool
    image_mean: list[float]
    image_std: list[float]
    max_pixels: int
    family: str | None
    image_seq_length: int | None
    patch_size: int | None
    pooling_kernel_size: int | None
    max_soft_tokens: int | None

    @property
    def patching(self) -> tuple[int, int, int] | None:
        """Gemma 4's side of a patch, patches along a token's side, and most tokens."""
        if self.patch_size and self.pooling_kernel_size and self.max_soft_tokens:
            return self.patch_size, self.pooling_kernel_size, self.max_soft_tokens
        return None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image's `pixel_values`."""
        if self.patching:
            patch, pool, tokens = self.patching
            return tokens * pool**2, 3 * patch**2
        sides = (self.crop_size if self.do_center_crop else self.size) or {}
        return *(sides.get(side) or sides["shortest_edge"] for side in ("height", "width")), 3

    def axes(self, height: tf.Tensor, width: tf.Tensor) -> tuple[ResizedAxis, ResizedAxis]:
        """What becomes of the rows and the columns of images with these int64 sides."""
        sides = tf.cast(tf.stack([height, width]), tf.float64)
        if self.size is None:
            assert self.patching
            patch, pool, _ = self.patching
            rows, columns = tf.unstack(self.token_grid(height, width) * (patch * pool), 2)
            return ResizedAxis(rows, rows), ResizedAxis(columns, columns)
        edge = self.size.get("shortest_edge")
        if edge is None:
            rows, columns = self.size["height"], self.size["width"]
        elif self.crop_pct and edge >= _WARPED_FROM:
            rows = columns = edge
        else:
            edge = int(edge / (self.crop_pct or 1))
            rows, columns = tf.unstack(tf.floor(edge * sides / tf.reduce_min(sides, 0)), 2)
        return ResizedAxis(rows, self.shape[0]), ResizedAxis(columns, self.shape[1])

    def token_grid(self, height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
        """Gemma 4's int32 rows and columns of tokens: the most that keep the image's shape."""
        assert self.patching
        patch, pool, tokens = self.patching
        sides = tf.cast(tf.stack([height, width]), tf.float64)
        # The order of operations is transformers', since a side often lands on a whole number.
        factor = tf.sqrt(_divide(tokens * (patch * pool) ** 2, sides[0] * sides[1]))
        grid = tf.floor(_divide(factor * sides, patch * pool))
        # An image too thin for one token gets a single line of them.
        line = tf.clip_by_value(tf.floor(sides / tf.reverse(sides, [0])), 1, tokens)
        return tf.cast(tf.where(tf.reduce_min(grid, 0) > 0, grid, line), tf.int32)


def _divide(top: Any, bottom: Any) -> tf.Tensor:
    """Grappler turns `/` by a constant into a product with its inverse, which rounds otherwise."""
    return tf.math.xdivy(tf.cast(top, tf.float64), tf.cast(bottom, tf.float64))


NAMES = tuple(field.name for field in dataclasses.fields(ImageSettings))


def checked(given: Mapping[str, Any]) -> ImageSettings:
    family = given["family"] and _check.choice("family", given["family"], FAMILIES)
    is_gemma4 = family == "gemma4"
    resample, normalizes = given["resample"], given["do_normalize"]
    if resample is None:
        resample = "bicubic" if family in ("gemma4", "paligemma") else "bilinear"
    values = {
        "family": family,
        "resample": _filter_name(resample),
        "do_rescale": _check.flag("do_rescale", given["do_rescale"]),
        "rescale_factor": _check.number("rescale_factor", given["rescale_factor"], 1e-9, 1e9),
        "do_normalize": not is_gemma4
        if normalizes is None
        else _check.flag("do_normalize", normalizes),
        "image_mean": _for_each_channel("image_mean", given["image_mean"], -1e9),
        "image_std": _for_each_channel("image_std", given["image_std"], 1e-9),
        "max_pixels": _check.integer("max_pixels", given["max_pixels"], 1, 2**29 - 1),
        "image_seq_length": _check.optional("image_seq_length", given["image_seq_length"]),
    }
    return ImageSettings(**values | (_patches(given) if is_gemma4 else _fixed_size(given)))


def _filter_name(resample: Any) -> str:
    if isinstance(resample, int) and not isinstance(resample, bool):
        resample = _PILLOW_FILTERS.get(resample, resample)
    return _check.choice("resample", resample, tuple(image_resizing.FILTERS))


def _for_each_channel(name: str, value: Any, low: float) -> list[float]:
    values = [value] * 3 if isinstance(value, numbers.Real) else value
    if not hasattr(values, "__len__") or len(values) != 3:
        raise ValueError(f"ImageProcessor: `{name}` takes a number or three, not {value!r}.")
    return [_check.number(name, number, low, 1e9) for number in values]


def _patches(given: Mapping[str, Any]) -> dict[str, Any]:
    unused = {"size": None, "crop_size": None, "crop_pct": None, "do_center_crop": False}
    for name in unused:
        if given[name]:
            raise ValueError(
                f"ImageProcessor: Gemma 4 keeps each image's shape, so `{name}` does not apply. "
                "Leave it out, and set the detail with `max_soft_tokens`."
            )
    stated = {name: given[name] for name in GEMMA4_DEFAULTS if given[name] is not None}
    length = given["image_seq_length"]
    if length is not None and stated.setdefault("max_soft_tokens", length) != length:
        raise ValueError(
            f"ImageProcessor: for Gemma 4, image_seq_length={length} must equal "
            f"max_soft_tokens={stated['max_soft_tokens']}. Give only one of them."
        )
    values = {k: _check.integer(k, v, 1, _MAX_SIZE) for k, v in (GEMMA4_DEFAULTS | stated).items()}
    return {**unused, **values, "image_seq_length": values["max_soft_tokens"]}


def _fixed_size(given: Mapping[str, Any]) -> dict[str, Any]:
    for name in GEMMA4_DEFAULTS:
        if given[name] is not None:
            raise ValueError(f"ImageProcessor: `{name}` applies only with family='gemma4'.")
    size = _sides("size", given["size"], ["shortest_edge"])
    crops, share = given["do_center_crop"], given["crop_pct"]
    crops = (
        given["crop_size"] is not None if crops is None else _check.flag("do_center_crop", crops)
    )
    if share is not None and (crops or "shortest_edge" not in size):
        raise ValueError(
            "ImageProcessor: `crop_pct` needs size={'shortest_edge': n}, and no `crop_size`."
        )
    if "shortest_edge" in size and not crops and share is None:
        raise ValueError(
            f"ImageProcessor: size={size} gives each image a shape of its own, which makes no "
            "batch. Add a `crop_size`, or give a height and a width."
        )
    return {
        **dict.fromkeys(GEMMA4_DEFAULTS),
        "size": size,
        "do_center_crop": crops,
        "crop_size": _sides("crop_size", given["crop_size"]) if crops else None,
        "crop_pct": None if share is None else _check.number("crop_pct", share, 0.01, 1),
    }


def _sides(name: str, value: Any, *other_forms: list[str]) -> dict[str, int]:
    sides = (value, value) if isinstance(value, numbers.Integral) else value
    if isinstance(sides, Sequence) and len(sides) == 2:
        sides = {"height": sides[0], "width": sides[1]}
    if isinstance(sides, Mapping):
        sides = {side: length for side, length in sides.items() if length is not None}
    if not isinstance(sides, dict) or sorted(sides) not in (["height", "width"], *other_forms):
        forms = " or ".join(map(str, (["height", "width"], *other_forms)))
        raise ValueError(
            f"ImageProcessor: `{name}` takes an integer, a pair, or a dict with the keys {forms}, "
            f"not {value!r}."
        )
    return {side: _check.integer(name, length, 1, _MAX_SIZE) for side, length in sides.items()}
