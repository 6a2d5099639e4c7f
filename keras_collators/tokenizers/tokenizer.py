"""Text in, ids out."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators import keys
from keras_collators.arguments import Arguments
from keras_collators.base_layer import TensorLayer
from keras_collators.features import table
from keras_collators.features.conversion import Feature
from keras_collators.keywords import LayerOptions, spelled_out
from keras_collators.migrations import tokenizer_configs
from keras_collators.tokenizers import (
    encoder,
    foreign,
    saving,
    special_tokens,
    text_inputs,
    tokenizer_options,
)
from keras_collators.tokenizers.loading import definitions, pretrained, settings, vocabulary_files
from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.pipeline import Pipeline
from keras_collators.tokenizers.processors.template import Part
from keras_collators.tokenizers.processors.truncation import Truncation
from keras_collators.tokenizers.text_rows import TextRowEncoder
from keras_collators.tokenizers.tokenizer_keywords import PretrainedOptions, TokenizerOptions


@keras.saving.register_keras_serializable(package="keras_collators")
class Tokenizer(TensorLayer):
    """Turns text into the ids that the `tokenizers` library gives, inside the graph.

    Make one with `from_pretrained`, `from_keras_hub` or `from_vocabulary`. It reads strings, rows
    of words, or a dict with `text` and perhaps `text_pair`, whose other features pass through. It
    gives ragged int32 `input_ids` `[batch, tokens]`, and on request `token_type_ids`,
    `special_tokens_mask`, `sequence_ids` and `word_ids` (both -1 for special tokens) and
    `offset_mapping` `[batch, tokens, 2]`, in characters. One text with no batch axis gives dense
    features with none.

    Args:
        definition: The text of a tokenizer.json. Its padding and truncation are not used.
        add_special_tokens: Whether to put the template's tokens, such as [CLS], around texts.
        add_bos_token, add_eos_token: Whether BOS or EOS is among them. None keeps the template.
        max_length: The most tokens in a row, special ones included.
        truncation: Which text of a pair is cut: "longest_first", "only_first" or "only_second".
        truncation_side: The end of a text that is cut, "right" or "left".
        return_overflowing_tokens: Give a row for each window of a long text, with the other
            features repeated, and `overflow_to_sample_mapping` `[windows]`.
        stride: The tokens that a window shares with the one before it.
        text_columns: Tokenize each of these features alone, `query` to `query_input_ids` and so
            on. A column may hold a list of texts for each example.
        is_split_into_words: Read a vector as the words of one text. Rank 2 always holds words.
        words_have_spaces: Pre-split words hold the spaces between them, or need none.
        split_special_tokens: Read "[MASK]" and the like in a text as ordinary characters.
        return_token_type_ids: By default, only for pairs.
        return_sequence_ids: Which text each token is from. By default, only with windows.
        return_special_tokens_mask, return_word_ids, return_offsets_mapping: Add that feature.
        pad_token, mask_token, bos_token, eos_token: Tokens of the vocabulary, for `spec`.
        padding_side: The side that collators pad on.
        model_max_length: Cuts nothing. `save_pretrained` hands it on to transformers.
        chat_template: A Jinja template, or a dict of named ones. It is only kept here, never run.
        special_tokens_map: The tokens that the files name, as `{"unk_token": "<unk>"}`.

    >>> pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "play", "##ing", "!"]
    >>> tokenizer = kc.Tokenizer.from_vocabulary(pieces, return_word_ids=True)
    >>> features = tokenizer(["Playing!", "[MASK]"])
    >>> features["input_ids"].to_list(), features["word_ids"].to_list()
    ([[2, 5, 6, 7, 3], [2, 4, 3]], [[-1, 0, 0, 1, -1], [-1, 0, -1]])

    Invalid UTF-8 reads as U+FFFD. For pre-split words, offsets count within the word.

    Where both texts of a pair are cut into windows, every window of one is paired with every window
    of the other, as in `tokenizers`. It is an error if the text that is kept whole fills the row,
    or leaves a window no longer than `stride`. Later windows have the template's type ids, like the
    first; for templates such as T5's, `tokenizers` gives them others.

    Time and memory grow linearly with the text, in one line or many. BPE is 10 to 25 times slower
    by the character on a word of thousands of letters than on prose. One case is quadratic: a word
    that repeats, thousands of times, a string of several letters whose merges are ranked so that
    each repeat must wait for the one before it. None of the six published files that were searched
    for such merges has any.

    Anything over one of these limits is refused with an error that names it:

    - A call takes 64 MiB of text, and gives 134,217,728 tokens in all windows.
    - A file has 64 MiB, and 1,048,576 pieces and ids.
    - A piece has 1,024 characters, or 256 bytes in WordPiece. All pieces of a WordPiece or unigram
      model have 8 MiB, and all added tokens 200,000 bytes.
    - The squared lengths of the pieces of a BPE .model, tiktoken or Tekken file sum to 134,217,728.
    - A sequence has 16 steps, and a template 256 tokens.
    - A text grows 2,048 times through the normalisers, and 16 times through the decoders.
    - A pattern has 8,192 characters, 1,000 parts with its counts written out, and 128 kinds of
      character.

    With `text_columns`, `max_length` applies to each text. For another length, chain a second
    tokenizer.
    """

    def __init__(
        self,
        definition: str,
        *,
        add_special_tokens: bool = True,
        add_bos_token: bool | None = None,
        add_eos_token: bool | None = None,
        max_length: int | None = None,
        truncation: str = "longest_first",
        truncation_side: str = "right",
        return_overflowing_tokens: bool = False,
        stride: int = 0,
        text_columns: Sequence[str] | None = None,
        is_split_into_words: bool = False,
        words_have_spaces: bool = False,
        split_special_tokens: bool = False,
        return_token_type_ids: bool | None = None,
        return_sequence_ids: bool | None = None,
        return_special_tokens_mask: bool = False,
        return_word_ids: bool = False,
        return_offsets_mapping: bool = False,
        pad_token: str | None = None,
        mask_token: str | None = None,
        bos_token: str | None = None,
        eos_token: str | None = None,
        padding_side: str = "right",
        model_max_length: int | None = None,
        chat_template: str | Mapping[str, str] | None = None,
        special_tokens_map: Mapping[str, str | None] | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        given = {name: value for name, value in locals().items() if name in tokenizer_options.NAMES}
        kwargs.setdefault("dtype", "string")
        super().__init__(**kwargs)
        self.supports_jit = False
        options = tokenizer_options.check(definition, given)
        # One string: Keras would walk a dict of pieces, and take a piece "class_name" for a class.
        self._definition = definition
        with encoder.explain_missing_kernels(), tf.init_scope(), tf.device("CPU:0"):
            parsed = pretrained.parse_definition("the definition", definition)
            self.pipeline = Pipeline(parsed, options["split_special_tokens"])
        options |= special_tokens.resolve(self.pipeline, options)
        special_tokens.set_ends(self.pipeline, options)
        self.spec = special_tokens.make_spec(self.pipeline, options)
        self._named_tokens = tuple(options.pop("special_tokens_map").items())
        for name, value in options.items():
            setattr(self, name, value)
        takes_words = self.words_have_spaces or not settings.joins_words(parsed)
        self._encoder = encoder.TextEncoder(self.pipeline, takes_words)
        self._layout(is_pair=False, add_special_tokens=self.add_special_tokens)

    @classmethod
    @spelled_out
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        subfolder: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        **options: Unpack[PretrainedOptions],
    ) -> "Tokenizer":
        """Reads a model hub name, a folder, or one vocabulary file.

        `revision`, `token`, `subfolder`, `cache_dir` and `local_files_only` are the hub's.
        `options` override the files. They are the class's arguments, and these settings:
        `add_prefix_space` (a space before each text or pre-split word), `do_lower_case` (BERT),
        `src_lang` (mBART, NLLB), `language`, `task` and `predict_timestamps` (Whisper), and a
        tiktoken file's `pattern`.

        It reads the first of these that it finds, as UTF-8, with or without a BOM and with any line
        ends:

        1. A tokenizer.json, apart from its padding and truncation.
        2. A vocab.txt, as BERT's WordPiece. Text is lower-cased; if some pieces have capitals,
           `do_lower_case` must say whether it is. Line numbers are ids, so a blank line inside the
           file is an error.
        3. A vocab.json and a merges.txt, as byte-level BPE in GPT-2's or RoBERTa's layout.
        4. A SentencePiece .model, unigram or BPE, in the layout of Llama 2, Mistral, Phi-3, Gemma,
           T5, mT5, ALBERT, DeBERTa-v3, XLM-R, mBART, mBART-50 or NLLB. If none is declared, BPE
           gets the model's BOS, and unigram its BOS and EOS.
        5. A tekken.json, with `<s>` in front of each text.
        6. A tiktoken file. Llama 3's is recognised, and gets the special tokens of Llama 3.1. Any
           other needs its regular expression as `pattern`.

        The layout comes from `tokenizer_class` in tokenizer_config.json, or else from config.json.
        Any other class needs its tokenizer.json.

        Settings come from tokenizer_config.json, special_tokens_map.json and added_tokens.json.
        Besides those that are arguments here:

        - `cls_token` and `sep_token` are BOS and EOS where the template puts them around a text.
        - `added_tokens_decoder`, `additional_special_tokens` and `extra_special_tokens` are added
          to the vocabulary.
        - `strip_accents` and `tokenize_chinese_chars` set BERT's normalizer. `do_lower_case` also
          sets ALBERT's and DeBERTa's.
        - `legacy` says, for a .model, whether a space follows each special token.
        - The attribute `chat_template` comes from chat_template.jinja, the settings or
          chat_template.json. It is a dict by name if the settings list several, or the folder has
          additional_chat_templates. It is saved with the layer, and loading never runs it.

        A repository on the hub is read as a folder would be, and only the files that are needed are
        downloaded. A mirror must serve the repository's listing as well as its files.

        - If a listed file can't be downloaded, the error has the hub's answer, and the cache keeps
          the version that it had.
        - If the hub can't be reached, or refuses the listing, a tokenizer that was loaded before
          comes from the cache. It is an error if the cache may lack one of its settings files.
        - With `local_files_only=True` or `HF_HUB_OFFLINE=1` it reads what the cache holds,
          whichever program put it there. The cache must have the tokenizer_config.json, or know
          that there is none.

        With a lone SentencePiece `.model`, a text that spells a special token, such as `</s>`, gets
        that token unless `split_special_tokens=True`. With that option Gemma's `<mask>` is ordinary
        text too, where `sentencepiece` keeps it whole. `<unk>` stays text unless the folder's
        settings or an encoder's layout name it. Refused are a `.model` with unused pieces or
        `treat_whitespace_as_suffix`, and a BPE one with equal scores other than among runs of one
        character.
        """
        hub_options = (revision, token, cache_dir, local_files_only)
        path = pretrained.find(name_or_folder, subfolder, *hub_options)
        definition, found = pretrained.load(path, {**options})
        return cls(definition, **found)

    @classmethod
    @spelled_out
    def from_keras_hub(cls, tokenizer: object, **options: Unpack[TokenizerOptions]) -> "Tokenizer":
        """Runs the vocabulary of a KerasHub tokenizer or preprocessor, as its model was trained.

        Texts get the model's special tokens around them, which KerasHub leaves to its
        preprocessors. `options` are the class's arguments.

        It takes WordPiece, SentencePiece and byte-pair tokenizers, and refuses CLIP's and other
        kinds by name. It differs from KerasHub in these ways too:

        - Byte-pair text is split by the pattern of the model's family, where KerasHub has one
          pattern for all.
        - A special token typed in a text is that token, and WordPiece cleans and lower-cases as
          BERT does.
        - `sequence_length` becomes `max_length`, which cuts, and leaves padding to the collator.
        - T5's spec counts the 100 sentinels that follow its pieces.
        """
        wanted = "Tokenizer.from_keras_hub takes a KerasHub tokenizer or preprocessor"
        definition, declared = foreign.adapt(tokenizer, wanted).convert()
        return cls(definition, **pretrained.override(declared, {**options}))

    @classmethod
    @spelled_out
    def from_vocabulary(
        cls,
        pieces: Sequence[str],
        *,
        lowercase: bool | None = None,
        **options: Unpack[TokenizerOptions],
    ) -> "Tokenizer":
        """BERT's WordPiece from pieces in the order of their ids, with [UNK], [CLS] and [SEP].

        Text is lower-cased. If some pieces have capitals, `lowercase` must say whether it is.
        """
        if isinstance(pieces, str | dict | set) or not all(isinstance(p, str) for p in pieces):
            raise TypeError(
                "Tokenizer: `pieces` must be a list of strings, in the order of their ids."
            )
        stated = JsonObject("from_vocabulary", {"do_lower_case": lowercase})
        vocabulary_files.check_case(pieces, stated, "lowercase")
        definition = vocabulary_files.wordpiece(pieces, stated, JsonObject("", {}))
        return cls(definitions.to_text(definition), **options)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that `from_pretrained` and transformers load, with the chat templates.

        Options of a call, such as `max_length` and the `return_` ones, are not saved.
        """
        with saving.staged("Tokenizer.save_pretrained", folder, saving.SIDE_FILES) as staging:
            saving.write(staging, self.get_config(), self.pipeline)

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """The special tokens by the names that chat templates use, such as `bos_token`."""
        return {name: token for name, token in self._named_tokens if token is not None}

    @property
    def leading_ids(self) -> tuple[int, ...]:
        """The special tokens that go before a single text."""
        return tuple(self.pipeline.template.ends[0])

    @property
    def trailing_ids(self) -> tuple[int, ...]:
        """The special tokens that go after a single text."""
        return tuple(self.pipeline.template.ends[1])

    def id_to_token(self, token_id: int) -> str:
        """The piece with this id, as the vocabulary spells it."""
        if not 0 <= token_id < self.spec.vocab_size:
            raise ValueError(
                f"Tokenizer has the ids 0 to {self.spec.vocab_size - 1}, and no id {token_id}."
            )
        return self.pipeline.pieces[token_id]

    def token_to_id(self, token: str) -> int:
        """The id of a piece, as the vocabulary spells it."""
        if token not in self.pipeline.vocabulary:
            raise ValueError(f"Tokenizer has no token {token!r}. To split a text, use `encode`.")
        return self.pipeline.vocabulary[token]

    @tf.autograph.experimental.do_not_convert
    def encode(self, texts: Any) -> Feature:
        """The bare ids of texts: no template, and never cut."""
        if not self.is_split_into_words:
            text_inputs.refuse_pairs(texts)
        given = list(text_inputs.to_tensors({"text": texts}).values())
        request = encoder.Request((Part(0),), None, (keys.INPUT_IDS,))
        return self._encoder.encode(given, self.is_split_into_words, request)[keys.INPUT_IDS]

    def row_encoder(self, columns: Any = None) -> TextRowEncoder:
        """This layer as `kc.data.prepare` uses it, with that function's `columns`."""
        return TextRowEncoder(self, columns)

    def _to_tensors(self, inputs: Any) -> Any:
        if not self.is_split_into_words and not self.text_columns:
            text_inputs.refuse_pairs(inputs)
        return text_inputs.to_tensors(inputs, self.text_columns)

    def call(self, inputs: Any, add_special_tokens: bool | None = None) -> dict[str, Feature]:
        others = dict(inputs) if isinstance(inputs, dict) else {"text": inputs}
        names = self.text_columns or text_inputs.TEXT_KEYS
        texts = {key: others.pop(key) for key in names if key in others}
        is_pair = not self.text_columns and len(texts) == 2
        add = self.add_special_tokens if add_special_tokens is None else add_special_tokens
        context = self._context(others, is_pair)
        request = encoder.Request(*self._layout(is_pair, add), self._wanted(is_pair), context)
        if self.text_columns:
            found = self._encoder.encode_columns(texts, request)
        else:
            found = self._encoder.encode(list(texts.values()), self.is_split_into_words, request)
        if taken := [name for name in found if name in others]:
            raise ValueError(
                f"Tokenizer: the input already has a feature `{taken[0]}`. Drop or rename it."
            )
        if context is not None:
            others.setdefault(keys.CONTEXT, list(texts.values())[context])
        if self.return_overflowing_tokens:
            is_batch = texts["text"].shape.rank > self.is_split_into_words
            others = encoder.repeat(others, found[keys.OVERFLOW_TO_SAMPLE_MAPPING], is_batch)
        return others | found

    def _context(self, others: Mapping[str, Any], is_pair: bool) -> int | None:
        """Which text a batch's answers point into. It is kept, to check them against."""
        for_spans = self.return_overflowing_tokens or self.truncation != "longest_first"
        has_answers = any(key.split(".")[0] in others for key in table.ANSWER_STARTS)
        if not (for_spans and has_answers and self.return_offsets_mapping) or self.text_columns:
            return None
        return int(is_pair and self.truncation != "only_first")

    def _wanted(self, is_pair: bool) -> tuple[str, ...]:
        type_ids, sequence_ids = self.return_token_type_ids, self.return_sequence_ids
        windows = self.return_overflowing_tokens
        wanted = {
            keys.INPUT_IDS: True,
            keys.TOKEN_TYPE_IDS: is_pair if type_ids is None else type_ids,
            keys.SPECIAL_TOKENS_MASK: self.return_special_tokens_mask,
            keys.SEQUENCE_IDS: windows if sequence_ids is None else sequence_ids,
            keys.WORD_IDS: self.return_word_ids,
            keys.OFFSET_MAPPING: self.return_offsets_mapping,
        }
        return tuple(name for name in wanted if wanted[name])

    def _layout(
        self, is_pair: bool, add_special_tokens: bool
    ) -> tuple[tuple[Part, ...], Truncation | None]:
        """The template's parts, and how the texts are cut to fit between its tokens."""
        parts = tuple(self.pipeline.template.parts(is_pair, add_special_tokens))
        if self.max_length is None:
            return parts, None
        stride = self.stride if self.return_overflowing_tokens else None
        special = sum(part.text is None for part in parts)
        cut = Truncation(self.max_length, special, self.truncation, self.truncation_side, stride)
        return parts, cut

    def get_config(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in tokenizer_options.NAMES}
        options["special_tokens_map"] = dict(self._named_tokens)
        checked = tokenizer_options.check(self._definition, options)
        return {**super().get_config(), "definition": self._definition, **checked}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Tokenizer":
        # Keras's own would bury an error under the whole vocabulary.
        return cls(**tokenizer_configs.upgraded(config))


def to_tokenizer(check: Arguments, tokenizer: Any) -> Tokenizer:
    """Ours as it is, or another library's as ours, for a layer that tokenizes in the graph."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    wanted = "a kc.Tokenizer, or transformers' fast one, or KerasHub's"
    fix = "Load one with kc.Tokenizer.from_pretrained."
    adapter = foreign.find(tokenizer) or tokenizer
    definition, options = check.instance(
        "tokenizer", adapter, foreign.Adapter, wanted, fix
    ).convert()
    return Tokenizer(definition, **options)
