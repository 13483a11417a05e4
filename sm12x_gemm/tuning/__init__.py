"""Fits plans to the local card: `calibrator` fits the estimates of time, and `tuner` times one model's plans."""

from . import gemm, linear, moe  # noqa: F401 (they register with the tuner)
