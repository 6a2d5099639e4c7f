"""The tokens that stand for an image, as each family's processor in transformers writes them.

The text around an image is tokenized with the conversation, and its placeholders are put in after:

    marker   What is<image>?
    text     What is \\n\\n <start_of_image> <end_of_image> \\n\\n ?
    ids      What is \\n\\n <start_of_image> P P P P <end_of_image> \\n\\n ?
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_collators import keys
from keras_collators.chat import complaints
from keras_collators.chat.conversation import IMAGE_MARKER, Image
from keras_collators.chat.image_frames import ImageFrame
from keras_collators.chat.table_lookup import SPACE
from keras_collators.chat.token_rows import ChatStrings, TokenRows
from keras_collators.media.image_processor import ImageProcessor
from keras_collators.ops.image_spans import ImageSpans
from keras_collators.tokenizers.pipeline import Pipeline
from keras_collators.tokenizers.text import indexing

# Stands for the placeholder until the rows are cut, since its own id may also spell text.
_PLACEHOLDER = -1
# Qwen-VL's path in a text; MiniCPM's, InternVL's, Qwen2-VL's and Phi-3's markers; and messages with
# an image part that were left as JSON text.
_OTHER_MARKERS = (
    r"\C*(<img>[^<>]*</img>|<image>\./</image>|<IMG_CONTEXT>|<\|image_(pad|\d+)\|>)\C*"
    r"""|\s*\[\s*\{\s*["'](role|content|type)["']\C*["']image(_url)?["']\C*"""
)
# PaliGemma has no turns: a question ends with a newline, and an answer with EOS.
PALIGEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)


class _Spelling(NamedTuple):
    """With no `start`, the image comes before all text. Any of `placeholders` will do."""

    start: str
    end: str
    margin: str
    placeholders: tuple[str, ...]


# KerasHub's vocabularies have other placeholders than transformers'. No model embeds one.
_SPELLINGS = {
    "gemma3": _Spelling(
        "<start_of_image>", "<end_of_image>", "\n\n", ("<image_soft_token>", "<img>")
    ),
    "gemma4": _Spelling("<|image>", "<image|>", "", ("<|image|>",)),
    "paligemma": _Spelling("", "", "", ("<image>", "<unk>")),
}


class ChatImages(NamedTuple):
    """The files of all conversations, their names or "", and the splits between conversations."""

    files: tf.Tensor
    names: tf.Tensor
    splits: tf.Tensor

    @classmethod
    def of(cls, rows: Sequence[Sequence[Image]]) -> "ChatImages":
        images = [image for row in rows for image in row]
        return cls(
            tf.constant([image.content for image in images], tf.string),
            tf.constant([image.name.encode(errors="replace") for image in images], tf.string),
            indexing.splits_of(tf.constant([len(row) for row in rows], tf.int32)),
        )

    @classmethod
    def joined(cls, parts: Sequence["ChatImages"]) -> "ChatImages":
        files, names, _ = zip(*parts, strict=True)
        counts = tf.concat([part.counts for part in parts], 0)
        return cls(tf.concat(files, 0), tf.concat(names, 0), indexing.splits_of(counts))

    @property
    def counts(self) -> tf.Tensor:
        return indexing.lengths_of(self.splits)

    @property
    def owners(self) -> tf.Tensor:
        return indexing.repeat(tf.range(tf.size(self.counts)), self.counts)

    def take(self, rows: tf.Tensor, counts: tf.Tensor | None = None) -> "ChatImages":
        """These conversations' images, or the first `counts` of each."""
        counts = tf.gather(self.counts, rows) if counts is None else counts
        at, splits = indexing.ranges(tf.gather(self.splits, rows), counts)
        return ChatImages(tf.gather(self.files, at), tf.gather(self.names, at), splits)


class ImageTokens:
    """Attributes:
    frame: What the template puts around an image.
    guarded: The tokens that open and close an image, which no message may spell.
    widest: The most tokens that an image takes, with those two.
    """

    def __init__(
        self, processor: ImageProcessor, pipeline: Pipeline, frame_of: Callable[[str], ImageFrame]
    ) -> None:
        """`frame_of` takes the token that the family's templates write for an image."""
        if processor.family not in _SPELLINGS or processor.image_seq_length is None:
            raise ValueError(
                f"ChatTokenizer knows the image tokens of {list(_SPELLINGS)}, and this "
                f"ImageProcessor has family={processor.family!r} and "
                f"image_seq_length={processor.image_seq_length}. Make it with "
                "ImageProcessor.for_model, or give it both."
            )
        self._processor, self._spelling = processor, _SPELLINGS[processor.family]
        self.widest = processor.image_seq_length + 2
        start, end, _, placeholders = self._spelling
        added = {token.content: token.id for token in pipeline.added}
        self.guarded = {start, end} - {""}
        known = [piece for piece in placeholders if piece in added or piece in pipeline.pieces]
        if missing := sorted(self.guarded - added.keys()) + [placeholders[0]] * (not known):
            raise ValueError(
                f"ChatTokenizer: a {processor.family} model marks an image with {missing}, which "
                "this tokenizer lacks. Load the tokenizer of the model that sees images."
            )
        self.frame = frame_of(placeholders[0] if processor.family == "gemma4" else start)
        self._start_id = added.get(start)
        self._placeholder_id = pipeline.pieces.index(known[0])

    def written(self, strings: ChatStrings) -> tuple[ChatStrings, tf.Tensor]:
        """The strings with the text of an image for each marker, and each row's count of them.

        The count is -1 for a row that has the marker of another model.

        If the template strips each part of a message, the whitespace around a marker goes with it.
        """
        typed = tf.where(strings.typed, strings.values, "")
        if self.frame.strips:
            typed = tf.strings.regex_replace(typed, f"{SPACE}*{IMAGE_MARKER}{SPACE}*", IMAGE_MARKER)
        pieces = tf.strings.split(typed, IMAGE_MARKER)
        counts = tf.cast(pieces.row_lengths(), tf.int32)
        owners = indexing.repeat(tf.range(tf.size(counts)), counts)
        is_typed, follows = (
            tf.gather(strings.typed, owners),
            owners == indexing.previous(owners, -1),
        )
        start, end, margin, _ = self._spelling
        text = self.frame.before + margin + start + end + margin + self.frame.after

        def after_image(image: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.stack([image, own], 1), [-1])

        texts = tf.where(is_typed, pieces.values, tf.gather(strings.values, owners))
        weights, splits = tf.gather(strings.weights, owners), indexing.splits_of(counts)
        found = ChatStrings(
            after_image(tf.where(follows, text, ""), texts),
            after_image(tf.zeros_like(is_typed), is_typed),
            after_image(tf.zeros_like(weights), weights),
            2 * tf.gather(splits, strings.splits),
        )
        is_foreign = tf.cast(tf.strings.regex_full_match(typed, _OTHER_MARKERS), tf.int32)
        foreign = indexing.lengths_of(tf.gather(indexing.splits_of(is_foreign), strings.splits))
        markers = indexing.lengths_of(found.splits // 2 - strings.splits)
        return found, tf.where(foreign > 0, -1, markers)

    def problems(self, images: ChatImages, markers: tf.Tensor) -> tf.Tensor:
        """For each conversation what is wrong with its images, or an empty string."""
        files, same = tf.unique(images.files)  # A pair has each twice.
        faults, owners = tf.gather(self._processor.faults(files), same), images.owners
        places = tf.as_string(tf.range(tf.size(owners)) - tf.gather(images.splits, owners))
        names = tf.where(images.names == "", places, "'" + images.names + "'")
        is_path = tf.strings.regex_full_match(faults, r"is the text \C*")
        faults += tf.where(is_path, ", as a reader does for the columns in `image_columns`", "")
        at = indexing.positions(faults != "")
        at = tf.boolean_mask(
            at, tf.gather(owners, at) != indexing.previous(tf.gather(owners, at), -1)
        )
        found = tf.strings.unsorted_segment_join(
            tf.gather("its image " + names + " " + faults, at),
            tf.gather(owners, at),
            tf.size(markers),
        )
        counts = tf.as_string(images.counts)
        if self._start_id is None:
            problem = "PaliGemma takes one image for each example, and it has " + counts
            found = tf.where(images.counts == 1, found, problem)
        first, second, third = complaints.IMAGE_COUNT.split("{}")
        problem = first + tf.as_string(markers) + second + counts + third
        problem = tf.where(markers < 0, complaints.OTHER_MARKER, problem)
        return tf.where(markers == images.counts, found, problem)

    def placed(self, rows: TokenRows, images: ChatImages) -> TokenRows:
        """The rows with each image's placeholders. One with a problem may get too few."""
        count = tf.size(images.counts)
        if self._start_id is None:
            at, owners = rows.splits[:-1], tf.range(count)
        else:
            at = indexing.positions(rows.ids == self._start_id) + 1
            owners = indexing.search(rows.splits, at) - 1
        places = tf.range(tf.size(at)) - indexing.search(owners, owners)
        is_given = places < tf.gather(images.counts, owners)
        numbers = tf.where(is_given, tf.gather(images.splits, owners) + places + 1, 0)
        sizes = tf.gather(tf.pad(self._processor.token_counts(images.files), [[1, 0]]), numbers)
        splice, total = indexing.Splice(at, tf.zeros_like(at), sizes), tf.reduce_sum(sizes)
        return rows._replace(
            ids=splice(rows.ids, tf.fill([total], _PLACEHOLDER)),
            mask=splice(rows.mask, tf.zeros([total], rows.mask.dtype)),
            splits=rows.splits + indexing.splits_of(indexing.scatter(owners, sizes, count)),
        )

    def follows_target(self, rows: TokenRows) -> tf.Tensor:
        """Whether a row has an image after its first target."""
        ends = rows.splits[1:]
        starts = rows.splits[:-1] + rows.first(tf.cast(rows.mask, tf.bool))
        return self.spans(rows).count(starts, ends) > 0

    def spans(self, rows: TokenRows) -> ImageSpans:
        return ImageSpans(rows.ragged(rows.ids == _PLACEHOLDER))

    def features(
        self, features: dict[str, tf.RaggedTensor], images: ChatImages
    ) -> dict[str, tf.RaggedTensor]:
        """Adds the mask, and the images whose tokens a cut has left."""
        is_pair = keys.PROMPT_IDS in features
        ids = features[keys.PROMPT_IDS if is_pair else keys.INPUT_IDS]
        flags = ids.values == _PLACEHOLDER
        mask = ids.with_values(tf.cast(flags, ids.dtype))
        counts = ImageSpans(mask).counts()
        kept = images.take(tf.range(tf.size(counts)), counts)
        ids = ids.with_values(tf.where(flags, self._placeholder_id, ids.values))
        files = tf.RaggedTensor.from_row_splits(
            kept.files, tf.cast(kept.splits, tf.int64), validate=False
        )
        return features | {
            keys.PROMPT_IDS if is_pair else keys.INPUT_IDS: ids,
            keys.PROMPT_VISION_MASK if is_pair else keys.VISION_MASK: mask,
            keys.IMAGES: files,
        }
