"""What a row length would do to a store's examples, and some of them with their targets."""

from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from keras_collators import keys
from keras_collators.data.store.best_fit_plan import BestFitPlan
from keras_collators.data.store.token_store import TokenStore
from keras_collators.inspection.show import show
from keras_collators.ops.labels import IGNORED

_SIDES = (
    (keys.CHOSEN_IDS, keys.CHOSEN_ASSISTANT_MASKS),
    (keys.REJECTED_IDS, keys.REJECTED_ASSISTANT_MASKS),
)
_TOKENS_SHOWN = 1000


def at_length(store: TokenStore, max_length: int) -> dict[str, str]:
    """Lines for a report: the examples that don't fit a row, and the rows that all would fill."""
    view, contents = store.view, store.view.contents

    def lengths(part: slice) -> np.ndarray:
        if keys.PROMPT_IDS not in contents.ids:
            return contents.tokens(part)
        answers = [contents.tokens(part, [ids]) for ids, _ in _SIDES]
        return contents.tokens(part, [keys.PROMPT_IDS]) + np.maximum(*answers)

    count = targets = 0
    for own, own_targets in zip(view.each(lengths), view.each(contents.targets), strict=True):
        count += int(np.count_nonzero(own > max_length))
        targets += int(own_targets[own > max_length].sum())
    longer = f"{count:,} examples ({count / len(store):.1%}) have over {max_length:,} tokens"
    lines = {"Longer": longer + f", and hold {targets:,} of the targets" * bool(count)}
    if keys.INPUT_IDS in contents.aligned and store.num_tokens:
        plan = BestFitPlan(view, max_length, "split", None)
        fill = plan.num_tokens / plan.num_rows / max_length
        split = "; the longer examples are split" * bool(count)
        lines["Packed"] = f"{plan.num_rows:,} rows, {fill:.1%} full{split}"
    return lines


def show_examples(store: TokenStore, tokenizer: object, count: int) -> None:
    """Prints the first examples, as a causal model is trained on them."""
    for index in range(min(count, len(store))):
        texts = list(_texts(store[index]))
        is_cut = any(len(ids) > _TOKENS_SHOWN for ids, _ in texts)
        title = f"Example {index}" + ", chosen and rejected" * (len(texts) == 2)
        print(f"\n{title}" + f", to its first {_TOKENS_SHOWN:,} tokens" * is_cut)
        rows = [(ids[:_TOKENS_SHOWN], flags[:_TOKENS_SHOWN]) for ids, flags in texts]
        labels = [np.where(flags * np.arange(len(ids)), ids, IGNORED) for ids, flags in rows]
        batch = {keys.INPUT_IDS: [ids for ids, _ in rows], keys.LABELS: labels}
        if keys.VISION_MASK in store.features:
            batch[keys.VISION_MASK] = [store[index][keys.VISION_MASK][:_TOKENS_SHOWN]]
        show({name: tf.ragged.stack(own) for name, own in batch.items()}, tokenizer)


def _texts(example: Mapping[str, np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids that a model sees together, and which of them are targets."""
    if keys.PROMPT_IDS in example:
        prompt = example[keys.PROMPT_IDS]
        for answer, mask in _SIDES:
            yield np.append(prompt, example[answer]), np.append(prompt * 0, example[mask])
    elif keys.INPUT_IDS in example:
        ids = example[keys.INPUT_IDS]
        flags = example.get(keys.COMPLETION_MASK, np.ones_like(ids))
        yield ids, flags * (example.get(keys.LOSS_WEIGHTS, 1) != 0)
