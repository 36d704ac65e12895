"""The card's plot: each layer's error against its depth, one line per kind of layer."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean, median
from typing import Any

MAX_LINES = 12
_BLOCK = re.compile(r"(.*?)(?:^|\.)(\d+)\.(.+)")
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")
_MARKERS = "osD^v<>PX*hp"


def error_series(errors: Mapping[str, float]) -> dict[str, dict[int, float]]:
    """For each kind of layer, its error by block. Experts are averaged; layers outside blocks come after the last."""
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


def draw(series: Mapping[str, Mapping[int, float]]) -> bytes:
    """A PNG. Past MAX_LINES kinds, those with the least error are drawn in grey."""
    # pyplot would choose a backend for the whole process.
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

    figure = Figure(figsize=(9, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    worst = sorted(series, key=lambda kind: -max(series[kind].values()))[:MAX_LINES]
    lines: list[Any] = []
    labels = []
    for kind, points in series.items():
        if kind in worst:
            marker = _MARKERS[len(lines)]
            lines += axes.plot(list(points), list(points.values()), marker=marker, markersize=4, linewidth=1.2)
            labels.append(kind[-48:].replace("$", r"\$"))
        else:
            axes.plot(list(points), list(points.values()), color="0.75", marker=".", linewidth=0.8, zorder=1)
    axes.set(xlabel="Block", ylabel="Relative error")
    errors = [error for points in series.values() for error in points.values()]
    if max(errors) > 8 * median(errors):  # outliers would flatten the rest
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.08 * max(errors))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value * 100:g}%"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(lines, labels, loc="outside right center", frameon=False, fontsize=9)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
