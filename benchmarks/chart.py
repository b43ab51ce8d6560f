"""Draws the saved results of `peers`."""

from pathlib import Path

from benchmarks.machine import BenchmarkError
from benchmarks.report import Results, number

OURS, THEIRS = "#1f6fb5", "#a9b1ba"
PANELS = [
    ("PUT", "rate", "Synced PUTs a second (more is better)"),
    ("GET", "rate", "GETs a second (more is better)"),
    ("PUT", "p99_ms", "PUT p99 in ms (less is better)"),
    ("GET", "p99_ms", "GET p99 in ms (less is better)"),
]


def chart(output: Path = Path("docs/images/performance.png")):
    """Draw the last run of `peers`."""
    from matplotlib.figure import Figure  # Slow to import, and no scenario needs it.

    try:
        results = Results.saved("peers")
    except FileNotFoundError as error:
        raise BenchmarkError("there are no results to draw; run `peers` first") from error
    systems = [
        name for name in ("kvstore", "etcd gateway", "etcd gRPC", "Garage K2V") if f"{name} PUT" in results
    ]
    if len(systems) < 2 or not all(f"{name} GET" in results for name in systems):
        raise BenchmarkError("the last run of `peers` compared no PUTs and GETs; run it in full")
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    for axes, (operation, name, title) in zip(figure.subplots(2, 2, sharey=True).flat, PANELS, strict=True):
        _panel(axes, systems, results, operation, name)
        axes.set_title(title, loc="left", fontsize=11)
    figure.axes[0].invert_yaxis()
    figure.supxlabel(
        "Three nodes on one machine, 256-byte values. Bars are medians; lines span the runs.",
        fontsize=9,
        color="#555",
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=130)
    print(f"Drew {output}")


def _panel(axes, systems, results, operation, name):
    for system in systems:
        case = f"{system} {operation}"
        values, median = results.values(case, name), results.median(case, name)
        axes.barh(system, median, height=0.65, color=OURS if system == "kvstore" else THEIRS)
        axes.plot([min(values), max(values)], [system, system], color="#222", linewidth=1)
        axes.annotate(number(median), (max(values), system), (5, 0), textcoords="offset points", va="center")
    axes.margins(x=0.18)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
