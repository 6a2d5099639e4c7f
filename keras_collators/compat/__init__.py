"""transformers 4.57's collators by name and calling convention, over this package's layers.

>>> from keras_collators.compat import DataCollatorWithPadding
>>> collate = DataCollatorWithPadding(kc.TokenizerSpec(20, pad_token_id=0))
>>> collate([{"input_ids": [5, 6]}, {"input_ids": [7]}])["input_ids"].tolist()
[[5, 6], [7, 0]]

An undeclared feature that has one shape in all examples is stacked as transformers stacks it. If it
could have a value for each token, and those are padded, it is an error. `DataCollatorWithPadding`
leaves `labels` of one length as they are, and pads those of differing lengths with the ids. The
whole-word, sentence-order, permutation and flattening classes drop other features, as the originals
do, but keep those that `features` names.

Whole words come from the first of these that the examples have:

1. `word_ids`, or `chinese_ref`.
2. `offset_mapping`. A token continues a word if it starts where the one before it ends, so
   punctuation stays with its word.
3. The vocabulary, as in `MaskedLMCollator`.

These classes and the layers both differ from transformers on purpose:

- EOS stays in the causal loss when it is also the pad token, or the model would never learn to
  stop.
- With `mlm=False`, given `labels` are not overwritten, since they usually mask the prompt.
- Only ordinary ids are substituted, since a stray SEP or pad id changes the input's structure.
- Extra per-token features are padded with the ids, or they could not form a tensor.
- Under left padding, `start_positions` and the like move with their tokens, or they would point at
  padding.
- Whole words follow BERT's 80/10/10, in any rows. transformers always puts MASK, and fails on
  unequal rows.
- Permutation spans have 1 to `max_span_length` tokens, as in XLNet, and odd widths are padded to
  even. On NumPy, transformers' spans run up to one token longer, and it refuses odd widths.
- In `perm_mask`, special tokens and padding see no target, since a target could read itself through
  them.
- `DataCollatorForSOP` gives the `attention_mask` that models read, with an integer 1 for a token.
  transformers' is an inverted float.
- Multiple choice also runs on NumPy. It pads differing numbers of choices, and adds a
  `choice_mask`, which `compat` does only when they differ.
- Seq2seq examples without labels give no key `labels`, since None is no tensor.
- Draws come from a hash, with the same rates and other bits, so that they are equal on every
  device.

Only the layers differ in these ways:

- `max_length` cuts, or refuses with `truncation=False`, since a static width needs a cap.
- Outputs have the type of the input ids, since int32 halves the transfer to the device.
- Decoder inputs need no model. They open with `decoder_start_token_id` under the first label, not
  in column 0, so that left padding works.

Only these classes differ in these ways:

- `return_tensors` is "np" by default, and a batch is a dict and no `BatchEncoding`, since neither
  PyTorch nor transformers is a dependency. "pt" and "tf" work too.
- A piece that begins with a space begins a word. In transformers, offsets that include the space,
  as GPT-2's do, make a whole text one word, which is masked whole or not at all.
- With a `seed`, each epoch's workers draw new masks, since fixed masks teach less.
- `tf_experimental_compile=True` has no effect, since each new width would compile again.
- A `model` with no `prepare_decoder_input_ids_from_labels` gives its
  `config.decoder_start_token_id`, since transformers 5 has no TensorFlow models.
"""

from keras_collators.compat.default import DefaultDataCollator, default_data_collator
from keras_collators.compat.language_modeling import (
    DataCollatorForLanguageModeling,
    DataCollatorForPermutationLanguageModeling,
    DataCollatorForSOP,
    DataCollatorForWholeWordMask,
)
from keras_collators.compat.with_flattening import DataCollatorWithFlattening
from keras_collators.compat.with_padding import (
    DataCollatorForMultipleChoice,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
)

__all__ = [
    "DataCollatorForLanguageModeling",
    "DataCollatorForMultipleChoice",
    "DataCollatorForPermutationLanguageModeling",
    "DataCollatorForSOP",
    "DataCollatorForSeq2Seq",
    "DataCollatorForTokenClassification",
    "DataCollatorForWholeWordMask",
    "DataCollatorWithFlattening",
    "DataCollatorWithPadding",
    "DefaultDataCollator",
    "default_data_collator",
]
