"""A source and a target of their own lengths."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import table
from keras_collators.features.batch import Batch
from keras_collators.features.table import Role
from keras_collators.keys import (
    ATTENTION_MASK,
    COMPLETION_MASK,
    DECODER_ATTENTION_MASK,
    DECODER_COMPLETION_MASK,
    DECODER_INPUT_IDS,
    INPUT_IDS,
    LABEL,
    LABELS,
    LOSS_WEIGHTS,
)
from keras_collators.layers import audio
from keras_collators.layers.collation import Outputs
from keras_collators.layers.collator import Collator
from keras_collators.layers.options import CollatorOptions
from keras_collators.layers.padder import Padder, Tensors
from keras_collators.ops import (
    checks,
    decoding,
    dropping,
    labels,
    padding,
    rows,
    vocabulary,
)
from keras_collators.ops.rows import Feature

_COMPLETION = DECODER_COMPLETION_MASK
_WITH_LABELS = (DECODER_INPUT_IDS, DECODER_ATTENTION_MASK, _COMPLETION, LOSS_WEIGHTS)


@keras.saving.register_keras_serializable(package="keras_collators")
class Seq2SeqCollator(Collator):
    """Pads sources and labels apart, and makes the decoder's inputs.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply to both sides.
        label_pad_token_id: What pads `labels`.
        max_target_length: `max_length` for the labels. The default is `max_length`.
        decoder_start_token_id: The decoder's first input: the pad id for T5, EOS for BART.
            "last" is each row's last label: mBART's language id.
        strip_start_token: Labels that begin with the start id lose it, so that it comes once.
        frame_axis: The axis of `input_features` that counts frames, for their `attention_mask`.
        max_frames: The most frames or samples of audio, and with `padding="max_length"` its width.

    Reads `input_ids`, or a speech model's `input_features` or `input_values`, and except at
    inference `labels` `[batch, target tokens]`. `loss_weights`, given decoder inputs and
    `decoder_completion_mask` (0 keeps a prompt out of the loss) go with the labels. With a start id
    it adds `decoder_input_ids` and `decoder_attention_mask` `[batch, target width]`. Unlike Hugging
    Face's collator it needs no model, and with left padding the start id sits under the first
    label, not in column 0. Beside audio, the `input_ids` that a `Tokenizer` made of a transcript
    are the labels, if there is a start id and the batch has no labels or `attention_mask`.

    >>> collator = kc.Seq2SeqCollator(kc.TokenizerSpec(20, 0), decoder_start_token_id=1)
    >>> batch = collator({"input_ids": [[5], [6]], "labels": [[7, 8, 2], [2]]})
    >>> batch["labels"].numpy().tolist(), batch["decoder_input_ids"].numpy().tolist()
    ([[7, 8, 2], [2, -100, -100]], [[1, 7, 8], [1, 2, 0]])

    - Labels that a tokenizer padded with the pad id leave the loss. If that is EOS, the first
      stays.
    - Dense labels that lose the start id keep their width. Language, task and timestamp tokens stay
      targets.
    - Given `decoder_input_ids` are kept, with any prompt in them. A prompt that comes before the
      start id, as Whisper's does, begins the decoder's inputs itself.
    - "last" finds a row's language id also if a cut removes it.
    - Audio is padded on the right and never cut, so `max_length` is then for the labels.
      `input_values` get an `attention_mask`, and so do `input_features` with a `frame_axis`, which
      those of unequal lengths need.
    """

    reads: ClassVar[Mapping[str, Role]] = {}
    may_read = {INPUT_IDS: "token", **dict.fromkeys(table.LABEL_KEYS, "target")}
    writes = {LABELS: "target"}

    def __init__(
        self,
        tokenizer: Any,
        *,
        label_pad_token_id: int = -100,
        max_target_length: int | None = None,
        decoder_start_token_id: int | str | None = None,
        strip_start_token: bool = True,
        frame_axis: int | None = None,
        max_frames: int | None = None,
        **kwargs: Unpack[CollatorOptions],
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.label_pad_token_id = check.label("label_pad_token_id", label_pad_token_id)
        self.max_target_length = check.optional("max_target_length", max_target_length)
        start = decoder_start_token_id
        self.decoder_start_token_id = (
            check.choice("decoder_start_token_id", start, ["last"])
            if isinstance(start, str)
            else check.optional("decoder_start_token_id", start, 0, 2**31 - 1)
        )
        self.strip_start_token = check.flag("strip_start_token", strip_start_token)
        self.frame_axis = check.optional("frame_axis", frame_axis, 1, 2)
        self.max_frames = check.optional("max_frames", max_frames)

    def _collate(self, features: Mapping[str, Feature], *others: Any, **options: Any) -> Batch:
        # A speech model reads its audio in the place of ids, so these can only be what it writes.
        is_transcribed = INPUT_IDS in features and features.keys() & set(table.AUDIO_KEYS)
        is_laid_out = features.keys() & {*table.LABEL_KEYS, DECODER_INPUT_IDS, ATTENTION_MASK}
        if is_transcribed and LABEL in features and features[LABEL].shape.rank == 1:
            raise ValueError(
                f"Seq2SeqCollator takes `{LABEL}` for the target's tokens, and it has one value "
                "for each clip. If it is a class, rename it or leave it out of columns=[...]."
            )
        if is_transcribed and not is_laid_out and self.decoder_start_token_id is not None:
            features = {LABELS if name == INPUT_IDS else name: f for name, f in features.items()}
        return super()._collate(features, *others, **options)

    def prepare(self, batch: Batch) -> Outputs:
        key = next((k for k in (INPUT_IDS, *table.AUDIO_KEYS) if k in batch), INPUT_IDS)
        source = self._padder().reader.need(batch, key)
        if key == INPUT_IDS:
            return self._targets(batch, source, source.dtype)
        if COMPLETION_MASK in batch:  # With no ids, it can only be the labels'.
            batch.put(_COMPLETION, batch.take(COMPLETION_MASK), "target")
        padded = audio.pad(batch, self._padder(), self.frame_axis, self.max_frames)
        return {**padded, **self._targets(batch, source, None)}

    def _targets(self, batch: Batch, source: Feature, dtype: tf.DType | None) -> Tensors:
        if LABELS not in batch:
            if LABEL in batch:
                self._padder().reader.ids({LABELS: batch[LABEL]}, LABELS)
            return {}
        targets = batch.having("target")
        outputs = self._pad_labels(targets, dtype)
        is_ragged = isinstance(source, tf.RaggedTensor)
        sources = rows.size(source.row_splits, 0) - 1 if is_ragged else rows.size(source, 0)
        count = rows.size(outputs[LABELS], 0)
        message = "Seq2SeqCollator got {} rows of `labels` for {} sources. Give one for each."
        checks.require(sources == count, message, count, sources)
        padder = self._target_padder()
        for name in targets.keys() & self.features.keys() - outputs.keys():
            own = rows.as_ragged(targets[name])
            width = padder.width(rows.lengths(own), rows.longest(targets[name]))
            outputs[name] = padder.layout.pad(own, width, padder.reader.fill(name, own))
        return outputs

    def _target_padder(self) -> Padder:
        padder, limit = self._padder(), self.max_target_length or self.max_length
        pad_values = padder.reader.pad_values
        reader = dataclasses.replace(
            padder.reader, pad_values={**pad_values, INPUT_IDS: pad_values[LABELS]}
        )
        layout = dataclasses.replace(padder.layout, max_length=limit)
        rearranges = padder.rearranges or bool(limit)
        return dataclasses.replace(padder, reader=reader, layout=layout, rearranges=rearranges)

    def _pad_labels(self, targets: Mapping[str, Feature], dtype: tf.DType | None) -> Tensors:
        """Treats the labels as the ids of a batch of their own."""
        padder = self._target_padder()
        reader, ignored = padder.reader, int(self.pad_value(LABELS))
        given = reader.ids(targets, LABELS)
        dtype = dtype or given.dtype
        given = tf.cast(given, dtype)
        tokens = {INPUT_IDS: given} | {
            name: feature
            for name, feature in targets.items()
            if name != LABELS
            # The padding of a dense feature is known only from the labels beside it.
            if name in _WITH_LABELS or (name in self.features and _are_dense_alike(feature, given))
        }
        if DECODER_INPUT_IDS in tokens:
            tokens[DECODER_INPUT_IDS] = tf.cast(tokens[DECODER_INPUT_IDS], dtype)
        has_mask = DECODER_ATTENTION_MASK in tokens
        if has_mask:
            tokens[ATTENTION_MASK] = tf.cast(tokens.pop(DECODER_ATTENTION_MASK), dtype)
        elif not isinstance(given, tf.RaggedTensor):
            tokens[ATTENTION_MASK] = padding.outside_run(self._fillers(given), reader.padding_side)
        tokens = reader.line_up(tokens, LABELS)
        if not has_mask:
            tokens = self._without_fillers(tokens, reader.padding_side)

        start, longest = None, rows.longest(given)
        if DECODER_INPUT_IDS not in tokens and self.decoder_start_token_id is not None:
            start, longest = self._take_start(tokens, given, padder)
        outputs, lengths = padder.pad(tokens, longest)
        padded = outputs.pop(INPUT_IDS)
        if ATTENTION_MASK in outputs:
            real = tf.cast(outputs.pop(ATTENTION_MASK), tf.bool)
            padded = labels.only(real, padded, ignored)
        else:
            real = padder.layout.real(lengths, rows.size(padded, 1))
        if start is not None:
            self._refuse_hidden_prompt(padded, real, ignored)
            pad_id = self.spec.pad_token_id or 0
            outputs[DECODER_INPUT_IDS] = labels.decoder_inputs(padded, real, start, pad_id, ignored)
        if DECODER_INPUT_IDS in outputs or has_mask:
            outputs[DECODER_ATTENTION_MASK] = tf.cast(real, dtype)
        if _COMPLETION in outputs:
            padded = labels.only(tf.cast(outputs[_COMPLETION], tf.bool), padded, ignored)
        return {**outputs, LABELS: padded}

    def _refuse_hidden_prompt(self, targets: tf.Tensor, real: tf.Tensor, ignored: int) -> None:
        hidden = real & tf.equal(targets, ignored)
        checks.require(
            ignored >= 0 or ~tf.reduce_any(rows.previous(hidden, False) & real & ~hidden),
            f"Seq2SeqCollator makes the decoder's inputs from `labels`, which hide a token with "
            f"{ignored}. Keep the token, and mark it with a 0 in `{_COMPLETION}`.",
        )

    def _take_start(
        self, tokens: dict[str, Feature], given: Feature, padder: Padder
    ) -> tuple[Any, Any]:
        """Each row's first decoder input, and the longest row once `tokens` are rid of it."""
        ragged = {name: rows.as_ragged(feature) for name, feature in tokens.items()}
        targets, longest = ragged[INPUT_IDS], rows.longest(given)
        start: Any = self.decoder_start_token_id
        real = tf.ones_like(targets.values, tf.bool)
        if ATTENTION_MASK in ragged:
            real = tf.cast(ragged[ATTENTION_MASK].values, tf.bool)
        if isinstance(start, str):
            last = decoding.last_labels(targets, real)
            return decoding.picked(targets, last, self.spec.pad_token_id or 0), longest
        if not self.strip_start_token:
            return start, longest
        is_eos, has_prompt = start == self.spec.eos_token_id, _COMPLETION in tokens
        own = decoding.own_starts(targets, real, start, is_eos, has_prompt)
        kept = dropping.keep(ragged, ~own)
        if isinstance(given, tf.RaggedTensor):
            shed = rows.lengths(targets) - rows.lengths(kept[INPUT_IDS])
            longest = rows.largest(rows.lengths(given) - shed)
            tokens.update(kept)
        else:  # Dense labels keep their width, which may be static.
            layout = padding.Layout(padding_side=padder.layout.padding_side)
            for name, feature in kept.items():
                tokens[name] = layout.pad(feature, longest, padder.reader.fill(name, feature))
        return decoding.picked(targets, own, start) if has_prompt else start, longest

    def _without_fillers(self, tokens: dict[str, Feature], side: str) -> dict[str, Feature]:
        """Ragged rows lose the run of fillers on the padding `side`, and dense ones mask it.

        On the left, ignored labels may also be a prompt, which the decoder's inputs then show:

        decoder_input_ids  0 1 6 7      real  0 1 1 1
        labels             X X X 2
        """
        given = tokens[INPUT_IDS]
        if isinstance(given, tf.RaggedTensor):
            real = dropping.trimmed(given.with_values(~self._fillers(given.values)), [side])
        else:
            real = rows.as_ragged(tokens[ATTENTION_MASK])
        eos_id = self.spec.eos_token_id
        if eos_id is not None and eos_id == self.spec.pad_token_id:
            # Where EOS also pads, the first of a run at the end is a label, as is a row's only one.
            ends, firsts = tf.equal(rows.as_ragged(given).values, eos_id), rows.firsts(real)
            if side == "right":
                ends &= rows.previous(ends, False) & ~firsts
            else:
                ends &= ~rows.flagged(rows.splits(real) - 1, rows.size(ends, 0))
            real = dropping.trimmed(real.with_values(real.values & ~ends), [side])
        if side == "left" and DECODER_INPUT_IDS in tokens:
            ignored, pad_id = int(self.pad_value(LABELS)), self.spec.pad_token_id
            targets = labels.only(real.values, rows.as_ragged(given).values, ignored)
            tokens = {**tokens, INPUT_IDS: rows.in_form_of(given, targets)}
            inputs = rows.as_ragged(tokens[DECODER_INPUT_IDS]).values
            read = ~vocabulary.among(inputs, [] if pad_id is None else [pad_id])
            prompt = dropping.trimmed(real.with_values(read), [side]).values & ~real.values
            if self.decoder_start_token_id == pad_id:  # T5's start id looks like padding.
                prompt |= tf.concat([(prompt & ~rows.firsts(real))[1:], [False]], 0)[
                    : tf.size(prompt)
                ]
            real = real.with_values(real.values | prompt)
        if isinstance(given, tf.RaggedTensor):
            return dict(dropping.keep_tokens(tokens, real))
        return {**tokens, ATTENTION_MASK: rows.in_form_of(given, real.values)}

    def _fillers(self, values: tf.Tensor) -> tf.Tensor:
        """Tokenizers pad labels with the pad id, and collators with -100."""
        padding_id = self._padder().reader.padding_id
        fillers = {int(self.pad_value(LABELS)), *([] if padding_id is None else [padding_id])}
        return vocabulary.among(values, fillers)


def _are_dense_alike(feature: Feature, like: Feature) -> bool:
    dense = not isinstance(feature, tf.RaggedTensor) and not isinstance(like, tf.RaggedTensor)
    return dense and feature.shape[1:2] == like.shape[1:2]
