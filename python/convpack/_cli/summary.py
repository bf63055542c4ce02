"""A report as a short table."""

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
    if (
        report.nodes_before == report.nodes_after
        and not report.fused
        and report.largest_error is None
    ):
        out.print("Nothing to rewrite: the output computes as the input does.")
    else:
        out.print(f"Nodes: {report.nodes_before} before, {report.nodes_after} after.")
        error = report.largest_error
        out.print("Not verified." if error is None else f"Verified: largest error {error:.1e}.")
    if report.precision_drift is not None:
        out.print(f"The lower precision moves the outputs by {report.precision_drift:.1e}.")
    for warning in report.warnings:
        console(stderr=True).print(f"warning: {warning}", soft_wrap=True)
    out.print(f"Wrote {output}", soft_wrap=True)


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
