"""The second stage: steps that cut the text into words."""
