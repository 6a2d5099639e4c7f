"""Images and clips in the readers of tables."""

import base64
import io
import json
import pathlib

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
import tensorflow as tf

import keras_collators as kc
from keras_collators.data.sources.media_files import MediaFolder
from keras_collators.data.sources.media_rows import with_images

A, B = b"\x89PNG a\0", b"\xff\xd8 b"
URL_A = "data:image/png;base64," + base64.b64encode(A).decode()
URL_B = "data:image/jpeg;base64," + base64.b64encode(B).decode()
FAILS = (ValueError, tf.errors.InvalidArgumentError)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data" / "pics").mkdir(parents=True)
    (tmp_path / "data" / "a.png").write_bytes(A)
    (tmp_path / "data" / "pics" / "b.jpg").write_bytes(B)
    (tmp_path / "outside.png").write_bytes(A)


def written(*rows, name="data/rows.jsonl"):
    pathlib.Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def llava(image=None, text="<image>\nWhat?"):
    turns = [{"from": "human", "value": text}, {"from": "gpt", "value": "That."}]
    return {"conversations": turns} | ({} if image is None else {"image": image})


def with_part(part):
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "?"}]}]}


def plain(batch):
    def listed(value):
        return value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy().tolist()

    return tf.nest.map_structure(listed, batch)


def first(source, **options):
    read = kc.data.from_files if isinstance(source, str | list) else kc.data.from_arrow
    return plain(next(iter(read(source, 8, **options))))


def test_a_column_beside_markers_is_loaded_and_a_row_may_have_none():
    rows = [llava(text="Hi"), llava("a.png"), llava("pics\\b.jpg"), llava(URL_A), llava("")]
    assert first(written(*rows))["image"] == {
        "bytes": [b"", A, B, A, b""],
        "path": [b"", b"a.png", b"pics\\b.jpg", b"a data: URL", b""],
    }


def test_single_images_beside_lists_become_lists_and_a_file_may_have_none():
    files = [
        written(llava("a.png"), llava(""), name="data/1.jsonl"),
        written(llava(["b.jpg", URL_A]), name="data/pics/2.jsonl"),
        written(llava(text="Hi"), name="data/3.jsonl"),
    ]
    assert first(files)["image"]["bytes"] == [[A], [], [B, A], []]


@pytest.mark.parametrize("value", ["https://example.com/a.png", "a.png", "17", 17])
def test_a_column_that_no_text_refers_to_stays_as_it_is(value):
    expected = [value.encode() if isinstance(value, str) else value]
    for row in (llava(value, "Hi"), {"text": "Hi", "image": value}):
        assert first(written(row))["image"] == expected
    assert first(pa.Table.from_pylist([row]))["image"] == expected


def test_fill_values_may_name_an_image_that_stands_in():
    rows = written(llava("a.png"), llava())
    assert first(rows, fill_values={"image": "pics/b.jpg"})["image"]["bytes"] == [A, B]
    assert first(rows, fill_values={"image": ""})["image"]["bytes"] == [A, b""]


def test_an_epoch_resumes_without_the_files_that_it_has_passed():
    images = kc.data.from_files(written(llava("a.png"), llava("pics/b.jpg")), 1)
    next(iterator := iter(images))
    saved = tf.train.Checkpoint(iterator=iterator).write("checkpoint")
    pathlib.Path("data/a.png").unlink()
    tf.train.Checkpoint(iterator=(resumed := iter(images))).read(saved)
    assert [plain(batch)["image"]["bytes"] for batch in resumed] == [[B]]


def test_messages_with_image_parts_keep_their_other_values():
    row = with_part({"type": "image", "path": "data/a.png"})
    row["messages"][0] |= {"weight": 0, "note": '{"a": 1}'}
    table = pa.Table.from_pylist([row])
    turns = table["messages"].chunk(0)
    fields = dict(zip(turns.type.value_type.names, turns.values.flatten(), strict=True))
    fields["note"] = fields["note"].cast(pa.json_())
    turns = pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays(fields.values(), fields))
    table = pa.table({"messages": turns})
    expected = first(table, image_columns=[])
    expected["messages"]["content"]["path"][0][0][0] = URL_A.encode()
    assert first(table) == expected


