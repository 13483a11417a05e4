"""Tokens times a Weight: the product under `linear` and `moe`. It has no public call."""
