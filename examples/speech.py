"""Trains a small Whisper to write down spoken digits, or any other short clips.

The folder holds the clips, at any rate, and a `metadata.csv` with the columns `file_name` and
`text`. With no folder it learns ten generated whistles, one for each digit.

    python examples/speech.py recordings --seconds 2
"""

import tempfile
from pathlib import Path

import common
import keras
import numpy as np
import soundfile
import tensorflow as tf
from keras_hub.models import WhisperBackbone

import keras_collators as kc

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
RATE, FRAMES_A_SECOND = 16000, 100


def write_whistles(folder: Path) -> None:
    rng, lines = np.random.default_rng(0), ["file_name,text"]
    for number in range(200):
        time = np.arange(rng.integers(2000, 4000)) / 8000
        pitch = 300 * 1.25 ** (number % 10) * rng.uniform(0.98, 1.02)
        clip = 0.3 * np.sin(2 * np.pi * pitch * time) + rng.normal(0, 0.003, len(time))
        soundfile.write(folder / f"{number}.wav", clip, 8000)
        lines.append(f"{number}.wav,{DIGITS[number % 10]}")
    (folder / "metadata.csv").write_text("\n".join(lines), encoding="utf-8")


def read_clips(folder: Path) -> list[tf.data.Dataset]:
    """The training and the validation examples, decoded once and kept in memory."""
    try:
        sides = kc.data.from_files(
            folder / "metadata.csv",
            32,
            columns=["file_name", "text"],
            sampling_rate=RATE,
            validation_split=0.2,
            subset="both",
        )
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    return [side.unbatch().cache() for side in sides]


def varied(example: dict[str, tf.Tensor], most: int) -> dict[str, tf.Tensor]:
    """The clip at another speed and loudness, since a few takes of a word are soon memorised."""
    length = tf.cast(tf.size(example["audio"]), tf.float32) * tf.random.uniform([], 0.85, 1.15)
    length = tf.clip_by_value(tf.cast(length, tf.int32), 1, most)
    audio = tf.image.resize(example["audio"][:, None, None], [length, 1])[:, 0, 0]
    return {**example, "audio": audio * 4 ** tf.random.uniform([], -1, 1)}


def small_whisper(backbone: WhisperBackbone) -> keras.Model:
    """KerasHub has no task for Whisper, so this adds the head that predicts tokens."""
    # The initial scale suits a far wider model: this one's attention would long stay uniform.
    for weight in backbone.trainable_weights:
        if weight.name in ("kernel", "embeddings") and "conv" not in weight.path:
            weight.assign(weight * 5)
    hidden = backbone.output["decoder_sequence_output"]
    return keras.Model(backbone.input, keras.layers.Dense(backbone.vocabulary_size)(hidden))


def exact_share(model: keras.Model, batches: tf.data.Dataset) -> float:
    """If each token is the likeliest after the true ones, greedy decoding writes the transcript."""
    right: list[bool] = []
    for x, y, weights in batches.as_numpy_iterator():
        right.extend(((model.predict_on_batch(x).argmax(-1) == y) | (weights == 0)).all(-1))
    return float(np.mean(right))


def main(argv: list[str] | None = None) -> dict[str, tuple[float, float]]:
    parser = common.make_parser(__doc__, steps=600, max_length=8)
    parser.add_argument("folder", nargs="?", type=Path, help="clips and their metadata.csv")
    parser.add_argument("--seconds", type=float, default=1.5, help="of the longest clip (1.5)")
    args = parser.parse_args(argv)
    keras.utils.set_random_seed(0)

    with tempfile.TemporaryDirectory() as scratch:
        if args.folder is None:
            write_whistles(Path(scratch))
        training, validation = read_clips(args.folder or Path(scratch))
        seen, held_out = list(training), list(validation)
    if (longest := max(len(example["audio"]) for example in seen + held_out) / RATE) > args.seconds:
        raise SystemExit(f"The longest clip lasts {longest:.2f} s. Raise --seconds.")
    print(f"{len(seen)} clips to train on, and {len(held_out)} held out.")
    texts = [example["text"].numpy().decode() for example in seen]
    tokenizer = common.load_tokenizer(args.tokenizer, texts)

    # The encoder halves the frames, so their number is even.
    frames = 2 * int(np.ceil(args.seconds * FRAMES_A_SECOND / 2))
    backbone = WhisperBackbone(
        tokenizer.spec.vocab_size,
        args.num_layers,
        max_encoder_sequence_length=frames,
        max_decoder_sequence_length=args.max_length,
        **common.SMALL,
    )
    model = small_whisper(backbone)
    collator = kc.Seq2SeqCollator(
        tokenizer,
        padding="max_length",
        max_length=args.max_length,
        truncation=False,
        decoder_start_token_id=(*tokenizer.leading_ids, tokenizer.spec.eos_token_id)[0],
    )
    stages = [tokenizer, kc.AudioProcessor.for_model(backbone), collator]
    training = training.shuffle(len(seen), seed=0).repeat()
    training = training.map(lambda example: varied(example, int(args.seconds * RATE)))
    training, validation = (
        kc.data.collate(part, stages, args.batch_size) for part in (training, validation)
    )

    fit_format = kc.FitFormat.for_model(model)
    before = exact_share(model, validation.map(fit_format))
    results = common.train(model, fit_format, training, validation, args)
    after = exact_share(model, validation.map(fit_format))
    return results | common.report({"exact transcripts": (before, after)})


if __name__ == "__main__":
    main()
