"""The way back: from pieces to text."""
