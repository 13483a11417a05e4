from sm12x_gemm.utils.math import *  # noqa: F403
