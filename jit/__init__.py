"""Render, compile, cache, load and launch CUDA source. Nothing here knows about GEMMs."""
