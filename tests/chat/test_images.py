"""Images in conversations, in every way of giving them, against transformers' processors."""

import io
import json
import re

import datasets
import keras
import numpy as np
import pytest
import tensorflow as tf
import transformers
from PIL import Image

import keras_collators as kc
from tests import pictured
from tests.chat import parity
from tests.chat.parity import layer_for, lists
from tests.pictured import PAIRS, ROWS, SQUARE, TALL, WIDE, chat, said, url


def with_parts(row, image=lambda at, file: {"type": "image"}):
    """The row as TRL spells it. `image` makes the part of each."""
    files = iter(enumerate(row["images"]))

    def parts(text):
        pieces = filter(None, re.split("(<image>)", text))
        return [
            image(*next(files)) if p == "<image>" else {"type": "text", "text": p} for p in pieces
        ]

    return row | {"messages": [m | {"content": parts(m["content"])} for m in row["messages"]]}


def opened(files):
    return [Image.open(io.BytesIO(file)) for file in files]


def transformers_ids(family, row):
    peer = pictured.peer(family)
    text = peer.apply_chat_template(with_parts(row)["messages"], tokenize=False)
    if family == "gemma3":
        both = transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(), peer, None, 4)
        images = opened(row["images"]) or None
        return both(images, text, add_special_tokens=False)["input_ids"][0]
    # Gemma 4's whole processor needs torch. An image of 6 tokens keeps its shape as best it can.
    counts = iter({WIDE: 6, TALL: 4, SQUARE: 4}[file] for file in row["images"])
    text = re.sub(r"<\|image\|>", lambda m: f"<|image>{m[0] * next(counts)}<image|>", text)
    return peer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_both_routes_give_the_processor_s_ids_and_train_on_no_image(family):
    found, peer = lists(chat(family).render(ROWS)), pictured.peer(family)
    assert found == lists(chat(family)(ROWS))
    assert found["input_ids"] == [transformers_ids(family, row) for row in ROWS]
    assert found["images"] == [row["images"] for row in ROWS]
    ids, mask, trained = (
        sum(found[k], []) for k in ("input_ids", "vision_mask", "completion_mask")
    )
    assert mask == [token == peer.image_token_id for token in ids]
    assert peer.decode(np.compress(trained, ids), skip_special_tokens=True) == "A catA dogredone"
    everything = lists(chat(family, train_on="all").render(ROWS))["completion_mask"]
    assert not np.dot(sum(everything, []), mask)


def test_paligemma_s_image_comes_first():
    peer = pictured.peer("paligemma")
    images = transformers.SiglipImageProcessorPil(
        size={"height": 8, "width": 8}, image_seq_length=4
    )
    both = transformers.PaliGemmaProcessor(
        images, peer.__class__(**peer.init_kwargs | {"tokenizer_object": peer.backend_tokenizer})
    )
    expected = both(opened([WIDE]), "<image>What is this", suffix="A cat", return_tensors="np")
    for prompt in ("What is this", "What is this\n<image>"):
        found = lists(chat("paligemma")({"prompt": prompt, "completion": "A cat", "image": WIDE}))
        assert found["input_ids"] == expected["input_ids"][0].tolist()
        assert found["completion_mask"] == expected["token_type_ids"][0].tolist()
    with pytest.raises(
        ValueError, match="PaliGemma takes one image for each example, and it has 0"
    ):
        chat("paligemma")(ROWS[1])


def inline(key, wrap=url):
    return lambda row: {
        "messages": with_parts(row, lambda _, f: {"type": key, key: wrap(f)})["messages"]
    }


def with_paths(row):
    return row | {"images": [f"{hash(file)}.png" for file in row["images"]]}


