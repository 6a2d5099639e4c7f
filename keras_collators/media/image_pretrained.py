"""A processor's arguments, from transformers' files or from a KerasHub model."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from keras_collators.media.image_settings import GEMMA4_DEFAULTS
from keras_collators.media.processor_files import settings_reader

_OWNER = "ImageProcessor.from_pretrained"
_HALVES = {"image_mean": 0.5, "image_std": 0.5, "do_normalize": True, "do_center_crop": False}
_CLIP = {
    "size": {"shortest_edge": 224},
    "resample": "bicubic",
    "crop_size": 224,
    "do_center_crop": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_BICUBIC, _BILINEAR = {"resample": "bicubic", "size": 224}, {"resample": "bilinear", "size": 224}
# What each of transformers' classes assumes for a key that its file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": _BILINEAR,
    "DeiT": {**_BICUBIC, "size": 256, "crop_size": 224, "do_center_crop": True},
    "Beit": {**_BICUBIC, "crop_size": 224},
    "CLIP": _CLIP,
    "Bit": _CLIP,
    "Siglip": _BICUBIC,
    "ConvNext": {**_BICUBIC, "size": {"shortest_edge": 384}, "crop_pct": 0.875},
    "Gemma3": {**_BILINEAR, "family": "gemma3"},
    "Gemma4": {
        **GEMMA4_DEFAULTS,
        "resample": "bicubic",
        "family": "gemma4",
        "do_normalize": False,
        "image_mean": 0.0,
        "image_std": 1.0,
    },
}
# These classes read a bare number as the shorter side, and the others as a square.
_BY_SHORTER_SIDE = ("CLIP", "Bit", "Siglip", "ConvNext")
# An old file names no class, and transformers then goes by the model.
_BY_MODEL_TYPE = {
    **{name.lower(): name for name in _DEFAULTS},
    **dict.fromkeys(("vit_mae", "vit_msn", "swin", "swinv2"), "ViT"),
    **dict.fromkeys(("resnet", "regnet", "convnextv2", "cvt"), "ConvNext"),
    "dinov2": "Bit",
    "paligemma": "Siglip",
}
_READ_BY_ALL = (
    *("resample", "do_center_crop", "crop_size", "do_rescale", "rescale_factor"),
    *("do_normalize", "image_mean", "image_std"),
)
_REFUSED = ("do_pan_and_scan", "do_image_splitting", "crop_to_patches", "do_pad", "use_square_size")
_BACKBONES = {
    "Gemma3Backbone": "gemma3",
    "Gemma4Backbone": "gemma4",
    "PaliGemmaBackbone": "paligemma",
}


def from_files(source: str | os.PathLike[str], subfolder: str | None, **hub: Any) -> dict[str, Any]:
    """`hub` holds the options of `hf_hub_download`."""
    read = settings_reader(_OWNER, source, subfolder or "", hub)
    processor = read("processor_config.json")
    stated = processor.get("image_processor") or read("preprocessor_config.json")
    if not stated:
        raise FileNotFoundError(
            f"{_OWNER}: {str(source)!r} has no preprocessor_config.json, and no `image_processor` "
            "in a processor_config.json. Give a vision model's name or folder."
        )
    name = _class_name(source, stated, read)
    stated = {key: value for key, value in stated.items() if value is not None}
    _refuse_other_steps(source, stated)
    own = _DEFAULTS[name].keys() - {"family"}
    options = (
        _HALVES | _DEFAULTS[name] | {k: stated[k] for k in (*_READ_BY_ALL, *own) if k in stated}
    )
    if name in _BY_SHORTER_SIDE and isinstance(stated.get("size"), int):
        options["size"] = {"shortest_edge": stated["size"]}
    if name in ("Gemma3", "Gemma4"):  # These never crop, whatever the file says.
        options |= {"do_center_crop": False, "crop_size": None}
    length = processor.get("image_seq_length") or stated.get("image_seq_length")
    if name == "Gemma3":
        options["image_seq_length"] = length or 256
    elif "PaliGemmaProcessor" in (processor.get("processor_class"), stated.get("processor_class")):
        options |= {"family": "paligemma", "image_seq_length": length}
    return options


def _class_name(source: Any, stated: dict[str, Any], read: Callable[[str], dict[str, Any]]) -> str:
    given = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    if given:
        name = str(given).removesuffix("Fast").removesuffix("Pil")
        name = name.removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    else:
        model_type = read("config.json").get("model_type")
        given, name = (
            f"no class, and the model type {model_type!r}",
            _BY_MODEL_TYPE.get(str(model_type), ""),
        )
    if name not in _DEFAULTS or "auto_map" in stated:
        own_code = " with code of its own" * ("auto_map" in stated)
        raise ValueError(
            f"{_OWNER}: {str(source)!r} names {given}{own_code}, which is not reproduced here. The "
            f"known processors are those of {', '.join(_DEFAULTS)}."
        )
    return name


def _refuse_other_steps(source: Any, stated: dict[str, Any]) -> None:
    found = [key for key in _REFUSED if stated.get(key)]
    found += ["do_resize"] * (not stated.get("do_resize", True))
    if found:
        raise ValueError(
            f"{_OWNER}: {str(source)!r} sets {found[0]}={stated[found[0]]!r}, which is not "
            "reproduced here. Use transformers' processor, or give ImageProcessor the steps."
        )


def from_model(model: Any) -> dict[str, Any]:
    backbone = model
    while getattr(backbone, "backbone", None) is not None:
        backbone = backbone.backbone
    name = type(backbone).__name__
    known = [_BACKBONES[c.__name__] for c in type(backbone).__mro__ if c.__name__ in _BACKBONES]
    if not known:
        raise ValueError(
            f"ImageProcessor.for_model takes KerasHub's {', '.join(_BACKBONES)} or a model that "
            f"holds one, not {name}. Use ImageProcessor.from_pretrained."
        )
    family = known[0]
    if family == "paligemma":
        length = backbone.image_sequence_length
        return {"size": backbone.image_size, "family": family, "image_seq_length": length}
    encoder = backbone.vision_encoder
    if encoder is None:
        raise ValueError(
            f"ImageProcessor.for_model: this {name} has no vision encoder, so it takes only text. "
            "Load a preset that has one."
        )
    length = encoder.num_vision_tokens_per_image
    if family == "gemma3":
        return {"size": backbone.image_size, "family": family, "image_seq_length": length}
    converter = getattr(getattr(model, "preprocessor", None), "image_converter", None)
    # A published backbone's `image_size` is nominal. Its 896 would mean 324 tokens, and the model
    # was trained with 280.
    if (encoder.patch_size, encoder.pool_size) == (16, 3) and encoder.image_size >= 768:
        length = GEMMA4_DEFAULTS["max_soft_tokens"]
    return {
        "family": family,
        "patch_size": encoder.patch_size,
        "pooling_kernel_size": encoder.pool_size,
        "max_soft_tokens": getattr(converter, "max_soft_tokens", length),
    }


def overridden(stated: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A caller's option also replaces the stated one that would contradict or silence it."""
    stated = dict(stated)
    if options.get("crop_size") is not None:
        stated.pop("do_center_crop", None)
    if "image_seq_length" in options:
        stated.pop("max_soft_tokens", None)
    return {**stated, **options}
