"""Size against KL, for size targets and for llama.cpp's types. Prints Markdown tables and draws the README's chart.

It needs the `gguf` package, and `llama-quantize` on the PATH. Runs are kept and picked as in accuracy.py.
"""

import json

from accuracy import KL_COLUMNS, LLAMA_CPP, OURS, SMALL, Run, divergences, parse_arguments, read, run_chosen
from accuracy_chart import draw_sizes

LARGE, EXPERTS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
#: The mixes that both tools make of the large model.
COMPARED = ("Q3_K_M", "IQ4_XS", "Q4_K_M")


def ours(name: str, model: str = SMALL, **options: object) -> Run:
    """A run of the plugin's W4A16 preset with these options.

    Stock transformers reads no packed embedding, so the result is scored as rounded floats.
    """
    return Run(OURS, name, "W4A16", model, ("--dense", "--options", json.dumps(options)))


def mix(kind: str, model: str) -> Run:
    """A run of the plugin with one of llama.cpp's mixes as its recipe, scored as rounded floats."""
    return Run(OURS, kind, kind, model, ("--dense",))


def peer(kind: str, model: str = SMALL) -> Run:
    """A run of llama.cpp's `llama-quantize` with one of its types, such as Q4_K_M."""
    return Run(LLAMA_CPP, kind, model=model)


TABLES = {
    SMALL: [
        *(ours(size, size=size) for size in ("79MB", "92MB")),
        mix("Q4_K_M", SMALL),
        ours("W4A16"),
        *map(peer, ("IQ4_XS", "Q4_0", "Q3_K_M", "Q4_K_M", "Q5_K_M")),
    ],
    LARGE: [*(mix(kind, LARGE) for kind in COMPARED), *(peer(kind, LARGE) for kind in COMPARED)],
    EXPERTS: [ours("715MB", EXPERTS, size="715MB"), ours("one-width", EXPERTS, embedding_bits=8, fold=True)],
}


def main() -> None:
    """Make the chosen runs, print a table for each model, and draw the smallest model's chart."""
    arguments = parse_arguments(__doc__, "size")
    run_chosen([run for runs in TABLES.values() for run in runs], arguments)
    points = []
    for model, runs in TABLES.items():
        print(f"\n### {model}\n\n| Tool | Setting | MB | {KL_COLUMNS} | CPU s |\n{'|---' * 9}|")
        for run in runs:
            if found := divergences(run, arguments.work):
                cost = read(run, arguments.work, "cost.json")
                kls = [f"{kl:.3g}" for kl in found]
                seconds = f"{cost['cpu_s']:,.0f}" if run.tool == OURS else ""
                print("|", " | ".join([run.tool, run.name, f"{cost['bytes'] / 1e6:,.1f}", *kls, seconds]), "|")
                if model == SMALL:
                    points.append((run.tool, run.name, cost["bytes"] / 1e6, found[0]))
        for kind in COMPARED:
            own, theirs = (divergences(tool(kind, model), arguments.work) for tool in (mix, peer))
            if own and theirs:
                ratios = [f"{kl / other:.2f}" for kl, other in zip(own, theirs, strict=True)]
                print("|", " | ".join([f"{OURS} over {LLAMA_CPP}", kind, "", *ratios, ""]), "|")
    if points:
        draw_sizes(points, arguments.chart)


if __name__ == "__main__":
    main()
