"""What the layer tests share."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

import keras_collators as kc

PAD, BOS, EOS, MASK, UNK = range(5)
FIRST_ORDINARY, FIRST_SENTINEL = 5, 90


def spec(**changes):
    """Ids 0 to 4 and the ten sentinels from 90 are special; odd ids continue a word."""
    arguments = {
        "vocab_size": 100,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "mask_token_id": MASK,
        "special_token_ids": [UNK, *range(FIRST_SENTINEL, 100)],
        "continuation_ids": range(5, FIRST_SENTINEL, 2),
    }
    return kc.TokenizerSpec(**{**arguments, **changes})


SPEC = spec()


def random_rows(rng, count, longest, shortest=0):
    lengths = rng.integers(shortest, longest + 1, count)
    return [rng.integers(FIRST_ORDINARY, FIRST_SENTINEL, length).tolist() for length in lengths]


def padded(rows, width=None, fill=PAD, side="right"):
    width = max(map(len, rows)) if width is None else width
    gaps = [[fill] * (width - len(row)) for row in rows]
    return [
        row + gap if side == "right" else gap + row for row, gap in zip(rows, gaps, strict=True)
    ]


def cut(row, limit, side="right"):
    if limit is None:
        return row
    return row[:limit] if side == "right" else row[max(len(row) - limit, 0) :]


def lists(batch):
    """A layer's output as Python values."""
    if isinstance(batch, dict):
        return {name: lists(feature) for name, feature in batch.items()}
    return batch.to_list() if isinstance(batch, tf.RaggedTensor) else np.asarray(batch).tolist()


def real_rows(batch, key="input_ids"):
    rows = zip(lists(batch[key]), lists(batch["attention_mask"]), strict=True)
    return [[value for value, real in zip(*row, strict=True) if real] for row in rows]


def ragged(features, dtype=tf.int32):
    return {
        name: tf.ragged.constant(value, dtype, 1 if name == "offset_mapping" else None)
        for name, value in features.items()
    }


def signature(batch, batch_size=None):
    """Specs that fix no ragged size, and no batch size unless given."""

    def relax(feature):
        shape = [batch_size, *feature.shape[1:]]
        if isinstance(feature, tf.RaggedTensor):
            return tf.RaggedTensorSpec(shape, feature.dtype, feature.ragged_rank)
        return tf.TensorSpec(shape, feature.dtype)

    return tf.nest.map_structure(relax, batch)


def symbolic(batch, prefix=""):
    return {
        name: keras.Input(
            value.shape[1:],
            dtype=value.dtype.name,
            name=prefix + name,
            ragged=isinstance(value, tf.RaggedTensor),
        )
        for name, value in batch.items()
    }


@dataclasses.dataclass(eq=False)
class Row:
    """One line of the table of layers: a class, arguments that make it static, and a batch."""

    layer: type
    options: dict
    features: dict

    @property
    def is_random(self):
        return "seed" in self.options

    @property
    def call(self):
        return {"seed": [3, 4]} if self.is_random else {}

    def build(self, **changes):
        return self.layer(SPEC, **{**self.options, **changes})

    def ragged(self, dtype=tf.int32):
        return ragged(self.features, dtype)

    def dense(self, dtype=tf.int32):
        fills = {"labels": -100, "word_labels": -100, "word_ids": -1, "chinese_ref": -1}

        def pad(name, value):
            if not isinstance(value, tf.RaggedTensor):
                return value
            if self.options.get("padding_side") == "left":
                return value[:, ::-1].to_tensor(fills.get(name, 0))[:, ::-1]
            return value.to_tensor(fills.get(name, 0))

        return {name: pad(name, value) for name, value in self.ragged(dtype).items()}
