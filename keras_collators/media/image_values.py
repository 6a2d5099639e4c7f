"""The forms in which an image arrives, as the bytes of a file."""

import base64
import binascii
import io
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_collators.features import conversion
from keras_collators.media.image_bytes import starts

BYTES, PATH = "bytes", "path"

_URL_START = r"data:[^,]*;base64,"
_BASE64 = r"([\w-]{4})*([\w-]{2,3})?"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_ORIENTATION_TAG = 0x0112


def encoded(value: Any) -> bytes:
    """The file in bytes, a `{"bytes": ...}` or a data: URL. A PIL image or an array gives a PNG."""
    if isinstance(value, Mapping) and (BYTES in value or PATH in value):
        return encoded(value.get(PATH) if value.get(BYTES) is None else value[BYTES])
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str | os.PathLike):
        return _from_url(str(value))
    if hasattr(value, "getbands"):
        return _from_pillow(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return (
            encoded(array.item())
            if array.dtype == object and not array.ndim
            else _from_array(array)
        )
    raise TypeError(
        "ImageProcessor: an image is a file's bytes, a dict with `bytes`, a data: URL, a PIL image "
        f"or a uint8 array, not {reprlib.repr(value)}."
    )


def _from_url(text: str) -> bytes:
    start = re.match(_URL_START, text)
    if not start:
        raise ValueError(
            f"ImageProcessor: an image is the text {text[:120]!r}. No path or web address is "
            "opened here: give the file's bytes, or a data: URL in base64."
        )
    try:
        letters = "".join(text[start.end() :].split()).rstrip("=")
        return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise ValueError(f"ImageProcessor: the URL {text[:60]!r} holds no valid base64.") from None


def _from_pillow(image: Any) -> bytes:
    if image.mode in ("I", "F"):
        raise ValueError(
            f"ImageProcessor: a PIL image of mode {image.mode!r} doesn't say which value is white. "
            "Scale it to uint8."
        )
    exif = type(image.getexif())()
    exif[_ORIENTATION_TAG] = image.getexif().get(_ORIENTATION_TAG, 1)
    if image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.mode in ("PA", "RGBa") else "RGB")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, exif=exif, icc_profile=None)
    return file.getvalue()


def _from_array(array: np.ndarray) -> bytes:
    image = array[..., None] if array.ndim == 2 else array
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] > 4 or not image.size:
        raise ValueError(
            "ImageProcessor: an array of pixels must be uint8 [height, width] or [height, width, "
            f"1 to 4 channels], not {array.dtype} {list(array.shape)}."
        )
    with tf.init_scope():
        return tf.io.encode_png(image, compression=1).numpy()


def is_struct(value: Any) -> bool:
    """Whether this is `{"bytes", "path"}`, for one image or for many."""
    return isinstance(value, Mapping) and bool(value) and value.keys() <= {BYTES, PATH}


def to_tensors(images: Any) -> Any:
    """Images in any form and nesting, as a string tensor or a struct of two."""
    if is_struct(images) and images.get(BYTES) is not None:
        files = _nested(images[BYTES], _file)
        paths = _nested(
            images.get(PATH), lambda path: path if isinstance(path, bytes) else str(path or "")
        )
        return {BYTES: files} if images.get(PATH) is None else {BYTES: files, PATH: paths}
    if isinstance(images, conversion.Feature):
        return _nested(images, _file)
    return {BYTES: _nested(images, _file), PATH: _nested(images, _path)}


def _file(value: Any) -> bytes:
    """Text and missing bytes are left for the graph, which says which image is at fault."""
    value = value.get(BYTES) if is_struct(value) else value
    if value is None or isinstance(value, str | os.PathLike):
        return str(value or "").encode()
    return encoded(value)


def _path(value: Any) -> bytes:
    return os.fsencode(
        (value.get(PATH) if is_struct(value) else getattr(value, "filename", "")) or ""
    )


def _nested(values: Any, convert: Any) -> Any:
    """A string tensor of each converted leaf. Lists of lists are ragged, and arrays dense."""
    if isinstance(values, conversion.Feature):
        if values.dtype == tf.string:
            return values
        if not hasattr(values, "numpy") or isinstance(values, tf.RaggedTensor):
            raise TypeError(
                f"ImageProcessor takes the bytes of files, and got a {values.dtype.name} tensor. "
                "Leave the images undecoded, or use tf.io.encode_png."
            )
        values = values.numpy()

    def walk(value: Any) -> Any:
        value = value if isinstance(value, bytearray | memoryview) else conversion.as_list(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
            value = value.tolist()
        is_many = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 3
        return [walk(item) for item in value] if is_many else convert(value)

    leaves = walk(values)
    is_dense = isinstance(values, np.ndarray) and values.ndim > 1
    if is_dense or not isinstance(leaves, list) or not any(isinstance(row, list) for row in leaves):
        return tf.constant(leaves, tf.string)
    # A missing list, as Arrow and JSON give for an example without images, is an empty one.
    return tf.ragged.constant([row or [] for row in leaves], tf.string)


def without_data_urls(files: tf.Tensor) -> tf.Tensor:
    """Replaces each valid data: URL in a vector with the file that it holds."""
    is_url = starts(files, b"data:")

    def unwrap() -> tf.Tensor:
        text = tf.strings.regex_replace(
            tf.where(is_url, files, ""), rf"^{_URL_START}|\s|=+\s*$", ""
        )
        # The kernel reads only the alphabet that is safe in a URL.
        text = tf.strings.regex_replace(tf.strings.regex_replace(text, r"\+", "-"), "/", "_")
        is_valid = is_url & tf.strings.regex_full_match(text, _BASE64)
        return tf.where(is_valid, tf.io.decode_base64(tf.where(is_valid, text, "")), files)

    return tf.cond(tf.reduce_any(is_url), unwrap, lambda: files)
