"""Groups layers into the largest regions that are worth having, and puts those into the model.

A layer's level counts the nodes outside any region that lie between it and the layers before it.
No path leaves the layers of one level and comes back to them, so together they can be one node.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.format import nodes
from convpack._rewriter.format.steps import FACTORS, MOST_STEPS, PRODUCTS, SIZES, Step, in_order
from convpack._rewriter.format.text import write_steps
from convpack._rewriter.join import Region, join
from convpack._rewriter.layers.layer import Layer
from convpack._rewriter.layers.translate import Translation

Unit = Layer | ir.Node

_NOT_IN_TENSORRT = (ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)

# Joining adds up to one conversion for each step, and a list of indices counts as several.
_STEP_BUDGET, _INDICES_PER_STEP = MOST_STEPS // 4, 32


@dataclass(frozen=True)
class Policy:
    rewrite_all: bool
    for_tensorrt: bool

    @property
    def only_shifts(self) -> bool:
        """TensorRT fuses standard layers well, and a plugin can cost more than it saves."""
        return self.for_tensorrt and not self.rewrite_all


def plan_regions(model: ir.Model, translation: Translation, policy: Policy) -> list[Region]:
    """Layers that are left get their reasons in `translation`."""
    planner = _Planner(translation, policy)
    while True:
        count = len(planner.steps)
        regions = [region for graph in model.graphs() for region in planner.regions_in(graph)]
        if len(planner.steps) == count and not policy.for_tensorrt:
            planner.keep_to_the_names(regions, nodes.regions(model))
        if len(planner.steps) == count:
            return regions


class _Planner:
    def __init__(self, translation: Translation, policy: Policy) -> None:
        self._reasons, self._policy = translation.reasons, policy
        self.steps = {layer: in_order(layer.outputs.values()) for layer in translation.layers}
        self._by_last_node = {x.place or x.nodes[-1]: x for x in translation.layers}
        for layer, steps in list(self.steps.items()):
            if policy.only_shifts and not any(step.kind == "shift" for step in steps):
                self._leave([layer], "TensorRT has its own kernels for it (--all rewrites it)")

    def _leave(self, layers: Iterable[Layer], reason: str) -> None:
        for layer in layers:
            if self.steps.pop(layer, None) is not None:
                self._reasons |= dict.fromkeys(layer.nodes, reason)

    def regions_in(self, graph: ir.Graph) -> list[Region]:
        units, producers = self._needed_units(graph)
        count, groups = len(self.steps), self._groups(units, producers)
        if len(self.steps) < count:
            return []  # What was left changes the levels.
        group_of: dict[Unit, int] = {x: n for n, group in enumerate(groups) for x in group}
        wanted = set(graph.outputs) | {
            value
            for unit in units
            for value in _reads(unit)
            if value in producers and group_of.get(producers[value]) != group_of.get(unit)
        }
        regions = [join(group, wanted) for group in groups]
        for region in regions:
            self._check_edges(region)
        return regions

    def _needed_units(self, graph: ir.Graph) -> tuple[list[Unit], dict[ir.Value, Unit]]:
        """In order of execution, and the one that computes each value."""
        needed, units = set(graph.outputs), list[Unit]()
        early = {y.producer(): x.place for x in self.steps if x.place for y in x.outputs}
        for node in (node for node in reversed(graph) if early.get(node, node) is node):
            layer = self._by_last_node.get(node)
            unit: Unit = layer if layer is not None and layer in self.steps else node
            if any(value in needed for value in unit.outputs):
                needed.update(_reads(unit))
                units.append(unit)
        return units[::-1], {value: unit for unit in units for value in unit.outputs}

    def _groups(self, units: list[Unit], producers: dict[ir.Value, Unit]) -> list[list[Layer]]:
        layers = [unit for unit in units if isinstance(unit, Layer)]
        if self._policy.only_shifts:
            return [[layer] for layer in layers]
        levels = self._levels(units, producers)
        neighbours: dict[Layer, list[Layer]] = defaultdict(list)
        for layer in layers:
            for source in map(producers.get, _reads(layer)):
                if isinstance(source, Layer) and levels[source] == levels[layer]:
                    neighbours[layer].append(source)
                    neighbours[source].append(layer)
        near = [layer for layer in layers if self._gains(layer)]
        reached = set(near)
        for layer in near:
            near += [x for x in dict.fromkeys(neighbours[layer]) if x not in reached]
            reached.update(neighbours[layer])
        advice = "" if self._policy.rewrite_all else " (--all rewrites it)"
        self._leave(set(layers) - reached, f"nothing that gains is next to it{advice}")
        by_level: dict[int, list[Layer]] = defaultdict(list)
        for layer in filter(reached.__contains__, layers):
            by_level[levels[layer]].append(layer)
        return [part for group in by_level.values() for part in self._within_limits(group)]

    def _levels(self, units: list[Unit], producers: dict[ir.Value, Unit]) -> dict[Unit, int]:
        levels: dict[Unit, int] = {}
        readers: dict[Unit, list[Unit]] = defaultdict(list)
        for unit in units:
            sources = [producers[value] for value in _reads(unit) if value in producers]
            leaves = not isinstance(unit, Layer)
            levels[unit] = max(
                (levels[x] + (leaves and isinstance(x, Layer)) for x in sources), default=0
            )
            for source in sources:
                readers[source].append(unit)
        # A repeated constant costs nothing in its readers' region, and a copy anywhere else.
        for layer in (unit for unit in units if isinstance(unit, Layer) and readers[unit]):
            if all(isinstance(x, Layer) for x in readers[layer]) and _repeats_a_constant(layer):
                levels[layer] = min(levels[reader] for reader in readers[layer])
        return levels

    def _gains(self, layer: Layer) -> bool:
        steps = self.steps[layer]
        if self._policy.rewrite_all:
            idle = ("input", "constant", "reshape", *SIZES)
            return any(step.kind not in idle and not step.copied() for step in steps)
        fuses_a_norm = len(layer.nodes) > 1 and layer.anchor.op_type == "BatchNormalization"
        heavy = (*PRODUCTS, *FACTORS, "shift", "batch_norm")
        return fuses_a_norm or any(step.kind in heavy for step in steps)

    def _within_limits(self, layers: list[Layer]) -> Iterator[list[Layer]]:
        part, size = list[Layer](), 0
        for layer in layers:
            cost = sum(
                1 + len(s.get("indices", ())) // _INDICES_PER_STEP for s in self.steps[layer]
            )
            if part and size + cost > _STEP_BUDGET:
                yield part
                part, size = [], 0
            part.append(layer)
            size += cost
        yield part

    def _check_edges(self, region: Region) -> None:
        if not region.inputs:
            self._leave(region.layers, "it computes a constant")
        edges = {*region.inputs, *region.outputs}
        refusals: list[tuple[Collection[ir.DataType], str]] = [
            (_graph.PACKED_TYPES, "four bits cannot enter or leave a region")
        ]
        if self._policy.for_tensorrt:
            refusals.append((_NOT_IN_TENSORRT, "TensorRT passes no such integers to a plugin"))
        for types, reason in refusals:
            refused = {value for value in edges if value.dtype in types}
            self._leave((x for x in region.layers if refused & {*_reads(x), *x.outputs}), reason)

    def keep_to_the_names(self, regions: list[Region], earlier: list[ir.Node]) -> None:
        """The library has a fixed number of operator names."""
        taken = {_key(nodes.steps_of(node)) for node in earlier}
        if len(regions) + len(taken) <= nodes.MOST_OPERATORS:
            return
        keys, worth = [_key(region.steps) for region in regions], Counter[object]()
        for key, region in zip(keys, regions, strict=True):
            worth[key] += sum(map(_worth, region.steps))
        ranked = [key for key, _ in worth.most_common() if key not in taken]
        surplus = set(ranked[max(0, nodes.MOST_OPERATORS - len(taken)) :])
        reason = f"a model may have {nodes.MOST_OPERATORS} different regions, and others gain more"
        for key, region in zip(keys, regions, strict=True):
            if key in surplus:
                self._leave(region.layers, reason)


def _reads(unit: Unit) -> Collection[ir.Value]:
    return unit.inputs.values() if isinstance(unit, Layer) else _graph.all_reads(unit)


def _repeats_a_constant(layer: Layer) -> bool:
    repeats = _graph.is_standard(layer.anchor, "Expand", "Tile")
    return repeats and _graph.is_constant(_graph.first_input(layer.anchor))


def _key(steps: list[Step]) -> object:
    return nodes.operator_key(steps, write_steps(steps))


def _worth(step: Step) -> int:
    return 1 + (step["w"].data.size if step.kind in PRODUCTS else 0)


def insert_regions(model: ir.Model, regions: list[Region]) -> list[str]:
    """Gives their nodes' names."""
    editor = _graph.Editor(model)
    drafts = [
        nodes.draft(r.steps, r.inputs, list(map(_graph.twin, r.outputs)), editor.name("region"))
        for r in regions
    ]
    for region, node in zip(regions, drafts, strict=True):
        last = region.layers[-1].nodes[-1]
        assert last.graph is not None
        last.graph.insert_after(last, node)
    for region, node in zip(regions, drafts, strict=True):
        for old, new in zip(region.outputs, node.outputs, strict=True):
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    model.graph.sort()
    _graph.remove_unused(model.graph.all_nodes())
    _graph.remove_unused_initializers(model)
    names: set[str] = set()
    for node in model.graph.all_nodes():  # Parts of one expanded node may be left.
        node.name = editor.name(node.name) if node.name and node.name in names else node.name
        names.add(node.name or "")
    return [node.name or "" for node in drafts]
