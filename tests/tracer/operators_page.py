"""Writes docs/operators.md from the registry: `python -m tests.tracer.operators_page`."""

import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from accel.tracer.registry import MICROSOFT, OPERATORS
from tests.tracer.node_cases import cases_by_operator, reason_to_leave_out

PAGE = Path(__file__).resolve().parents[2] / "docs" / "operators.md"
HEADER = Path(__file__).with_name("operators_header.md")


def limits(versions):
    newest, oldest = versions[0], versions[-1]
    found = [f"from opset {oldest.since}"] if oldest.since > 1 else []
    found += [f"no `{p.name}`" for p in newest.inputs if p.annotation is None]
    found += [f"`{name}` = {values[0]}" for name, values in newest.attributes.items() if values and len(values) == 1]
    return ", ".join(found)


def table(domain, passed):
    lines = [
        "| Operator | Static inputs | Limits |" + " Node tests |" * (not domain),
        "|---" * (3 + (not domain)) + "|",
    ]
    for name in sorted(name for own, name in OPERATORS if own == domain):
        versions = OPERATORS[domain, name]
        static = ", ".join(f"`{versions[0].inputs[i].name}`" for i in versions[0].static)
        lines.append(f"| {name} | {static} | {limits(versions)} |" + f" {passed.get(name, '')} |" * (not domain))
    return "\n".join(lines)


def render():
    passed, left_out = defaultdict(int), defaultdict(list)
    for name, cases in cases_by_operator().items():
        for case in cases:
            if reason := reason_to_leave_out(case):
                left_out[reason].append(f"`{case.name}`")
            else:
                passed[name] += 1
    skipped, microsoft = sum(map(len, left_out.values())), sum(domain == MICROSOFT for domain, _ in OPERATORS)
    header = HEADER.read_text().format(
        total=len(OPERATORS),
        standard=len(OPERATORS) - microsoft,
        microsoft=microsoft,
        passed=sum(passed.values()),
        cases=sum(passed.values()) + skipped,
        left_out=skipped,
        version=onnx.__version__,
    )
    reasons = (f"- {reason}: {', '.join(sorted(names))}" for reason, names in sorted(left_out.items()))
    return "\n".join([
        header,
        f"## Standard domain\n\n{table('', passed)}\n",
        f"## com.microsoft\n\n{table(MICROSOFT, {})}\n",
        "## Node tests left out\n",
        *(textwrap.fill(line, 120, subsequent_indent="  ") for line in reasons),
        "\nThe `_expanded` cases are not counted: they test ONNX's function bodies, not the operator.\n",
    ])  # fmt: skip


if __name__ == "__main__":
    PAGE.write_text(render())
