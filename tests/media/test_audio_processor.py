"""AudioProcessor beside transformers' WhisperFeatureExtractor."""

import json

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf
import transformers

import keras_collators as kc

NAME = "openai/whisper-tiny"
FAILS = (ValueError, tf.errors.InvalidArgumentError)
RAGGED = tf.RaggedTensorSpec([None, None], tf.float32)


def voice(samples, seed=0):
    """A gliding pitch with overtones, over faint noise."""
    rng, time = np.random.default_rng(seed), np.arange(samples) / 16000
    phase = 2 * np.pi * (120 * time + 10 * np.sin(3 * time))
    sound = sum(np.sin(phase * n) / n for n in range(1, 12)) * 0.2
    return (sound + rng.normal(0, 0.002, samples)).astype(np.float32)


def theirs(clips, **settings):
    extractor = transformers.WhisperFeatureExtractor(**settings)
    return extractor(
        clips, sampling_rate=extractor.sampling_rate, return_tensors="np"
    ).input_features


def ragged(clips):
    return tf.RaggedTensor.from_row_lengths(np.concatenate(clips), list(map(len, clips)))


def assert_close(batch, expected):
    assert batch["input_features"].dtype == tf.float32
    np.testing.assert_allclose(batch["input_features"], expected, rtol=0, atol=1e-4)


CLIPS = [voice(5000), voice(16000, 1)]
SHORT = kc.AudioProcessor(chunk_length=1)


def test_the_published_settings_give_transformers_features():
    clips = [voice(480_000), voice(70_001) * 1e-3, np.zeros(500, np.float32)]
    expected = transformers.AutoFeatureExtractor.from_pretrained(NAME)(clips, sampling_rate=16000)
    assert_close(kc.AudioProcessor.from_pretrained(NAME)(clips), expected.input_features)


@pytest.mark.parametrize(
    "settings",
    [{}, {"feature_size": 128}, {"n_fft": 512, "hop_length": 150, "sampling_rate": 22050}],
)
def test_every_length_near_an_edge(settings):
    layer = kc.AudioProcessor(chunk_length=1, **settings)
    ends = [layer.sampling_rate - n for n in (0, 1, 160, 199, 200, 201, 202, 399, 400, 401)]
    clips = [voice(n) for n in (1, 2, 119, 120, 121, 200, 201, 280, 281, 441, *ends)]
    expected = theirs(clips, chunk_length=1, **settings)
    assert_close(layer(clips), expected)
    for clip, own in zip(clips, expected, strict=True):
        assert_close(layer([clip]), [own])


def test_the_form_of_the_batch_changes_nothing():
    pcm = [(clip * 32768).astype(np.int16) for clip in CLIPS]
    clips = [clip / np.float32(32768) for clip in pcm]
    dense = ragged(clips).to_tensor()
    forms = [pcm, dense, dense[..., None], [clip.tolist() for clip in clips]]
    forms += [{"audio": [clip.astype(np.float64) for clip in clips], "sampling_rate": 16000}]
    forms += [[{"audio": {"array": c, "sampling_rate": 16000, "path": None}} for c in clips]]
    for form in forms:
        assert list(batch := SHORT(form)) == ["input_features"]
        assert_close(batch, theirs(clips, chunk_length=1))
    assert SHORT(ragged(clips)[:0])["input_features"].shape == (0, 80, 100)


@pytest.mark.parametrize(
    ("batch", "fault"),
    [
        ({"audio": [voice(16001)]}, "16001.* samples.*truncation=True"),
        ({"audio": CLIPS, "sampling_rate": [16000, 8000]}, "16000 Hz, and got one at .*8000"),
        ({"audio": {"array": CLIPS, "sampling_rate": 44100}}, "got one at .*44100"),
        ({"audio": [[0.1], []]}, "row .*1.* has no samples"),
        ({"audio": [[0.1, np.nan]]}, "NaN"),
        ({"audio": [[0.1, 3000.0]]}, "divide it by 32768"),
        ({"audio": [[1, 3000]]}, "is int32"),
        ({"audio": np.zeros((1, 9, 2))}, "Average the channels"),
        ({"audio": [np.zeros((2, 9))]}, "Average the channels"),
        ({"audio": voice(9)}, "Batch the clips"),
        ({"audio": ["a.wav"]}, "sampling_rate=16000, and it decodes"),
        ({"audio": {"bytes": [b"RIFF"]}}, "sampling_rate=16000, and it decodes"),
        ({"speech": CLIPS}, "needs `audio`"),
    ],
)
def test_a_bad_batch_is_refused_eagerly_and_in_a_pipeline(batch, fault):
    with pytest.raises((TypeError, ValueError), match=fault):
        SHORT(batch)
    with pytest.raises((TypeError, *FAILS), match=fault):
        list(tf.data.Dataset.from_tensors(SHORT._to_tensors(batch)).map(SHORT))


def test_a_cut_is_transformers():
    clips = [voice(20000), voice(300)]
    layer = kc.AudioProcessor(chunk_length=1, truncation=True)
    assert_close(layer(clips), theirs(clips, chunk_length=1))


