"""Data that arrives in batches: accumulators, checkpoints and repeated passes."""
