"""Draw the README's chart of speeds. To draw it again from saved results:

python benchmarks/speed_chart.py out/speed/SmolLM2-1.7B-Instruct/results.json docs/images/speed.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

COLOURS = {"transformers, dense": "#9aa0a6", "llama.cpp": "#e8a33d", "transformers with this plugin": "#2a6fdb"}
PANELS = [
    ("decode", 1, "Decode, tokens/s"),
    ("prompt", 1, "{prompt}-token prompt, tokens/s"),
    ("bytes", 1e9, "Weights, GB"),
]


def draw(report: dict, path: Path) -> None:
    """Draw a report of speed.py as bar charts in a PNG file."""
    results = list(report["results"].values())
    dense, peer, ours = COLOURS.values()

    def colour_of(result: dict) -> str:
        if "kernel" not in result:
            return peer
        return ours if result["kernel"] else dense

    colours = [colour_of(result) for result in results]
    figure = Figure((10.5, 1.4 + 0.34 * len(results)), dpi=130, layout="constrained")
    for axes, (key, unit, title) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        bars = axes.barh([r["label"] for r in results], [r[key] / unit for r in results], color=colours, height=0.7)
        axes.bar_label(bars, fmt="%.2f" if key == "bytes" else "%.1f", padding=3)
        axes.set_title(title.format(**report["settings"]), loc="left", fontsize=11, fontweight="bold")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0, labelbottom=False)
        axes.margins(x=0.16)
    axes.invert_yaxis()
    figure.suptitle(f"{report['model']}, batch 1, {report['hardware']}", fontsize=11)
    handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items() if colour in colours]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Software": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
