"""The plot of a timing report: rates along each sweep, and then rooflines."""

from pathlib import Path
from typing import Any

import numpy as np

from accel.bench.kernels.curves import draw_curves, find_curves
from accel.bench.kernels.report import Report
from accel.errors import RequestError, UnsupportedError

FORMATS = (".png", ".svg", ".pdf")
MARKERS = "osD^vP*X"


def check(path: Path) -> None:
    """Refuses, before the measuring, a plot that could not be written after it."""
    if path.suffix not in FORMATS:
        raise RequestError(f"--plot {path}: the name must end in {', '.join(FORMATS)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UnsupportedError("--plot needs matplotlib: install the `bench` extra") from None


def draw(report: Report, path: Path) -> None:
    """Each kernel and type has a roofline. One with no matrix products shows its bandwidth by size instead."""
    from matplotlib.figure import Figure

    rows = [row for row in report.rows if row["status"] == "ok"]
    panels = list(dict.fromkeys((row["kernel"], row["dtype"]) for row in rows))
    names = list(dict.fromkeys(row["impl"] for row in rows))
    sweeps = find_curves(rows)
    count = len(sweeps) + len(panels)
    across = min(count, 4) or 1
    down = -(-count // across) or 1
    figure = Figure(figsize=(max(4.6 * across, 7), 3.6 * down + 0.4), layout="constrained")
    figure.suptitle(report.context["device"])
    for index, curves in enumerate(sweeps):
        draw_curves(figure.add_subplot(down, across, index + 1), curves, names)
    for index, panel in enumerate(panels, len(sweeps)):
        axes = figure.add_subplot(down, across, index + 1, xscale="log", yscale="log", title=", ".join(panel))
        _roofline(axes, [row for row in rows if (row["kernel"], row["dtype"]) == panel], names, report.context)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _roofline(axes: Any, rows: list[dict[str, Any]], names: list[str], context: dict[str, Any]) -> None:
    moved, flops, seconds = (np.array([row[key] for row in rows], float) for key in ("bytes", "flops", "seconds"))
    bandwidth = context["peak_bytes_per_second"]
    if flops.all():
        x, y, peak = flops / moved, flops / seconds / 1e12, context["peak_flops_per_second"][rows[0]["dtype"]]
        ridge = peak / bandwidth
        roof = np.array([min(x.min() / 2, ridge / 10), ridge, max(x.max() * 2, ridge * 10)])
        label = f"{bandwidth / 1e9:,.0f} GB/s, {peak / 1e12:.3g} TFLOP/s"
        axes.plot(roof, np.minimum(roof * bandwidth, peak) / 1e12, color="0.3", label=label)
        axes.set(xlabel="FLOP per byte", ylabel="TFLOP/s")
    else:
        x, y = moved / 1e6, moved / seconds / 1e9
        axes.plot(
            [x.min() / 10, x.max() * 10], [bandwidth / 1e9] * 2, color="0.3", label=f"{bandwidth / 1e9:,.0f} GB/s"
        )
        axes.set(
            xlabel="MB moved", ylabel="GB/s", ylim=(min(y.min() / 2, bandwidth / 2e10), max(*y, bandwidth / 1e9) * 2)
        )
    for index, name in enumerate(names):
        if (own := np.array([row["impl"] == name for row in rows])).any():
            axes.scatter(
                x[own], y[own], color=f"C{index}", marker=MARKERS[index % len(MARKERS)], alpha=0.75, label=name
            )
    axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
