"""The command `keras-collators`: its arguments, exit codes and pipes.

`setup.py` installs this folder as a package of its own, since importing `keras_collators` loads
TensorFlow, which help and a mistyped argument should not wait for.
"""

import argparse
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

_EXAMPLES = """examples:
  keras-collators describe chats.jsonl --tokenizer Qwen/Qwen3-0.6B --max-length 2048
  keras-collators prepare 'web/*.jsonl.zst' --text --tokenizer openai-community/gpt2 -o web-store

The exit status is 0 on success, 1 for bad data or a failure, and 2 for bad arguments."""
# The library's messages name its own arguments.
_OPTIONS = {
    "skip_invalid": "skip_invalid=True is --skip-invalid",
    "drop_reasoning": "drop_reasoning=True is --drop-reasoning",
    "allow_empty_replies": "allow_empty_replies=True is --allow-empty-replies",
    "chat_template_kwargs": "chat_template_kwargs is --template-variables",
    "chat_template": "chat_template is --chat-template",
    "image_processor": "image_processor is --image-processor",
    "prepend_images": "prepend_images=True is --prepend-images",
    "media_root": "media_root is --media-root",
    "train_on": "train_on is --train-on, once for each role",
    "columns=": 'columns={"a": "b"} is --column a=b, and columns={"a": None} is --column a=',
    "keep_columns": "keep_columns is --keep",
    "ChatTokenizer": "leaving out --text gives a ChatTokenizer",
    "folder=": "folder is --output",
    "num_workers": "num_workers is --num-workers",
    "add_eos_token": "add_eos_token is --eos or --no-eos",
    "documents=": "documents is --documents",
    "(format|field|header|skip_rows|delimiter|quoted|quotechar|text_columns|number_columns)[=`]": (
        "an argument for reading files is given as in --file-option skip_rows=1"
    ),
}
_FOR_CHATS = (
    "chat_template",
    "template_variables",
    "train_on",
    "drop_reasoning",
    "allow_empty_replies",
    "image_processor",
    "prepend_images",
    "media_root",
)
_FOR_FILES = (*_FOR_CHATS, "text", "documents", "column", "keep", "file_option", "skip_invalid")


def main(argv: list[str] | None = None) -> int:
    arguments = _parse(argv)
    # Nothing here computes with floats, so it needs no device, nor TensorFlow's notes about them.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
    try:
        from keras_collators import subcommands

        getattr(subcommands, arguments.command)(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Or Python would complain at exit, when it flushes again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"keras-collators: {error}{_in_options(str(error), arguments)}", file=sys.stderr)
        return 1
    return 0


def _in_options(message: str, arguments: argparse.Namespace) -> str:
    found = [option for name, option in _OPTIONS.items() if re.search(rf"\b{name}(?!_)", message)]
    if not getattr(arguments, "text", True):
        found = [option for option in found if option != _OPTIONS["ChatTokenizer"]]
        found += ["plain text needs --text"] * bool(re.search("no (chat )?(message|temp)", message))
    return f"\nOn the command line, {'; '.join(found)}." if found else ""


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="keras-collators",
        description="Tokenize training data once, and see what a model will be trained on.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    version = f"%(prog)s {metadata.version('keras-collators')}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, more: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=f"{text.capitalize()}. {more}")

    own = command("prepare", "tokenize files into a store", "Its folder goes to standard output.")
    _add_reading(own, "files, patterns or URLs; - is JSON Lines on standard input")
    own.add_argument("-o", "--output", metavar="FOLDER", help="the store (default: in the cache)")
    own.add_argument("--num-shards", type=_at_least(1), metavar="N", help="jobs in an array")
    own.add_argument("--shard-index", type=_at_least(0), metavar="I", help="this job, from 0")

    own = command("describe", "report on files or a store", "Files are prepared into the cache.")
    _add_reading(own, "a store, a Megatron prefix, or files as for prepare")
    own.add_argument("--max-length", type=_at_least(1), metavar="N", help="count what it splits")
    own.add_argument("--rows", type=_at_least(0), default=2, metavar="N", help="to show (2)")

    own = command("cache", "list the stores in the cache")
    own.add_argument("--clear", action="store_true", help="delete them")

    arguments = parser.parse_args(argv)
    if fault := _conflict(arguments):
        commands.choices[arguments.command].error(fault)
    return arguments


