"""What a release stores of the layers, losses, models and token stores that 0.2.0 did not have."""

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import keras_collators as kc
from tests import pictured
from tests.releases import cases
from tests.releases.cases import SPEC, Case, rows, tensors
from tests.releases.later_cases import logits, once
from tests.training.decoders import seeing

URLS = tf.constant([pictured.url(file) for file in (pictured.WIDE, pictured.TALL)])
PAIRS = {"prompt_ids": rows(3, 5), "chosen_ids": rows(2, 4), "rejected_ids": rows(3, 1)}


def media():
    chats = {"prompt": tf.constant(["<image>this", "that"]), "completion": tf.constant(["A", "B"])}
    clips = {
        "audio": tf.ragged.constant(
            [np.sin(np.arange(size) / 7) for size in (900, 1300)], tf.float32
        )
    }
    found = {
        f"{family}_pixels": once(pictured.processor(family), URLS)
        for family in ("gemma3", "gemma4")
    }
    return found | {
        "log_mel": once(kc.AudioProcessor(feature_size=8, chunk_length=0.1), clips),
        "chat_with_images": once(
            pictured.chat("gemma4", prepend_images=True), chats | {"image": URLS}
        ),
    }


def answers():
    judged = {"prompt_ids": rows(3, 5), "completion_ids": rows(2, 4), "label": [1, 0]}
    groups = {
        "prompt_ids": tf.ragged.constant(rows(3)),
        "completion_ids": tf.ragged.constant([rows(2, 4)]),
        "rewards": tf.constant([[1.0, 0.0]]),
    }
    collated = {
        "preference": (kc.PreferenceCollator(SPEC, share_prompt=True), tensors(PAIRS)),
        "unpaired_preference": (kc.UnpairedPreferenceCollator(SPEC), tensors(judged)),
        "rollouts": (kc.RolloutCollator(SPEC), groups),
    }
    losses = {
        "preference": [kc.SimPOLoss(), kc.ORPOLoss(), kc.DPOLoss(loss_type="ipo", sft_weight=0.5)],
        "unpaired_preference": [kc.KTOLoss(desirable_weight=2.0), kc.RewardMargin(kc.KTOLoss())],
        "rollouts": [kc.GRPOLoss(on_policy=True)],
    }
    references = {
        "preference": ["ref_chosen_logps", "ref_rejected_logps"],
        "unpaired_preference": ["ref_logps", "ref_KL_logps"],
    }
    found = {}
    for task, (layer, examples) in collated.items():
        found[f"{task}_rows"] = once(layer, examples)
        batch = dict(layer(examples)) | {key: logits(2) - 9 for key in references.get(task, ())}
        _, y, weights = kc.FitFormat(task, ["token_ids", "document_ids", "branch_ids"])(batch)
        for loss in losses[task]:
            found[f"{task}_{loss.name}"] = Case(
                loss, [([y, logits(*y.shape[:2], 100), weights], {})]
            )
    return found


def layers():
    return media() | answers()


def models():
    def with_signature(model, x):
        return once(model, x), {
            k: tf.TensorSpec([None, None, *v.shape[2:]], v.dtype) for k, v in x.items()
        }

    keras.utils.set_random_seed(0)
    rewards = kc.RewardModel(keras_hub.models.LlamaBackbone(100, 1, 2, 8, 16, 1))
    sighted = kc.PackedCausalLM(seeing("gemma3"))
    tf.random.set_seed(None)
    texts = kc.FitFormat.for_model(rewards).model_inputs(kc.PaddingCollator(SPEC)(cases.TEXT))
    packing = kc.PackingCollator(pictured.tokenizer("gemma3"), max_length=48)
    batch = pictured.processor("gemma3")(packing(pictured.chat("gemma3").render(pictured.ROWS[:2])))
    return {
        "rewards": with_signature(rewards, texts),
        "packed_gemma3": with_signature(
            sighted, kc.FitFormat.for_model(sighted).model_inputs(batch)
        ),
    }


def prepare_stores(folder):
    texts = [{"text": "a cat or a dog, " * size} for size in range(1, 12)]
    kc.data.prepare(texts, pictured.tokenizer("gemma3"), folder=folder / "texts")
    kc.data.prepare(pictured.ROWS * 3, pictured.chat("gemma3"), folder=folder / "chats")
    kc.data.prepare(pictured.PAIRS, pictured.chat("gemma3"), folder=folder / "pairs")
