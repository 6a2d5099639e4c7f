"""An audit's figures, for the terminal and for notebooks."""

import dataclasses
import html
import textwrap

import numpy as np

_BARS = 32


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """What `describe` found. A figure that doesn't apply, or can't be known, is None.

    Attributes:
        task: The task that the batches were read for.
        batches: How many were read.
        complete: Whether those were all.
        rows: Their rows, without the empty ones that fill a last batch.
        tokens: Their tokens, without padding and without a decoder's.
        images: The runs of placeholders in their `vision_mask`.
        lengths: The length of each text, or in packed rows of each document.
        padding_share: The share of cells that are padding.
        full_rows: The texts as long as the widest batch: the ones that a collator may have cut.
        cut_tokens: The source's tokens that no row holds.
        targets_in: The source's targets.
        targets_out: The batches' targets.
        cut_targets: The source's targets that no row holds, since they were cut or dropped.
        lost_targets: Those that a row holds, but doesn't train.
        opening_targets: Those of plain text that open a part, where nothing can predict them.
        repeated_targets: The batches' targets that come twice, or are none in the source.
        targets_per_row: How many targets each row adds to the loss.
        rows_without_targets: How many rows add none.
        masking_rate: The share of ordinary tokens that are masked, or moved into spans.
        same_mask_share: Of the rows that came again, the share that had their mask before.
        packing_fill: The share of a packed row's cells that hold a token.
        unknown_share: The share of tokens that are the unknown token.
        desirable_share: The share of KTO's examples that are labelled good.
        zero_advantage_share: The share of sampled answers whose advantage is 0.
        distinct_shapes: How many shapes the batches have. A compiled step compiles once for each.
        flags: For each mistake that was found, its name and what to change.

    Lengths, tokens and padding are those of the inputs, or for speech of the labels. Each choice,
    and each prefixed column, is a text. A target whose `loss_weights` is 0 is none.

    The counts that need a source are None unless it gives the same examples in each pass, in any
    order, and the stream ends within `max_batches`. Where parts overlap, `cut_tokens` is a lower
    bound. With no source it comes from a feature `length`, with each unpacked row's tokens before
    the cut, or from transformers' `num_truncated_tokens`. Only the second shows what a tokenizer's
    `max_length` has cut.

    The flags are raised as follows:

    - `targets_lost`: A target of the source is in a row, but is never trained, as when a cut has
      parted an answer from its prompt.
    - `targets_cut`: A target of the source is in no row, and `allow_cuts` is off.
    - `targets_repeated`: A target is trained twice, or follows another token than in the source, as
      after `repeat()`, with overlapping windows, or with unmarked boundaries.
    - `bos_twice`: Two BOS follow each other in a text, or a decoder's first two inputs are the same
      special token. Where BOS is EOS, most texts must begin so.
    - `eos_never_target`: No target is EOS, and no answer ends with another special token, such as
      an end of turn.
    - `padding_in_loss`: A cell that the mask calls padding has a label, or a run of pad ids at a
      row's end is trained on. `FitFormat` ignores labels under a true mask, but other losses don't.
    - `prompt_in_loss`: A target lies outside `completion_mask`, or a mask named like it. With no
      mask, a user's turn is trained on, or every token is, in a preference pair or beside a feature
      `prompt…`.
    - `labels_shifted`: Most next-token labels are a neighbour's id, most of a decoder's labels
      aren't its next input, or most mask tokens have no label.
    - `ids_outside_vocabulary`: An input id is negative, or an id or a token's label is `vocab_size`
      or more.
    - `many_unknown_tokens`: Over 2% of the tokens are unknown.
    - `same_masks`: At least 40% of the rows that come again have the same mask, beyond what chance
      gives short rows, as with `cache()` after masking.
    - `equal_answers`: The two answers of a pair are the same.
    - `equal_rewards`: Over 90% of the sampled answers have an advantage of 0.
    - `one_label`: All of KTO's answers are good, or all are bad.
    - `no_mismatched_answers`: Most of KTO's examples are alone in their batch.
    - `rows_without_targets`: Over 20% of the rows have no target, or for a masked LM over 90%.
    """

    task: str
    batches: int
    complete: bool
    rows: int
    tokens: int
    images: int | None
    lengths: np.ndarray
    padding_share: float
    full_rows: int
    cut_tokens: int | None
    targets_in: int | None
    targets_out: int
    cut_targets: int | None
    lost_targets: int | None
    opening_targets: int | None
    repeated_targets: int | None
    targets_per_row: np.ndarray
    rows_without_targets: int
    masking_rate: float | None
    same_mask_share: float | None
    packing_fill: float | None
    unknown_share: float | None
    desirable_share: float | None
    zero_advantage_share: float | None
    distinct_shapes: int
    flags: dict[str, str]

    def __repr__(self) -> str:
        lines = [self._title(), *(f"  {name:17}{value}" for name, value in self._figures().items())]
        for name, message in self.flags.items():
            lines.append(textwrap.fill(f"! {name}: {message}", 100, subsequent_indent="  "))
        return "\n".join(lines if self.flags else [*lines, "No flags."])

    def _repr_html_(self) -> str:
        left = 'style="text-align:left"'
        figures = "".join(
            f"<tr><th {left}>{name}</th><td {left}>{html.escape(value)}</td></tr>"
            for name, value in self._figures().items()
        )
        flags = "".join(
            f'<p style="background:#f5b04166;padding:4px"><b>{name}</b>: {html.escape(message)}</p>'
            for name, message in self.flags.items()
        )
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{self._title()}</b>'
            f"<table>{figures}</table>{self._histogram()}{flags or '<p>No flags.</p>'}</div>"
        )

    def _title(self) -> str:
        read = f"{self.batches:,} batch{'' if self.batches == 1 else 'es'}"
        read = read if self.complete else f"the first {read}"
        images = "" if self.images is None else f", {self.images:,} images"
        return f"{self.task}, {read}: {self.rows:,} rows, {self.tokens:,} tokens{images}"

    def _figures(self) -> dict[str, str]:
        cut = f"{self.cut_tokens:,}" if self.cut_tokens is not None else "not known"
        if self.cut_tokens:
            cut += f" ({self.cut_tokens / (self.cut_tokens + self.tokens):.1%} of the tokens)"
        shares = {
            "Masking rate": self.masking_rate,
            "Masks repeated": self.same_mask_share,
            "Packing fill": self.packing_fill,
            "Unknown tokens": self.unknown_share,
            "Good answers": self.desirable_share,
            "No advantage": self.zero_advantage_share,
        }
        return {
            "Lengths": _spread(self.lengths),
            "Padding": f"{self.padding_share:.1%}",
            "Tokens cut": f"{cut}; texts at full width: {self.full_rows:,}",
            "Targets": self._targets(),
            "Targets per row": _spread(self.targets_per_row),
            "Rows with none": f"{self.rows_without_targets:,}",
            **{name: f"{share:.1%}" for name, share in shares.items() if share is not None},
            "Shapes": f"{self.distinct_shapes:,} (each is one compilation)",
        }

    def _targets(self) -> str:
        if self.targets_in is None:
            why = "no source of them" if self.complete else "raise max_batches"
            return f"{self.targets_out:,} out; going in not known ({why})"
        fates = {
            "cut or dropped": self.cut_targets,
            "lost": self.lost_targets,
            "at the start of a part": self.opening_targets,
            "trained twice": self.repeated_targets,
        }
        listed = ", ".join(f"{count:,} {fate}" for fate, count in fates.items() if count)
        return f"{self.targets_in:,} in, {self.targets_out:,} out; {listed or 'each trained once'}"

    def _histogram(self) -> str:
        if not len(self.lengths):
            return ""
        # Whole lengths in each bar, or some bars would hold more of them than others.
        step = -(-int(self.lengths.max()) // _BARS)
        counts = np.bincount((self.lengths - 1) // step)
        bars = "".join(
            f'<div title="{index * step + 1} to {(index + 1) * step} tokens: {count:,}" style="'
            f"flex:1;background:#5b8def;min-height:{int(count > 0)}px;"
            f'height:{count / counts.max():.1%}"></div>'
            for index, count in enumerate(counts)
        )
        return (
            '<div style="max-width:480px;margin:8px 0">'
            f'<div style="display:flex;align-items:flex-end;gap:1px;height:96px">{bars}</div>'
            '<div style="display:flex;justify-content:space-between;border-top:1px solid">'
            f"<span>1</span><span>length in tokens</span><span>{len(counts) * step:,}</span>"
            "</div></div>"
        )


def _spread(values: np.ndarray) -> str:
    if not len(values):
        return "none"
    low, median, high, top = np.percentile(values, [0, 50, 95, 100], method="inverted_cdf")
    return f"{low:,.0f} to {top:,.0f}; median {median:,.0f}, 95% up to {high:,.0f}"
