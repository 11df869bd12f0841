"""Results as JSON and as a Markdown table."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

VERSION = 1
STEADY = 0.85  # the least ratio between two measurements of a peak on a quiet machine
Row = dict[str, Any]
Columns = Mapping[str, Callable[[Row], Any]]  # a title, and a row's text under it


@dataclasses.dataclass
class Report:
    context: dict[str, Any]  # what the rows were measured with
    columns: Columns
    caption: str
    rows: list[Row] = dataclasses.field(default_factory=list)
    failed: bool = False

    def json(self) -> str:
        return json.dumps({"version": VERSION, **self.context, "rows": self.rows}, indent=1, allow_nan=False)

    def save(self, path: Path | None) -> None:
        """Called after each measurement, so that a run that is cut short keeps what it has."""
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self.json() + "\n")

    @property
    def text(self) -> str:
        body = [[str(cell(row)).replace("|", "/") for cell in self.columns.values()] for row in self.rows]
        for index in range(len(body) - 1, 0, -1):  # a first column is written only where it changes
            if body[index][0] == body[index - 1][0]:
                body[index][0] = ""
        widths = [max(map(len, column)) for column in zip(self.columns, *body, strict=True)]
        widths[-1] = len(list(self.columns)[-1])  # notes can be long
        lines = [list(self.columns), ["-" * width for width in widths], *body]
        table = ("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
        return "\n".join([self.caption, "", *table])


def compare(report: Report, measurements: Sequence[Mapping[str, float]]) -> None:
    """Sets the timed rows against the best of several measurements of the peaks, and says if those disagree."""
    rates = {name: max(peaks[name] for peaks in measurements) for name in measurements[0]}
    steady = all(peaks[name] >= STEADY * best for peaks in measurements for name, best in rates.items())
    bandwidth, context = rates.pop("memory"), report.context
    context |= {"peak_bytes_per_second": bandwidth, "peak_flops_per_second": rates, "steady": steady}
    for row in report.rows:
        if "seconds" in row:
            arithmetic = row["flops"] and row["flops"] / rates[row["dtype"]]
            floor, row["bound"] = max((row["bytes"] / bandwidth, "memory"), (arithmetic, "arithmetic"))
            row["share_of_peak"] = floor / row["seconds"]
            same_shape = (other for other in report.rows if other["shape"] == row["shape"] and other is not row)
            rivals = [other["seconds"] for other in same_shape if "seconds" in other]
            row["ratio"] = min(rivals) / row["seconds"] if rivals else None

    peaks = [f"{bandwidth / 1e9:,.0f} GB/s", *(f"{rate / 1e12:.3g} TFLOP/s in {name}" for name, rate in rates.items())]
    report.caption = (
        f"{context['device']}; jax {context['versions']['jax']}; {context['clock']} clock, cold caches; an empty call "
        f"takes {context['empty_call_seconds'] * 1e6:,.1f} us.\nMeasured peaks: {', '.join(peaks)}."
    )
    if not steady:
        report.caption += (
            "\nThe peaks before and after the run disagree: the machine was busy, and the times are noisy."
        )


def _timed(text: Callable[[Row], str]) -> Callable[[Row], str]:
    return lambda row: text(row) if row["status"] == "ok" else ""


def _faults(row: Row) -> str:
    faults = {"register race": row["hazards"], "serialised wgmma": row["serialized_wgmma"]}
    return ", ".join(name for name, found in faults.items() if found)


TIMES: Columns = {
    "shape": lambda row: row["shape"],
    "impl": lambda row: row["impl"],
    "us": _timed(lambda row: f"{row['seconds'] * 1e6:,.1f}"),
    "20% to 80%": _timed(lambda row: f"{row['seconds_p20'] * 1e6:,.1f} to {row['seconds_p80'] * 1e6:,.1f}"),
    "to best other": _timed(lambda row: f"{row['ratio']:.2f}" if row["ratio"] else ""),
    "GB/s": _timed(lambda row: f"{row['bytes'] / row['seconds'] / 1e9:,.1f}"),
    "TFLOP/s": _timed(lambda row: f"{row['flops'] / row['seconds'] / 1e12:.3g}" if row["flops"] else ""),
    "of peak": _timed(lambda row: f"{row['share_of_peak']:.0%} of {row['bound']}"),
    "check": lambda row: ": ".join(filter(None, (row["status"], row["note"]))),
}
RESOURCES: Columns = {
    "shape": lambda row: row["shape"],
    "target": lambda row: f"sm_{row['arch']}",
    "launch": lambda row: row["settings_of"] or row["kernel"],
    "warps": lambda row: row["num_warps"],
    "registers": lambda row: row["registers"],
    "spill bytes": lambda row: row["spill_bytes"],
    "shared bytes": lambda row: f"{row['shared_bytes']:,}",
    "occupancy": lambda row: f"{row['occupancy']:.0%}" if row["programs_per_multiprocessor"] else "does not fit",
    "widest load": lambda row: row["widest_load"],
    "tensor core": lambda row: row["tensor_core"] or "",
    "faults": _faults,
}
TUNED: Columns = {
    "kernel": lambda row: row["kernel"],
    "shape class": lambda row: ",".join(f"{name}={value}" for name, value in row["when"].items()),
    "us before": lambda row: f"{row['seconds_before'] * 1e6:,.1f}",
    "us after": lambda row: f"{row['seconds'] * 1e6:,.1f}",
    "search": lambda row: "finished" if row["finished"] else "cut short",
    "settings": lambda row: ",".join(f"{name}={value}" for name, value in row["settings"].items()),
}
