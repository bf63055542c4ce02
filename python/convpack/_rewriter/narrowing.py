"""Computes only those rows of a tensor that are read.

A classifier reads one token of its last block, so the steps that treat each token by itself, back
to the last attention, need not compute the others.
"""

from collections import defaultdict
from typing import NamedTuple

from convpack._graph import FLOAT_TYPES
from convpack._rewriter.format.steps import Step, StepList


class _Rows(NamedTuple):
    axis: int
    start: int
    end: int


def narrowed(steps: list[Step]) -> list[Step]:
    demands: dict[Step, set[_Rows | None]] = defaultdict(set)
    chosen: dict[Step, _Rows] = {}
    for step in reversed(steps):
        rows = next(iter(demands[step])) if len(demands[step]) == 1 else None
        if rows is not None and _is_by_rows(step, rows.axis):
            chosen[step] = rows
        for x in step.reads():
            if step in chosen:
                demands[x].add(rows if rows and _has_rows(x, step, rows.axis) else None)
            elif step.kind != "dim" or x.dims[step["axis"] :][:1] != (None,):
                demands[x].add(_few_rows(step) if x is step.get("x") else None)
    return _rebuilt(steps, chosen) if chosen else steps


def _few_rows(step: Step) -> _Rows | None:
    """Of a slice that takes at most half of a fixed axis before the last."""
    if step.kind != "slice" or step["step"] != 1 or step["axis"] >= len(step["x"].dims) - 1:
        return None
    size, bounds = step["x"].dims[step["axis"]], (step["start"], step["end"])
    if size is None or not all(isinstance(bound, int) for bound in bounds):
        return None
    start, end, _ = slice(*bounds).indices(size)
    return _Rows(step["axis"], start, end) if 0 < end - start <= size // 2 else None


def _has_rows(x: Step, step: Step, axis: int) -> bool:
    return len(x.dims) == len(step.dims) and x.dims[axis] == step.dims[axis]


def _is_by_rows(step: Step, axis: int) -> bool:
    if step.kind == "norm":
        is_apart = axis not in step["axes"] and not step.get("groups")
    else:
        is_apart = step.kind in ("matmul", "map")
    if not is_apart or step.type.dtype not in FLOAT_TYPES:
        return False
    if step.kind != "map" and not _has_rows(step["x"], step, axis):
        return False
    from_last = len(step.dims) - axis
    # Each operand has the rows too, or is known to be the same for all of them.
    return all(
        (x.kind != "constant" and _has_rows(x, step, axis))
        or ((bool(x.dims) or x.kind == "constant") and (1, *x.dims)[-from_last:][0] == 1)
        for x in step.operands()
    )


def _rebuilt(steps: list[Step], chosen: dict[Step, _Rows]) -> list[Step]:
    result, copies = StepList(), dict[Step, Step]()

    def with_fewer_rows(step: Step, rows: _Rows) -> Step:
        step.dims = (*step.dims[: rows.axis], rows.end - rows.start, *step.dims[rows.axis + 1 :])
        return step

    for step in steps:
        rows, sources = chosen.get(step), {x: copies[x] for x in step.reads()}
        if step.kind == "slice" and step["x"] in chosen:
            copies[step] = copies[step["x"]]
            continue
        for x in dict.fromkeys([step.get("x"), *step.operands()]) if rows else ():
            if rows and x and x not in chosen and _has_rows(x, step, rows.axis):
                settings = {"x": copies[x], **rows._asdict(), "step": 1}
                part = Step("slice", x.type, settings, name=step.name, dims=x.dims)
                sources[x] = result.add(with_fewer_rows(part, rows))
        copy = step if step.kind == "constant" else step.reading(sources.__getitem__)
        copies[step] = result.add(with_fewer_rows(copy, rows) if rows else copy)
    return result.finished()
