"""Every source gives its rows' ids, and every bad row is named."""

import csv
import gzip
import json

import datasets
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import keras_collators as kc
from keras_collators.data.store.preparing import tokenizer_config
from tests.store.prepared import column, corpus, ids_of, invalid, jsonl, tokenizer
from tests.tokenizers import hub

pytestmark = pytest.mark.usefixtures("cache", "small_pieces")
ROWS = corpus(200)
TABLE = pa.Table.from_pylist([row | {"note": {"a": [1]}} for row in ROWS])


def as_source(kind, folder):
    path = folder / f"data.{kind}"
    text = jsonl(folder / "plain.jsonl", ROWS).read_bytes()
    if kind in ("csv", "tsv"):
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, ROWS[0], delimiter="," if kind == "csv" else "\t")
            writer.writeheader()
            writer.writerows(ROWS)
    elif kind == "parquet":
        pq.write_table(TABLE, path, row_group_size=70)
    elif kind == "remote":
        fsspec.filesystem("memory").pipe_file("/prepare/data.jsonl.gz", gzip.compress(text))
        return "memory://prepare/*.gz"
    else:
        zipped = pa.compress(text, "zstd", asbytes=True)
        path.write_bytes(
            {"json": json.dumps(ROWS, indent=1).encode(), "jsonl.zst": zipped}.get(kind, text)
        )
    return path


OBJECTS = {
    "table": lambda: pa.concat_tables([TABLE[:7], TABLE[7:]]),
    "dataset": lambda: datasets.Dataset.from_list(ROWS[::-1]).select(range(199, -1, -1)),
    "stream": lambda: datasets.Dataset(TABLE).to_iterable_dataset(),
    "frame": lambda: pd.DataFrame(ROWS),
    "rows": lambda: iter(ROWS),
}


@pytest.mark.parametrize(
    "kind", ["jsonl", "jsonl.zst", "json", "csv", "tsv", "parquet", "remote", *OBJECTS]
)
def test_every_source_gives_its_rows(kind, tmp_path):
    source = OBJECTS[kind]() if kind in OBJECTS else as_source(kind, tmp_path)
    store = kc.data.prepare(source, tokenizer())
    assert column(store) == [ids_of(row["text"]) for row in ROWS]
    assert column(store, "label") == list(range(200))
    assert set(store.features) == {"input_ids", "label"}


def test_a_tables_chunks_and_unread_columns_change_nothing():
    chunked = pa.concat_tables([TABLE[:33], TABLE[33:]]).drop_columns("note")
    assert kc.data.prepare(chunked, tokenizer()).path == kc.data.prepare(TABLE, tokenizer()).path


def test_partitions_are_columns(tmp_path):
    pq.write_to_dataset(pa.table({"text": ["a", "b"], "label": [4, 7]}), tmp_path / "d", ["label"])
    assert column(kc.data.prepare(tmp_path / "d", tokenizer()), "label") == [4, 7]


@pytest.mark.parametrize(
    ("documents", "texts"),
    [(None, ["a b\nc\n\nd\n"]), ("paragraph", ["a b\nc", "d"]), ("line", ["a b", "c", "d"])],
)
def test_a_plain_document_ends_in_eos(documents, texts, tmp_path, gpt2):
    (tmp_path / "book.txt").write_bytes(b"\xef\xbb\xbfa b\r\nc\r\n\r\nd\r\n")
    layer, peer = gpt2
    store = kc.data.prepare(tmp_path / "book.txt", layer, documents=documents)
    assert column(store) == [[*peer.encode(text).ids, 50256] for text in texts]


@pytest.fixture(scope="module")
def gpt2():
    return hub.ours("gpt2"), hub.peer("gpt2")


def test_eos_is_the_users_choice_and_is_not_guessed_for_labels(gpt2):
    rows = [{"text": "Hello", "label": 1}]
    with pytest.raises(ValueError, match="add_eos_token=False or True"):
        kc.data.prepare(rows, gpt2[0])
    bare = kc.Tokenizer.from_config(gpt2[0].get_config() | {"add_eos_token": False})
    store = kc.data.prepare(rows, bare)
    assert column(store) == [gpt2[1].encode("Hello").ids]
    assert tokenizer_config(store)["definition"] == bare.get_config()["definition"]


def test_a_text_file_is_not_cut_or_misread_unasked(tmp_path):
    path = jsonl(tmp_path / "a.txt", ROWS)
    with pytest.raises(ValueError, match="format='jsonl'"):
        kc.data.prepare(path, tokenizer())
    with pytest.raises(ValueError, match="documents='line'"):
        kc.data.prepare(path, tokenizer(max_length=4), format="text")


