"""The card's plots: each layer's error and bits against its block, and the KL of several files against their size."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

from hf_quant_plugin.checkpoint.inspection import LayerInfo
from hf_quant_plugin.utils.wording import size_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LINES = 12
_BLOCK = re.compile(r"(.*?)(?:^|\.)(\d+)\.(.+)")
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")
_MARKERS = "osD^v<>PX*hp"


def error_series(errors: Mapping[str, float]) -> dict[str, dict[int, float]]:
    """The errors of each kind of layer, by block. Experts are averaged, and layers outside blocks follow the last."""
    errors = {name: error for name, error in errors.items() if math.isfinite(error) and error > 0}
    inside = {name: match for name in errors if (match := _BLOCK.fullmatch(name))}
    several_stacks = len({match[1] for match in inside.values()}) > 1
    end = max((int(match[2]) + 1 for match in inside.values()), default=0)
    points: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, error in errors.items():
        if match := inside.get(name):
            kind = _INDEX.sub("*", match[3])
            points[f"{match[1]}: {kind}" if several_stacks else kind][int(match[2])].append(error)
        else:
            points[name][end].append(error)
    return {kind: {block: fmean(found) for block, found in sorted(blocks.items())} for kind, blocks in points.items()}


def width_series(layers: Sequence[LayerInfo]) -> dict[str, dict[int, float]]:
    """The bits of each kind of packed layer, by block. The result is empty if all layers have the same bits."""
    widths = {layer.name: layer.scheme.weights.num_bits for layer in layers if layer.scheme}
    return error_series(dict(sorted(widths.items()))) if len(set(widths.values())) > 1 else {}


def width_rows(widths: Mapping[str, Mapping[int, float]]) -> list[str]:
    """Lines of text that show a `width_series`: a line for each kind of layer, with a digit for each block."""
    blocks = range(max(max(own) for own in widths.values()) + 1)
    rows = {kind: "".join(f"{own[b]:.0f}" if b in own else " " for b in blocks) for kind, own in widths.items()}
    rows = {"Bits by block": "".join(f"{block:<10}" for block in blocks[::10]), **rows}
    return [f"{kind:<{max(map(len, rows))}}  {digits}".rstrip() for kind, digits in rows.items()]


def _draw_widths(axes: "Axes", widths: Mapping[str, Mapping[int, float]]) -> None:
    blocks = range(max(max(own) for own in widths.values()) + 1)
    axes.imshow(
        [[own.get(b, math.nan) for b in blocks] for own in widths.values()], "YlGnBu", aspect="auto", vmin=2, vmax=8
    )
    for row, own in enumerate(widths.values()):
        for block, bits in own.items():
            colour = "white" if bits > 5.5 else "black"
            axes.text(
                block, row, f"{bits:.0f}", ha="center", va="center", color=colour, fontsize=min(9, 450 / len(blocks))
            )
    axes.set_yticks(range(len(widths)), list(map(_label, widths)), fontsize=9)
    axes.set(xlabel="Block", title="Bits per weight, without scales")


def _label(kind: str) -> str:
    return kind[-48:].replace("$", r"\$")


def draw_curve(points: Sequence[tuple[int, float, str]]) -> bytes:
    """The PNG of the KL of several files against their size. A point is a file's bytes, its KL and its name."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    sizes, kls, names = zip(*sorted(points), strict=True)
    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.plot(sizes, kls, marker="o")
    # What all names start with is left out.
    stem = names[0].rpartition("-")[0] + "-"
    start = len(stem) if all(name.startswith(stem) for name in names) else 0
    for size, kl, name in zip(sizes, kls, names, strict=True):
        axes.annotate(_label(name[start:].rpartition(".")[0]), (size, kl), (6, 6), textcoords="offset points")
    axes.set(xlabel="Size", ylabel="KL from the base, nats per token", yscale="log")
    axes.margins(0.12)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: size_text(round(value))))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def draw(series: Mapping[str, Mapping[int, float]], widths: Mapping[str, Mapping[int, float]] | None = None) -> bytes:
    """The PNG of an `error_series`, with a `width_series` below it. Only the MAX_LINES worst kinds get a colour."""
    # pyplot would choose a backend for the whole process.
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

    below = 1 + min(len(widths) / 4, 10) if widths else 0
    figure = Figure(figsize=(9, 4 + below), dpi=110, layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=[4, below]) if widths else (figure, None)  # type: ignore[misc]
    axes = upper.subplots()
    if widths and lower:
        _draw_widths(lower.subplots(), widths)
    worst = sorted(series, key=lambda kind: -max(series[kind].values()))[:MAX_LINES]
    lines: list[Any] = []
    labels = []
    for kind, points in series.items():
        if kind in worst:
            marker = _MARKERS[len(lines)]
            lines += axes.plot(list(points), list(points.values()), marker=marker, markersize=4, linewidth=1.2)
            labels.append(_label(kind))
        else:
            axes.plot(list(points), list(points.values()), color="0.75", marker=".", linewidth=0.8, zorder=1)
    axes.set(xlabel="Block", ylabel="Relative error")
    errors = [error for points in series.values() for error in points.values()]
    if max(errors) > 8 * median(errors):  # On a linear scale, outliers would flatten the rest.
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.08 * max(errors))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value * 100:g}%"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    upper.legend(lines, labels, loc="outside right center", frameon=False, fontsize=9)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
