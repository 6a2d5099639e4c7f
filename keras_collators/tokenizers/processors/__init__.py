"""The last stage: cutting to length, and special tokens around the pieces."""
