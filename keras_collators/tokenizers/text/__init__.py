"""What every stage works on: a batch as one stream of code points, and operations on it."""
