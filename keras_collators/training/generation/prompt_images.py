"""The images of prompts, as each family's own loop of generation takes them."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_collators.keys import (
    IMAGES,
    INPUT_IDS,
    PIXEL_POSITION_IDS,
    PIXEL_VALUES,
    VISION_MASK,
)
from keras_collators.media.image_processor import ImageProcessor
from keras_collators.training import signatures
from keras_collators.training.backend import Tensor
from keras_collators.training.batches import Collated
from keras_collators.training.image_layouts import ImageLayout
from keras_collators.training.packed import vision
from keras_collators.training.packed.families import hub_classes
from keras_collators.training.packed.likeness import twin


class PromptImages(NamedTuple):
    """For each prompt, its `vision_mask` and its files."""

    processor: ImageProcessor
    masks: Sequence[Sequence[int]]
    files: Sequence[Sequence[bytes]]

    def take(self, numbers: Sequence[int]) -> "PromptImages":
        masks, files = [self.masks[at] for at in numbers], [self.files[at] for at in numbers]
        return PromptImages(self.processor, masks, files)

    @property
    def precede_text(self) -> bool:
        """PaliGemma's loop puts the image before the ids itself."""
        return self.processor.family == "paligemma"

    def ready(self, backbone: keras.Model, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        """The prompts as the backbone embeds them. A placeholder's id may lie beyond its table."""
        names = hub_classes(backbone)
        is_paligemma = "PaliGemmaBackbone" in names
        if not signatures.image_options(backbone) or is_paligemma != self.precede_text:
            raise ValueError(
                f"generate got the images of {self.processor.family}, and a "
                f"{type(backbone).__name__} that doesn't take them. Pass a Gemma 3, a Gemma 4 or a "
                "PaliGemma with a vision encoder, and use kc.ImageProcessor.for_model of it."
            )
        return [
            [
                token * (1 - flag)
                for token, flag in zip(*own, strict=True)
                if not (flag and is_paligemma)
            ]
            for own in zip(prompts, self.masks, strict=True)
        ]

    def inputs(self, backbone: keras.Model, ids: np.ndarray) -> dict[str, np.ndarray]:
        """What the loop takes beside these padded prompts."""
        if not (slots := max(map(len, self.files))):
            return {}
        files = tf.constant([[*own, *[b""] * (slots - len(own))] for own in self.files])
        mask = np.zeros_like(ids)
        for row, own in zip(mask, self.masks, strict=True):
            row[: len(own)] = 0 if self.precede_text else own
        batch = self.processor(
            {INPUT_IDS: tf.constant(ids), VISION_MASK: tf.constant(mask), IMAGES: files}
        )
        if self.precede_text:
            return {IMAGES: np.asarray(batch[PIXEL_VALUES][:, 0])}
        batch |= ImageLayout(**signatures.image_options(backbone)).for_gemma(
            Collated("generate", batch)
        )
        return {key: np.asarray(value) for key, value in batch.items() if key != INPUT_IDS}


def pooling_each_image(task: keras.Model) -> keras.Model:
    """A twin of a Gemma 4 task, whose encoder pools as `PackedCausalLM` does."""
    encoder = functools.partial(_encoded, task.backbone.vision_encoder)
    return twin(task, _backbone=twin(task.backbone, vision_encoder=encoder))


def _encoded(encoder: keras.Model, inputs: Mapping[str, Tensor]) -> Tensor:
    given = [inputs[PIXEL_VALUES], inputs[PIXEL_POSITION_IDS]]
    found = vision.encode(encoder, [ops.reshape(each, (-1, *each.shape[2:])) for each in given])
    return ops.reshape(found, (-1, given[0].shape[1], *found.shape[1:]))
