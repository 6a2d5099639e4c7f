"""The third stage: from words to the pieces of a vocabulary."""
