"""Draws a comparison: the load of every node, and the keys that a join and a leave move."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from kvstore.lab.comparison import Comparison
from kvstore.lab.schemes import AllocatedRing

OURS, OTHERS, IDEAL = "#0b6bcb", "#8d99a6", "#c2410c"


def draw(comparison: Comparison, path: Path) -> None:
    results, size = comparison.schemes, len(comparison.nodes)
    colours = [OURS if result.scheme == AllocatedRing.name else OTHERS for result in results]
    figure = Figure(figsize=(11, 4.2), dpi=130, layout="constrained")
    figure.suptitle(f"{comparison.keys:,} keys on {size} nodes", fontweight="bold")
    load, join, leave = figure.subplots(1, 3, sharey=True, width_ratios=[3, 2, 2])

    for row, (result, colour) in enumerate(zip(results, colours, strict=True)):
        load.hlines(row, min(result.load.values()), result.fullest, color=colour, alpha=0.4)
        load.scatter(list(result.load.values()), [row] * size, color=colour, alpha=0.75, s=28, zorder=3)
        load.annotate(
            f"{result.fullest:.3f}", (result.fullest, row), (8, 0), textcoords="offset points", va="center"
        )
    load.set_yticks(range(len(results)), [result.title for result in results])
    load.invert_yaxis()
    load.margins(x=0.18)
    load.axvline(1, color=IDEAL, linestyle="--", linewidth=1)
    load.set(title="Load of each node", xlabel="keys over fair share (dashed: perfect)")

    join.set_title(f"Moved by a join, {size} to {size + 1}")
    _movement(join, [result.moved_on_join for result in results], comparison.join.least_moved, colours)
    leave.set_title(f"Moved by a leave, {size} to {size - 1}")
    _movement(leave, [result.moved_on_leave for result in results], comparison.leave.least_moved, colours)

    for axes in figure.axes:
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    figure.savefig(path)


def _movement(axes: Axes, moved: list[float], least: float, colours: list[str]) -> None:
    bars = axes.barh(range(len(moved)), moved, height=0.6, color=colours)
    axes.bar_label(bars, fmt="{:.1%}", padding=5, bbox={"color": "white", "pad": 0.5})
    axes.axvline(least, color=IDEAL, linestyle="--", linewidth=1)
    axes.set(xlim=(0, 1.1), xlabel=f"keys (dashed: least possible, {least:.1%})")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
