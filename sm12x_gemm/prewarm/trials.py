"""The sizes of the tiny layers on which the vLLM plugin tries its parts in an untested release.

They have the formats of the model's layers. The trials of attention, top-k and mHC have the model's own sizes too.
"""

# vLLM's backends all take experts of these sizes without padding. A linear layer has PARTS x WIDTH rows.
HIDDEN, WIDTH, PARTS, EXPERTS, TOP_K = 256, 128, 3, 4, 2
LINEAR = PARTS * WIDTH, HIDDEN
NAME = "trial layers"