def test_under_xla_a_bad_batch_is_nan():
    compiled, expected = tf.function(SHORT, jit_compile=True), theirs(CLIPS, chunk_length=1)
    for audio in (ragged(CLIPS), ragged(CLIPS).to_tensor()):
        assert_close(compiled({"audio": audio, "sampling_rate": tf.constant(16000)}), expected)
    for clips, rate in ((CLIPS, 8000), ([voice(4999), voice(16001)], 16000)):
        batch = compiled({"audio": ragged(clips), "sampling_rate": tf.constant(rate)})
        assert np.isnan(batch["input_features"]).all()


def test_saving_exporting_and_mixed_precision(tmp_path):
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        layer = kc.AudioProcessor(chunk_length=1, feature_size=40, frame_axis=1)
        inputs = {"audio": keras.Input([None], dtype="float32", ragged=True, name="audio")}
        keras.Model(inputs, layer(inputs)).save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    finally:
        keras.config.set_dtype_policy("float32")
    kc.export(model, tmp_path / "served", {"audio": RAGGED})
    served = tf.saved_model.load(tmp_path / "served")
    expected = theirs(CLIPS, chunk_length=1, feature_size=40).transpose(0, 2, 1)
    for run in (layer, model, served.serve):
        assert_close(run({"audio": ragged(CLIPS)}), expected)
    with pytest.raises(FAILS, match="truncation=True"):
        served.serve({"audio": ragged([voice(16001)])})


def test_folders_and_what_is_refused_by_name(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no preprocessor_config\.json"):
        kc.AudioProcessor.from_pretrained(tmp_path)
    for extractor, fault in [
        (transformers.Wav2Vec2FeatureExtractor(), "has a Wav2Vec2FeatureExtractor"),
        (transformers.WhisperFeatureExtractor(dither=0.1), "'dither': 0.1"),
    ]:
        extractor.save_pretrained(tmp_path)
        with pytest.raises(ValueError, match=fault):
            kc.AudioProcessor.from_pretrained(tmp_path)
    nested = {"feature_extractor": transformers.WhisperFeatureExtractor(128).to_dict()}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    layer = kc.AudioProcessor.from_pretrained(str(tmp_path), truncation=True)
    assert (layer.feature_size, layer.truncation) == (128, True)
    with pytest.raises(TypeError, match="takes a KerasHub WhisperBackbone"):
        kc.AudioProcessor.for_model(keras.Sequential())


def test_ids_beside_audio_are_labels_only_for_a_decoder_that_has_none():
    batch = {"input_features": tf.zeros([2, 3, 4]), "input_ids": [[9, 5, 2], [9, 2]]}
    spec = kc.TokenizerSpec(10, pad_token_id=2, eos_token_id=2)
    collator = kc.Seq2SeqCollator(spec, decoder_start_token_id=9)
    assert collator(batch)["labels"].numpy().tolist() == [[5, 2], [2, -100]]
    assert "input_ids" in collator(batch | {"labels": [[7], [8]]})
    assert "input_ids" in collator(batch | {"attention_mask": [[1, 1, 1], [1, 1]]})
    assert "input_ids" in kc.Seq2SeqCollator(spec)(batch)
    with pytest.raises(ValueError, match="If it is a class, rename it"):
        collator(batch | {"label": [3, 4]})


@pytest.mark.slow
def test_from_files_to_the_loss_of_whispers_own_weights(tmp_path):
    torch = pytest.importorskip("torch")
    texts, clips = ["Guten Morgen, Jürgen.", "Ja"], [voice(30000), voice(9000, 1)]
    for number, clip in enumerate(clips):
        soundfile.write(tmp_path / f"{number}.wav", clip, 16000, "FLOAT")
    rows = "".join(f'{number}.wav,"{text}"\n' for number, text in enumerate(texts))
    (tmp_path / "metadata.csv").write_text(f"file_name,text\n{rows}", encoding="utf-8")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME).eval()
    prompt = {"language": "de", "task": "transcribe"}

    tokenizer = kc.Tokenizer.from_pretrained(NAME, **prompt)
    collator = kc.Seq2SeqCollator(tokenizer, decoder_start_token_id=tokenizer.leading_ids[0])
    clips_and_texts = kc.data.from_files(tmp_path / "metadata.csv", 2, sampling_rate=16000)
    stages = [tokenizer, kc.AudioProcessor.from_pretrained(NAME), collator]
    [ours] = kc.data.collate(clips_and_texts, stages).as_numpy_iterator()

    # transformers' recipe pads the labels with -100, and leaves the start token to the model.
    processor = transformers.WhisperProcessor.from_pretrained(NAME)
    processor.tokenizer.set_prefix_tokens(**prompt)
    padded = processor.tokenizer(texts, padding=True, return_tensors="pt")
    labels = padded.input_ids.masked_fill(padded.attention_mask == 0, -100)[:, 1:]
    assert ours["labels"].tolist() == labels.tolist()
    features = processor.feature_extractor(clips, sampling_rate=16000, return_tensors="pt")
    ours = {
        key: torch.tensor(v, dtype=torch.long if v.ndim == 2 else None) for key, v in ours.items()
    }
    with torch.no_grad():
        expected = model(features.input_features, labels=labels).loss
        assert float(model(**ours).loss) == pytest.approx(float(expected), abs=1e-4)
