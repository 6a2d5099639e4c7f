"""The silent mistakes: when the evidence is enough, and what to change."""

from keras_collators.inspection.evidence import Evidence
from keras_collators.inspection.ledger import Balance
from keras_collators.inspection.masks import Repeats
from keras_collators.inspection.texts import GENERATIVE_TASKS, Vocabulary
from keras_collators.training.tasks import ROLLOUTS

_MANY_UNKNOWN = 0.02
_MANY_IDLE_ROWS = 0.2
_MOST = 0.9

_SHIFTED = {
    "masked_lm": "{wrong:,} of {compared:,} mask tokens have no label under them. Don't shift or "
    "pad the labels yourself: MaskedLMCollator puts each under its own token.",
    "seq2seq": "{wrong:,} of {compared:,} labels are not the decoder's next input, so the labels "
    "are shifted, or the inputs are not. Leave out `decoder_input_ids`, and give Seq2SeqCollator "
    "unshifted labels and a decoder_start_token_id.",
    "causal_lm": "{wrong:,} of {compared:,} labels are a neighbour's id, so they are shifted "
    "already and would be shifted again. Remove your own shift: FitFormat does it, as do "
    "transformers' models.",
}


def of_balance(balance: Balance, allow_cuts: bool) -> dict[str, str]:
    """The flags for targets that don't come out exactly once."""
    flags, total = {}, balance.targets_in
    if count := balance.lost_targets:
        flags["targets_lost"] = (
            f"{count:,} of {total:,} targets are in the rows, but are never trained, as when a cut "
            'parts an answer from its prompt. Raise max_length, or pack with overlong="split".'
        )
    if (count := balance.cut_targets) and not allow_cuts:
        flags["targets_cut"] = (
            f"{count:,} of {total:,} targets are in no row. Check max_length, `overlong`, "
            "drop_remainder and any filter. If you mean to lose them, pass allow_cuts=True."
        )
    if count := balance.repeated_targets:
        flags["targets_repeated"] = (
            f"{count:,} targets are trained twice, or are none of the source's {total:,}. Check "
            "for repeat(), overlapping windows, and rows that don't mark where documents begin."
        )
    return flags


def raised(found: Evidence, repeats: Repeats, task: str, vocabulary: Vocabulary) -> dict[str, str]:
    """A message under the name of each mistake that `found` shows."""
    flags, spec = {}, vocabulary.spec
    if count := found["bos_twice"]:
        flags["bos_twice"] = (
            f"Texts with their start token twice: {count:,}. If a text or its chat template has "
            "one, tokenize with add_special_tokens=False, or use ChatTokenizer. Labels should not "
            "begin with the decoder_start_token_id."
        )
    generates = task in GENERATIVE_TASKS and spec.eos_token_id is not None
    if generates and task == ROLLOUTS and not found["stops"]:
        flags["eos_never_target"] = (
            "No sampled answer is trained to its end. Raise max_new_tokens, and keep the stop "
            "token in `completion_ids`."
        )
    elif generates and found["targets"] and not found["stops"]:
        flags["eos_never_target"] = "EOS is never a target, so the model won't learn to stop. " + (
            "It is in the rows, but masked. If the pad id is EOS, find padding by the attention "
            "mask and not by id, as the collators do; a `completion_mask` must cover EOS, and "
            "max_length leave it in."
            if found["eos_seen"]
            else "No text has one. Tokenize with add_eos_token=True, and check that max_length "
            "doesn't cut it off."
        )
    if count := found["padding_labelled"]:
        flags["padding_in_loss"] = (
            f"Cells of padding with a label: {count:,}. Pad labels with -100, or give the collator "
            "rows that have no padding, or their true attention_mask, and let it make the labels."
        )
    if signs := _under("prompt", found):
        flags["prompt_in_loss"] = (
            f"The prompt is in the loss, as shown by {' and '.join(signs)}. Give the collator a "
            "feature named `completion_mask`, with 1 at the answer alone, as ChatTokenizer does. "
            "To train on prompts on purpose, make it all 1."
        )
    compared, wrong = found["compared"], found["compared"] - found["in_place"]
    if 2 * wrong > compared:
        message = _SHIFTED.get(task, _SHIFTED["causal_lm"])
        flags["labels_shifted"] = message.format(wrong=wrong, compared=compared)
    if outside := _under("outside", found):
        places = " and ".join(f"{count:,} in `{key}`" for key, count in outside.items())
        flags["ids_outside_vocabulary"] = (
            f"Some ids are not from 0 to {spec.vocab_size - 1:,}: {places}. A GPU or TPU looks "
            "them up without an error. Tokenize with the model's own tokenizer, pad ids with the "
            "pad id, and after adding tokens enlarge the embedding too."
        )
    if found["unknown"] > _MANY_UNKNOWN * found["read"]:
        flags["many_unknown_tokens"] = (
            f"{found['unknown'] / found['read']:.1%} of the tokens are unknown. Use a tokenizer "
            "made for this language and letter case, and check the text's encoding."
        )
    if repeats.is_static:
        flags["same_masks"] = (
            f"{repeats.same:,} of {repeats.again:,} rows that came again had the same mask. Mask "
            "with kc.data.collate, after any cache() and without fresh_each_epoch=False or a "
            "constant seed in the call. For validation batches this is right: pass training=False."
        )
    if found["no_advantage"] > _MOST * found["sampled"]:
        flags["equal_rewards"] = (
            f"{found['no_advantage']:,} of {found['sampled']:,} answers have no advantage, and "
            "teach nothing. Sample at a higher temperature, or reward partial success."
        )
    if count := found["equal_pairs"]:
        flags["equal_answers"] = (
            f"Pairs whose two answers are the same: {count:,}. They prefer nothing, and count as "
            "misses in the accuracy. Drop those rows."
        )
    if found["judged"] > 1 and found["good"] in (0, found["judged"]):
        flags["one_label"] = (
            f"All {found['judged']:,} answers are labelled {'good' if found['good'] else 'bad'}. "
            "Check the `label`, and shuffle a file that is sorted by it."
        )
    if 2 * found["alone"] > max(found["judged"], 2):
        flags["no_mismatched_answers"] = (
            f"{found['alone']:,} of {found['judged']:,} examples are alone in their batch, so KTO "
            "can't estimate its KL. Make batches of at least two."
        )
    # A short row of a masked LM often draws no target.
    share = 0.9 if task == "masked_lm" else _MANY_IDLE_ROWS
    if found["idle_rows"] > share * found["rows"]:
        flags["rows_without_targets"] = (
            f"{found['idle_rows']:,} of {found['rows']:,} rows have no target, and teach nothing. "
            "Check the labels or `completion_mask`, raise max_length if it cuts the answers off, "
            "or map kc.drop_rows_without_targets."
        )
    return flags


def _under(kind: str, found: Evidence) -> dict[str, int]:
    prefix = f"{kind}/"
    return {key.removeprefix(prefix): n for key, n in found.items() if n and key.startswith(prefix)}