SPELLINGS = {
    "paths": with_paths,
    "urls": lambda row: row | {"images": list(map(url, row["images"]))},
    "parts": lambda row: with_paths(with_parts(row)),
    "indexes": lambda row: with_paths(
        with_parts(row, lambda at, _: {"type": "image", "index": at, "text": None})
    ),
    "openai": inline("image_url", lambda file: {"url": url(file), "detail": "low"}),
    "one or several": lambda row: (
        with_paths(row) if row != ROWS[0] else {"messages": row["messages"], "image": url(WIDE)}
    ),
    "qwen": inline("image", lambda file: f"{hash(file)}.png"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_in_any_spelling_gives_the_same_by_every_route(spelling, tmp_path):
    for file in (WIDE, TALL, SQUARE):
        (tmp_path / f"{hash(file)}.png").write_bytes(file)
    path, layer = tmp_path / "chats.jsonl", chat("gemma3")
    path.write_text("".join(json.dumps(SPELLINGS[spelling](row)) + "\n" for row in ROWS))
    expected, rows = lists(layer.render(ROWS)), kc.data.from_files(path, 3)
    store = kc.data.prepare(path, layer, folder=tmp_path / "store")
    assert list(map(lists, store.examples(3))) == [expected]
    assert list(map(lists, rows.map(layer))) == [expected]
    assert [lists(layer.render(batch)) for batch in rows] == [expected]


def test_tables_and_python_objects(tmp_path):
    layer = chat("gemma3")
    expected = lists(layer.render(ROWS))
    stored = [row | {"images": [{"bytes": f, "path": None} for f in row["images"]]} for row in ROWS]
    table = datasets.Dataset.from_list(stored).cast_column(
        "images", datasets.List(datasets.Image())
    )
    assert list(map(lists, kc.data.prepare(table, layer, folder=tmp_path / "a").examples(3))) == [
        expected
    ]
    assert list(map(lists, kc.data.from_arrow(table, 3).map(layer))) == [expected]
    decoded = [row | {"images": opened(row["images"])} for row in ROWS]
    store = kc.data.prepare(decoded, layer, folder=tmp_path / "b")
    for found in (
        lists(layer(decoded)),
        lists(layer.render(table)),
        lists(next(iter(store.examples(3)))),
    ):
        assert found["input_ids"] == expected["input_ids"]
        assert np.array_equal(*(opened(each["images"][2])[0] for each in (found, expected)))


def test_an_index_picks_from_the_column():
    row = with_parts(ROWS[2], lambda at, _: {"type": "image", "index": 2 - at})
    assert lists(chat("gemma3")(row))["images"] == ROWS[2]["images"][::-1]


def tensors(row):
    messages = {key: [[m[key] for m in row["messages"]]] for key in ("role", "content")}
    return tf.nest.map_structure(
        tf.identity,
        {
            "messages": {key: tf.ragged.constant(value) for key, value in messages.items()},
            "images": tf.ragged.constant([row["images"]], tf.string),
        },
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": []}, "it shows 1 images, .* and gives 0"),
        ({"images": [WIDE, TALL]}, "it shows 1 images, .* and gives 2"),
        ({"messages": said("What", "A")}, "it shows 0 images.*prepend_images=True"),
        ({"messages": said("<img>a.png</img>", "A"), "images": []}, "as another model does"),
        ({"messages": said('[{"type": "image", "path": "a"}]', "A"), "images": []}, "as JSON"),
        ({"images": [WIDE[:60]]}, "its image 0 is a PNG file that is truncated"),
        (
            {"images": ["https://example.com/a.png"]},
            "example.com.*(opens no|No) path or web address",
        ),
    ],
)
def test_bad_images_are_errors_on_both_routes(change, message):
    for given in (ROWS[0] | change, tensors(ROWS[0] | change)):
        with pytest.raises(ValueError, match=f"conversation 0: .*{message}"):
            chat("gemma3")(given)


def test_images_under_another_name_are_not_lost(tmp_path):
    for name in ("picture", "img_path", "file_name", "objects"):
        with pytest.raises(ValueError, match=f"has `{name}`"):
            chat("gemma3")(ROWS[1] | {name: "a.png"})
    for at, value in enumerate(
        ["a.png", url(WIDE), {"bytes": WIDE}, WIDE, [{"path": "a.png"}], *opened([WIDE])]
    ):
        with pytest.raises(ValueError, match="`scan` looks like an image"):
            kc.data.prepare([ROWS[1] | {"scan": value}], chat("gemma3"), folder=tmp_path / str(at))
    for route in (chat("gemma3"), chat("gemma3").render):
        with pytest.raises(ValueError, match="`scan` looks like an image"):
            route(tensors(ROWS[0]) | {"scan": {"bytes": tf.constant([WIDE])}})
    assert lists(chat("gemma3")(ROWS[0] | {"id": "a.png"}))["images"] == [WIDE]
    part = {"type": "image_url", "value": url(WIDE)}
    assert lists(chat("gemma3").render(said([part], "A")))["images"] == [WIDE]


@pytest.mark.parametrize(
    "name", sorted(n for n in parity.templates() if re.fullmatch(r"gemma4(_v\d+)?", n))[::3]
)
def test_the_template_s_own_branch_for_images_decides(name):
    template, peer = parity.templates()[name], pictured.peer("gemma4")
    layer = chat("gemma4", chat_template=template)
    text = peer.apply_chat_template(
        with_parts(ROWS[0])["messages"], chat_template=template, tokenize=False
    )
    expected = text.replace("<|image|>", f"<|image>{'<|image|>' * 6}<image|>")
    assert peer.decode(lists(layer.render(ROWS[0]))["input_ids"]) == expected
    system = {"role": "system", "content": "<image>"}
    with pytest.raises(ValueError, match="the template moves or drops in this role"):
        layer.render({"messages": [system, *said("q", "a")], "images": [WIDE]})


def test_a_template_may_not_swap_images():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}
    question, reply = said("q", "before<image>")
    result = {"role": "tool", "tool_call_id": "1", "content": "result<image>"}
    messages = [question, reply | {"tool_calls": [call]}, result, said("q", "cat")[1]]
    with pytest.raises(ValueError, match="message 2 .* moves or drops in this role"):
        chat("gemma4").render({"messages": messages, "images": [WIDE, TALL]})


