"""One process's share of a job: the parts that it makes, and the join if it is the last."""

import collections
import contextlib
import functools
import io
import itertools
import json
import sys
import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from keras_collators.data.store.preparing import invalid_rows, part_files, worker_processes
from keras_collators.data.store.preparing.inputs import InputPiece
from keras_collators.data.store.preparing.job import Job
from keras_collators.data.store.preparing.part_files import PartFile
from keras_collators.data.store.preparing.work_folder import WorkFolder

# After this many bad rows, something is wrong with the call and not with a row.
_MOST_FAULTS = 1000
# A worker takes about this long to start, so it needs at least as much to do.
_SECONDS_FOR_A_WORKER = 10
# The first piece pays for setting the layer up, so the speed is measured after it.
_SECONDS_MEASURED = 1
# While one piece is in Python, others are in the tokenizer or the template, which free the GIL.
_THREADS = 3


class _Task(NamedTuple):
    input: int
    name: str
    size: float  # Its share of all the inputs' sizes.


class ShardRun:
    def __init__(self, job: Job, work: WorkFolder, num_shards: int, shard_index: int) -> None:
        self._job, self._work, self._shards, self._index = job, work, num_shards, shard_index
        self._starts = [0, *itertools.accumulate(max(own.size, 1) for own in job.inputs)]
        self._faults: list[tuple[int, invalid_rows.Fault]] = []
        self._rows = self._bad = 0
        self._share_done = 0.0

    def make_parts(self, num_workers: int | None, progress: bool) -> None:
        from tqdm import tqdm

        self._work.file(self._end_name(self._index)).unlink(missing_ok=True)
        self._bar = tqdm(
            desc="prepare",
            total=1,
            bar_format="{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]",
            mininterval=0.2 if sys.stderr and sys.stderr.isatty() else 30,
            disable=not progress,
        )
        with self._bar, contextlib.closing(self._encoded(num_workers)) as encoded:
            for task, data in encoded:
                self._work.save(task.name, data)
                self._count(task, PartFile(io.BytesIO(data)))
            self._bar.update(1 - self._bar.n)
        if self._faults and self._shards > 1:
            raise self._invalid(f", of this shard's {self._rows:,}")

    def join_if_last(self) -> None:
        with self._work.locked("join"):
            if not self._work.is_finished() and (counts := self._counts_if_complete()):
                parts = functools.partial(self._job.parts, self._work.read, counts)
                self._work.finish(self._job, parts)
            elif self._shards > 1 and not self._work.is_finished():
                self._note_end()

    def _note_end(self) -> None:
        """If every shard has ended and parts are still missing, they were not of one job."""
        self._work.save(self._end_name(self._index), b"")
        ends = [self._work.file(self._end_name(index)) for index in range(self._shards)]
        if all(end.is_file() for end in ends):
            for end in ends:
                end.unlink()
            raise ValueError(
                f"prepare: all {self._shards} shards have run in '{self._work.folder}', but not "
                "with the same data and arguments. Run them all again alike, which keeps the parts "
                "that fit."
            )

    def _end_name(self, index: int) -> str:
        return f"end-{index}-of-{self._shards}"

    def _counts_if_complete(self) -> list[int] | None:
        """The pieces of each input. The data is hashed only once the notes say that all is done."""
        try:
            texts = (self._work.read(self._note_name(at)) for at in range(len(self._job.inputs)))
            notes = [json.loads(text or "") for text in texts]
        except ValueError:
            return None
        names = (self._job.named(own["digest"], n) for own in notes for n in range(own["pieces"]))
        if not all(self._work.file(name).is_file() for name in names):
            return None
        is_fresh = [note["digest"] for note in notes] == self._job.digests()
        return [note["pieces"] for note in notes] if is_fresh else None

    def _encoded(self, num_workers: int | None) -> Generator[tuple[_Task, bytes], None, None]:
        """This process works alone until the rest is worth workers, and until one is ready."""
        pool, encoder, began, share = None, self._job.encoder, 0.0, 0.0
        most = num_workers or worker_processes.most_workers()
        threads = ThreadPoolExecutor(_THREADS)
        running: collections.deque[tuple[_Task, Future[bytes]]] = collections.deque()
        try:
            for task, piece in self._tasks():
                if pool is None and most > 1:
                    count = num_workers or min(most, self._worth(began, share))
                    pool = worker_processes.Workers(encoder, count) if count > 1 else None
                if pool and (num_workers or pool.is_ready):
                    yield from pool.submit(task, piece)
                else:
                    running.append((task, threads.submit(part_files.encoded, piece, encoder)))
                # The first piece sets the layer up, which is not for several threads at once.
                while running and (len(running) > _THREADS * bool(began) or running[0][1].done()):
                    task, part = running.popleft()
                    yield task, part.result()
                    began, share = (began, share + task.size) if began else (time.monotonic(), 0)
            yield from ((task, part.result()) for task, part in running)
            yield from pool.finished() if pool else ()
        finally:
            threads.shutdown(cancel_futures=True)
            if pool:
                pool.close()

    def _worth(self, began: float, share: float) -> int:
        """How many workers the rest would keep busy, if `share` was encoded since `began`."""
        if not share or (seconds := time.monotonic() - began) < _SECONDS_MEASURED:
            return 0
        return int((1 / self._shards - self._share_done) / share * seconds / _SECONDS_FOR_A_WORKER)

    def _tasks(self) -> Iterator[tuple[_Task, InputPiece]]:
        """This shard's pieces that have no part yet.

        The shards divide the inputs' bytes into equal runs, and open only the inputs that their
        run touches. Within an input, the golden ratio deals the pieces out in proportion.
        """
        for at, source in enumerate(self._job.inputs):
            start, size = self._starts[at], self._starts[at + 1] - self._starts[at]
            if not self._shard_at(start) <= self._index <= self._shard_at(start + size - 1):
                continue
            digest, count, share = source.digest, 0, 0.0
            for number, piece in enumerate(source.pieces(self._job.encoder)):
                own_size = (min(piece.share, 1) - share) * size / self._starts[-1]
                count, share = number + 1, min(piece.share, 1)
                if (
                    self._shard_at(start + (number * 0x9E3779B9 % 2**32 * size >> 32))
                    != self._index
                ):
                    continue
                task = _Task(at, self._job.named(digest, number), own_size)
                if part := part_files.sound_part(self._work.read(task.name)):
                    self._count(task, part)
                else:
                    yield task, piece
            note = {"digest": digest, "pieces": count}
            self._work.save(self._note_name(at), json.dumps(note).encode())

    def _shard_at(self, place: int) -> int:
        return place * self._shards // self._starts[-1]

    def _note_name(self, at: int) -> str:
        return self._job.named("input", at, self._job.inputs[at].size)

    def _count(self, task: _Task, part: PartFile) -> None:
        self._rows, self._bad = self._rows + part.rows, self._bad + len(part.faults)
        self._share_done += task.size
        counts = f"{self._rows:,} rows" + f", {self._bad:,} invalid" * bool(self._bad)
        self._bar.set_postfix_str(counts, refresh=False)
        self._bar.update(min(self._share_done * self._shards, 1) - self._bar.n)
        if part.faults and not self._job.skip_invalid:
            source, places = self._job.inputs[task.input], part.places()
            for number, cause in part.faults.items():
                self._faults.append((task.input, invalid_rows.fault(source, places[number], cause)))
            if self._bad >= _MOST_FAULTS:
                raise self._invalid(f", of the {self._rows:,} that were read")

    def _invalid(self, which: str) -> Exception:
        def place(found: tuple[int, dict[str, Any]]) -> tuple[int, int]:
            return found[0], found[1][self._job.inputs[found[0]].unit]

        faults = (fault for _, fault in sorted(self._faults, key=place))
        return invalid_rows.error(faults, self._bad, which, can_skip=self._bad < self._rows)
