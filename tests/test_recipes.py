"""Runs each program of the recipes on copies of the lines that its page shows."""

import functools
import math
import re
from pathlib import Path

import keras
import keras_hub
import numpy as np
import pytest

import keras_collators as kc
from tests import manual, pictured
from tests.training.decoders import seeing

pytestmark = pytest.mark.slow

PAGE = "".join(page.read_text(encoding="utf-8") for page in manual.RECIPES)
SECTIONS = dict(re.findall(r"^## ([^\n]*)(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE))
# A block that has a name after its language shows that file.
FILES = dict(re.findall(r"^```\w+ (\S+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))

hub = keras_hub.models
TINY = {"num_layers": 1, "hidden_dim": 32, "intermediate_dim": 32}
LLAMA = {"num_query_heads": 1, "num_key_value_heads": 1, "tie_word_embeddings": True, **TINY}
STAND_INS = {
    "google-bert/bert-base-cased": lambda: hub.BertBackbone(28996, num_heads=1, **TINY),
    "facebook/bart-base": lambda: hub.BartBackbone(50265, num_heads=1, dropout=0, **TINY),
    "HuggingFaceTB/SmolLM2-135M": lambda: hub.Llama3Backbone(49152, **LLAMA),
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda: hub.Llama3Backbone(49152, **LLAMA),
    "sentence-transformers/all-MiniLM-L6-v2": lambda: hub.BertBackbone(30522, num_heads=1, **TINY),
}


def program(title):
    return "\n".join(code for code, _ in manual.blocks_in(SECTIONS[title]))


def write(name, copies, numbered=None):
    """Equal rows stay on one side of a split, so a number before the text `numbered` parts them."""
    lines = FILES[name].splitlines(keepends=True)
    header = int(name.endswith(("csv", "tsv")))
    rows = lines[header:] * copies
    if numbered:
        rows = [row.replace(numbered, f" {at}{numbered}", 1) for at, row in enumerate(rows)]
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(lines[:header] + rows), encoding="utf-8")


def run(title):
    """The recipe's model, after the recipe has run."""
    names = {"__name__": "__main__"}
    exec(compile(program(title), title, "exec"), names)
    return names["model"]


def last_loss(model, name="loss"):
    return model.history.history[name][-1]


def assert_saved(folder, backbone):
    ids = np.arange(100, 104)[None]
    x = {name: ids if "token_ids" in name else np.ones_like(ids) for name in backbone.input}
    loaded = load_preset(folder)
    found, wanted = (keras.tree.flatten(each(x)) for each in (loaded, backbone))
    np.testing.assert_allclose(found[0], wanted[0], atol=1e-4)


load_preset = hub.Backbone.from_preset


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_COLLATORS_CACHE", str(tmp_path / "cache"))
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def one_trace(monkeypatch):
    """Keras traces a step twice if the optimizer makes its variables there."""
    fit = keras.Model.fit

    @functools.wraps(fit)
    def built_first(model, *args, **options):
        if not isinstance(model, kc.PackedCausalLM | kc.RewardModel):  # These do it themselves.
            model.optimizer.build(model.trainable_weights)
        return fit(model, *args, **options | {"verbose": 0})

    monkeypatch.setattr(keras.Model, "fit", built_first)


@pytest.fixture
def last_line(capsys):
    return lambda: capsys.readouterr().out.splitlines()[-1]


@pytest.fixture
def stand_ins(monkeypatch):
    """Swaps each pretrained model for a tiny untrained one, which needs a higher learning rate.

    Packed rows get shorter too, since the logits of a real vocabulary take most of a step's time.
    """

    def backbone(preset):
        return STAND_INS[preset.removeprefix("hf://")]()

    def task(kind):
        return lambda preset, **options: kind(backbone(preset), **options)

    adamw = keras.optimizers.AdamW
    monkeypatch.setattr(keras.optimizers, "AdamW", lambda rate: adamw(400 * rate))
    packing = kc.PackingCollator
    monkeypatch.setattr(
        kc, "PackingCollator", lambda spec, max_length: packing(spec, max_length=64)
    )
    packed = kc.data.TokenStore.packed
    monkeypatch.setattr(
        kc.data.TokenStore, "packed", lambda store, *_, **more: packed(store, 64, 1, **more)
    )
    monkeypatch.setattr(hub.Backbone, "from_preset", backbone)
    monkeypatch.setattr(hub.CausalLM, "from_preset", task(hub.Llama3CausalLM))
    monkeypatch.setattr(hub.Seq2SeqLM, "from_preset", task(hub.BartSeq2SeqLM))


def test_pretrain_an_encoder():
    write("corpus.txt", 100, numbered=".")
    model = run("Pretrain an encoder")
    assert last_loss(model, "val_loss") < math.log(30522) - 1
    assert_saved("encoder", model.backbone)


def test_pretrain_a_decoder():
    write("web/000.jsonl", 100, numbered=".")
    model = run("Pretrain a decoder")
    assert last_loss(model, "val_loss") < math.log(50257) - 1
    assert_saved("pretrained", model.backbone)


def test_tag_words(stand_ins, last_line):
    write("tagged.jsonl", 40)
    run("Tag words")
    assert last_line() == "B-PER I-PER O O B-LOC"


def test_answer_questions(stand_ins, last_line):
    write("questions.jsonl", 40)
    run("Answer questions")
    assert last_line() == "Ada Lovelace"


def test_translate(stand_ins, last_line):
    write("sentences.tsv", 40)
    model = run("Translate")
    assert last_line() == "Die Katze schläft."
    assert_saved("translator", model.backbone)


def test_tune_a_chat_model(stand_ins, last_line, monkeypatch):
    fast = keras.optimizers.AdamW
    monkeypatch.setattr(keras.optimizers, "AdamW", lambda rate: fast(rate / 2))
    # The stand-in is too small to tell two prompts apart in a few steps, so one reply prevails.
    first, second = FILES["chats.jsonl"].splitlines(keepends=True)
    others = "".join(first.replace("?", f" {number}?") for number in range(60))
    Path("chats.jsonl").write_text(others + second, encoding="utf-8")
    model = run("Tune a chat model")
    assert last_line() == str(["I am the ferry's timetable."])
    assert last_loss(model, "val_loss") < 1
    assert_saved("tuned", model.backbone)


def test_the_readme_shows_that_program():
    [[code, _]] = manual.blocks(manual.README)
    assert program("Tune a chat model") == code


def test_the_notebook(monkeypatch):
    """Only the download is swapped for a stand-in, so the last cell loads what was saved."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stand_in = hub.Llama3CausalLM(STAND_INS[name]())
    load, adamw = hub.CausalLM.from_preset, keras.optimizers.AdamW
    monkeypatch.setattr(
        hub.CausalLM,
        "from_preset",
        lambda preset, **options: stand_in if preset == f"hf://{name}" else load(preset, **options),
    )
    monkeypatch.setattr(keras.optimizers, "AdamW", lambda rate: adamw(100 * rate))
    names = {"__name__": "__main__"}
    for cell in manual.cells("code"):
        exec(compile(cell, manual.NOTEBOOK.name, "exec"), names)
    assert last_loss(names["model"], "val_loss") < math.log(49152) / 2
    assert names["replies"][0].startswith("The last")
    assert_saved("ferry_model", stand_in.backbone)


@pytest.fixture
def small_gemma(stand_ins, monkeypatch):
    tokenizer = pictured.tokenizer("gemma3")
    monkeypatch.setattr(kc.Tokenizer, "from_pretrained", lambda _: tokenizer)
    monkeypatch.setattr(hub.CausalLM, "from_preset", lambda *_, **__: seeing("gemma3"))
    Path("cat.png").write_bytes(pictured.WIDE)


def test_tune_on_conversations_with_images(small_gemma, last_line):
    write("pictures.jsonl", 30)
    assert last_loss(run("Tune on conversations with images")) < math.log(pictured.VOCABULARY) - 1
    assert last_line().startswith("['A")


def test_tune_on_preferences_with_images(small_gemma):
    write("picture_pairs.jsonl", 8)
    assert last_loss(run("Tune on preferences with images")) < math.log(2) - 0.01


def test_tune_on_preferences(stand_ins):
    write("pairs.jsonl", 30, numbered='", "chosen')
    model = run("Tune on preferences")
    assert last_loss(model) < math.log(2) - 0.01
    assert last_loss(model, "val_reward_accuracy") > 0.9
    assert_saved("preferred", model.backbone)


def test_tune_on_preferences_with_no_reference(stand_ins):
    write("pairs.jsonl", 30, numbered='", "chosen')
    model = run("Tune on preferences with no reference")
    assert max(last_loss(model, "val_loss"), last_loss(model)) < math.log1p(math.exp(0.5)) - 0.1


def test_tune_on_good_and_bad_replies(stand_ins, monkeypatch):
    split = kc.data.TokenStore.split
    monkeypatch.setattr(kc.data.TokenStore, "split", lambda store, _: split(store, 0.2))
    write("judged.jsonl", 20, numbered='", "completion')
    model = run("Tune on good and bad replies")
    assert last_loss(model) < 0.5
    assert last_loss(model, "reward_margin") > 0


def test_train_a_reward_model(stand_ins, last_line):
    write("pairs.jsonl", 30, numbered='", "chosen')
    assert last_loss(run("Train a reward model"), "val_reward_accuracy") == 1
    assert last_line() == "Ten minutes on foot."


def test_tune_on_rewards(stand_ins):
    """A stand-in seldom guesses a sum, so the example's test shows a reward that rises."""
    write("tasks.jsonl", 1)
    model = run("Tune on rewards")
    factors = [weight for weight in model.trainable_weights if "kernel_b" in weight.name]
    assert factors and all(np.any(factor) for factor in factors)
    assert_saved("rewarded", model.backbone)


def test_train_on_code(stand_ins):
    write("src/shapes.py", 45)
    model = run("Train on code")
    assert last_loss(model) < math.log(49152) - 1
    assert_saved("coder", model.backbone)


def train_with_the_jax_backend():
    """tests/training/other_backend.py runs this in its process with that backend."""
    write("corpus.txt", 60)
    assert keras.backend.backend() == "jax"
    assert last_loss(run("Train with the JAX backend")) < math.log(50257) - 0.5


def test_write_your_own_collator():
    write("corpus.txt", 1000)
    # Always guessing the rate of 15% scores 0.42.
    assert last_loss(run("Write your own collator")) < 0.3


def test_serve_text(stand_ins, last_line):
    write("reviews.csv", 40)
    run("Serve text")
    assert last_line() == "[b'good' b'bad']"
