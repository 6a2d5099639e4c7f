"""Which ids stand for the spans that a denoiser takes out."""

import itertools
from collections.abc import Sequence

from keras_collators.arguments import Arguments
from keras_collators.tokenizers.spec import TokenizerSpec
from keras_collators.tokenizers.token_names import T5_SENTINELS


def choose(owner: str, spec: TokenizerSpec, start: int | None, count: int | None) -> Sequence[int]:
    """The sentinels for the arguments `sentinel_start_id` and `num_sentinels`."""
    check, named, last_id = Arguments(owner), spec.sentinel_token_ids, spec.vocab_size - 1
    if named and start in (None, named[0]):
        # Some vocabularies count upwards, or leave gaps.
        count = len(named) if count is None else count
        return named[: check.integer("num_sentinels", count, 1, len(named))]
    if start is None and not _reserved_from(spec, last_id):
        raise ValueError(
            f"{owner}: the last id, {last_id}, is not a spare special token. "
            "Give `sentinel_start_id`, the id of <extra_id_0>."
        )
    start = check.integer("sentinel_start_id", last_id if start is None else start, 0, last_id)
    room = _room_from(spec, start)
    if not room:
        raise ValueError(
            f"{owner}: `sentinel_start_id` {start} is the pad, mask, BOS or "
            "EOS id. Give the id of <extra_id_0>."
        )
    if count is None:
        count = _reserved_from(spec, start) or min(T5_SENTINELS, room)
    return range(start, start - check.integer("num_sentinels", count, 1, room), -1)


def _room_from(spec: TokenizerSpec, start: int) -> int:
    """How many ids there are from `start` down to one that has a role."""
    roles = (spec.pad_token_id, spec.mask_token_id, spec.bos_token_id, spec.eos_token_id)
    return start - max((i for i in roles if i is not None and i <= start), default=-1)


def _reserved_from(spec: TokenizerSpec, start: int) -> int:
    special = set(spec.special_token_ids)
    countdown = range(start, start - _room_from(spec, start), -1)
    return len(list(itertools.takewhile(special.__contains__, countdown)))
