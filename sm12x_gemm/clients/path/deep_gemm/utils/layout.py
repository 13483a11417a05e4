from sm12x_gemm.utils.layout import *  # noqa: F403
