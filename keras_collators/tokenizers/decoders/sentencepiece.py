"""The steps that decode as the `sentencepiece` library does."""


def sentencepiece_decoder(adds_prefix: bool, squeezes_spaces: bool) -> dict[str, object]:
    """The `decoder` of a model with these `add_dummy_prefix` and `remove_extra_whitespaces`."""
    scheme = "always" if squeezes_spaces else "never"
    steps = [
        {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme},
        {"type": "ByteFallback", "keep_valid_characters": True},
    ]
    if adds_prefix and not squeezes_spaces:
        steps += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    return {"type": "Sequence", "decoders": steps}
