"""Models that see images, against KerasHub's own forward pass on each conversation alone."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests import pictured
from tests.chat.parity import lists
from tests.pictured import PAIRS, ROWS, TALL, WIDE, chat, processor, tokenizer
from tests.training.decoders import decoder, seeing

FAMILIES = ["gemma3", "gemma4"]


task = functools.cache(seeing)


def alone(family, ids, mask, files):
    """Logits from KerasHub's layers, with each image encoded by itself."""
    lm, mask = task(family), np.array([mask], "int32")
    ids = np.array([ids], "int32") * (1 - mask)
    x = {"token_ids": ids, "padding_mask": np.ones_like(ids), "vision_mask": mask}
    x |= {"position_ids": np.arange(ids.size)[None], "vision_indices": np.flatnonzero(mask)[None]}
    pixels = processor(family)(list(files or [WIDE]))
    if family == "gemma3":
        x["images"] = np.array(pixels)[None]
        x["vision_indices"] = x["vision_indices"] if files else np.zeros((1, 4), "int32")
    else:
        x |= {key: np.array(value)[None, : len(files)] for key, value in pixels.items()}
    return np.array(lm({key: x[key] for key in lm.input}))[0]


def rows_for(family):
    """KerasHub's Gemma 4 is right only if a conversation's images have one shape."""
    last = ROWS[2] | {"images": [TALL, pictured.png(7, 20, 6), pictured.png(8, 20, 6)]}
    return ROWS if family == "gemma3" else [*ROWS[:2], last]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_packed_conversation_gets_the_logits_it_has_alone(family):
    examples, model = chat(family).render(rows_for(family)), kc.PackedCausalLM(task(family))
    packed = kc.PackingCollator(tokenizer(family), max_length=160, max_images=5)(examples)
    logits = np.array(model(kc.FitFormat.for_model(model).model_inputs(processor(family)(packed))))
    assert len(logits) == 1
    documents = [np.array(packed["document_ids"]) == number for number in (1, 2, 3)]
    by_ids = {tuple(np.array(packed["input_ids"])[own]): logits[own] for own in documents}
    each = lists(examples)
    for own in zip(each["input_ids"], each["vision_mask"], each["images"], strict=True):
        assert_close(by_ids[tuple(own[0])], alone(family, *own))


@pytest.mark.parametrize("family", FAMILIES)
def test_kerashub_s_own_task_takes_padded_rows(family):
    examples, lm = chat(family).render(rows_for(family)[1:]), task(family)
    batch = processor(family)(kc.CausalLMCollator(tokenizer(family))(examples))
    logits, each = np.array(lm(kc.FitFormat.for_model(lm)(batch)[0])), lists(examples)
    for found, *own in zip(
        logits, each["input_ids"], each["vision_mask"], each["images"], strict=True
    ):
        assert_close(found[: len(own[0])], alone(family, *own))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_remat_and_xla_give_the_same_gradients_to_the_encoder(family):
    packing = kc.PackingCollator(tokenizer(family), max_length=96, max_images=4)
    batch, found = processor(family)(packing(chat(family).render(ROWS))), []
    for remat, compiled in ((False, False), (True, False), (True, True)):
        model = kc.PackedCausalLM(task(family), remat=remat)
        x, y, weights = kc.FitFormat.for_model(model)(batch)

        def gradients(model=model, x=x, y=y, weights=weights):
            with tf.GradientTape() as tape:
                loss = kc.MaskedCrossentropy()(y, model(x), weights)
            own = tape.gradient(loss, model.backbone.vision_encoder.trainable_weights)
            return tf.concat([tf.reshape(each, [-1]) for each in own], 0)

        found.append((tf.function(gradients, jit_compile=True) if compiled else gradients)())
    assert np.abs(found[0]).max() > 1e-4
    for other in found[1:]:
        np.testing.assert_allclose(other, found[0], atol=1e-2 * np.abs(found[0]).max())