def test_kept_columns_have_one_type_over_all_parts():
    rows = [{"Body": "a " * 50, "score": 1, "tags": [], "meta": {"id": "é"}}] * 60
    rows += [{"Body": "b", "score": 0.5, "tags": ["x", ""], "meta": {"id": ""}}]
    names = {"Body": "text", **{name: name for name in ("score", "tags", "meta")}}
    [batch] = kc.data.prepare(rows, tokenizer(), columns=names).examples(61)
    assert batch["score"].numpy().tolist() == [1.0] * 60 + [0.5]
    assert batch["tags"].to_list() == [[]] * 60 + [[b"x", b""]]
    assert batch["meta.id"].numpy().tolist() == ["é".encode()] * 60 + [b""]


def test_windows_repeat_their_rows_label_and_number():
    layer = tokenizer(max_length=12, return_overflowing_tokens=True)
    store = kc.data.prepare(ROWS, layer)
    numbers = [n for n, row in enumerate(ROWS) for _ in range(0, len(row["text"].split()), 10)]
    assert column(store, "label") == column(store, "overflow_to_sample_mapping") == numbers
    rest, held = store.split(0.3)
    assert not set(column(rest, "label")) & set(column(held, "label"))


BAD = {
    3: ('{"text": "a', "not valid JSON"),
    40: ({"text": None, "label": 1}, "`text` has no value"),
    41: ({"text": 7, "label": 1}, "where a string belongs"),
    90: ('{"text": "\udcff", "label": 1}', "not UTF-8"),
    91: ('{"text": "\\ud800", "label": 1}', "half of a character"),
    120: ({"text": "a"}, "it has no `label`, and most rows do"),
    150: ({"text": "a", "label": "good"}, "`label` as a string"),
    151: ({"text": "a", "label": 2**70}, "fit int64"),
    152: ({"text": "a", "text_pair": "b", "label": 1}, "`text` and `text_pair`"),
    200: ("7", "holds no object"),
}


def test_each_bad_row_is_named_or_listed(tmp_path):
    lines = [BAD[n][0] if n in BAD else row for n, row in enumerate(ROWS, 1)]
    path = jsonl(tmp_path / "a.jsonl", lines)
    with pytest.raises(ValueError, match="10 rows are invalid, of 200") as before:
        kc.data.prepare(path, tokenizer())
    for shown, (line, (_, cause)) in zip(
        str(before.value).split("\n")[1:-1], BAD.items(), strict=True
    ):
        assert shown.startswith(f"  line {line} of '{path}': ") and cause in shown

    store = kc.data.prepare(path, tokenizer(), skip_invalid=True)
    assert column(store, "label") == [n for n in range(200) if n + 1 not in BAD]
    assert [(own["file"], own["line"]) for own in invalid(store)] == [(str(path), n) for n in BAD]
    with pytest.raises(ValueError) as after:
        kc.data.prepare(path, tokenizer())
    assert str(after.value) == str(before.value)


def test_bad_rows_of_csv_and_tables(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('text,label\n"a\nb",1\na,b,c\n' + "a,2\n" * 20 + "b,oops\nc,\n")
    store = kc.data.prepare(path, tokenizer(), skip_invalid=True)
    assert [own["line"] for own in invalid(store)] == [4, 25, 26]
    assert column(store, "label") == [1] + [2] * 20
    with pytest.raises(ValueError, match=r"rows 1, 2 \(from 0\) of the table: its `text` has no"):
        kc.data.prepare(pa.table({"text": ["a", None, None]}), tokenizer())


def test_no_good_row_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"no other is left\.\n.*only the columns \['body'\]"):
        kc.data.prepare(pa.table({"body": ["a"]}), tokenizer(), skip_invalid=True)
    with pytest.raises(ValueError, match="no rows"):
        kc.data.prepare(jsonl(tmp_path / "a.jsonl", []), tokenizer())


def test_kept_floats_keep_their_digits():
    times = [1700000001.5, 123456789, 0.1]
    rows = [{"text": "a", "time": time, "label": 0.5} for time in times]
    store = kc.data.prepare(rows, tokenizer(), columns=["text", "time", "label"])
    [batch] = store.examples(3)
    assert column(store, "time") == batch["time"].numpy().tolist() == times
    assert batch["label"].dtype.name == "float32"


def test_texts_for_names_and_a_row_for_a_header_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="Texts go in as rows"):
        kc.data.prepare(["a b", "b"], tokenizer())
    with pytest.raises(ValueError, match="Read tokenized rows with from_files"):
        kc.data.prepare([{"input_ids": [5]}], tokenizer())
    (tmp_path / "bare.tsv").write_text("a b\tc\nb\td\n")
    with pytest.raises(ValueError, match="header=\\["):
        kc.data.prepare(tmp_path / "bare.tsv", tokenizer())
