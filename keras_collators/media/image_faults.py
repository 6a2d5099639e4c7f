"""Why a file gives no pixels, in words that follow its name."""

import tensorflow as tf

from keras_collators.media import image_headers
from keras_collators.media.image_headers import ImageHeaders

# JPEG's own limit. It bounds what a thin image takes between the two passes of a resize.
MAX_SIDE = 65_535

_CONVERT = "Convert it to JPEG, PNG, WebP, GIF or BMP"
_OTHER_FORMATS = {
    "an AVIF": r"\C{4}ftyp(\C{4}){0,6}avi[fs]",
    "a HEIC": r"\C{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "a video": r"\C{4}ftyp|\x1aE",
    "a TIFF": r"II[*+]\x00|MM\x00[*+]",
    "a JPEG XL or JPEG 2000": r"\x00{3}\x0c(JXL |jP  )",
    "a PDF": r"%PDF",
    "an SVG": r"\x{feff}?\s*(<\?xml\C*?|<!--\C*?)?<(!DOCTYPE )?svg",
}
_HTML = r"(?i)\x{feff}?\s*<(!doctype html|html|head|body)\C*"
_NO_IMAGES = {
    _HTML: "is an HTML page. Download the image again",
    r"version https://git-lfs\C*": "is a Git LFS pointer. Run `git lfs pull`",
    r"data:\C*": "is a data: URL that holds no valid base64",
}
_PATH = r"[^\x00-\x1f<]+"
_VARIANTS = {"JPEG": "is a lossless or 12-bit JPEG", "BMP": "is a compressed or unusual BMP"}


def from_headers(files: tf.Tensor, headers: ImageHeaders, max_pixels: int) -> tf.Tensor:
    """The causes that need no decoding, and "" for each file that may be decoded."""
    height, width = headers.height, headers.width
    is_too_long = tf.maximum(height, width) > MAX_SIDE
    has_too_many = tf.cast(height, tf.float64) * tf.cast(width, tf.float64) > max_pixels
    has_no_size = tf.minimum(height, width) <= 0

    def explain() -> tf.Tensor:
        size = (
            "is " + tf.strings.as_string(width) + " x " + tf.strings.as_string(height) + " pixels"
        )
        variants = [
            f"{_VARIANTS.get(name)}. Save it as a PNG" for name in (*image_headers.FORMATS, "")
        ]
        causes = [
            (tf.equal(headers.kind, image_headers.UNKNOWN), _unknown(files)),
            (has_no_size, damaged(headers.kind)),
            (~headers.is_supported, tf.gather(variants, headers.kind)),
            (is_too_long, size + f", and a side may have at most {MAX_SIDE:,}. Shrink it"),
            (has_too_many, size + f", over max_pixels={max_pixels}. Shrink it, or raise the limit"),
        ]
        return _first_that_holds(causes, "")

    is_faulty = is_too_long | has_too_many | has_no_size | ~headers.is_supported
    return tf.cond(tf.reduce_any(is_faulty), explain, lambda: tf.zeros_like(files))


def damaged(kind: tf.Tensor) -> tf.Tensor:
    names = (*image_headers.FORMATS, "")
    return tf.gather([f"is a {name} file that is truncated or damaged" for name in names], kind)


def _unknown(files: tf.Tensor) -> tf.Tensor:
    head = tf.strings.substr(files, 0, 512)
    known = {
        rf"(?:{start})\C*": f"is {name} file. {_CONVERT}" for name, start in _OTHER_FORMATS.items()
    }
    causes = [(tf.equal(head, ""), "is empty, or its bytes were never read")]
    causes += [
        (tf.strings.regex_full_match(head, p), why) for p, why in (_NO_IMAGES | known).items()
    ]
    text = tf.strings.substr(head, 0, 120, unit="UTF8_CHAR")
    advice = "'. No path or web address is opened here: give the file's bytes"
    causes.append((tf.strings.regex_full_match(head, _PATH), "is the text '" + text + advice))
    return _first_that_holds(causes, f"is in no known format. {_CONVERT}")


def _first_that_holds(causes: list[tuple[tf.Tensor, tf.Tensor]], otherwise: str) -> tf.Tensor:
    found = tf.constant(otherwise)
    for holds, cause in reversed(causes):
        found = tf.where(holds, cause, found)
    return found


def refuse(faults: tf.Tensor, names: tf.Tensor | None) -> list[tf.Operation]:
    """Fails on the first fault. An image without a name is called by its place."""
    faulty = tf.where(tf.not_equal(faults, ""))[:1, 0]
    if tf.executing_eagerly() and not len(faulty):
        return []
    name = "image " + tf.strings.as_string(faulty)
    if names is not None:
        given = tf.gather(names, faulty)
        name = tf.where(tf.equal(given, ""), name, given)
    message = tf.strings.reduce_join(
        "ImageProcessor: " + name + " " + tf.gather(faults, faulty) + "."
    )
    if tf.executing_eagerly():
        raise ValueError(message.numpy().decode(errors="replace"))
    return [tf.raw_ops.Assert(condition=tf.equal(tf.size(faulty), 0), data=[message])]
