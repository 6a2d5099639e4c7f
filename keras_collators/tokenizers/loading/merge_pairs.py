"""Rewrites the merges of a tokenizer.json from ["a", "b"] to "a b" before the file is parsed.

A list for each of Llama 3's merges would set off Python's garbage collector, which then walks all
that TensorFlow has imported. That takes longer than the rest of loading.
"""

# This is how `tokenizers` lays the file out. Each mark has a line break, so no string holds one.
_START = b'\n    "merges": [\n      [\n        "'
_WITHIN = b'",\n        "'
_BETWEEN = b'"\n      ],\n      [\n        "'
_END = b'"\n      ]\n    ]'


def join(content: bytes) -> bytes:
    """A file in any other layout, or with a space in a piece, comes back as it is."""
    start, end = content.find(_START), content.rfind(_END)
    if not 0 <= start <= end - len(_START):
        return content
    pairs = content[start + len(_START) : end]
    lines = pairs.replace(_BETWEEN, b'","')
    joined = lines.replace(_WITHIN, b" ")
    count = (len(pairs) - len(lines)) // (len(_BETWEEN) - 3) + 1
    replaced = (len(lines) - len(joined)) // (len(_WITHIN) - 1)
    if not count == replaced == joined.count(b" ") or b"\n" in joined or b"\\u0020" in joined:
        return content
    return b"".join([content[:start], b'"merges":["', joined, b'"]', content[end + len(_END) :]])
