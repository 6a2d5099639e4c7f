"""Lets a program end while tf.data's threads still read ahead through Python.

Python kills a thread that wants to run once the interpreter is closing, and freeing the iterator
would then wait for that thread for ever. So the reads are ended first.
"""

import atexit
import threading
import time

_QUIET_SECONDS, _MOST_SECONDS = 0.05, 10


class _Reads:
    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._last_time, self._are_over = 0.0, False
        atexit.register(self._end)

    def __enter__(self) -> None:
        if self._are_over:
            self._last_time = time.monotonic()
            raise StopIteration  # The one error that TensorFlow does not log.
        self._threads.add(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        self._last_time = time.monotonic()
        self._threads.discard(threading.get_ident())

    def _end(self) -> None:
        """Refuses reads, and waits until the refusals have filled tf.data's buffers."""
        self._are_over, deadline = True, time.monotonic() + _MOST_SECONDS
        while (now := time.monotonic()) < deadline:
            if not self._threads and now > self._last_time + _QUIET_SECONDS:
                return
            time.sleep(_QUIET_SECONDS)


python_read = _Reads()  # Surrounds each read, as `with python_read:`.