def test_paligemma_reads_its_prompt_both_ways_and_its_reply_one_way():
    lm, rows = task("paligemma"), [ROWS[0], {"prompt": "that", "completion": "red", "image": TALL}]
    examples = chat("paligemma").render(rows)
    batch = processor("paligemma")(kc.CausalLMCollator(tokenizer("paligemma"))(examples))
    x, y, weights = kc.FitFormat.for_model(lm)(batch)
    logits, each = np.array(lm(x)), lists(examples)
    for at, (ids, mask) in enumerate(zip(each["input_ids"], each["completion_mask"], strict=True)):
        ids, mask = np.array([ids[4:]]), np.array([mask[4:]])
        own = {"token_ids": ids, "padding_mask": np.ones_like(ids), "response_mask": mask}
        assert_close(
            logits[at, : ids.size],
            lm(own | {"images": np.array(processor("paligemma")(each["images"][at]))})[0],
        )
        assert np.array(y)[at][np.array(weights)[at] > 0].tolist() == ids[mask > 0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("share_prompt", [False, True])
def test_dpo_scores_each_answer_beside_its_own_image(share_prompt):
    model, pairs = kc.PackedCausalLM(task("gemma3")), chat("gemma3").render(PAIRS)
    collator = kc.PreferenceCollator(tokenizer("gemma3"), share_prompt=share_prompt)
    batches = kc.data.collate(tf.data.Dataset.from_tensors(pairs), collator)
    [scored] = kc.add_reference_log_probs(
        batches, task("gemma3"), image_processor=processor("gemma3"), verbose=0
    )
    each, expected = lists(pairs), []
    for at, prompt in enumerate(each["prompt_ids"]):
        answer, counts = each["rejected_ids"][at], each["rejected_assistant_masks"][at]
        mask = each["prompt_vision_mask"][at] + [0] * len(answer)
        logits = alone("gemma3", prompt + answer, mask, each["images"][at])[len(prompt) - 1 : -1]
        expected.append(np.array(tf.nn.log_softmax(logits))[range(len(answer)), answer] @ counts)
    assert abs(expected[0] - expected[1]) > 0.01
    assert_close(scored["ref_rejected_logps"], expected)
    x, y, weights = kc.FitFormat.for_model(model, "preference")(processor("gemma3")(scored))
    assert float(kc.DPOLoss()(y, model(x), weights)) == pytest.approx(np.log(2), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "paligemma"])
def test_generate_continues_as_the_model_was_trained(family):
    rows = [
        {"prompt": "<image>this", "image": WIDE},
        {"prompt": "<image>What is that", "image": TALL},
    ]
    replies = kc.generate(task(family), chat(family), rows, max_new_tokens=2)
    each = lists(chat(family, add_generation_prompt=True).render(rows))
    for reply, ids, mask, files in zip(
        replies, each["input_ids"], each["vision_mask"], each["images"], strict=True
    ):
        for new in range(2):
            if family == "paligemma":
                text = np.array([ids[4:]])
                x = {
                    "token_ids": text,
                    "padding_mask": np.ones_like(text),
                    "images": np.array(processor(family)(files)),
                }
                logits = task(family)(
                    x | {"response_mask": 1 * (np.arange(text.size) >= text.size - new)[None]}
                )[0]
            else:
                logits = alone(family, ids, mask, files)
            ids, mask = [*ids, int(np.argmax(logits[-1]))], [*mask, 0]
        assert reply == pictured.peer(family).decode(ids[-2:], skip_special_tokens=False)


def test_mistakes_are_named():
    collator = kc.CausalLMCollator(tokenizer("gemma4"))
    encoded = collator(chat("gemma4").render(ROWS))
    batch, packed = processor("gemma4")(encoded), kc.PackedCausalLM(task("gemma4"))
    for model, given, message in [
        (packed, encoded, "still files"),
        (task("gemma4"), batch, "several widths.*PackedCausalLM"),
        (kc.PackedCausalLM(decoder("Llama")), batch, "this LlamaBackbone takes"),
        (decoder("Gemma3"), batch, "this Gemma3Backbone takes .* with a vision encoder"),
    ]:
        with pytest.raises(ValueError, match=message):
            kc.FitFormat.for_model(model)(given)
    other = kc.ImageProcessor(
        family="gemma4", **pictured.PROCESSORS["gemma4"] | {"max_soft_tokens": 2}
    )
    with pytest.raises(ValueError, match="another number of tokens"):
        packed(kc.FitFormat.for_model(packed).model_inputs(other(encoded)))
