"""What a collator needs in a data loader's worker processes."""

import itertools
import multiprocessing
import os
import random

import tensorflow as tf

# A forked process inherits this, and so sees an id that isn't its own.
_usable_in = os.getpid()
_copies = itertools.count()


def require_usable_tensorflow(owner: str) -> None:
    """A fork copies TensorFlow's thread pools without their threads, so any op would hang."""
    global _usable_in
    if _usable_in == os.getpid():
        return
    if _has_started():
        raise RuntimeError(
            f"{owner} runs on TensorFlow, which hangs in a process that was forked after "
            'TensorFlow had started. Give the DataLoader multiprocessing_context="spawn" '
            "(and persistent_workers=True, to start them only once), or num_workers=0."
        )
    _usable_in = os.getpid()


def _has_started() -> bool:
    """The one public sign: once it runs, TensorFlow refuses another number of threads."""
    threading = tf.config.threading
    count = threading.get_inter_op_parallelism_threads()
    try:
        threading.set_inter_op_parallelism_threads(count + 1)
    except RuntimeError:
        return True
    threading.set_inter_op_parallelism_threads(count)
    return False


def in_main_process() -> bool:
    return multiprocessing.current_process().name == "MainProcess"


def next_seed(seed: int | None) -> int:
    """A seed that no other copy of a collator has, in any process, and the same on a rerun."""
    # Python numbers the processes that a program starts, so each epoch's workers have new names.
    process = multiprocessing.current_process().name
    start = random.getrandbits(63) if seed is None else seed
    return random.Random(f"{start}/{process}/{next(_copies)}").getrandbits(63)
