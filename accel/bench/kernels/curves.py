"""Rates against the size that a sweep varies, with a line for each implementation."""

from collections import defaultdict
from typing import Any, NamedTuple

from accel.bench.kernels.report import Row

SWEPT = "batch", "context", "prompt", "rows"
RATES = {"GB/s": ("bytes", 1e9), "TFLOP/s": ("flops", 1e12)}
STYLES = "-o", "--s", ":^", "-.D", "-v", "--P"


class Curves(NamedTuple):
    """One panel. A family is the timed rows of shapes that differ only in `field`."""

    kernel: str
    field: str
    rate: str
    families: list[list[Row]]


def find_curves(rows: list[Row]) -> list[Curves]:
    """A panel for each rate, and each field of a kernel along which two or more shapes lie."""
    families: dict[tuple[str, str], dict[Any, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for field in (field for field in SWEPT if field in row["fields"]):
            others = tuple(item for item in row["fields"].items() if item[0] != field)
            families[row["kernel"], field][others].append(row)
    panels = []
    for (kernel, field), found in families.items():
        swept = [family for family in found.values() if len({row["fields"][field] for row in family}) > 1]
        rates = [rate for rate, (amount, _) in RATES.items() if any(family[0][amount] for family in swept)]
        panels += [Curves(kernel, field, rate, swept) for rate in rates]
    return panels


def draw_curves(axes: Any, curves: Curves, names: list[str]) -> None:
    """A colour for each of the implementations' `names`, and a style for each family."""
    amount, unit = RATES[curves.rate]
    firsts = [family[0]["fields"] for family in curves.families]
    telling = [name for name in firsts[0] if name != curves.field and len({first[name] for first in firsts}) > 1]
    for number, (family, fields) in enumerate(zip(curves.families, firsts, strict=True)):
        for index, name in enumerate(names):
            own = [row for row in family if row["impl"] == name]
            points = sorted((row["fields"][curves.field], row[amount] / row["seconds"] / unit) for row in own)
            label = ", ".join([name, *(f"{field}={fields[field]}" for field in telling)])
            if points:
                axes.plot(*zip(*points, strict=True), STYLES[number % len(STYLES)], color=f"C{index}", label=label)
    sizes = sorted({row["fields"][curves.field] for family in curves.families for row in family})
    axes.set(title=curves.kernel, xscale="log", xlabel=curves.field, ylabel=curves.rate, ylim=(0, None))
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(fontsize="x-small")