def _add_reading(parser: argparse.ArgumentParser, sources: str) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help=sources)
    add("-t", "--tokenizer", metavar="NAME", help="a model's name on the hub, a folder or a file")
    each: dict[str, Any] = {"action": "append", "default": []}
    add("--column", type=_renaming, metavar="OLD=NEW", help="rename one; OLD= ignores it", **each)
    add("--keep", metavar="COLUMN", help="store this column beside the ids", **each)
    add("--skip-invalid", action="store_true", help="leave bad rows out, and list them")
    add("--file-option", type=_setting, metavar="NAME=VALUE", help="such as field=data", **each)
    add("--num-workers", type=_at_least(1), metavar="N", help="processes (one for each core)")
    add = parser.add_argument_group("plain text").add_argument
    add("--text", action="store_true", help="the data is plain text, and not conversations")
    add("--documents", choices=("file", "paragraph", "line"), help="of a text file (file)")
    add("--eos", action=argparse.BooleanOptionalAction, help="end each text with EOS (yes)")
    add = parser.add_argument_group("conversations").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template, in place of the tokenizer's")
    add("--template-variables", metavar="JSON", help="such as '{\"enable_thinking\": false}'")
    add("--train-on", metavar="WHAT", help="as ChatTokenizer's argument (assistant)", **each)
    add("--drop-reasoning", action="store_true", help="leave out what replies think")
    add("--allow-empty-replies", action="store_true", help="train on replies with no text")
    add("--image-processor", metavar="NAME", help="a model's name or folder, to read images for it")
    add("--prepend-images", action="store_true", help="for rows that don't mark their images")
    add("--media-root", metavar="FOLDER", help="where the images' paths start (the data's folder)")


def _conflict(arguments: argparse.Namespace) -> str | None:
    if arguments.command == "cache":
        return None

    def first_given(names: tuple[str, ...]) -> str | None:
        return next((f"--{n.replace('_', '-')}" for n in names if getattr(arguments, n)), None)

    sources = arguments.sources
    arguments.is_store = len(sources) == 1 and _is_store(sources[0])
    if "-" in sources and len(sources) > 1:
        return "- can't be read together with files"
    if arguments.is_store:
        if arguments.command == "prepare":
            return f"{sources[0]} is a store already"
        option = first_given(_FOR_FILES)
        return option and f"{option} is for files, and {sources[0]} is a store"
    if not arguments.tokenizer:
        return f"{sources[0]} is no store, and files need --tokenizer"
    if arguments.text and (option := first_given(_FOR_CHATS)):
        return f"{option} is for conversations, and doesn't go with --text"
    if not arguments.text and (arguments.documents or arguments.eos is not None):
        return "--documents and --eos go with --text"
    if arguments.command == "prepare":
        count, index = arguments.num_shards, arguments.shard_index
        if (count is None) != (index is None) or (count and index >= count):
            return "--num-shards N goes with a --shard-index from 0 to N - 1"
    return None


def _is_store(path: str) -> bool:
    prefix = re.sub(r"\.(bin|idx)$", "", path)
    return os.path.isfile(os.path.join(path, "store.json")) or os.path.isfile(f"{prefix}.idx")


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def _renaming(text: str) -> tuple[str, str | None]:
    old, sign, new = text.rpartition("=")
    if not (old and sign):
        raise argparse.ArgumentTypeError(f"takes OLD=NEW, and got {text!r}")
    return old, new or None


def _setting(text: str) -> tuple[str, object]:
    name, sign, value = text.partition("=")
    if not (name and sign):
        raise argparse.ArgumentTypeError(f"takes NAME=VALUE, and got {text!r}")
    if name in ("format", "field", "delimiter", "quotechar"):
        return name, value
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f'{name} takes JSON, such as 1, false or ["a"]') from None