def test_a_part_may_store_its_image_as_datasets_does():
    row = with_part({"type": "image", "image": {"bytes": A, "path": None}})
    row["messages"][0]["content"][1]["image"] = {"bytes": None, "path": None}
    content = first(pa.Table.from_pylist([row]))["messages"]["content"]
    assert content["image"] == [[[URL_A.encode(), b""]]]


def test_no_image_is_loaded_if_the_user_says_so():
    row = llava("gone.png") | with_part({"type": "image", "url": "gone.png"})
    batch = first(written(row), image_columns=[])
    assert batch["image"] == batch["messages"]["content"]["url"][0][0][:1] == [b"gone.png"]
    assert list(first(written(llava("gone.png")), columns=["conversations"])) == ["conversations"]


def test_named_columns_and_the_metadata_of_an_image_folder():
    pathlib.Path("data/metadata.csv").write_text("file_name,Mask,text\na.png,pics/b.jpg,x\n")
    batch = first("data/metadata.csv", image_columns=["file_name", "mask"])
    assert (batch["image"]["bytes"], batch["mask"]["bytes"]) == ([A], [B])
    assert list(first("data/metadata.csv", image_columns={"Mask": "images"}))[1] == "images"
    with pytest.raises(ValueError, match="image_columns names 'photo'"):
        first("data/metadata.csv", image_columns="photo")
    with pytest.raises(ValueError, match="two columns would come out as 'text'"):
        first("data/metadata.csv", image_columns={"Mask": "text"})
    with pytest.raises(TypeError, match="'n' holds int64, and an image is"):
        first(written({"n": 1}), image_columns="n")


@pytest.mark.parametrize(
    ("path", "fault"),
    [
        ("gone.png", "there is no file 'gone.png'"),
        ("../outside.png", "outside .* media_root="),
        (" ..\\outside.png", "outside .* media_root="),
        ("link.png", "outside .* media_root="),
        ("pics", "is a folder"),
        ("https://example.com/a.png", "never fetched"),
        ("data:image/png;base64,@", "not valid base64"),
    ],
)
def test_a_bad_path_is_named_with_its_line_at_the_call(path, fault):
    pathlib.Path("data/link.png").symlink_to("../outside.png")
    good = written(llava("a.png"), name="data/good.jsonl")
    for row in (llava(path), with_part({"type": "image_url", "image_url": {"url": path}})):
        with pytest.raises(ValueError, match=f"line 2 of '.*rows.jsonl': in column .*{fault}"):
            kc.data.from_files([good, written(llava("a.png"), row)], 1)


def test_a_path_may_have_spaces_around_it_or_its_accents_in_the_other_form():
    pathlib.Path("data/\xe9.png").write_bytes(A)
    pathlib.Path("data/a\u0308.jpg").write_bytes(B)
    rows = map(llava, ["e\u0301.png", "\xe4.jpg", " a.png "])
    assert first(written(*rows))["image"]["bytes"] == [A, B, A]


def test_media_root_is_where_paths_start():
    batch = first(
        written({"image": "outside.png"}, {"image": "data/a.png"}), media_root=pathlib.Path.cwd()
    )
    assert batch["image"]["bytes"] == [A, A]
    assert first(written(llava("b.jpg")), media_root="pics")["image"]["bytes"] == [B]


def test_the_parts_of_messages_get_data_urls():
    parts = [{"type": "image", key: "a.png"} for key in ("image", "path", "url")]
    parts += [{"type": "image_url", "image_url": {"url": "pics/b.jpg"}}, {"type": "image"}]
    parts += [{"type": "video", "path": "a.mp4"}]
    rows = list(map(with_part, parts))
    content = first(written(*rows))["messages"]["content"]
    for row, key in enumerate(("image", "path", "url")):
        assert content[key][row] == [[URL_A.encode(), b""]]
    assert content["image_url"]["url"][3] == [[URL_B.encode(), b""]]
    assert content["path"][4:] == [[[b"", b""]], [[b"a.mp4", b""]]]


