"""One file to its pixels."""

import tensorflow as tf

from keras_collators.media import image_bmp, image_gif
from keras_collators.media.image_bytes import after, among, octets

_PNG_GREY, _PNG_RGB = 0, 2


def decode(file: tf.Tensor, kind: tf.Tensor, ratio: int = 1) -> tf.Tensor:
    """uint8 `[height, width, 1 or 3]` as it is stored, on white where it is transparent.

    `kind` indexes `image_headers.FORMATS`. A JPEG comes out `ratio` times smaller.
    """
    decoders = [
        # The default transform is off by up to 13 levels.
        lambda: tf.io.decode_jpeg(file, ratio=ratio, dct_method="INTEGER_ACCURATE"),
        lambda: _png(file),
        lambda: tf.raw_ops.DecodeImage(contents=file, expand_animations=False),
        lambda: image_gif.decode(file),
        lambda: image_bmp.decode(file),
    ]
    image = tf.ensure_shape(tf.switch_case(kind, decoders), [None] * 3)
    has_alpha = tf.equal(tf.shape(image)[2] % 2, 0)
    return tf.cond(has_alpha, lambda: _on_white(image), lambda: image)


def _png(file: tf.Tensor) -> tf.Tensor:
    """A grey or RGB file may name one transparent colour, which the kernel drops by default."""

    def with_colour_key() -> tf.Tensor:
        image = tf.io.decode_png(file, channels=4)
        # Where the kernel has to make up the alpha of a 1-bit file, it writes 1 for opaque.
        return tf.where(image[..., 3:] > 0, image[..., :3], tf.constant(255, tf.uint8))

    has_key = among(octets(file, 25, 1)[0], _PNG_GREY, _PNG_RGB)
    has_key &= tf.not_equal(after(file[None], b"tRNS")[0], "")
    return tf.cond(has_key, with_colour_key, lambda: tf.io.decode_png(file))


def _on_white(image: tf.Tensor) -> tf.Tensor:
    height, width, channels = tf.unstack(tf.shape(image), 3)
    # With a channel in each row, the arithmetic runs along memory.
    planes = tf.transpose(tf.reshape(image, [-1, channels]))
    colours, alpha = planes[:-1], planes[-1:]

    def blend() -> tf.Tensor:
        ink = (255 - tf.cast(colours, tf.float32)) * (tf.cast(alpha, tf.float32) / 255)
        return tf.cast(255.5 - ink, tf.uint8)

    blended = tf.cond(tf.reduce_min(alpha) < 255, blend, lambda: colours)
    return tf.reshape(tf.transpose(blended), [height, width, channels - 1])
