"""The first stage: steps that rewrite the text."""
