"""KerasHub's decoders on rows that hold several documents."""
