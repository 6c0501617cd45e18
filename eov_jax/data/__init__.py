"""Records, the questions derived from them, and batches."""
