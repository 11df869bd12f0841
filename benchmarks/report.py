"""compare.py's results as a table and a chart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def _pairs(report: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, dict[str, Any]]]:
    for row in report["rows"]:
        yield from ((row, name, result) for name, result in row["engines"].items() if name != "accel")


def _fastest(report: dict[str, Any]) -> list[tuple[dict[str, Any], str, dict[str, Any]]]:
    """For each workload and precision, the pair in which accel's ratio is the lowest."""
    cases = defaultdict(list)
    for row, name, peer in _pairs(report):
        cases[row["workload"], row["precision"]].append((row, name, peer))
    return [min(pairs, key=lambda pair: pair[2]["accel_ratio"][1]) for pairs in cases.values()]


def table(report: dict[str, Any]) -> str:
    lines = ["| Workload | Precision | Peer (batch) | accel | Peer | Ratio (range) | Same tokens | Share of limit |"]
    lines.append("|---" * 8 + "|")
    for row, name, peer in _pairs(report):
        (low, ratio, high), same = peer["accel_ratio"], peer["requests_with_accels_tokens"]
        cells = (
            *(row["workload"], row["precision"], f"{name} ({peer['batch']})" if peer["batch"] else name),
            *(f"{engine['tokens_per_second']:,.1f}" for engine in (row["engines"]["accel"], peer)),
            *(f"{ratio:.2f} ({low:.2f} to {high:.2f})", f"{same[0]}/{same[1]}" if same else "sampled"),
            f"{row['share_of_limit']:.0%}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw_chart(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    pairs = _fastest(report)
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(pairs)), layout="constrained")
    axes = figure.subplots()
    for colour, peer in enumerate(dict.fromkeys(name for _, name, _ in pairs)):
        places, spans = zip(
            *((i, pair[2]["accel_ratio"]) for i, pair in enumerate(pairs) if pair[1] == peer), strict=True
        )
        low, ratio, high = zip(*spans, strict=True)
        errors = [
            [mid - end for mid, end in zip(ratio, low, strict=True)],
            [end - mid for mid, end in zip(ratio, high, strict=True)],
        ]
        axes.bar_label(axes.barh(places, ratio, xerr=errors, color=f"C{colour}", label=peer), fmt="%.2f", padding=3)
    axes.set_yticks(range(len(pairs)), [f"{row['workload']}, {row['precision']}" for row, _, _ in pairs])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    axes.set_xlabel("accel's output tokens per second over the fastest peer's (median and range)")
    axes.set_title(f"{report['model'].rpartition('/')[2]} on {report['hardware']}")
    if pairs:
        axes.legend()
    figure.savefig(path, dpi=110)
