"""Draws the README's plots: `python -m benchmarks.plot step.json speed.svg`."""

import argparse
import json
from pathlib import Path
from typing import Any

from dilconv._cli.timing import geometric_mean


def _finish(axes: Any, report: dict[str, Any], digits: int, remark: str, path: Path) -> None:
    """Adds the titles, with the mean to so many `digits`, and the legend. Then saves."""
    from matplotlib import rc_context

    figure = axes.figure
    axes.spines[["top", "right"]].set_visible(False)
    mean = geometric_mean(row["ratio"] for row in report["rows"] if row["ratio"])
    figure.suptitle(f"{report['title']}: {mean:.{digits}f}x in geometric mean")
    axes.set_title(f"{remark} {report['machine']}", fontsize=9)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)


def draw(report: dict[str, Any], path: Path) -> None:
    """One bar per layer: its speed-up, coloured by family."""
    from matplotlib.figure import Figure

    rows = [row for row in report["rows"] if row["ratio"]]
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    axes = figure.subplots()
    for family in dict.fromkeys(row["family"] for row in rows):
        bars = {i: row["ratio"] for i, row in enumerate(rows) if row["family"] == family}
        label = f"{family} {geometric_mean(bars.values()):.1f}x"
        drawn = axes.bar(list(bars), list(bars.values()), label=label)
        axes.bar_label(drawn, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log", base=2)
    axes.set_ylim(bottom=min(0.5, *(0.8 * row["ratio"] for row in rows)))
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set_ylabel("speed-up over PyTorch")
    axes.set_xticks(range(len(rows)), [row["layer"] for row in rows], fontsize=8)
    axes.tick_params(axis="x", rotation=90)
    axes.margins(x=0.01, y=0.08)
    _finish(axes, report, 1, "Each side in its faster memory format.", path)


def draw_models(report: dict[str, Any], path: Path) -> None:
    """For each model, the speed of the backend and of every peer, over the fastest peer's."""
    from matplotlib.figure import Figure

    rows = [row for row in report["rows"] if row["ratio"]]
    figure = Figure(figsize=(9, 1.4 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["model"] for row in rows], [row["ratio"] for row in rows], 0.7)
    bars.set_label("dilconv")
    axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    for peer, marker in zip(_MODEL_PEERS, "osD^v", strict=True):
        speeds = {r["model"]: r[r["fastest peer"]] / r[peer] for r in rows if r.get(peer)}
        if speeds:
            style: Any = {"marker": marker, "color": "white", "edgecolor": "black", "s": 22}
            axes.scatter(list(speeds.values()), list(speeds), label=peer, zorder=3, **style)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("speed over the fastest peer for that model")
    axes.margins(x=0.08, y=0.02)
    _finish(axes, report, 2, "float32.", path)


_MODEL_PEERS = ("openvino", "onnxruntime", "inductor", "eager", "eager last")
DRAWINGS = {"step": draw, "models": draw_models, "model-training": draw_models}  # by suite

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "report", type=Path, help="a JSON file that --out wrote, under its own name"
    )
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    DRAWINGS[args.report.stem](json.loads(args.report.read_text()), args.picture)
