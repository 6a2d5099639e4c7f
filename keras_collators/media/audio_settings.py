"""The arguments of an `AudioProcessor`, from the files of a model of transformers."""

import os
from typing import Any

from keras_collators.keys import SAMPLING_RATE
from keras_collators.media.processor_files import settings_reader

_OWNER = "AudioProcessor.from_pretrained"
# transformers 5 keeps a processor's parts together in the first, and others use the second.
_NESTED, _ALONE = "processor_config.json", "preprocessor_config.json"
_ARGUMENTS = ("feature_size", SAMPLING_RATE, "chunk_length", "n_fft", "hop_length")
_MUST_BE_ZERO = ("dither", "padding_value")


def load(source: str | os.PathLike[str], subfolder: str | None, **hub: Any) -> dict[str, Any]:
    """`hub` has the arguments of `hf_hub_download`."""
    read = settings_reader(_OWNER, source, subfolder or "", hub)
    nested = read(_NESTED)
    settings = nested.get("feature_extractor") or nested.get("audio_processor")
    if not (settings := settings or read(_ALONE)):
        raise FileNotFoundError(
            f"{_OWNER}: found no {_ALONE} for {str(source)!r}. Give the folder or the hub name of "
            "a Whisper model."
        )
    kind = settings.get("feature_extractor_type") or settings.get("image_processor_type")
    if kind != "WhisperFeatureExtractor":
        raise ValueError(
            f"{_OWNER}: {str(source)!r} has a {kind or 'feature extractor of no stated type'}, and "
            "only WhisperFeatureExtractor is reproduced. Run that one in transformers, and give "
            "its output to Seq2SeqCollator."
        )
    unlike = {name: settings[name] for name in _MUST_BE_ZERO if settings.get(name)}
    if settings.get("padding_side", "right") != "right":
        unlike["padding_side"] = settings["padding_side"]
    if unlike:
        raise ValueError(
            f"{_OWNER}: {str(source)!r} has {unlike}, which is not reproduced. To do without it, "
            "give the other settings to AudioProcessor itself."
        )
    return {name: settings[name] for name in _ARGUMENTS if name in settings}
