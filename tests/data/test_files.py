import bz2
import csv
import gzip
import io
import json
import lzma
import math
import random
import tarfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import keras_collators as kc
from keras_collators.data.sources import block_files, epochs, file_rows, json_files


def plain(value):
    """A batch as the rows that `json` would give."""
    if isinstance(value, dict):
        return [
            dict(zip(value, row, strict=True))
            for row in zip(*map(plain, value.values()), strict=True)
        ]
    rows = value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy().tolist()
    return tf.nest.map_structure(lambda x: x.decode() if isinstance(x, bytes) else x, rows)


def read(files, batch_size=16, **options):
    return [
        row for batch in kc.data.from_files(files, batch_size, **options) for row in plain(batch)
    ]


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=7)
    return file.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


# Each makes two members, as `cat` or a parallel compressor leaves them.
ZIPPERS = {
    suffix: lambda content, zipper=zipper: zipper(content[:9]) + zipper(b"") + zipper(content[9:])
    for suffix, zipper in {
        "gz": gzip.compress,
        "bz2": bz2.compress,
        "xz": lzma.compress,
        "zst": zstd,
    }.items()
}
TEXTS = ["007", "NA", "", 'a, "b"', "two\r\nlines", "2020-01-01", " é\t🙂 ", '}\n{"', "[\\", "null"]
ROWS = [{"n": n, "note": TEXTS[n % 10], "score": n / 4} for n in range(40)]
WRITTEN = {
    "a.jsonl": as_jsonl(ROWS),
    "my [1] rows.NDJSON": "\ufeff\n" + as_jsonl(ROWS).replace("}\n", "}\r\n \r\n").rstrip(),
    "lines.json": as_jsonl(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "list.json": json.dumps(ROWS),
    "indented.json": "\ufeff " + json.dumps(ROWS, indent=2) + "\n\n",
    "a.csv": as_csv(ROWS),
    "excel.CSV": "\ufeff" + as_csv(ROWS, delimiter=";") + ";;\r\n\r\n",
    "mac.csv": "\r" + as_csv(ROWS, lineterminator="\r", quoting=csv.QUOTE_ALL).rstrip("\r"),
    "joined.csv": as_csv(ROWS[:9]) + "\n \n\ufeff" + as_csv(ROWS[9:]),
    "pandas.tsv": as_csv(ROWS, delimiter="\t"),
    "commas.tsv": as_csv(ROWS),
    "sep.csv": "sep=:\r\n" + as_csv(ROWS, delimiter=":"),
    "cat.csv": as_csv(ROWS[:9]) + as_csv(ROWS[9:]),
    "cat.jsonl": as_jsonl(ROWS[:9]) + "\ufeff" + as_jsonl(ROWS[9:]),
    "upper.csv": as_csv(ROWS).replace("n,note,score", "N,Note,SCORE"),
    "a.parquet": as_parquet(ROWS),
}


@pytest.fixture(params=[5, 2**18], ids="blocks_of_{}".format)
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(block_files, "BLOCK_BYTES", request.param)


@pytest.mark.parametrize("kept", [0, 2**30], ids=["parsed_again", "set_aside"])
def test_every_format_as_people_save_it_gives_the_rows(write, any_block_size, monkeypatch, kept):
    monkeypatch.setattr(block_files, "_KEPT_BYTES", kept)
    files = [write(content, name) for name, content in WRITTEN.items()]
    for number, path in enumerate(files[:]):
        suffix = list(ZIPPERS)[number % 4]
        files.append(write(ZIPPERS[suffix](path.read_bytes()), f"{path.name}.{suffix}"))
    files += [write("", "empty.jsonl"), write("[ ]", "empty.json"), write("\n", "empty.csv")]
    assert read(files, 1000) == ROWS * 2 * len(WRITTEN)


def test_messages_stay_nested(write):
    user, reply = {"role": "user", "content": "Hi"}, {"content": "1", "role": "assistant"}
    call = {"role": "assistant", "content": None, "calls": [{"name": "f"}]}
    path = write(as_jsonl([{"messages": [user, reply]}, {"messages": [call]}]), "chats.jsonl")
    [batch] = kc.data.from_files(path, 8)
    assert {key: plain(value) for key, value in batch["messages"].items() if key != "calls"} == {
        "role": [["user", "assistant"], ["assistant"]],
        "content": [["Hi", "1"], [""]],
    }
    assert plain(batch["messages"]["calls"]["name"]) == [[[], []], [["f"]]]


def test_a_column_that_starts_late_is_kept(write, any_block_size):
    early = [{"n": 1, "system": None, "ids": [], "meta": None}] * 3
    late = {"n": 1.5, "system": "2020-01-01", "ids": [5], "meta": {"a": "x"}, "label": 2, "k": 3}
    filled = {"n": 1.0, "system": "", "ids": [], "meta": {"a": ""}, "label": -100, "k": -1}
    one = write(as_jsonl([*early, late]), "one.jsonl")
    two = [write(as_jsonl(early), "a.jsonl"), write(as_parquet([late]), "b.parquet")]
    for files in (one, two):
        with pytest.raises(
            ValueError, match="(one|a).jsonl' has no (value for|column) '(k|meta.a)'"
        ):
            read(files)
        assert read(files, fill_values=dict.fromkeys(late)) == [filled] * 3 + [late]
    fills = {"system": "none", "meta.a": "?", "label": 0, "k": 7}
    chosen = {**filled, "system": "none", "meta": {"a": "?"}, "label": 0, "k": 7}
    assert read(one, fill_values=fills)[0] == chosen


def test_a_csv_column_is_numbers_only_if_all_of_it_is(write, any_block_size):
    header = "text,code,count,rate,zip,long,answer\n"
    files = [
        write(header + "1,7,1,1,1.50,1,4\n" * 3 + "2,007, -2,,2,12345678901234567890,5\n", "a.csv")
    ]
    files.append(write(header + "3,8,3,.5,NA,3,6\n", "b.csv"))
    rows = read(files, text_columns=["answer"], fill_values={"rate": -1})[2:]
    assert {key: [row[key] for row in rows] for key in rows[0]} == {
        "text": ["1", "2", "3"],
        "code": ["7", "007", "8"],
        "count": [1, -2, 3],
        "rate": [1.0, -1.0, 0.5],
        "zip": ["1.50", "2", "NA"],
        "long": ["1", "12345678901234567890", "3"],
        "answer": ["4", "5", "6"],
    }


def test_quotation_marks_in_a_published_tsv_are_text(write):
    cells = ['"Hello," he said', '"Yes."', '"open', 'close"']
    path = write("".join(f"{cell}\t{n}\n" for n, cell in enumerate(cells)), "a.tsv")
    assert read(path, header=["a", "n"]) == [{"a": cell, "n": n} for n, cell in enumerate(cells)]


def test_spaces_after_commas_and_a_lone_column(write):
    spaced = write('a, b\n x, y\nz, "w"\nv,  u\n', "a.csv")
    assert [[*row.values()] for row in read(spaced)] == [[" x", "y"], ["z", "w"], ["v", " u"]]
    assert read(write("a\nx, y\n", "a.tsv")) == [{"a": "x, y"}]
    assert read(write("x, y\n", "b.tsv"), header=["a"]) == [{"a": "x, y"}]


def test_numbers_keep_what_was_written(write):
    path = write(
        "answer,score,id\n3.10,4.50,12345678901234567891\n+2,1,12345678901234567892", "a.csv"
    )
    assert read(path)[0] == {"answer": "3.10", "score": 4.5, "id": "12345678901234567891"}
    assert [row["answer"] for row in read(path, number_columns="answer")] == [3.1, 2.0]
    path = write('{"id": 12345678901234567891}\n{"id": "x"}', "a.jsonl")
    assert read(path, json_columns=["id"]) == [{"id": "12345678901234567891"}, {"id": '"x"'}]


@pytest.mark.parametrize(
    ("name", "content", "options", "rows"),
    [
        ("a.csv", "text;price, EUR\ngood;1,5", {}, [{"text": "good", "price, EUR": "1,5"}]),
        ("a.csv", 'My "export\n\na;b\nx;1', {"skip_rows": 1}, [{"a": "x", "b": 1}]),
        ("a.csv", "a\nx;y\nz;w", {"delimiter": ","}, [{"a": "x;y"}, {"a": "z;w"}]),
        ("a.csv", 'text\n""\n\ntext\n', {}, [{"text": ""}, {"text": "text"}]),
        ("a.csv", "a,b\na,b", {"header": ["a", "b"], "skip_rows": 1}, [{"a": "a", "b": "b"}]),
        ("a.csv", "a,b\nx,\n", {"header": ["a", "b"]}, [{"a": "x", "b": ""}]),
        ("a.tsv", 'text\n"a\nb"\nc', {"quoted": True}, [{"text": "a\nb"}, {"text": "c"}]),
        ("a.tsv", '"a"\t"b"\n"x"\t1', {}, [{"a": "x", "b": 1}]),
        ("a.txt", "\ufeffa,1\r\n \n2", {"format": "text"}, [{"text": "a,1"}, {"text": "2"}]),
        ("a.csv", "a\nNA", {"number_columns": "a", "fill_values": {"a": 7}}, [{"a": 7}]),
        ("a.csv", f'a\n"{", " * 70000}"', {}, [{"a": ", " * 70000}]),
        ("a.json", '{"a": [1]}', {"format": "jsonl"}, [{"a": [1]}]),
        ("a.csv", ",0,1\n7,1,x", {}, [{"index": 7, "0": 1, "1": "x"}]),
        ("a.csv", "a,2024\nx,1", {"columns": ["a", "2024"]}, [{"a": "x", "2024": 1}]),
        ("a.csv", "text,2024\nx,1", {}, [{"text": "x", "2024": 1}]),
        ("a.csv", "a,label\nx,", {"text_columns": "label"}, [{"a": "x", "label": ""}]),
        ("a.csv", "'a';b\n'x;''y''z';\"", {"quotechar": "'"}, [{"a": "x;'y'z", "b": '"'}]),
        ("a.tsv", "a\tb\n|x\ty|\t1", {"quotechar": "|"}, [{"a": "x\ty", "b": 1}]),
        ("a.csv", '"n", "a"\n0, " x, ""y""\n z"', {}, [{"n": 0, "a": ' x, "y"\n z'}]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_could_be_misread(write, name, content, options, rows):
    assert read(write(content, name), **options) == rows


def test_nan_is_a_float_and_unwanted_columns_may_hold_anything(write):
    path = write('{"a": NaN, "b": 1}\n{"a": 2.5, "b": [1]}\n', "a.jsonl")
    first, second = read(path, columns=["a"])
    assert second == {"a": 2.5} and math.isnan(first["a"])


def test_a_calls_arguments_keep_their_own_keys_and_a_mark_may_be_absent(write):
    arguments = [{"port": "Brest"}, {"port": 1, "a": [None]}]
    messages = [{"calls": [{"name": "f", "arguments": given}]} for given in arguments]
    messages[0]["weight"] = 0
    [batch] = kc.data.from_files(write(as_jsonl([{"messages": messages}]), "a.jsonl"), 1)
    assert [json.loads(a) for [a] in plain(batch["messages"]["calls"]["arguments"])[0]] == arguments
    np.testing.assert_array_equal(batch["messages"]["weight"].values, [0, np.nan])


def test_rows_of_any_shape_come_out_as_json_reads_them(write, monkeypatch):
    """Each block finds narrower types than the file has."""
    monkeypatch.setattr(block_files, "BLOCK_BYTES", 1)
    rng = random.Random(0)

    def some(make):
        return [make() for _ in range(rng.choice([0, 0, 1, 3]))]

    def message():
        keys = {"a": some(lambda: "x"), "b": [], "c": some(lambda: {"d": rng.choice([1, 0.5])})}
        return dict(rng.sample(list(keys.items()), rng.randint(0, 3)))

    rows = [{"m": some(message), "none": some(list)} for _ in range(60)]
    path = write(as_jsonl(rows), "a.jsonl")
    [batch] = kc.data.from_files(path, 60)
    assert plain(batch["none"]) == [row["none"] for row in rows]
    assert plain(batch["m"]["a"]) == [[m.get("a", []) for m in row["m"]] for row in rows]
    floats = [[[c["d"] for c in m.get("c", [])] for m in row["m"]] for row in rows]
    assert plain(batch["m"]["c"]["d"]) == floats


def test_partitions_are_columns(tmp_path):
    rows = [{"text": "a", "label": 0, "part": "x/y"}, {"text": "b", "label": 1, "part": "007"}]
    pd.DataFrame(rows).to_parquet(tmp_path / "data", partition_cols=["label", "part"])
    (tmp_path / "data/_SUCCESS").touch()
    (tmp_path / "data/_temporary").mkdir()
    (tmp_path / "data/_temporary/0.json").write_text('[{"text": "again"}]')
    assert read(tmp_path / "data") == read(tmp_path / "data/**/*.parquet") == rows


def test_rows_under_a_key(write, any_block_size):
    path = write(json.dumps({"a": {"data": [1]}, "data": ROWS, "version": ["1"]}), "squad.json")
    assert read(path, field="data") == ROWS
    with pytest.raises(ValueError, match=r"only object.*\['a', 'data', 'version'\].*field="):
        kc.data.from_files(path, 2)
    line = json.dumps({"data": ROWS})
    for content, message in [(f"{line}\n{line}", "line 2 .*follows the end"), (line[:-1], "short")]:
        with pytest.raises(ValueError, match=message):
            kc.data.from_files(write(content, "a.jsonl"), 2, field="data")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv.gz"])
def test_shuffled_shards_hold_every_row_once(write, monkeypatch, name):
    monkeypatch.setattr(block_files, "BLOCK_BYTES", 100)
    content = WRITTEN[name.removesuffix(".gz")].encode()
    path = write(gzip.compress(content) if name.endswith(".gz") else content, name)
    options = {"columns": "n", "shuffle": True, "seed": 0, "num_shards": 3, "buffer_size": 5}
    shards = [kc.data.from_files(path, 7, shard_index=i, **options) for i in range(3)]
    first, second = ([n for shard in shards for b in shard for n in plain(b["n"])] for _ in "12")
    assert sorted(first) == sorted(second) == list(range(40)) != first != second
    assert list(map(len, shards)) == [2, 2, 2]


def numbers(batches):
    return np.concatenate([batch["n"] for batch in batches]).tolist()


@pytest.fixture
def sorted_file(write, request):
    rows = [{"n": n, "label": n // 2000} for n in range(4000)]
    if request.param == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), path := write("", "a.parquet"))
        return path
    content = {"json": json.dumps, "jsonl": as_jsonl, "csv": as_csv}[request.param.split(".")[1]]
    zipper = ZIPPERS.get(request.param.split(".")[-1], bytes)
    return write(zipper(content(rows).encode()), request.param)


@pytest.mark.parametrize(
    "sorted_file", ["a.parquet", "a.jsonl.gz", "a.csv", "a.json", "a.csv.zst"], indirect=True
)
def test_a_shuffle_mixes_a_sorted_file_that_is_larger_than_its_buffer(sorted_file):
    batches = list(kc.data.from_files(sorted_file, 50, shuffle=True, seed=0, buffer_size=256))
    assert sorted(numbers(batches)) == list(range(4000))
    assert all(8 < batch["label"].numpy().sum() < 42 for batch in batches)


@pytest.mark.parametrize("buffer_size", [2, 70])
def test_a_mixed_split_resumes(write, tmp_path, buffer_size):
    """With two rows in the buffer, the rows are set aside in several groups."""
    rows = [{"n": n} for n in range(700)]
    paths = [write(as_parquet(rows[:300]), "a.parquet"), write(as_jsonl(rows[300:]), "b.jsonl")]
    options = {"validation_split": 0.1, "subset": "training", "buffer_size": buffer_size}
    dataset = kc.data.from_files(paths, 50, shuffle=True, **options)
    iterator, resumed = iter(dataset), iter(dataset)
    before = numbers(next(iterator) for _ in range(7))
    path = tf.train.Checkpoint(batches=iterator).write(str(tmp_path / "saved"))
    after = numbers(iterator)
    tf.train.Checkpoint(batches=resumed).read(path)
    assert numbers(resumed) == after
    assert sorted(before + after) == numbers(kc.data.from_files(paths, 700, **options))


def test_what_was_read_is_not_parsed_again_on_resuming(write, tmp_path, monkeypatch):
    monkeypatch.setattr(block_files, "BLOCK_BYTES", 100)
    monkeypatch.setattr(block_files, "_KEPT_BYTES", 0)
    path = write(as_jsonl({"n": n} for n in range(3000)), "a.jsonl")
    dataset = kc.data.from_files(path, 400, shuffle=True, buffer_size=400)
    iterator, parsed, parse = iter(dataset), [], json_files.JsonFile._parse
    for _ in range(6):
        next(iterator)
    saved = tf.train.Checkpoint(batches=iterator).write(str(tmp_path / "saved"))
    list(iterator)
    monkeypatch.setattr(json_files.JsonFile, "_parse", lambda *a: parsed.append(a) or parse(*a))
    tf.train.Checkpoint(batches=iterator).read(saved)
    assert len(numbers(iterator)) == 600
    assert sum(block.count(b"{") for _, block in parsed) < 620


def test_blocks_end_where_stored_checkpoints_expect_them(write):
    """The fingerprints are those that release 0.2.0 gives these files of several blocks."""
    rows = [{"n": n, "text": "word, " * (n % 90)} for n in range(4000)]
    for name, content, fingerprint in [
        ("a.jsonl", as_jsonl(rows), 2251831670),
        ("a.json", json.dumps(rows), 3418856059),
        ("a.csv", as_csv(rows), 3190120334),
    ]:
        assert kc.data.from_files(write(content, name), 8).settings["data"] == fingerprint


@pytest.mark.parametrize("sorted_file", ["a.parquet"], indirect=True)
def test_an_epoch_that_was_begun_by_parts_ends_by_parts(sorted_file, tmp_path, monkeypatch):
    """Stored checkpoints hold such epochs, also for parts that are larger than the buffer."""
    options = {"batch_size": 100, "shuffle": True, "seed": 0, "buffer_size": 200}
    resumed = iter(kc.data.from_files(sorted_file, **options))
    monkeypatch.setattr(file_rows, "_PLACES", 0)
    iterator = iter(kc.data.from_files(sorted_file, **options))
    first = numbers([next(iterator)])
    path = tf.train.Checkpoint(batches=iterator).write(str(tmp_path / "saved"))
    tf.train.Checkpoint(batches=resumed).read(path)
    rng = np.random.default_rng([int(next(iter(tf.data.Dataset.random(0, True)))), 0])
    expected = np.concatenate([start + rng.permutation(200) for start in range(0, 4000, 200)])
    assert first + numbers(resumed) == expected.tolist()


def test_a_rows_side_follows_from_its_content(write):
    def validation(content, name, **options):
        both = kc.data.from_files(
            write(content, name), 5000, validation_split=0.2, subset="both", **options
        )
        training, held = (set(map(int, numbers(subset))) for subset in both)
        assert not training & held
        return held

    rows = [{"n": n, "text": f"row {n % 7}"} for n in range(1000)]
    held = validation(as_jsonl(rows * 2), "a.jsonl", shuffle=True)
    assert 160 < len(held) < 240
    grown = [{"text": "", "n": 1e6, "new": "x"}, *({"text": r["text"], "n": r["n"]} for r in rows)]
    assert validation(as_jsonl(grown), "b.jsonl", fill_values={"new": ""}) - {10**6} == held
    assert validation(as_csv([*rows, {"n": "01000", "text": ""}]), "c.csv") - {1000} == held
    with_ids = [{**row, "id": -row["n"]} for row in rows]
    assert validation(as_parquet(with_ids), "d.parquet", columns=["n", "text"]) == held


@pytest.mark.parametrize("reset", [0, 1, 2])
def test_the_index_that_pandas_saves_does_not_part_equal_rows(write, reset):
    frame = pd.DataFrame({"n": list(range(100)) * 2}).sample(frac=1, random_state=0)
    options = {"batch_size": 200, "validation_split": 0.3, "subset": "validation"}
    held = numbers(kc.data.from_files(write(frame.to_csv(index=False), "a.csv"), **options))
    for _ in range(reset):
        frame = frame.reset_index()
    again = pd.read_csv(io.StringIO(frame.to_csv()))
    for name, content in [("b.csv", frame.to_csv()), ("c.csv", again.to_csv(index=False))]:
        assert numbers(kc.data.from_files(write(content, name), **options)) == held
    assert numbers(kc.data.from_arrow(write(frame.to_parquet(), "a.parquet"), **options)) == held


def test_header_names_the_values_of_json_rows_that_are_lists(write, any_block_size):
    lists, header = [list(row.values()) for row in ROWS], list(ROWS[0])
    files = [write(as_jsonl(lists), "a.jsonl"), write(json.dumps(lists, indent=1), "a.json")]
    assert read(files, header=header) == ROWS * 2
    split = write(pd.DataFrame(ROWS).to_json(orient="split"), "b.json")
    assert read(split, header=header, field="data") == ROWS
    with pytest.raises(ValueError, match="line 1 .*a list of 3 values, but header= names 2"):
        read(files, header=header[:2])


@pytest.mark.parametrize("suffix", ZIPPERS)
def test_no_later_stream_is_dropped(write, tokenizer, suffix):
    first, second = (ZIPPERS[suffix](b"w%d\n" % n * 9000) for n in (5, 6))
    between = b"P*M\x18\3\0\0\0abc" if suffix == "zst" else bytes(8192)  # Both formats allow these.
    path = write(first + between + second + between)
    assert read(path, 10**5, format="text") == [{"text": "w5"}] * 9000 + [{"text": "w6"}] * 9000
    flipped = bytes(byte ^ 255 for byte in second[:30]) + second[30:]
    for rest in (flipped, second[:6] + flipped[6:], second[:-3], second[:1], b"garbage"):
        with pytest.raises(ValueError, match="corpus.txt' is a damaged"):
            kc.data.from_files(write(first + rest), 2, format="text")
    with pytest.raises((ValueError, tf.errors.OpError), match="corpus.txt' is a damaged"):
        list(kc.data.text_lines(write(first + flipped), tokenizer).batch(10**5))


def test_json_columns_leave_the_text_of_a_part(write):
    parts = [{"type": "text", "value": "Hi"}, {"type": "tool_call", "value": {"name": "f"}}]
    path = write(json.dumps({"messages": [{"role": "assistant", "content": parts}]}), "a.jsonl")
    (batch,) = kc.data.from_files(path, 1, json_columns=["value"])
    assert batch["messages"]["content"]["value"].to_list() == [[[b"Hi", b'{"name": "f"}']]]


def test_a_folder_gives_a_float(tmp_path):
    (tmp_path / "score=0.5").mkdir()
    pq.write_table(pa.table({"a": [1]}), path := str(tmp_path / "score=0.5" / "a.parquet"))
    assert read(path, number_columns=["score"]) == [{"a": 1, "score": 0.5}]


def test_only_json_files_are_sent_to_json_columns(write):
    files = [write(as_parquet([{"a": n}]), f"{n}.parquet") for n in (2**53 + 1, 0.5)]
    with pytest.raises((ValueError, tf.errors.OpError), match="in one type, or leave it out"):
        read(files)
    with pytest.raises(ValueError, match="json_columns names .*no such JSON key"):
        read(files, json_columns="a")


GOOD = '{"a": 1}\n' * 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"a": 1\n' + GOOD, "line 5 of .*a.jsonl' is not valid JSON"),
        ("a.jsonl", GOOD + '{"a": "é", }', "line 4 .*not valid JSON"),
        ("a.jsonl", GOOD + '{"a": "1"}\n', "line 4 .*does not fit its column.*columns="),
        ("a.jsonl", GOOD + '{"b": [1, "x"]}\n', "line 4 .*does not fit its column"),
        ("a.jsonl", GOOD + '{"a": 1, "a": 2}\n', "line 4 .*a key twice"),
        ("a.jsonl", GOOD + "null\n", "line 4 .*holds no object"),
        ("a.jsonl", "null\n" + GOOD, "line 1 .*holds no object"),
        ("a.jsonl", GOOD + '{"a": ' + "[" * 10**4 + "]" * 10**4 + "}", "line 4 "),
        ("a.jsonl", GOOD.encode() + b'{"b": "\xe9"}', "line 4 .*not UTF-8"),
        ("a.jsonl", GOOD.encode("utf-16"), "line 1 .*not UTF-8"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "line 2 .*cut short"),
        ("a.json", '[{"a": 1},\n null]', "line 2 .*holds no object"),
        ("a.json", '[{"a": 1}]\n[{"a": 1}]', "line 2 .*follows the end"),
        ("a.csv", 'a,b\n"x\ny",1\nx,y,1\n', r"line 4 .*has 3 cells, .*\['a', 'b'\]"),
        ("a.csv", 'a,b\n1,2\n"x,1\ny,2\n', "line 3 .*quoted cell that does not end"),
        ("a.csv", "My data\na,b\n1,2\n", "line 1 .*title above"),
        ("a.csv", "My data,\na,b\n1,2\n", "line 2 .*title above"),
        ("a.csv", "a,b,a\n1,2,3\n", "line 1 .*two columns 'a'"),
        ("a.csv", "a,b\n", "no rows in .*a.csv"),
        ("a.csv.gz", gzip.compress(b"a,b\n1,2\n")[:-5], "a.csv.gz' is a damaged gzip"),
        ("a.parquet", "a,b\n", "cannot read .* as Parquet"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": [{"role": "user"}]}', "as Python objects"),
        ("a.jsonl", GOOD + '{"a": 12345678901234567891}', "line 4 .*'a'.*64 bits.*json_columns"),
        ("a.jsonl", GOOD + '{"a": 0.5}\n{"a": true}', "line 5 .*does not fit its column 'a'"),
        ("a.jsonl", '{"a": 9007199254740993}\n{"a": 0.5}', "line [12] .*(not fit|would change)"),
        ("a.jsonl", GOOD + '{"a": 1, "b": "\\ud83d"}', "line 4 .*ud83d.*half of a character"),
        ("a.jsonl", GOOD + '{"b": ' + "[" * 40 + "]" * 40 + "}", "line 4 .*limit of 32 levels"),
        ("a.jsonl", GOOD + "\n{}\n" + GOOD, "line 5 .*no value for 'a'.*fill_values"),
        ("a.jsonl", '{"m": [{"a": "x"}]}\n{"m": [null]}', "line 2 .*no value for 'm'"),
        ("a.json", pd.DataFrame(ROWS).to_json(), "line 1 .*pandas.*orient='records'"),
        ("a.csv", "a,b\nx,1\n\ny,\n", "line 4 .*no value for 'b'"),
        ("a.csv", "My export\ntext;label\ngood film;1", "line 1 .*title.*skip_rows=1"),
        ("a.csv", "Export, 2024\na,b\nx,1\ny,2", "line 2 .*'b' in column '2024'.*skip_rows"),
        ("a.csv", "a,b\nx,y\na,b\n", "line 3 .*equals the header"),
        ("a.csv", "score\n" + "1\n" * 9 + "n/a", "line 11 .*'n/a' in column 'score'"),
        ("a.tsv", 'text\n"a\nb"\nc', "line 2 .*quoted=True the file has 2 rows"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\noid 1\nsize 2", "Git LFS pointer"),
        ("a.jsonl.zst", zstd(GOOD.encode())[:-3], "a.jsonl.zst' is a damaged zstd"),
        ("a.jsonl.bz2", bz2.compress(GOOD.encode())[:-3], "damaged bz2"),
        ("a.jsonl.xz", lzma.compress(GOOD.encode())[:-3], "damaged xz"),
        ("a.xlsx", "", "does not say its format"),
        ("a.txt", "a\tb", "does not say its format. Give format='text'"),
        ("a.csv.zip", b"PK\3\4", "a zip archive"),
        ("a.csv", tarfile.TarInfo("a.csv").tobuf(), "an archive of files. Unpack"),
        ("a.tar.gz", gzip.compress(tarfile.TarInfo("a.csv").tobuf()), "an archive of files"),
        ("a.csv.gz", gzip.compress(gzip.compress(b"a\n1")), "compressed twice"),
        ("a.tsv", "1\tgood\n0\tbad", "first line .*seems to be a row.*header="),
        ("a.csv", "good,2.5\nbad,3", "first line .*seems to be a row.*header="),
        ("a.csv", "pos,good\nneg,bad\npos,fine", "first line .*seems to be a row.*header="),
        ("a.tsv", "x\t1\t\tgood\ny\t0\t*\tbad", "column 3, which has no name.*header="),
        ("a.csv", "a;b\nx;'y;z'", "line 2 .*3 cells.*quotechar="),
        ("a.csv", 'n,a\n0, "x, y"', "line 2 .*quotation mark after a space"),
        ("a.csv", "a,label\nx,1.0\ny,\nz,0.0", "line 3 .*no value for 'label'"),
        ("a.csv", "a,Label\nx,pos\ny,", "line 3 .*no value for 'Label'"),
        ("a.jsonl", '{"labels": [1.0]}\n{"labels": [NaN]}', "line 2 .*no value for 'labels'"),
        ("a.json", '[["x", 1]]', "line 1 .*a list of 2 values.*header="),
        ("a.jsonl", '["x", 1]\n["y", 0]', "line 1 .*header="),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_file_is_named_with_its_line(write, any_block_size, name, content, message):
    with pytest.raises(ValueError, match=message):
        kc.data.from_files(write(content, name), 2)


def test_a_file_that_lacks_a_column_is_named(write):
    files = [write("text,score\na,0.5", "a.csv"), write("text,points\nb,0.5", "b.csv")]
    with pytest.raises(ValueError, match="b.csv' has no column 'score', only .*'points'"):
        kc.data.from_files(files, 2, columns=["text", "score"])


def test_a_damaged_parquet_page_names_its_file(write):
    content = as_parquet(ROWS)
    with pytest.raises((ValueError, tf.errors.OpError), match="cannot read .*a.parquet' as Parq"):
        read(write(content[:4] + bytes(20) + content[24:], "a.parquet"))


def test_damage_gives_rows_or_our_error(write):
    rng = random.Random(0)
    for name in ("a.jsonl", "indented.json", "a.csv", "pandas.tsv") * 25:
        content = bytearray(WRITTEN[name].encode())
        place = rng.randrange(len(content))
        content[place : place + rng.randrange(9)] = rng.choices(b'"\\,\t\n[]{}:0\xff', k=2)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(epochs, "counted_batches", lambda rows, _: rows)
            try:
                rows = kc.data.from_files(write(bytes(content), name), 50)
            except ValueError as error:
                assert str(error).startswith("from_files: line ")
                continue
        assert 38 <= len(rows) <= 41


def test_a_file_that_changes_before_it_is_parsed_again_is_an_error(write, monkeypatch):
    monkeypatch.setattr(block_files, "_KEPT_BYTES", 0)
    batches = kc.data.from_files(write(GOOD, "a.jsonl"), 2)
    write(GOOD.replace("1", "2"), "a.jsonl")
    with pytest.raises(tf.errors.InvalidArgumentError, match="has changed since it was opened"):
        list(batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["b"]}, r"columns=\['b'\] .* has \['a'\]"),
        ({"validation_split": 0.1}, "`subset` must be one of"),
        ({"subset": "training"}, "`validation_split` takes a number"),
        ({"validation_split": 0.5, "subset": "both"}, "no row falls in subset="),
        ({"fill_values": {"b": 0}}, r"fill_values names \['b'\]"),
        ({"fill_values": {"a": "x"}}, "gives 'x' for 'a', which holds int64"),
        ({"text_columns": ["b"]}, r"text_columns names \['b'\]"),
        ({"delimiter": "\\t"}, "one ASCII character"),
        ({"quotechar": "''"}, "`quotechar` takes one ASCII character"),
        ({"header": False}, "`header` takes a list"),
        ({"field": "data"}, "no object with a list under field='data'"),
    ],
)
def test_bad_arguments_are_named(write, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kc.data.from_files(write(GOOD, "a.jsonl"), 2, **options)


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.json", '{"data": ["a", "]"]}', "data"),
        ("a.json", '["a", "]"]', None),
        ("a.jsonl", '"a"\n"]"', None),
    ],
)
def test_rows_that_are_bare_strings(name, content, field, tmp_path):
    (tmp_path / name).write_text(content)
    (batch,) = kc.data.from_files(tmp_path / name, 4, field=field, header=["text"])
    assert batch["text"].numpy().tolist() == [b"a", b"]"]


def test_a_first_row_that_lacks_its_score_is_no_header(tmp_path):
    (tmp_path / "a.tsv").write_text("\tA cat sat\tA dog ran\n1.30\tHe left\tShe left\n")
    with pytest.raises(ValueError, match="seems to be a row.*header="):
        kc.data.from_files(tmp_path / "a.tsv", 4)


@pytest.mark.parametrize("fills", [{}, {"rewards": None}, {"rewards": math.nan}])
@pytest.mark.parametrize("given", [[1, None, 0], [True, None, False], [None]])
def test_a_missing_reward_is_nan_however_the_others_are_written(tmp_path, given, fills):
    (tmp_path / "a.jsonl").write_text(as_jsonl([{"rewards": given}]))
    (tmp_path / "a.parquet").write_bytes(as_parquet([{"rewards": given}]))
    for name in ("a.jsonl", "a.parquet"):
        [row] = read(tmp_path / name, fill_values=fills)
        np.testing.assert_array_equal(row["rewards"], np.array(given, float))


@pytest.mark.parametrize("name", ["margin", "loss_weights"])
def test_the_blank_of_a_number_that_a_loss_reads_is_no_number(tmp_path, name):
    (tmp_path / "a.jsonl").write_text(as_jsonl([{name: 2}, {name: None}]))
    rows = read(tmp_path / "a.jsonl", fill_values={name: None})
    np.testing.assert_array_equal([row[name] for row in rows], [2, math.nan])
