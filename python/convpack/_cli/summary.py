"""A report as a short table."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from rich.table import Column, Table

from convpack._cli.common import console
from convpack._report import Report

_MOST_ROWS, _MOST_TYPES = 12, 10


def print_summary(report: Report, output: Path) -> None:
    out = console()
    if report.fused:
        out.print(_fused_table(report), "")
    if report.left:
        out.print(_left_table(report), "")
    if not report.regions and not report.added:
        out.print("Nothing to rewrite: the output computes as the input does.")
    else:
        out.print(_totals(report), soft_wrap=True)
        error = report.largest_error
        out.print("Not verified." if error is None else f"Verified: largest error {error:.1e}.")
    if report.precision_drift is not None:
        out.print(f"The lower precision moves the outputs by {report.precision_drift:.1e}.")
    if report.kernel_error is not None:
        out.print(
            f"On the GPU, the outputs are within {report.kernel_error:.1e} of the original's."
        )
    for warning in report.warnings:
        console(stderr=True).print(f"warning: {warning}", soft_wrap=True)
    out.print(f"Wrote {output}", soft_wrap=True)


def _totals(report: Report) -> str:
    count = len(report.regions)
    lines = [f"Nodes: {report.nodes_before} before, {report.nodes_after} after."]
    if report.arithmetic_share is not None:
        subject = "1 region does" if count == 1 else f"{count} regions do"
        share = math.floor(100 * report.arithmetic_share)
        lines.append(f"{subject} {share}% of the arithmetic of convolutions and matrix products.")
    if any(report.added.values()):
        added = " and ".join(f"{number} {op_type}" for op_type, number in report.added.items())
        lines.append(f"Added {added} nodes.")
    return "\n".join(lines)


def _table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(Column("Count", justify="right"), *columns, box=None, pad_edge=False)


def _brief(op_types: Sequence[str]) -> str:
    """A shift can replace hundreds of nodes, of which the last say the most."""
    if len(op_types) <= _MOST_TYPES:
        return " ".join(op_types)
    return f"{len(op_types)} nodes, up to {' '.join(op_types[-4:])}"


def _fused_table(report: Report) -> Table:
    table = _table("Fused", "Into")
    kinds = Counter((_brief(node.replaced), node.operator) for node in report.fused).most_common()
    for (replaced, operator), count in kinds[:_MOST_ROWS]:
        table.add_row(str(count), replaced, operator)
    if rest := kinds[_MOST_ROWS:]:
        table.add_row(str(sum(count for _, count in rest)), f"in {len(rest)} other ways")
    return table


def _left_table(report: Report) -> Table:
    table = _table("Left", "Because", "Such as")
    names = defaultdict(list)
    for node in report.left:
        names[node.operator, node.reason].append(node.name)
    for (operator, reason), group in names.items():
        printable = "".join(letter if letter.isprintable() else "?" for letter in group[0])
        table.add_row(str(len(group)), operator, reason, printable)
    return table
