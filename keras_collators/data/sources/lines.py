"""Reading text files in the graph, many lines at a time."""

import tensorflow as tf

from keras_collators.data.sources.files import Files, find_files
from keras_collators.data.transforms.streams import no_autograph
from keras_collators.ops.checks import require

MAX_LINE_BYTES = 16 * 2**20
_CHUNK_BYTES = 2**17
_DOCUMENTS = ("file", "paragraph", "line")


def read_lines(function: str, files: Files, documents: str = "file") -> tf.data.Dataset:
    """Streams `(lines, starts)`: some lines that are not blank, and which begin a document."""
    if documents not in _DOCUMENTS:
        raise ValueError(f"{function}: documents must be one of {_DOCUMENTS}, got {documents!r}.")
    paths = find_files(function, files)
    sizes = [tf.io.gfile.stat(path).length for path in paths]
    if not any(sizes):
        raise ValueError(f"{function}: '{paths[0]}' is empty, and no other file has text.")

    @no_autograph
    def read_file(path: tf.Tensor, size: tf.Tensor) -> tf.data.Dataset:
        def step(state: tuple, chunk: tf.Tensor) -> tuple:
            unfinished, after_cr, lines_read, in_document = state
            lines, unfinished, after_cr = _split(unfinished, after_cr, chunk)
            _check(function, path, lines_read, lines, unfinished)
            lines_read += tf.size(lines, tf.int64)
            lines, starts, in_document = _drop_blank(lines, in_document, documents)
            return (unfinished, after_cr, lines_read, in_document), (lines, starts)

        return _chunks(path, size).scan(("", False, tf.constant(0, tf.int64), False), step)

    # The list of files is the source, which is what the tf.data service shares out.
    sources = tf.data.Dataset.from_tensor_slices((paths, tf.constant(sizes, tf.int64)))
    return sources.flat_map(read_file).filter(lambda lines, starts: tf.size(lines) > 0)


def _chunks(path: tf.Tensor, size: tf.Tensor) -> tf.data.Dataset:
    """A file's bytes and a last newline.

    TextLineDataset would hold a line of any size in memory, and deletes a lone carriage return.
    """
    odd = size % _CHUNK_BYTES
    head = tf.data.FixedLengthRecordDataset(path, tf.maximum(odd, 1), footer_bytes=size - odd)
    rest = tf.data.FixedLengthRecordDataset(path, _CHUNK_BYTES, header_bytes=odd)
    return head.concatenate(rest).concatenate(tf.data.Dataset.from_tensors("\n"))


def _split(unfinished: tf.Tensor, after_cr: tf.Tensor, chunk: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The lines that `chunk` finishes, the one that it leaves open, and whether it ends in CR."""
    ends_crlf = after_cr & (tf.strings.substr(chunk, 0, 1) == "\n")
    text = tf.strings.substr(chunk, tf.cast(ends_crlf, tf.int32), -1)
    lines = tf.strings.split(tf.strings.regex_replace(text, r"\r\n?", "\n"), "\n")
    lines = tf.concat([unfinished + lines[:1], lines[1:]], 0)
    return lines[:-1], lines[-1], tf.strings.substr(chunk, -1, 1) == "\r"


def _check(
    function: str, path: tf.Tensor, lines_read: tf.Tensor, lines: tf.Tensor, unfinished: tf.Tensor
) -> None:
    def require_all(good: tf.Tensor, fault: str) -> None:
        first_bad = tf.argmin(tf.concat([tf.cast(good, tf.int32), [0]], 0))
        message = function + ": line {} of {} " + fault
        require(tf.reduce_all(good), message, lines_read + first_bad + 1, path)

    # UTF-16 can pass for UTF-8, but for its zero bytes.
    recoded = tf.strings.unicode_transcode(lines, "UTF-8", "UTF-8", errors="replace")
    is_text = tf.strings.regex_replace(recoded, r"\x00", "") == lines
    require_all(is_text, "is not UTF-8, or has a NUL byte. Save it as UTF-8 text, uncompressed.")
    require_all(
        tf.concat([tf.strings.length(lines), [tf.strings.length(unfinished)]], 0) <= MAX_LINE_BYTES,
        f"is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB. Break it into lines.",
    )


def _drop_blank(
    lines: tf.Tensor, in_document: tf.Tensor, documents: str
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The lines with text, which of them begin a document, and whether one is open after them."""
    lines = tf.strings.regex_replace(lines, r"^\x{FEFF}", "")
    has_text = ~tf.strings.regex_full_match(lines, r"[\s\v\p{Z}]*")
    is_open = tf.concat([[in_document], has_text], 0)
    if documents == "file":
        is_open = tf.cumsum(tf.cast(is_open, tf.int32)) > 0
    elif documents == "line":
        is_open = tf.zeros_like(is_open)
    return tf.boolean_mask(lines, has_text), tf.boolean_mask(~is_open[:-1], has_text), is_open[-1]