def test_a_message_that_is_typed_as_an_image_is_no_text():
    question, reply = said("a.png", "A")
    given = tensors({"messages": [question, reply], "images": []})
    given["messages"]["type"] = tf.ragged.constant([["image", "text"]])
    for each in (given, [question | {"type": "image"}, reply]):
        with pytest.raises(ValueError, match="`type` which says that its content is a file"):
            chat("gemma3")(each)


def test_without_a_processor_an_image_is_an_error():
    for row in (ROWS[0], inline("image")(ROWS[0])):
        with pytest.raises(ValueError, match="it has an `image_processor`"):
            layer_for(None)(row)


def test_prepare_names_the_line_and_notices_a_changed_image(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.png").write_bytes(WIDE)
    (tmp_path / "data/bad.png").write_bytes(WIDE[:60])
    (tmp_path / "b.png").write_bytes(TALL)
    names = [["a.png"], ["../b.png"], ["bad.png"], ["a.png"] * 2, ["http://example.com/a.png"]]
    path = tmp_path / "data/chats.jsonl"
    path.write_text("".join(json.dumps(ROWS[0] | {"images": own}) + "\n" for own in names))
    with pytest.raises(
        ValueError, match=r"(?s)2.*outside.*3.*'bad.png' is.*4.*gives 2.*5.*never fetched"
    ):
        kc.data.prepare(path, chat("gemma3"), folder=tmp_path / "store")
    assert kc.data.prepare(path, chat("gemma3"), folder=tmp_path / "store", skip_invalid=True)[0][
        "images"
    ] == [WIDE]
    wider = {"media_root": tmp_path, "folder": tmp_path / "wider", "skip_invalid": True}
    assert [each["images"] for each in kc.data.prepare(path, chat("gemma3"), **wider)] == [[TALL]]
    (tmp_path / "data/a.png").write_bytes(TALL)
    with pytest.raises(ValueError, match="made with other data"):
        kc.data.prepare(path, chat("gemma3"), folder=tmp_path / "store", skip_invalid=True)


def test_typed_tokens_open_no_image_and_unmarked_ones_are_prepended():
    layer, peer = chat("gemma3", prepend_images=True, max_length=99), pictured.peer("gemma3")
    row = {"messages": said("So", "<start_of_image><image_soft_token>"), "images": [WIDE]}
    for found in (lists(layer([row])), lists(layer(tensors(row)))):
        [ids] = found["input_ids"]
        assert (ids.count(peer.boi_token_id), ids.count(peer.image_token_id)) == (1, 4)
        assert peer.decode(ids).startswith("<bos><start_of_turn>user\n\n\n<start_of_image>")
    for marker in (
        "<image_placeholder>",
        "<image 1>",
        "<ImageHere>",
        "[IMG]",
        "<__dj__image>",
        "<start_of_image>",
    ):
        marked = {"messages": said(f"So {marker}", "A"), "images": [WIDE]}
        for given in (marked, tensors(marked)):
            with pytest.raises(ValueError, match="as another model does"):
                layer(given)


def test_a_cut_keeps_an_image_whole_or_not_at_all():
    whole = lists(chat("gemma3").render(ROWS[2]))
    second = np.flatnonzero(np.equal(whole["input_ids"], pictured.peer("gemma3").boi_token_id))[1]
    second = int(second)
    for limit, kept, images in ((second + 5, second, 1), (second + 6, second + 6, 2)):
        found = lists(chat("gemma3", max_length=limit).render(ROWS[2]))
        assert found == {k: v[: images if k == "images" else kept] for k, v in whole.items()}


def test_a_pair_s_images_are_in_its_prompt():
    layer = chat("gemma3")
    found = lists(layer(PAIRS))
    assert found == lists(layer.render(PAIRS))
    assert (list(map(sum, found["prompt_vision_mask"])), found["images"]) == (
        [4, 4],
        [[WIDE], [TALL]],
    )
    late = {"prompt": "a", "chosen": "b<image>", "rejected": "c<image>", "images": [WIDE]}
    with pytest.raises(ValueError, match="images of a pair belong in the prompt"):
        layer(late)


def test_the_layer_is_saved_with_its_processor():
    layer = chat("gemma4")
    again = keras.saving.deserialize_keras_object(
        json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    )
    assert lists(again(tensors(ROWS[2]))) == lists(layer.render(ROWS[2:]))


@pytest.mark.parametrize("more", [{}, {"image": None}])
def test_a_mapped_column_replaces_no_image(more, tmp_path):
    layer = kc.ChatTokenizer(
        pictured.tokenizer("gemma3"),
        image_processor=pictured.processor("gemma3"),
        columns={"photo": "images", **more},
        prepend_images=True,
    )
    messages = said("Q", "A")
    own, mapped = [[WIDE], [], [TALL]], [[], [SQUARE], [TALL]]
    rows = [
        {"messages": messages, "images": a, "photo": b} for a, b in zip(own, mapped, strict=True)
    ]
    batch = {
        "messages": {key: tf.constant([[m[key] for m in messages]] * 3) for key in messages[0]},
        "images": tf.ragged.constant(own),
        "photo": tf.ragged.constant(mapped),
    }
    for found in (layer(rows), layer(batch), layer.render(rows)):
        assert found["images"].to_list() == [[WIDE], [SQUARE], [TALL]]
    with pytest.raises(ValueError, match="different images"):
        layer(rows[0] | {"photo": [TALL]})
    with pytest.raises(tf.errors.InvalidArgumentError, match="different images"):
        tf.function(layer)(batch | {"photo": tf.ragged.constant([[TALL]] * 3)})
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    store = kc.data.prepare(tmp_path / "rows.parquet", layer, folder=tmp_path / "a")
    assert [list(store[at]["images"]) for at in range(3)] == [[WIDE], [SQUARE], [TALL]]
    with pytest.raises(ValueError, match="different images"):
        kc.data.prepare([rows[0] | {"photo": [TALL]}], layer, folder=tmp_path / "b")
    with pytest.raises(ValueError, match="different images" if more else "`photo`"):
        layer(rows[0] | {"photo": [TALL], "image": WIDE})


@pytest.mark.parametrize("long_first", [False, True])
def test_a_store_is_truncated_at_any_length(long_first, tmp_path):
    rows = [
        {"messages": said("<image>Q<image>", "An answer of several words"), "images": [WIDE, TALL]},
        {"messages": said("<image>Q", "A"), "images": [SQUARE]},
    ][:: 1 if long_first else -1]
    store = kc.data.prepare(rows, chat("gemma3"), folder=tmp_path / "store")
    whole = [list(store[at]["input_ids"]) for at in range(2)]
    short, long = sorted(map(len, whole))
    for length in (long - 1, long + short + 9):
        batches = store.packed(length, 1, max_images=3, overlong="truncate")
        pad = pictured.peer("gemma3").pad_token_id
        kept = sum(np.sum(batch["input_ids"].numpy() != pad) for batch in batches)
        assert kept == short + min(long, length)
