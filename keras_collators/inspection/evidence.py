"""Counts, in one batch, what speaks for each silent mistake. `flags.py` weighs the totals."""

import collections
import re

import numpy as np

from keras_collators.features import mistakes, table
from keras_collators.inspection.texts import (
    GENERATIVE_TASKS,
    NEXT_TOKEN_TASKS,
    TOKEN_TASKS,
    Audited,
    Sequences,
)
from keras_collators.keys import (
    ADVANTAGES,
    BRANCH_IDS,
    COMPLETION_MASK,
    DECODER_COMPLETION_MASK,
    DECODER_INPUT_IDS,
    INPUT_IDS,
    KL_MASK,
    LABEL,
    LOSS_WEIGHTS,
    PREFIX_MASK,
)
from keras_collators.training.tasks import PAIRED

Evidence = collections.Counter[str]

_PROMPT_MASKS = (*table.COMPLETION_KEYS, PREFIX_MASK)
_DECODER_MASK = DECODER_COMPLETION_MASK
# How chat templates open a user's turn: a special token of its own, or one before the role.
_USER_TURN = re.compile(
    r"(\[INST\]|<\W*user(_token)?\W*>) |<\W*(im_start|start_\w+|start|turn)\W*> user$", re.I
)


def gather(batch: Audited) -> Evidence:
    found: Evidence = collections.Counter(_vocabulary(batch))
    found["bos_twice"] = _doubled_starts(batch)
    if (text := batch.labelled) is not None:
        found["padding_labelled"] = _labelled_padding(batch, text)
        if batch.task in TOKEN_TASKS:
            found.update(_alignment(batch, text))
        if batch.task in GENERATIVE_TASKS:
            found.update(_endings(batch, text))
        if batch.task in NEXT_TOKEN_TASKS:
            found.update(_prompts(batch, text))
        elif (mask := batch.array(_DECODER_MASK)).shape == batch.is_target.shape:
            found[f"prompt/`{_DECODER_MASK}`"] = _count(batch.is_target & (mask == 0))
    return found


def of_answers(batch: Audited) -> dict[str, int]:
    """What pairs, KTO's labels and the advantages of sampled answers have to teach."""
    if ADVANTAGES in batch.batch:
        moves = np.count_nonzero(batch.alone.array(ADVANTAGES), axis=1) > 0
        return {"sampled": len(moves), "no_advantage": _count(~moves)}
    if KL_MASK not in batch.batch:
        return {"equal_pairs": _equal_pairs(batch)} if batch.task in PAIRED else {}
    label, text = batch.array(LABEL), batch.texts[INPUT_IDS]
    label = label[text.real][text.starts] if label.ndim == 2 else label
    alone = not batch.array(KL_MASK).any()
    return {"judged": len(label), "good": _count(label), "alone": len(label) * alone}


