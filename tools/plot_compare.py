"""Draws whole models' tokens a second, with and without the plugin, from the output of `sm12x-gemm compare --json`.

Needs matplotlib.
"""

import argparse
import json
from math import ceil
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

SIDES = (("stock", "stock vLLM", "#999999", -0.2), ("sm12x_gemm", "sm12x_gemm", "#0072b2", 0.2))


def draw(axes: Axes, name: str, result: dict[str, Any]) -> None:
    """Heights are relative to stock vLLM's, since a model's speeds span two orders of magnitude."""
    cases = [case for case, gain in result["gain"].items() if gain]
    speeds = {side: [result[side]["cases"][case]["median"] for case in cases] for side, *_ in SIDES}
    for side, label, colour, shift in SIDES:
        heights = [own / stock for own, stock in zip(speeds[side], speeds["stock"], strict=True)]
        bars = axes.bar([at + shift for at in range(len(cases))], heights, 0.4, color=colour, label=label)
        axes.bar_label(bars, [f"{speed:.0f}" for speed in speeds[side]], fontsize=7)
    axes.set_xticks(range(len(cases)), cases)
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.margins(y=0.1)
    axes.set_title(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    parser.add_argument("results", type=Path, nargs="+", help="JSON files, each named after its model")
    args = parser.parse_args()
    results = {}
    for file in args.results:
        try:
            results[file.stem] = result = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {file}: {error}")
        if not isinstance(result, dict) or result.get("unit") != "tokens a second":
            parser.error(f"{file} is no result of `sm12x-gemm compare --json` on a whole model")

    rows, columns = ceil(len(results) / 2), min(2, len(results))
    figure = Figure(figsize=(10, 2.6 * rows + 0.6), layout="constrained")
    figure.suptitle("Tokens a second on " + ", ".join(sorted({str(each["gpu"]) for each in results.values()})))
    for at, (name, result) in enumerate(results.items(), 1):
        shared = figure.axes[0] if figure.axes else None
        draw(figure.add_subplot(rows, columns, at, sharey=shared), name, result)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    # Text stays text, which keeps the file small; the same figures give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "compare"}):
        figure.savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
