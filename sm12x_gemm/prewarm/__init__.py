"""From a model, a manifest or a weight shape to the problems and kernels that serving it needs."""
