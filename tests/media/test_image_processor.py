"""Settings against transformers and KerasHub, and the layer inside graphs."""

import json
import pickle

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf
import transformers
from PIL import Image

import keras_collators as kc
from tests.media.test_image_files import noise, saved, upright_on_white

FILES = [saved(noise("RGB", 40, 61), "JPEG"), saved(noise("RGBA", 57, 50)), saved(noise("L", 9, 9))]
STATED = {
    "CLIP": {"size": {"shortest_edge": 33}, "crop_size": {"height": 28, "width": 36}},
    "ConvNext": {"size": {"shortest_edge": 30}, "resample": 1},
    "Gemma3": {"size": {"height": 64, "width": 64}},
}


def reference(name, **options):
    return getattr(transformers, f"{name}ImageProcessorPil")(**options)


def from_config(folder, config, **options):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return kc.ImageProcessor.from_pretrained(folder, **options)


@pytest.mark.parametrize("name", STATED)
def test_pixels_are_within_a_level_of_transformers(name, tmp_path):
    theirs = reference(name, **STATED[name])
    theirs.save_pretrained(tmp_path)
    expected = theirs(list(map(upright_on_white, FILES)), return_tensors="np")["pixel_values"]
    result = kc.ImageProcessor.from_pretrained(tmp_path)(FILES).numpy()
    levels = (result - expected.transpose(0, 2, 3, 1)) * theirs.image_std * 255
    assert np.abs(levels).max() < 1.001
    assert np.abs(levels).mean() < 0.02


def test_gemma4s_patches_positions_and_counts_equal_transformers(tmp_path):
    theirs = reference("Gemma4", patch_size=4, max_soft_tokens=70)
    theirs.save_pretrained(tmp_path)
    ours = kc.ImageProcessor.from_pretrained(tmp_path)
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [*FILES, saved(noise(), "JPEG", exif=turned), saved(noise("RGB", 2, 500))]
    files += [saved(noise("RGB", 70, 100), format) for format in ("WebP", "GIF", "BMP")]
    expected = theirs(list(map(upright_on_white, files)), return_tensors="np")
    result = ours.features(files)
    np.testing.assert_allclose(result["pixel_values"], expected["pixel_values"], atol=1.001 / 255)
    np.testing.assert_array_equal(result["pixel_position_ids"], expected["image_position_ids"])
    np.testing.assert_array_equal(ours.token_counts(files), expected["num_soft_tokens_per_image"])
    free = ours({"images": [[b""]], "vision_mask": [[0]]})
    assert not free["pixel_values"].numpy().any()
    assert (free["pixel_position_ids"].numpy() == -1).all()