def test_python_rows_are_copied_and_a_tools_arguments_are_no_part():
    call = {"name": "show", "arguments": {"type": "image", "path": "gone.png"}}
    row = with_part({"type": "input_image", "image_url": "a.png"}) | {"images": ["pics/b.jpg"]}
    row["messages"].append({"role": "assistant", "tool_calls": [call]})
    before = json.dumps(row)
    found = with_images(row, MediaFolder("data/rows.jsonl", None), ["images"])
    assert found["images"] == [{"bytes": B, "path": "pics/b.jpg"}]
    assert found["messages"][0]["content"][0]["image_url"] == URL_A
    assert found["messages"][1] == row["messages"][1]
    assert json.dumps(row) == before


def test_declared_images_of_a_dataset_a_stream_and_parquet():
    stored = [
        {"bytes": B, "path": None},
        None,
        {"bytes": None, "path": str(pathlib.Path("data/a.png").resolve())},
    ]
    source = datasets.Dataset.from_dict({"photo": stored, "more": [stored[:1], None, []]})
    source = source.cast_column("photo", datasets.Image()).cast_column("more", [datasets.Image()])
    pq.write_table(source.data.table, "data/rows.parquet")
    for given in (source, source.to_iterable_dataset(), "data/rows.parquet"):
        batch = first(given)
        assert (batch["photo"]["bytes"], batch["more"]["bytes"]) == ([B, b"", A], [[B], [], []])
    assert first(source.select([2, 0]))["photo"]["bytes"] == [A, B]


def test_rows_keep_their_images_and_sides_through_a_shuffle_and_a_split():
    for number in range(40):
        pathlib.Path(f"data/{number}.png").write_bytes(b"%d" % number)
    rows = [{"image": f"{number}.png", "n": number} for number in range(40)]
    options = {"shuffle": True, "validation_split": 0.3, "subset": "training"}
    pq.write_table(table := pa.Table.from_pylist(rows), "data/rows.parquet", row_group_size=7)
    expected = sorted(plain(next(iter(kc.data.from_arrow(table, 40, **options))))["n"])
    for source in (table, "data/rows.parquet"):
        batch = plain(next(iter(kc.data.from_arrow(source, 40, media_root="data", **options))))
        assert list(map(int, batch["image"]["bytes"])) == batch["n"] != expected
        assert sorted(batch["n"]) == expected
    pathlib.Path(f"data/{expected[-2]}.png").unlink()
    for source in (table, "data/rows.parquet"):
        with pytest.raises(FAILS, match=rf"row {expected[-2]} \(from 0\).*no file"):
            list(kc.data.from_arrow(source, 4, media_root="data", **options))


def test_text_columns_keep_json_numbers_as_they_are_written():
    pathlib.Path("rows.jsonl").write_text(
        '{"Answer": 3.10, "choices": [1e3, "b"], "n": 1.50}\n'
        '{"Answer": "x", "choices": [true, 12345678901234567890123], "n": 2}\n'
    )
    assert first("rows.jsonl", text_columns=["answer", "choices"]) == {
        "Answer": [b"3.10", b"x"],
        "choices": [[b"1e3", b"b"], [b"true", b"12345678901234567890123"]],
        "n": [1.5, 2.0],
    }


def tone(rate, channels=1, seconds=1.0):
    time = np.arange(int(rate * seconds))[:, np.newaxis] / rate
    return (0.4 * np.sin(2 * np.pi * time * 220 * np.arange(1, channels + 1))).astype(np.float32)


