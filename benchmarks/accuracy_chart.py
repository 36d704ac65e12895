"""The chart of accuracy against time."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

_COLOURS = {"hf-quant-plugin": "#0b6bcb", "llm-compressor": "#777777", "auto-round": "#c8661b"}


def draw(points: list[tuple[str, str, float, float]], path: Path) -> None:
    """Each point is a tool, a label, CPU seconds and a KL divergence."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for tool, colour in _COLOURS.items():
        own = [point[1:] for point in points if point[0] == tool]
        if not own:
            continue
        axes.scatter([seconds for _, seconds, _ in own], [kl for *_, kl in own], color=colour, label=tool, zorder=3)
        for label, seconds, kl in own:
            above = tool != "hf-quant-plugin"
            weight = "bold" if label == "default" else "normal"
            place = {"xytext": (0, 7 if above else -13), "textcoords": "offset points", "ha": "center"}
            axes.annotate(label, (seconds, kl), color=colour, fontsize=9, fontweight=weight, **place)
    axes.set(
        xscale="log",
        ylim=(0, 0.4),
        xlabel="CPU seconds to quantize, one thread",
        ylabel="KL divergence (nats per token)",
    )
    axes.set_title("SmolLM2-135M-Instruct, int4 in groups of 64: lower left is better", fontsize=11)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=130)
