"""Checks and tokenizes data once, into a store."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from keras_collators.arguments import Arguments
from keras_collators.data.protocols import Preparing
from keras_collators.data.sources.storage import Files, find_files, require_pyarrow
from keras_collators.data.store.preparing.cache import cache_folder
from keras_collators.data.store.preparing.work_folder import WorkFolder, explaining_full_disk
from keras_collators.data.store.token_store import TokenStore
from keras_collators.keywords import spelled_out

# A `TokenStore`, or None for a shard that is not the last to finish.
Prepared = Any


class ReadingOptions(TypedDict, total=False):
    """The arguments that say how files are written."""

    format: str | None
    field: str | None
    header: Sequence[str] | None
    skip_rows: int
    delimiter: str | None
    quoted: bool | None
    quotechar: str | None
    text_columns: Sequence[str]
    number_columns: Sequence[str]
    documents: str | None


@spelled_out
def prepare(
    source: Any,
    layer: Preparing,
    *,
    folder: str | os.PathLike[str] | None = None,
    columns: Sequence[str] | Mapping[str, str | None] | None = None,
    skip_invalid: bool = False,
    media_root: str | os.PathLike[str] | None = None,
    num_shards: int = 1,
    shard_index: int = 0,
    num_workers: int | None = None,
    progress: bool = True,
    **file_options: Unpack[ReadingOptions],
) -> Prepared:
    """Checks and tokenizes every row once, and returns a `TokenStore`.

    A second call with the same data and layer opens that store, and a call after a kill goes on
    from the finished parts. The store's bytes are the same however the work was divided. A plain
    text ends in EOS, unless the tokenizer ends it itself or has `add_eos_token=False`.

    Args:
        source: Files, named as for `from_files`; a Hugging Face dataset; an Arrow table or a
            DataFrame; or a list of rows.
        layer: A `Tokenizer` or a `ChatTokenizer`.
        folder: A new or empty folder for the store. By default, one in the user's cache.
        columns: The columns to read, of which the layer's are tokenized and the others kept. Or a
            dict that renames some, or leaves them out: `{"body": "text", "label": None}`. By
            default, the layer's columns, labels and weights.
        skip_invalid: Leaves bad rows out, and lists them in the store's `invalid.jsonl`.
        media_root: The folder in which the paths of images start, and which they may not leave. By
            default it is the data file's. Each image is checked, and stored as its file's bytes.
        num_shards: Divides the work among this many calls that share the folder, as in a job
            array. A call returns None if others still have work to do.
        shard_index: This call's share, from 0.
        num_workers: Processes that tokenize. By default, one for each core if the data needs them.
        progress: Shows a bar on stderr.
        **file_options: `format`, `field`, `header`, `skip_rows`, `delimiter`, `quoted`,
            `quotechar`, `text_columns` and `number_columns`, as in `from_files`. `documents` says
            what a row of a text file is: the `"file"` by default, a `"paragraph"` or a `"line"`.

    >>> import tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> tokenizer = kc.Tokenizer.from_vocabulary("[PAD] [UNK] [CLS] [SEP] a b".split())
    >>> rows = [{"text": "a b", "label": 1}, {"text": "b", "label": 0}]
    >>> store = kc.data.prepare(rows, tokenizer, folder=folder.name)
    >>> [(b["input_ids"].to_list(), b["label"].numpy().tolist()) for b in store.examples(2)]
    [([[2, 4, 5, 3], [2, 5, 3]], [1, 0])]
    >>> folder.cleanup()

    For texts with a label you must give the tokenizer `add_eos_token`, since a server has to
    tokenize alike. Kept columns hold strings, booleans, numbers, or lists of them. Floats are
    float64, but labels, weights and scores are float32.

    Each call reads the data to hash it. The cache's key covers the data's content, the tokenizer,
    the template, every argument that could change an id, and this package's version. On S3, GCS and
    the hub, the server's own digest stands for the content.
    """
    require_pyarrow("prepare")
    from keras_collators.data.store.preparing.invalid_rows import INVALID
    from keras_collators.data.store.preparing.job import Job
    from keras_collators.data.store.preparing.shard_run import ShardRun

    check = Arguments("prepare")
    num_shards = check.integer("num_shards", num_shards)
    shard_index = check.integer("shard_index", shard_index, 0, num_shards - 1)
    num_workers = check.optional("num_workers", num_workers, high=1024)
    progress = check.flag("progress", progress)
    folder = None if folder is None else _folder_name(folder)
    if folder and "://" in folder:
        raise ValueError(
            f"prepare: `folder` must be on a disk, since a store is mapped into memory, and "
            f"'{folder}' is a URL. Mount the bucket, or copy the finished store there."
        )
    job = Job(source, layer, columns, skip_invalid, file_options, folder, media_root)
    path = cache_folder(job.key()) if folder is None else Path(folder)
    work = WorkFolder(path)
    if not work.is_finished():
        run = ShardRun(job, work, num_shards, shard_index)
        try:
            with explaining_full_disk(path):
                work.claim()
                with work.locked(f"shard-{shard_index}-of-{num_shards}"):
                    if not work.is_finished():
                        run.make_parts(num_workers, progress)
                        run.join_if_last()
        except OSError:
            if not work.is_finished():  # Whoever finishes it takes the parts from under the others.
                raise
    if not work.is_finished():
        if num_shards > 1:
            if progress:
                print(f"prepare: shard {shard_index} is done, and others are not.", file=sys.stderr)
            return None
        raise OSError(f"prepare: another process has changed '{work.path}'. Call prepare again.")
    work.remove()
    job.accept(path, path)
    store = TokenStore(path)
    if (facts := store.view.contents.facts)["skipped_rows"]:
        left_out = f"{facts['skipped_rows']:,} of {facts['rows']:,} rows"
        print(f"prepare: left out {left_out}, listed in '{path / INVALID}'.", file=sys.stderr)
    return store


@spelled_out
def beam_transform(
    files: Files,
    layer: Preparing,
    *,
    folder: str | os.PathLike[str],
    columns: Sequence[str] | Mapping[str, str | None] | None = None,
    skip_invalid: bool = False,
    media_root: str | os.PathLike[str] | None = None,
    **file_options: Unpack[ReadingOptions],
) -> Any:
    """`prepare` as the root of an Apache Beam pipeline. It writes the same bytes.

    Every worker must reach the `files` and the `folder`, which may be a URL such as `gs://b/store`.
    The transform's output is the folder's name, once the store is finished.
    """
    try:
        from keras_collators.data.store.preparing.beam_steps import Prepare
    except ModuleNotFoundError as error:
        fix = "pip install 'keras-collators[beam]'"
        raise ModuleNotFoundError(f"beam_transform needs {error.name}: {fix}") from error
    from keras_collators.data.store.preparing.job import Job

    folder = _folder_name(folder)
    found = find_files("beam_transform", files)
    job = Job(found, layer, columns, skip_invalid, file_options, folder, media_root)
    return Prepare(job, folder)


def _folder_name(folder: Any) -> str:
    """Another process may have another working folder."""
    Arguments("prepare").instance("folder", folder, str | os.PathLike, "a folder's name")
    if not (name := os.fspath(folder).removeprefix("file://")):
        raise ValueError("prepare: `folder` is an empty name.")
    return name if "://" in name else os.path.abspath(os.path.expanduser(name))
