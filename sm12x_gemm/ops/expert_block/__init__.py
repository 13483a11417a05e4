"""A whole expert block: the norm, the router, the top-k, the routed experts, the shared one and their sum."""

from . import choice  # noqa: F401 (it registers the planners)