def encoded(samples, rate=16000, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def clip_of(content, **options):
    table = pa.table({"audio": [content]})
    return np.array(first(table, **{"audio_columns": "audio"} | options)["audio"][0], np.float32)


def test_an_audio_folder_of_every_format_rate_and_channel_count():
    kinds = [("WAV", "PCM_24", 44100, 6), ("WAV", "PCM_U8", 8000, 1), ("FLAC", None, 16000, 2)]
    kinds += [("MP3", None, 22050, 2), ("OGG", "VORBIS", 11025, 1), ("OGG", "OPUS", 48000, 2)]
    expected = []
    for number, (format, subtype, rate, channels) in enumerate(kinds):
        path = pathlib.Path(f"data/clip{number}")
        path.write_bytes(encoded(tone(rate, channels), rate, format, subtype))
        expected.append(
            soxr.resample(soundfile.read(path)[0].reshape(rate, -1).mean(1), rate, 16000)
        )
    pathlib.Path("data/metadata.csv").write_text(
        "file_name\n" + "".join(f"clip{n}\n" for n in range(6))
    )
    batch = first("data/metadata.csv", audio_columns="file_name", sampling_rate=16000)
    np.testing.assert_allclose(batch["audio"], expected, atol=1e-5)
    assert batch["sampling_rate"] == [16000] * 6
    assert first("data/metadata.csv", sampling_rate=16000) == batch
    own = first("data/metadata.csv", audio_columns="file_name")
    assert own["sampling_rate"] == list(map(len, own["audio"])) == [kind[2] for kind in kinds]


def test_a_datasets_audio_column_is_decoded_only_when_asked():
    stored = {"bytes": encoded(tone(8000), 8000), "path": "a.wav"}
    features = datasets.Features({"speech": datasets.Audio(sampling_rate=12000)})
    table = pa.Table.from_pylist([{"speech": stored}], features.arrow_schema)
    source = datasets.Dataset(table)
    assert first(source)["speech"]["bytes"] == [stored["bytes"]]
    assert first(source, audio_columns={"speech": "audio"})["sampling_rate"] == [12000]
    for given in (source, source.to_iterable_dataset(), table):
        assert len(first(given, sampling_rate=16000)["speech"][0]) == 16000


def test_samples_in_the_table_are_resampled_from_their_own_rate():
    samples = tone(8000)[:, 0]
    clip = {"array": samples, "sampling_rate": 8000}
    for row in ({"audio": clip}, {"audio": samples, "sampling_rate": 8000}):
        batch = first(pa.Table.from_pylist([row]), sampling_rate=16000)
        np.testing.assert_allclose(batch["audio"][0], soxr.resample(samples, 8000, 16000))
        assert batch["sampling_rate"] == [16000]
    with pytest.raises(FAILS, match="its rate is None"):
        first(pa.table({"audio": [samples]}), sampling_rate=16000)


NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 32000).astype(np.float32)
ID3V1, ID3V2 = b"TAG" + bytes(125), b"ID3\3\0\0\0\0\1\0" + bytes(128)


def with_size(size):
    return encoded(NOISE)[:40] + size.to_bytes(4, "little") + encoded(NOISE)[44:]


def uncounted(samples, rate):
    """An MP3 file without its first frame, which counts the others."""
    mp3 = encoded(samples, rate, "MP3")
    return mp3[mp3.index(b"\xff\xfb", 100) :]


def with_sound_in_the_header():
    """Old encoders put the first packets of sound on the last page of Vorbis' header."""
    _, *pages = encoded(np.tile(NOISE, 3), format="OGG").split(b"OggS")
    a, b = pages[1:3]  # Byte 22 counts the sizes of packets, which come ahead of the packets.
    sizes, packets = a[23 : 23 + a[22]] + b[23 : 23 + b[22]], a[23 + a[22] :] + b[23 + b[22] :]
    pages[1:3], content = [a[:22] + bytes([len(sizes)]) + sizes + packets], b""
    for number, page in enumerate(pages):
        head, crc = b"OggS" + page[:14] + number.to_bytes(4, "little"), 0
        for byte in head + bytes(4) + page[22:]:
            crc ^= byte << 24
            for _ in range(8):
                crc = crc << 1 ^ 0x104C11DB7 * (crc >> 31)
        content += head + crc.to_bytes(4, "little") + page[22:]
    return content


def without_a_page():
    pages = encoded(np.tile(NOISE, 3), format="OGG").split(b"OggS")
    return b"OggS".join(pages[:4] + pages[5:])


