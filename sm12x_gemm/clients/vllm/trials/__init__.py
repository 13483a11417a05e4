"""A tiny layer for each part, which vLLM's own classes build and load. None uses a collective, or changes the model."""
