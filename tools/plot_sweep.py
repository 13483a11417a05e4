"""Draws time against M, beside the peer and the roofline, from `sm12x-gemm bench --family sweep --json FILE`.

Needs matplotlib.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def best_us(outcome: dict[str, Any]) -> float:
    """NaN, which leaves a gap in the line, for a call that failed."""
    times = [us for us in (outcome["pdl_off_us"], outcome["pdl_on_us"]) if us is not None]
    return float("nan") if outcome["error"] else min(times)


def draw(axes: Axes, rows: list[dict[str, Any]], peer: str | None) -> None:
    ms = [row["shape"]["m"] for row in rows]
    axes.plot(ms, [best_us(row["ours"]) for row in rows], color="#0072b2", label="sm12x_gemm")
    axes.plot(ms, [best_us(row["peer"]) for row in rows], color="#d55e00", label=peer or rows[0]["peer"]["name"])
    axes.plot(ms, [row["roofline_us"] for row in rows], color="gray", linestyle="--", label="roofline")
    axes.set_xscale("log", base=4)
    axes.set_yscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="M", ylabel="microseconds a call", title="N x K = {n} x {k}".format(**rows[0]["shape"]))
    axes.grid(alpha=0.3)
    axes.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the benchmark's JSON file")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    try:
        results = json.loads(args.results.read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.results}: {error}")
    if not isinstance(results, dict) or results.get("version") != 1:
        parser.error(f"{args.results} is not in version 1 of the benchmark's format")
    curves: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for row in results["rows"]:
        if row["family"] == "sweep":
            curves.setdefault((row["shape"]["n"], row["shape"]["k"]), []).append(row)
    if not curves:
        parser.error(f"{args.results} holds no sweep. Run the benchmark with --family sweep.")

    figure = Figure(figsize=(7, 4 * len(curves)), layout="constrained")
    emulated = f", emulating {results['emulated']}: not that card's speed" if results["emulated"] else ""
    figure.suptitle(results["device"] + emulated)
    for axes, rows in zip(figure.subplots(len(curves), squeeze=False).flat, curves.values(), strict=True):
        draw(axes, rows, results["peer"])
    # Text stays text, which keeps the file small; the same figures give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sweep"}):
        figure.savefig(args.chart, format="svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
