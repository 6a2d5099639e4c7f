"""From a tuned model to a folder, and to replies."""

import copy
import functools
import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import transformers

import keras_collators as kc
from keras_collators.training.generation import continuations, prompt_texts
from tests.chat import parity
from tests.training.decoders import DOCUMENTS, VOCABULARY, alone, decoder, hub

WORDS = "user assistant tools what that sky sea sun blue green warm and look up call"
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]
TEMPLATE = (
    "{% for tool in tools or [] %}tools {{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }} {{ m.content }}[CLS]{% endfor %}"
    "{{ 'assistant ' if add_generation_prompt }}"
)
TOOLS = [{"type": "function", "function": {"name": "look"}}]
REPLIES = {"sky": "blue", "sea and sun and sky": "green and warm"}


def chat(*texts):
    roles = ["user", "assistant"]
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.fixture(scope="module")
def tokenizer():
    return kc.Tokenizer.from_vocabulary(PIECES, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def tuned(tokenizer):
    """A tied Llama with LoRA that has learned three replies by heart."""
    rows = [{"messages": chat(*pair)} for pair in REPLIES.items()]
    rows.append({"messages": chat("sky", "call look up"), "tools": TOOLS})
    task = decoder("Llama3", num_layers=1, tie_word_embeddings=True)
    task.backbone.enable_lora(4)
    task.backbone.token_embedding.trainable = True
    model = kc.PackedCausalLM(task)
    batch = kc.PackingCollator(tokenizer, max_length=32)(kc.ChatTokenizer(tokenizer).render(rows))
    model.compile(keras.optimizers.Adam(0.03), kc.MaskedCrossentropy())
    data = tf.data.Dataset.from_tensors(kc.FitFormat.for_model(model)(batch))
    assert model.fit(data.repeat(300), verbose=0).history["loss"][0] < 0.5
    return task, model


@pytest.mark.slow
def test_a_saved_folder_gives_the_trained_replies(tuned, tokenizer, tmp_path):
    task, model = tuned
    (tmp_path / "additional_chat_templates").mkdir()
    for name in ("additional_chat_templates/old.jinja", "notes.txt"):
        (tmp_path / name).write_text("{{ 1 }}")
    kc.save_to_preset(model, tokenizer, tmp_path)
    lm = hub.CausalLM.from_preset(str(tmp_path), preprocessor=None)
    loaded = kc.Tokenizer.from_pretrained(tmp_path)
    assert loaded.chat_template == TEMPLATE and (tmp_path / "notes.txt").exists()
    np.testing.assert_allclose(alone(lm, DOCUMENTS[:1]), alone(task, DOCUMENTS[:1]), atol=1e-4)

    sampler, questions = lm.sampler, list(REPLIES)[::-1]
    assert kc.generate(lm, loaded, questions, max_new_tokens=9) == list(REPLIES.values())[::-1]
    assert kc.generate(lm, loaded, questions, max_new_tokens=2) == ["green and", "blue"]
    rows = [{"messages": chat("sky"), "tools": TOOLS}, {"messages": chat("sky")}]
    assert kc.generate(lm, loaded, rows, max_new_tokens=9) == ["call look up", "blue"]
    assert kc.generate(lm, loaded, [chat("sky"), *rows[:1]], max_new_tokens=9)[0] == "blue"
    with pytest.raises(ValueError, match="conversation 1 ends with a reply"):
        kc.generate(lm, loaded, ["sky", {"prompt": "sky", "completion": "blue"}])
    templated = ["sky", "<|im_start|>user\nsky"]
    assert len(kc.generate(lm, loaded, templated, max_new_tokens=1)) == 2
    for prompts in (templated, {"prompt": tf.constant(templated)}):
        with pytest.raises(ValueError, match="conversation 1: `prompt` .* template twice"):
            kc.generate(lm, loaded, prompts, return_dict=True)
    assert lm.sampler is sampler and lm.generate_function is None

    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    found = theirs.apply_chat_template(chat("sky", "blue"), return_dict=True)["input_ids"]
    assert (
        found
        == kc.ChatTokenizer(tokenizer).render(chat("sky", "blue"))["input_ids"].numpy().tolist()
    )


@pytest.mark.slow
def test_samples_follow_their_seed(tuned, tokenizer):
    options = {"max_new_tokens": 3, "temperature": 50.0}
    first, again, other = (
        kc.generate(tuned[1], tokenizer, ["sky"] * 4, seed=seed, **options) for seed in (1, 1, 2)
    )
    assert first == again != other and len(set(first)) > 1


def test_adam_on_bfloat16_weights_is_refused():
    """Keras takes a step of size 0 there."""
    model = kc.PackedCausalLM(decoder("Llama", num_layers=1, dtype="bfloat16"))
    model.compile("adamw", kc.MaskedCrossentropy())
    with pytest.raises(ValueError, match="mixed_bfloat16"):
        kc.FitFormat.for_model(model)


def test_top_p_is_a_share_of_what_top_k_leaves():
    probabilities = np.tile(np.float32([0.5, 0.3, 0.15, 0.05]), (200, 1))
    for top_k, expected in ((2, {0}), (3, {0, 1})):
        sampler = continuations._sampler(continuations.Sampling(1, top_k, 0.6))
        assert set(sampler.get_next_token(probabilities).numpy()) == expected


def test_odd_sampling_works_and_a_diverged_model_is_named(tokenizer):
    task = decoder("Llama", num_layers=1)
    task.compile(run_eagerly=True)
    reply = functools.partial(kc.generate, task, tokenizer, ["sky"], max_new_tokens=2)
    assert reply(temperature=1e-40) == reply() == reply(top_k=1000, temperature=1e-4)
    task.backbone.layer_norm.scale.assign(task.backbone.layer_norm.scale * np.nan)
    with pytest.raises(ValueError, match="diverged"):
        reply()


@pytest.mark.parametrize("family", ["Gemma", "GPTNeoX", "Phi3 LongRoPE", "Qwen"])
def test_each_new_token_is_the_best_after_those_before_it(family):
    """With a cache, KerasHub gets the last three families wrong."""
    task, given = decoder(family, num_layers=1), [[7, 8, 9, 10, 11], [3, 4, 5]]
    task.compile(run_eagerly=True)
    replies = continuations.Continuer(task, continuations.Sampling(0, None, None))(
        given, [], 4, batch_size=2
    )
    for prompt, reply in zip(given, replies, strict=True):
        rows = [prompt + reply[:at] for at in range(4)]
        assert [alone(task, [row])[0, -1].argmax() for row in rows] == reply


def test_a_template_with_no_token_for_the_end_of_a_turn_stops_at_the_next_header(tokenizer):
    template = TEMPLATE.replace("[CLS]", " ")
    with pytest.raises(ValueError, match=r"never learn to stop.*(\{\{ eos.*\}\})") as refusal:
        kc.ChatTokenizer(tokenizer, chat_template=template)
    advised = template + re.search(r"\{\{.*\}\}", str(refusal.value))[0]
    options = {"chat_template": advised, "chat_template_kwargs": {"eos_token": "[SEP]"}}
    ids, mask = kc.ChatTokenizer(tokenizer, **options)(chat("sky", "blue")).values()
    assert ids[mask > 0].numpy().tolist() == [PIECES.index("blue"), PIECES.index("[SEP]")]

    layer = kc.ChatTokenizer(tokenizer, chat_template=template, train_on="all")
    [reply] = tokenizer.encode(["blue user sea"]).to_list()
    assert prompt_texts.prompts_for(layer).decode([[]], [reply]) == ["blue"]


@pytest.mark.parametrize(
    ("name", "stops", "others"),
    [
        (
            "gptoss",
            ["<|return|>", "<|call|>"],
            ["<|end|>", "<|start|>", "<|message|>", "<|channel|>"],
        ),
        (
            "glm4moe",
            ["<|user|>", "<|observation|>"],
            ["<|assistant|>", "<|system|>", "</tool_call>"],
        ),
        ("llama3_1", ["<|eot_id|>", "<|eom_id|>"], ["<|start_header_id|>", "<|end_header_id|>"]),
    ],
)
def test_a_reply_ends_where_the_model_hands_over(name, stops, others):
    peer = copy.deepcopy(parity.peer())
    peer.add_tokens(stops + others, special_tokens=True)
    peer.chat_template = parity.templates()[name]
    found = prompt_texts.prompts_for(peer).stops
    assert set(peer.convert_ids_to_tokens(found)) == {*stops, peer.eos_token}


def test_a_preset_keeps_the_template_s_variables_and_loads_after_mixed_precision(
    tokenizer, tmp_path
):
    variables = {"word": "sun ' %} {{ 1 }} 🙂", "tools": TOOLS}
    layer = kc.ChatTokenizer(
        tokenizer, chat_template="{{ word }}" + TEMPLATE, chat_template_kwargs=variables
    )
    task = decoder("Llama", num_layers=1, dtype="mixed_bfloat16")
    kc.save_to_preset(task, layer, tmp_path)
    lm = hub.CausalLM.from_preset(str(tmp_path), preprocessor=None)
    assert all(map(np.array_equal, lm.get_weights(), task.get_weights()))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for word, given in ((variables["word"], {}), ("sea", {"word": "sea"})):
        text = theirs.apply_chat_template(chat("sky"), tokenize=False, **given)
        assert text == f"{word}tools look user sky[CLS]"
    again = kc.ChatTokenizer(kc.Tokenizer.from_pretrained(tmp_path))
    assert parity.lists(again(chat("sky", "blue"))) == parity.lists(layer(chat("sky", "blue")))


@pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize`")
@pytest.mark.parametrize("family", ["Gemma3n", "Llama3"], ids=["a copied head", "int8"])
def test_a_preset_gives_the_task_s_logits(family, tokenizer, tmp_path):
    task = decoder(family)
    if family == "Llama3":
        task.quantize("int8")
    other = TEMPLATE.replace("[CLS]", "[SEP]")
    kc.save_to_preset(kc.DPOModel(task), kc.ChatTokenizer(tokenizer, chat_template=other), tmp_path)
    lm = hub.CausalLM.from_preset(str(tmp_path), preprocessor=None)
    assert np.array_equal(alone(lm, DOCUMENTS[:1]), alone(task, DOCUMENTS[:1]))
    assert (tmp_path / "chat_template.jinja").read_text() == other


def test_mistakes_are_named(tokenizer, tmp_path):
    task, plain = decoder("GPT2", num_layers=1), kc.Tokenizer.from_vocabulary([*PIECES, *"abcde"])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    mistakes = {
        "not a KerasHub preset's": lambda: kc.save_to_preset(task, tokenizer, tmp_path),
        "local folder": lambda: kc.save_to_preset(task, tokenizer, "ram://folder"),
        "KerasHub decoder.*not Dense": lambda: kc.generate(keras.layers.Dense(1), plain, ["a"]),
        "prompt 1 has 9 tokens.* 8 positions": lambda: kc.generate(task, plain, ["a", "a " * 8]),
        f"id 24.* {VOCABULARY} embeddings": lambda: kc.generate(task, plain, ["e"]),
        "no chat template": lambda: kc.generate(task, plain, [chat("sky")]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((ValueError, TypeError, FileExistsError), match=message):
            mistake()
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
