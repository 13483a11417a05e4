"""Templates in, CUDA source out."""

from dataclasses import dataclass
from functools import cache

import jinja2


@dataclass(frozen=True, slots=True)
class Source:
    """One translation unit with one kernel, which takes one struct by value."""

    entry: str
    arch: str  # as NVRTC spells it: sm_120a
    folder: str  # its cache folder, inside the arch's
    text: str


@cache
def _templates() -> jinja2.Environment:
    # PTX operand lists start with "{%", which is how Jinja would open a statement.
    return jinja2.Environment(
        loader=jinja2.PackageLoader("sm12x_gemm"),
        block_start_string="/*%",
        block_end_string="%*/",
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: str(value).lower() if isinstance(value, bool) else value,
        trim_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )


def render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values)