def _equal_pairs(batch: Audited) -> int:
    text, branches = batch.texts[INPUT_IDS], batch.array(BRANCH_IDS)
    if branches.shape != text.ids.shape:
        texts = [ids[real].tolist() for ids, real in zip(text.ids, text.real, strict=True)]
        pairs = zip(texts, texts[len(texts) // 2 :], batch.target_counts, strict=False)
        return sum(bool(count) and chosen == rejected for chosen, rejected, count in pairs)
    documents = (np.split(each[text.real], text.starts[1:]) for each in (text.ids, branches))
    return sum(
        bool(own.any()) and np.array_equal(ids[own == 1], ids[own == 2])
        for ids, own in zip(*documents, strict=True)
    )


def _count(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))


def _vocabulary(batch: Audited) -> dict[str, int]:
    size, unknown = batch.vocabulary.spec.vocab_size, batch.vocabulary.unknown_id
    # An embedding looks padding up too.
    ids = {key: batch.array(key) for key in batch.batch.batch if key.endswith(INPUT_IDS)}
    found = {f"outside/{key}": _count((v < 0) | (v >= size)) for key, v in ids.items()}
    tokens = [text.tokens for key, text in batch.texts.items() if key in ids]
    if batch.task in TOKEN_TASKS:
        found[f"outside/{batch.batch.labels_key}"] = _count(batch.labels >= size)
    if batch.task == "seq2seq":
        tokens.append(batch.labels[batch.is_target])
    return {
        **found,
        "read": sum(map(len, tokens)),
        "unknown": sum(_count(each == unknown) for each in tokens),
    }


def _doubled_starts(batch: Audited) -> int:
    spec, count = batch.vocabulary.spec, 0
    for text in batch.texts.values():
        is_bos = text.tokens == spec.bos_token_id
        doubled = np.append(is_bos[:-1] & is_bos[1:], False)[: len(is_bos)]
        doubled[text.starts[1:] - 1] = False
        if spec.bos_token_id != spec.eos_token_id:
            count += _count(doubled)
        # Here two in a row may be an end and a start, or an empty document in a block of text.
        elif 2 * _count(doubled[text.starts]) > len(text.starts):
            count += _count(doubled[text.starts])
    if batch.task == "seq2seq" and batch.labelled and DECODER_INPUT_IDS in batch.batch:
        inputs = Sequences(
            batch.array(DECODER_INPUT_IDS), batch.labelled.real, batch.labelled.documents
        )
        starts = inputs.starts[inputs.lengths > 1]
        first, second = inputs.tokens[starts], inputs.tokens[starts + 1]
        is_start = batch.vocabulary.is_special(first) & (first != spec.pad_token_id)
        count += _count(is_start & (first == second))
    return count


def _labelled_padding(batch: Audited, text: Sequences) -> int:
    """Labels under the mask's padding, and under a run of pad ids that the mask calls text."""
    spec, labelled = batch.vocabulary.spec, batch.labels >= 0
    if (weights := batch.array(LOSS_WEIGHTS)).shape == labelled.shape:
        labelled &= weights != 0
    pad_id = spec.eos_token_id if spec.pad_token_id is None else spec.pad_token_id
    filler = (text.ids == pad_id) & batch.is_target
    runs = [np.logical_and.accumulate(side, axis=1) for side in (filler[:, ::-1], filler[:, 1:])]
    # One pad id may be a separator, and two of EOS an empty document.
    shortest = 3 if pad_id == spec.eos_token_id else 2
    in_runs = sum(int(n[n >= shortest].sum()) for n in (run.sum(axis=1) for run in runs))
    if pad_id != spec.eos_token_id and filler.shape[1] > 1:
        in_runs += _count(filler[:, -1] & (text.ids[:, -2] == spec.eos_token_id))
    return max(_count(labelled & ~text.real), in_runs)


def _alignment(batch: Audited, text: Sequences) -> dict[str, int]:
    """How many labels there are to compare with the inputs, and how many lie where they should."""
    labels, labelled = batch.labels, (batch.labels >= 0) & text.real
    if batch.task == "masked_lm":
        hidden = (text.ids == batch.vocabulary.spec.mask_token_id) & text.real
        return {"compared": _count(hidden), "in_place": _count(hidden & labelled)}
    if batch.task in NEXT_TOKEN_TASKS:
        # Other labels than the ids may be meant, as in distillation. A neighbour's are not.
        own, beside = labels == text.ids, np.zeros_like(labelled)
        beside[:, :-1] = labels[:, :-1] == text.ids[:, 1:]
        beside[:, 1:] |= labels[:, 1:] == text.ids[:, :-1]
        return {"compared": _count(labelled), "in_place": _count(labelled & (own | ~beside))}
    inputs = batch.array(DECODER_INPUT_IDS)
    if inputs.shape != labels.shape:
        return {}
    followed = labelled[:, :-1] & text.real[:, 1:]
    in_place = followed & (labels[:, :-1] == inputs[:, 1:])
    return {"compared": _count(followed), "in_place": _count(in_place)}


def _endings(batch: Audited, text: Sequences) -> dict[str, int]:
    spec, labels, target = batch.vocabulary.spec, batch.labels, batch.is_target
    last = labels[target & ~np.pad(target[:, 1:], [(0, 0), (0, 1)])]
    # A chat's replies end with a token of their own, which often isn't EOS.
    no_ends = {spec.pad_token_id, spec.bos_token_id, batch.vocabulary.unknown_id}
    ends = set(spec.special_token_ids) - no_ends - set(spec.sentinel_token_ids)
    return {
        "stops": _count(target & (labels == spec.eos_token_id)) + _count(np.isin(last, list(ends))),
        "eos_seen": _count(text.ids == spec.eos_token_id),
    }


def _prompts(batch: Audited, text: Sequences) -> dict[str, int]:
    """Targets in a prompt, under the name of what shows them to be there."""
    target, found = batch.is_target, {}
    for key in batch.batch.batch:
        is_mask = key in _PROMPT_MASKS or mistakes.our_name(key) == COMPLETION_MASK
        if is_mask and (mask := batch.array(key)).shape == target.shape:
            marks_prompt = key.lower().startswith(("prompt", "prefix"))
            found[f"prompt/`{key}`"] = _count(target & ((mask != 0) == marks_prompt))
    if found:
        return found
    all_count = target.any() and _count(target) >= len(text.tokens) - len(text.starts)
    if all_count and batch.task == "preference":
        return {"prompt/a pair in which every token is a target": _count(target)}
    named = [key for key in batch.batch.batch if key.startswith("prompt")]
    if all_count and named:
        return {f"prompt/`{named[0]}` beside labels on every token": _count(target)}
    return {"prompt/the chat template's user turns": _user_turns(batch, text)}


def _user_turns(batch: Audited, text: Sequences) -> int:
    """The user turns whose text is trained on."""
    # Two tokens on, the turn's text has begun, or at least the line break before it.
    opens = batch.vocabulary.is_special(text.ids[:, :-2]) & batch.is_target[:, 2:]
    firsts, seconds = (text.ids[:, part][opens].tolist() for part in (slice(-2), slice(1, -1)))
    pairs, name = collections.Counter(zip(firsts, seconds, strict=True)), batch.vocabulary.name
    return sum(n for (a, b), n in pairs.items() if _USER_TURN.match(f"{name(a)} {name(b)}"))
