"""An input whose rows name images. Their files are a part of its content."""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from keras_collators.data.protocols import ImageEncoder, RowEncoder
from keras_collators.data.sources import media_rows
from keras_collators.data.sources.media_files import MediaFolder
from keras_collators.data.sources.raw_text import RawRow, RowFault
from keras_collators.data.store.preparing.inputs import FileInput, Input, InputPiece

# A piece is in memory with all its images, and a short line may name a large one.
_ROWS_IN_A_PIECE = 64


class ImageInput(Input):
    def __init__(self, rows: Input, encoder: ImageEncoder, media_root: str | None) -> None:
        self.name, self.size, self.unit = rows.name, rows.size, rows.unit
        self._rows, self._encoder = rows, encoder
        self._folder = MediaFolder(rows.name if isinstance(rows, FileInput) else None, media_root)

    def _content(self) -> Iterator[bytes]:
        yield self._rows.digest.encode()
        for piece in self.pieces(self._encoder):
            for _, row in piece.rows():
                yield _digest(row)

    def pieces(self, encoder: RowEncoder) -> Iterator[InputPiece]:
        done, reads = 0.0, functools.cache(encoder.reads)
        for piece in self._rows.pieces(encoder):
            rows = list(piece.rows())
            names = {name for _, row in rows if isinstance(row, Mapping) for name in row}
            unread = dict.fromkeys(name for name in names if not reads(name))
            columns = self._encoder.image_columns(filter(reads, names))
            for start in range(0, len(rows), _ROWS_IN_A_PIECE):
                own = rows[start : start + _ROWS_IN_A_PIECE]
                share = done + (piece.share - done) * (start + len(own)) / len(rows)
                load = functools.partial(_loaded, own, self._folder, columns, unread)
                yield InputPiece(load, share)
            done = piece.share


def _loaded(
    rows: list[RawRow], folder: MediaFolder, columns: list[str], unread: dict[str, None]
) -> Iterator[RawRow]:
    for place, row in rows:
        if isinstance(row, Mapping):
            wanted = {name: None if name in unread else value for name, value in row.items()}
            try:
                row = media_rows.with_images(wanted, folder, columns)
            except ValueError as error:
                row = RowFault(str(error).removesuffix("."))
        yield place, row


def _digest(value: Any) -> bytes:
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        value = b"".join(map(_digest, items))
    data = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    return hashlib.sha256(data).digest()
