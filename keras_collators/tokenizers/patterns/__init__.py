"""Runs the regular expressions of a tokenizer.json, written for Oniguruma, on RE2."""
