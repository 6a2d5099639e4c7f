"""Ways to look at batches."""
