"""The benchmark's results, as a table and as a chart."""

import statistics
from dataclasses import dataclass
from xml.sax.saxutils import escape

from benchmark_sets import setting_of
from convpack._bench.contest import Comparison


@dataclass(frozen=True)
class Compiled:
    milliseconds: float
    error: float
    floor: float


@dataclass(frozen=True)
class Result:
    name: str
    batch: int
    onnx: Comparison
    compiled: Compiled | None

    @property
    def title(self) -> str:
        return setting_of(self.name).title

    def replay_times(self) -> dict[str, float]:
        best, ours = self.onnx.stock_best, self.onnx.convpack_graph
        assert best and ours, f"{self.name} cannot run as a CUDA graph"
        peer = {"torch.compile": self.compiled.milliseconds} if self.compiled else {}
        return {"ORT best": best.milliseconds, **peer, "convpack, graph": ours.milliseconds}

    def ratios(self) -> tuple[float, float]:
        """Over the runtime's default, and with graphs over the fastest peer."""
        *peers, ours = self.replay_times().values()
        return self.onnx.stock.milliseconds / self.onnx.convpack.milliseconds, min(peers) / ours


def table(results: list[Result]) -> str:
    compiled = results[0].compiled is not None
    head = [
        "model",
        "batch",
        "ORT default",
        "convpack",
        "ratio",
        *results[0].replay_times(),
        "ratio",
    ]
    head += ["floor", "ORT error", "torch error"] if compiled else ["ORT error"]
    rows = [[*head, "convpack error"], ["---"] + ["--:"] * len(head)]
    for result in results:
        stock, ours, peer = result.onnx.stock, result.onnx.convpack, result.compiled
        plain, graph = (f"{ratio:.2f}" for ratio in result.ratios())
        row = [
            result.title,
            str(result.batch),
            f"{stock.milliseconds:.3f}",
            f"{ours.milliseconds:.3f}",
            plain,
        ]
        row += [*(f"{time:.3f}" for time in result.replay_times().values()), graph]
        row += [f"{peer.floor:.3f}"] if peer else []
        rows.append(row + [f"{run.error:.1e}" for run in (stock, peer, ours) if run])
    plain, graph = (
        f"{statistics.geometric_mean(r.ratios()[i] for r in results):.2f}" for i in (0, 1)
    )
    means = ["geometric mean", "", "", "", plain, *[""] * (2 + compiled), graph]
    rows.append(means + [""] * (len(rows[0]) - len(means)))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


_COLOURS = {"ORT best": "#b0b7c3", "torch.compile": "#6b7686", "convpack, graph": "#1a7f37"}
_LEFT, _BAR, _FULL, _LONGEST = 190, 11, 120, 4


def chart(results: list[Result]) -> str:
    """Each row's bars are to the scale of convpack's. One far longer is cut off."""

    def text(x: float, y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'

    def bar(x: float, y: float, length: float, name: str) -> str:
        size = f'width="{length:.0f}" height="{_BAR - 1}"'
        return f'<rect x="{x}" y="{y}" {size} fill="{_COLOURS[name]}"/>'

    parts, y = [text(_LEFT - 8, 20, "ms per run", "end")], 34
    for column, name in enumerate(results[0].replay_times()):
        parts += [
            bar(_LEFT + 130 * column, 11, _BAR, name),
            text(_LEFT + 130 * column + 16, 20, name),
        ]
    for result in results:
        times = result.replay_times()
        parts.append(
            text(_LEFT - 8, y + 2 * _BAR - 2, f"{result.title}, batch {result.batch}", "end")
        )
        for name, time in times.items():
            ratio = time / times["convpack, graph"]
            length, label = _FULL * min(ratio, _LONGEST), "… " * (ratio > _LONGEST) + f"{time:.2f}"
            parts += [bar(_LEFT, y, length, name), text(_LEFT + length + 4, y + _BAR - 2, label)]
            y += _BAR
        y += 8
    size = f'width="{_LEFT + _FULL * _LONGEST + 60}" height="{y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])
