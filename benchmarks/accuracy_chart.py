"""The charts of accuracy against time and against size."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, ScalarFormatter

_OURS = "hf-quant-plugin"
_COLOURS = {_OURS: "#0b6bcb", "llm-compressor": "#777777", "auto-round": "#c8661b", "llama.cpp": "#777777"}


def draw(points: list[tuple[str, str, float, float]], path: Path) -> None:
    """Save the chart of KL against time to `path`. Each point is a tool, a label, CPU seconds and a KL divergence."""
    figure, axes = _figure(
        "SmolLM2-135M-Instruct, int4 in groups of 64: lower left is better", "CPU seconds to quantize, one thread"
    )
    for tool, colour in _COLOURS.items():
        own = [point[1:] for point in points if point[0] == tool]
        if not own:
            continue
        axes.scatter([seconds for _, seconds, _ in own], [kl for *_, kl in own], color=colour, label=tool, zorder=3)
        for label, seconds, kl in own:
            above = tool != _OURS
            weight = "bold" if label == "default" else "normal"
            place = {"xytext": (0, 7 if above else -13), "textcoords": "offset points", "ha": "center"}
            axes.annotate(label, (seconds, kl), color=colour, fontsize=9, fontweight=weight, **place)
    axes.set(xscale="log", ylim=(0, 0.4))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    _save(figure, axes, path)


def draw_sizes(points: list[tuple[str, str, float, float]], path: Path) -> None:
    """Save the chart of KL against size to `path`.

    Each point is a tool, a label, megabytes and a KL divergence. A line joins the size targets, whose labels end in MB.
    """
    figure, axes = _figure("SmolLM2-135M-Instruct: lower left is better", "Weights (MB)")
    targets = sorted(point[2:] for point in points if point[1].endswith("MB"))
    axes.plot(*zip(*targets, strict=True), "o-", color=_COLOURS[_OURS], label=f"{_OURS} --size")
    for tool, label, marker in ((_OURS, f"{_OURS} --recipe", "D"), ("llama.cpp", "llama.cpp with imatrix", "o")):
        own = [point[1:] for point in points if point[0] == tool and not point[1].endswith("MB")]
        axes.scatter([p[1] for p in own], [p[2] for p in own], color=_COLOURS[tool], marker=marker, label=label)
        for name, size, kl in own:
            place = {"xytext": (-7, 0) if name == "IQ4_XS" else (7, 0), "textcoords": "offset points", "va": "center"}
            axes.annotate(name, (size, kl), color=_COLOURS[tool], ha="right" if name == "IQ4_XS" else "left", **place)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    _save(figure, axes, path)


def _figure(title: str, x_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel="KL divergence, geometric mean of four domains")
    axes.set_title(title, fontsize=11)
    return figure, axes


def _save(figure: Figure, axes: Axes, path: Path) -> None:
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=130)