@pytest.mark.parametrize("format", ["WAV", "RF64", "AIFF", "FLAC", "MP3", "OGG"])
def test_a_file_that_is_cut_short_is_an_error(format):
    content = encoded(NOISE, format=format)
    with pytest.raises(FAILS, match=r"row 0 .*in column 'audio', .*cut short"):
        clip_of(content[: len(content) * 3 // 4])


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (encoded(NOISE[:0]), "has no samples"),
        (encoded(np.array([0.0, np.nan]), subtype="FLOAT"), "NaN or infinite"),
        (encoded(NOISE, format="MP3") * 2, "several files joined"),
        (encoded(NOISE, format="OGG") + encoded(NOISE, format="OGG"), "several files joined"),
        (encoded(NOISE, format="MP3") + ID3V1 + encoded(NOISE[:8000], format="MP3"), "joined"),
        (uncounted(NOISE, 44100) + encoded(NOISE, format="MP3"), "joined"),
        (with_size(4000), "goes on for 60,000 bytes after the 0.12 s"),
        (without_a_page(), "has gaps"),
        (with_sound_in_the_header(), "has sound in its header"),
        (
            encoded(NOISE, subtype="PCM_32").replace(b" \0data", b"\x18\0data"),
            "24-bit samples in 4",
        ),
        (b"\0\0\0\x20ftypM4A " + bytes(99), "not WAV, FLAC, MP3, Vorbis"),
        (None, "there is no clip"),
        (encoded(tone(16000) * [1, -1], format="MP3"), "opposite phase"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_clip_is_named(content, fault):
    with pytest.raises(FAILS, match=fault):
        clip_of(content)


def test_files_that_do_not_state_their_length_are_read_to_the_end():
    flac = bytearray(encoded(NOISE, format="FLAC"))
    flac[22:26] = bytes(4)
    for content in (flac, *map(with_size, [0, 2 * 10**9, 2**32 - 1])):
        np.testing.assert_allclose(clip_of(bytes(content)), NOISE, atol=1e-4)
    # The loud start has a far higher bit rate than the rest.
    assert len(clip_of(uncounted(np.append(NOISE, np.zeros(200_000)), 44100))) >= 232_000


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_tags_change_nothing(format):
    content, picture = encoded(NOISE, format=format), np.random.default_rng(0).bytes(9000)
    own = {"WAV": b"id3 " + (9000).to_bytes(4, "little") + picture, "MP3": b"APETAGEX" + picture}
    tagged = ID3V2 + bytes(9) + content + own.get(format, b"") + ID3V1
    np.testing.assert_array_equal(clip_of(tagged), clip_of(content))


@pytest.mark.parametrize(
    ("times", "is_part"),
    [
        ({"offset": 0, "duration": 1.5}, True),
        ({"start": "0.50", "end": "2.00"}, True),
        ({"Start": 8000, "Stop": 24000}, True),
        ({"start_time": 500, "end_time": 1000}, True),
        ({"offset": 0, "duration": 1.9}, False),
        ({"begin_time": 100.5, "end_time": 101.5}, False),
        ({"start": 500, "end": 2500}, False),
        ({"start": "dawn", "end": "dusk"}, False),
    ],
)
def test_a_row_that_names_a_part_of_its_two_seconds_is_refused(times, is_part):
    pathlib.Path("data/a.wav").write_bytes(encoded(NOISE))
    for row in ({"audio": {"path": "a.wav", **times}}, {"audio": "a.wav", **times}):
        if is_part:
            with pytest.raises(FAILS, match=r"line 1 .* lasts 2\.00 s.* only a part"):
                first(written(row), sampling_rate=8000)
        else:
            assert len(first(written(row), sampling_rate=8000)["audio"][0]) == 16000
    assert len(first(written(row), sampling_rate=8000, columns=["audio"])["audio"][0]) == 16000


def test_clips_that_are_missing_or_not_found():
    rows = written({"audio": "gone.wav"}, {})
    with pytest.raises(ValueError, match=r"line 1 of .* no file 'gone.wav'.*media_root=.$"):
        kc.data.from_files(rows, 1, sampling_rate=16000)
    assert not len(clip_of(None, fill_values={"audio": None}))
    with pytest.raises(ValueError, match=r"is for clips, and the columns are \['path'\]"):
        first(written({"path": "a.wav"}), sampling_rate=16000)