@pytest.mark.parametrize(
    "name", ["ViT", "DeiT", "Beit", "CLIP", "Bit", "Siglip", "ConvNext", "Gemma3", "Gemma4"]
)
@pytest.mark.parametrize("stated", [{}, {"size": 100, "do_center_crop": True, "crop_size": 80}])
def test_a_sparse_file_means_what_it_means_to_transformers(name, stated, tmp_path):
    stated = {} if name in ("ConvNext", "Gemma4") else stated
    ours = from_config(tmp_path, {"image_processor_type": f"{name}ImageProcessor", **stated})
    reference(name, **stated).save_pretrained(tmp_path)
    spelled_out = kc.ImageProcessor.from_pretrained(tmp_path)
    assert ours.get_config() == spelled_out.get_config() | {"name": ours.name}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image_processor_type": "Qwen2VLImageProcessor"}, "Qwen2VLImageProcessor"),
        ({"image_processor_type": "Gemma3ImageProcessor", "do_pan_and_scan": True}, "pan_and_scan"),
        ({"image_processor_type": "ViTImageProcessor", "do_resize": False}, "do_resize"),
        ({"image_processor_type": "ViTImageProcessor", "resample": 0}, "nearest"),
        ({"image_processor_type": "CLIPImageProcessor", "do_center_crop": False}, "crop_size"),
        ({"image_processor_type": "CLIPImageProcessor", "auto_map": {}}, "code of its own"),
    ],
)
def test_what_is_not_reproduced_is_refused_by_name(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        from_config(tmp_path, config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`size` takes"),
        ({"size": 8, "image_std": 0}, "image_std"),
        ({"size": 8, "image_mean": [0.5, 0.5]}, "a number or three"),
        ({"size": 8, "patch_size": 4}, "only with family='gemma4'"),
        ({"size": 8, "family": "gemma4"}, "`size` does not apply"),
        ({"size": 8, "family": "llava"}, "family"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        kc.ImageProcessor(**options)


def test_a_model_gives_its_size_and_tokens():
    small = {"num_layers": 1, "hidden_dim": 8, "intermediate_dim": 8}
    encoder = keras_hub.models.Gemma3VisionEncoder(
        image_size=16, patch_size=4, pool_size=2, num_heads=1, output_dim=8, **small
    )
    text = {"vocabulary_size": 8, "num_query_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    model = keras_hub.models.Gemma3Backbone(image_size=16, vision_encoder=encoder, **text, **small)
    ours = kc.ImageProcessor.for_model(model)
    assert (ours.family, ours.size) == ("gemma3", {"height": 16, "width": 16})
    assert ours.token_counts(FILES).numpy().tolist() == [(16 // 4 // 2) ** 2] * 3
    with pytest.raises(ValueError, match="no vision encoder"):
        kc.ImageProcessor.for_model(keras_hub.models.Gemma3Backbone(image_size=16, **text, **small))
    with pytest.raises(ValueError, match="not Sequential"):
        kc.ImageProcessor.for_model(keras.Sequential())


def test_gemma4_and_paligemma_give_theirs():
    small = {"num_layers": 1, "hidden_dim": 8, "intermediate_dim": 8, "head_dim": 8}
    small |= {"image_size": 24}
    text = {"vocabulary_size": 8, "num_query_heads": 1, "num_key_value_heads": 1, **small}
    encoder = keras_hub.models.Gemma4VisionEncoder(
        patch_size=4, pool_size=2, num_heads=1, output_dim=8, **small
    )
    ours = kc.ImageProcessor.for_model(
        keras_hub.models.Gemma4Backbone(vision_encoder=encoder, **text)
    )
    assert (ours.family, ours.patch_size, ours.image_seq_length) == ("gemma4", 4, (24 // 8) ** 2)
    vit = {"vit_patch_size": 6, "vit_num_heads": 1, "vit_hidden_dim": 8, "vit_num_layers": 1}
    model = keras_hub.models.PaliGemmaBackbone(vit_intermediate_dim=8, **vit, **text)
    ours = kc.ImageProcessor.for_model(model)
    assert (ours.family, ours.size["width"], ours.image_seq_length) == ("paligemma", 24, 4**2)


@pytest.fixture(scope="module")
def processor():
    return kc.ImageProcessor(12, resample="bicubic", family="gemma3", image_seq_length=4)


EXPECTED = np.stack([upright_on_white(file).resize((12, 12)) for file in FILES]) / 127.5 - 1


def test_a_config_and_a_pickle_keep_the_settings(processor):
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(processor)))
    copies = keras.saving.deserialize_keras_object(config), pickle.loads(pickle.dumps(processor))
    assert [copy.get_config() for copy in copies] == [processor.get_config()] * 2


@pytest.mark.slow
def test_a_dataset_has_static_shapes_and_can_be_saved(processor, tmp_path):
    rows = {"images": [[FILES[0], b""], FILES[1:]], "vision_mask": [[1], [1]]}
    dataset = tf.data.Dataset.from_tensor_slices(rows).batch(1, drop_remainder=True).map(processor)
    assert dataset.element_spec["pixel_values"].shape == (1, 2, 12, 12, 3)
    iterator = iter(dataset)
    first = next(iterator)["pixel_values"][0]
    np.testing.assert_allclose(first[0], EXPECTED[0], atol=1.001 / 127.5)
    assert not first[1].numpy().any()
    place, resumed = str(tmp_path / "place"), iter(dataset)
    tf.train.Checkpoint(iterator=iterator).write(place)
    tf.train.Checkpoint(iterator=resumed).read(place)
    np.testing.assert_allclose(next(resumed)["pixel_values"][0], EXPECTED[1:], atol=1.001 / 127.5)


@pytest.mark.slow
def test_a_saved_model_gives_pixels_and_names_a_bad_file(processor, tmp_path):
    module = tf.Module()
    module.serve = tf.function(
        lambda files, paths: processor({"bytes": files, "path": paths}),
        [tf.TensorSpec([None], tf.string)] * 2,
        autograph=False,
    )
    tf.saved_model.save(module, str(tmp_path), signatures={})
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(FILES, ["a", "b", "c"]), EXPECTED, atol=1.001 / 127.5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="b.jpg is a JPEG file that is trunc"):
        loaded.serve([FILES[0], FILES[0][:-200]], ["a.jpg", "b.jpg"])
