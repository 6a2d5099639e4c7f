"""The work of the command `keras-collators`. `command/` has its arguments."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from keras_collators import data
from keras_collators.chat.chat_tokenizer import ChatTokenizer
from keras_collators.data.store import summary
from keras_collators.data.store.preparing import recorded_tokenizer
from keras_collators.inspection import store_preview
from keras_collators.media.image_processor import ImageProcessor
from keras_collators.tokenizers import Tokenizer


def prepare(arguments: Namespace) -> None:
    shard = {"num_shards": arguments.num_shards, "shard_index": arguments.shard_index}
    options = shard if arguments.num_shards else {}
    store = _prepared(arguments, folder=arguments.output, **options)
    if store is None:
        print("This shard is done. The last one to end finishes the store.", file=sys.stderr)
        return
    print(store, file=sys.stderr)
    print(store.path)


def describe(arguments: Namespace) -> None:
    store = data.TokenStore(arguments.sources[0]) if arguments.is_store else _prepared(arguments)
    print(store)
    if arguments.max_length:
        print(summary.aligned(store_preview.at_length(store, arguments.max_length)))
    if arguments.rows:
        is_given = arguments.is_store and arguments.tokenizer
        tokenizer = _tokenizer(arguments) if is_given else _stored_tokenizer(store)
        store_preview.show_examples(store, tokenizer, arguments.rows)


def cache(arguments: Namespace) -> None:
    if arguments.clear:
        print(f"Freed {data.clear_cache() / 1e6:,.1f} MB.", file=sys.stderr)
        return
    for store in data.list_cache():
        sources = ", ".join(store.sources) if store.is_finished else "unfinished"
        print(store.path, f"{store.bytes / 1e6:,.1f} MB", sources, sep="\t")


def _tokenizer(arguments: Namespace) -> Tokenizer:
    ending = {} if arguments.eos is None else {"add_eos_token": arguments.eos}
    return Tokenizer.from_pretrained(arguments.tokenizer, **ending)


def _stored_tokenizer(store: data.TokenStore) -> Tokenizer | None:
    config = recorded_tokenizer.tokenizer_config(store)
    return None if config is None else Tokenizer.from_config(config)


def _prepared(arguments: Namespace, **options: Any) -> data.TokenStore:
    tokenizer = _tokenizer(arguments)
    layer = tokenizer if arguments.text else _chat_layer(arguments, tokenizer)
    columns = dict(arguments.column) | {name: name for name in arguments.keep if arguments.text}
    with contextlib.ExitStack() as stack:
        sources = arguments.sources
        if sources == ["-"]:  # The data is read more than once.
            sources = os.path.join(
                stack.enter_context(tempfile.TemporaryDirectory()), "stdin.jsonl"
            )
            with open(sources, "wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
        options |= {"columns": columns or None, "skip_invalid": arguments.skip_invalid}
        options |= {"num_workers": arguments.num_workers, "documents": arguments.documents}
        options |= {"media_root": arguments.media_root}
        return data.prepare(sources, layer, **options | dict(arguments.file_option))


def _chat_layer(arguments: Namespace, tokenizer: Tokenizer) -> ChatTokenizer:
    path, roles = arguments.chat_template, arguments.train_on or "assistant"
    images = arguments.image_processor
    try:
        variables = json.loads(arguments.template_variables or "null")
    except ValueError as error:
        raise ValueError(f"--template-variables is not JSON: {error}") from None
    return ChatTokenizer(
        tokenizer,
        chat_template=path and Path(path).read_text(encoding="utf-8-sig"),
        chat_template_kwargs=variables,
        train_on=roles[0] if roles in (["last"], ["all"]) else roles,
        drop_reasoning=arguments.drop_reasoning,
        allow_empty_replies=arguments.allow_empty_replies,
        keep_columns=arguments.keep,
        image_processor=images and ImageProcessor.from_pretrained(images),
        prepend_images=arguments.prepend_images,
    )
