"""Bytes to pixels, and waveforms to features."""
