"""Through every way of cutting and packing, each image stays whole and beside its own tokens."""

import collections
import io
import itertools

import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests import pictured
from tests.chat.parity import lists
from tests.pictured import chat, png, said

TOKENIZER = pictured.tokenizer
# Gemma 4 gives these 6, 4 and 4 tokens.
SHAPES = {(8, 12): 6, (20, 6): 4, (8, 8): 4}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A store, and by each file its number of tokens and how many targets need to see it."""
    rng, rows, facts = np.random.default_rng(0), [], {}
    for _ in range(24):
        texts, files = [], []
        for _ in range(rng.integers(1, 5)):
            shapes = [list(SHAPES)[at] for at in rng.integers(0, 3, rng.integers(0, 3))]
            sizes = rng.integers(1, 7, rng.integers(1, 3))
            for shape in shapes:
                files.append(png(len(facts), *shape))
                facts[files[-1]] = SHAPES[shape], sum(sizes + 1)  # A reply ends in one more token.
            if shapes or not files:
                for turn, size in enumerate(sizes):
                    texts += [
                        "?" * rng.integers(1, 5) + "<image>" * len(shapes) * (not turn),
                        "Z" * size,
                    ]
        rows.append({"messages": said(*texts), "images": files})
    return kc.data.prepare(rows, chat("gemma4"), folder=tmp_path_factory.mktemp("store")), facts


def checked(batches, facts):
    """Counts the targets, and gives the images that were the latest for all that need them."""
    peer, targets, seen = pictured.peer("gemma4"), collections.Counter(), collections.Counter()
    for batch in map(lists, batches):
        documents = batch.get("document_ids", batch["attention_mask"])
        own = (batch[key] for key in ("input_ids", "labels", "vision_mask", "images"))
        for numbers, ids, labels, mask, files in zip(documents, *own, strict=True):
            targets.update(label for label in labels if label >= 0)
            groups = itertools.groupby(range(len(mask)), mask.__getitem__)
            runs = [list(run) for flag, run in groups if flag]
            assert not any(files[len(runs) :])
            for run, file in zip(runs, files, strict=False):
                edges = [ids[run[0] - 1], ids[run[-1] + 1]]
                assert (len(run), edges) == (facts[file][0], [peer.boi_token_id, peer.eoi_token_id])
                later = (at for at in range(run[-1], len(ids)) if numbers[at] == numbers[run[0]])
                later = itertools.dropwhile(
                    lambda at, ids=ids: ids[at] != peer.convert_tokens_to_ids("<turn|>"), later
                )
                until = itertools.takewhile(lambda at, mask=mask: not mask[at], later)
                seen[file] += sum(labels[at] >= 0 for at in until)
    return targets, {file for file, count in seen.items() if count >= facts[file][1]}


def packed_by(route, store, max_length, **options):
    if route == "store":
        return store.packed(max_length, 3, **options)
    return kc.data.pack(
        store.examples(5),
        kc.PackingCollator(TOKENIZER("gemma4"), max_length=max_length, **options),
        3,
        buffer_size=7,
    )


@pytest.mark.parametrize("route", ["store", "pack"])
@pytest.mark.parametrize(("max_length", "max_images"), [(58, 8), (75, 8), (400, 8)])
def test_a_split_trains_each_target_once_and_each_answer_with_its_images(
    data, route, max_length, max_images
):
    store, facts = data
    batches = packed_by(route, store, max_length, max_images=max_images)
    assert batches.element_spec["images"].shape == (3, max_images)
    wanted = (np.compress(each["completion_mask"], each["input_ids"]) for each in store)
    assert checked(batches, facts) == (collections.Counter(np.concatenate([*wanted])), {*facts})
    report = kc.describe(batches, TOKENIZER("gemma4"), "causal_lm")
    assert (report.flags, report.images >= len(facts)) == ({}, True)


@pytest.mark.parametrize("route", ["store", "pack"])
def test_other_cuts_spare_images_or_are_refused(data, route):
    store, facts = data
    for overlong in ("truncate", "drop"):
        assert checked(packed_by(route, store, 45, max_images=6, overlong=overlong), facts)[1]
    for max_length, options, message in [
        (40, {}, "an answer would be trained without its image"),
        (400, {"max_images": 1}, "max_images"),
        (400, {"strategy": "wrap"}, "inside an image"),
    ]:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
            list(packed_by(route, store, max_length, **{"max_images": 8} | options))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_are_cut_around_images(data, side):
    store, facts = data
    for limit in (21, 30):
        layer = kc.CausalLMCollator(
            TOKENIZER("gemma4"), max_length=limit, truncation_side=side, padding_side=side
        )
        assert checked(kc.data.collate(store.examples(8), layer), facts)[1]


def test_a_compiled_packer_moves_pixels_as_an_eager_one_moves_files(data):
    examples, processor = next(iter(data[0].examples(4))), pictured.processor("gemma4")
    layer = kc.PackingCollator(TOKENIZER("gemma4"), max_length=64, max_images=6, num_rows=12)
    padded = processor(kc.PaddingCollator(TOKENIZER("gemma4"))(examples))
    found, expected = tf.function(layer, jit_compile=True)(padded), processor(layer(examples))
    assert lists(found) == lists(expected)


def test_a_blend_mixes_images_with_plain_text(data, tmp_path):
    store, facts = data
    text = kc.data.prepare([{"text": "a dog"}] * 9, TOKENIZER("gemma4"), folder=tmp_path)
    assert checked(kc.data.blend([text, store], [1, 4]).packed(64, 2), facts)[1] == {*facts}
    assert f"Images    {len(facts)}" in str(store)


def test_show_draws_each_image_once(monkeypatch):
    batch, shown = (
        kc.CausalLMCollator(TOKENIZER("gemma4"))(chat("gemma4").render(pictured.ROWS)),
        [],
    )
    kc.show(batch, TOKENIZER("gemma4"), file=(file := io.StringIO()), width=400)
    assert "<|image> [image: 6 tokens] <image|>" in file.getvalue()
    monkeypatch.setattr(
        "keras_collators.inspection.view.View.display", lambda view, _: shown.append(view)
    )
    for each in (batch, pictured.processor("gemma4")(batch)):
        kc.show(each)
    assert [view._repr_html_().count('<img src="data:image/png') for view in shown] == [4, 4]


def test_a_reply_whose_image_is_cut_off_is_not_trained():
    options = {"max_length": 14, "truncation_side": "left"}
    for layer, rows in (
        (kc.CausalLMCollator(TOKENIZER("gemma4"), **options), pictured.ROWS[:1]),
        (kc.PreferenceCollator(TOKENIZER("gemma4"), **options), pictured.PAIRS),
    ):
        batch = layer(chat("gemma4").render(rows))
        assert (np.max(batch["vision_mask"]), np.max(batch["labels"])) == (0, -100)


@pytest.mark.parametrize("kind", [kc.CausalLMCollator, kc.PreferenceCollator])
def test_nor_is_one_that_loses_the_first_of_two(kind):
    answers = (
        {"completion": "A"} if kind is kc.CausalLMCollator else {"chosen": "A", "rejected": "B"}
    )
    row = {"prompt": "<image><image>", "images": [pictured.TALL, pictured.SQUARE], **answers}
    examples = chat("gemma4").render([row])
    whole = kind(TOKENIZER("gemma4"))(examples)
    start = int(np.argmax(whole["vision_mask"][0])) - 1
    for cut, is_trained in ((start, True), (start + 1, False)):
        limit = whole["input_ids"].shape[1] - cut
        batch = kind(TOKENIZER("gemma4"), max_length=limit, truncation_side="left")(examples)
        assert (np.max(batch["labels"]) >= 0) == is_trained
