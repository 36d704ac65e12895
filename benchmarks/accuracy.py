"""Measure accuracy and cost beside llm-compressor and AutoRound, and ablate the default method. Prints Markdown tables.

Each run is a process with one thread. Finished runs are kept in --work and are not repeated. The two texts are
Wikipedia rows, as JSON lines with a "text" field. The plugin gets no data set unless a run says so, and the peers get
the general text that it then uses. Without --peer-python, the peers are skipped.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from accuracy_chart import draw
from accuracy_texts import DOMAINS, ROWS, domain_file, general_file, require_same_texts, short_name

HERE = Path(__file__).resolve().parent
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
OURS, PEER, AUTOROUND, LLAMA_CPP = "hf-quant-plugin", "llm-compressor", "auto-round", "llama.cpp"
SCRIPTS = {
    OURS: "run_plugin.py",
    PEER: "run_llmcompressor.py",
    AUTOROUND: "run_autoround.py",
    LLAMA_CPP: "run_llamacpp.py",
}
AUTOROUND_BUDGET = {"bits": 4, "group_size": 64, "sym": True, "iters": 50, "batch_size": 1}
FOLD = ("--options", '{"fold": true}')
#: The first column is the geometric mean of the other four.
KL_COLUMNS = "KL | Wikipedia | Chat | Code | Prose"
#: The steps whose worth depends on whether inputs are rounded.
INPUT_STEPS = ("equalize", "weigh_tokens")
#: The chart's runs and their labels.
CHARTED = {
    "rtn_w4a16": "nearest",
    "gptq_w4a16": "GPTQ",
    "awq_w4a16": "AWQ",
    "teq_w4a16": "TEQ",
    "gptq_imatrix_w4a16": "GPTQ + imatrix",
    "w4a16": "AutoRound",
    "W4A16": "default",
}


@dataclass(frozen=True)
class Run:
    """One quantization of a model by one tool, which is a row in a table."""

    tool: str
    name: str
    #: The recipe as the tool takes it. If this is empty, `name` is a preset or a file in recipes/.
    recipe: str = ""
    model: str = SMALL
    #: More arguments for the tool's script.
    flags: tuple[str, ...] = ()
    #: Whether the run is given the Wikipedia rows of --calibration as its data set.
    wikipedia: bool = False

    def folder(self, work: Path) -> Path:
        """The folder under `work` that holds this run's checkpoint, cost and scores."""
        return work / short_name(self.model) / self.tool / self.name


def _ablation(scheme: str, steps: tuple[str, ...]) -> list[Run]:
    """Runs of Realign on a scheme: one with all its steps, and one without each of `steps`."""

    def run(name: str, **settings: int) -> Run:
        recipe = {"RealignModifier": {"scheme": scheme, "ignore": "lm_head", **settings}}
        return Run(OURS, f"{scheme}-{name}", json.dumps(recipe))

    return [run("all-steps"), *(run(f"without-{step}", **{step: 0}) for step in steps)]


def _pair(name: str) -> list[Run]:
    """Two runs of the same recipe file: llm-compressor's and the plugin's."""
    return [Run(PEER, name), Run(OURS, name)]


def _with_and_without_data(name: str, preset: str, **options: object) -> list[Run]:
    """Two runs of a preset, one calibrated and one rounded to nearest."""
    # Stock transformers reads no packed embedding, so such a result is scored as rounded floats.
    dense = ("--dense",) if options else ()
    return [
        Run(OURS, f"{name}-{method}", preset, flags=(*dense, "--options", json.dumps({**options, "method": method})))
        for method in ("realign", "rtn")
    ]


TABLES = {
    "Named recipes": [
        *_pair("rtn_w4a16"),
        *_pair("gptq_w4a16"),
        *_pair("awq_w4a16"),
        *_pair("smoothquant_gptq_w8a8"),
        *_pair("smoothquant_gptq_nvfp4"),
        *_pair("autoround_w4a16"),
        Run(OURS, "teq_w4a16"),
    ],
    "Presets": [
        Run(PEER, "gptq_imatrix_w4a16"),
        Run(AUTOROUND, "w4a16", json.dumps(AUTOROUND_BUDGET)),
        *(Run(OURS, preset) for preset in ("W4A16", "W8A8", "NVFP4")),
        Run(OURS, "folded", "W4A16", flags=FOLD),
    ],
    "Calibration text": [
        Run(OURS, "wikipedia-and-general", "W4A16", wikipedia=True),
        Run(OURS, "wikipedia-alone", "W4A16", flags=("--options", '{"general_text": false}'), wikipedia=True),
    ],
    "What calibration gains at 8 bits": [
        *(run for name in ("W8A16", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8") for run in _with_and_without_data(name, name)),
        *_with_and_without_data("Q8_0", "W8A16", runtime="llama.cpp"),
        Run(OURS, "W8A8-rtn", "W8A8", flags=("--options", '{"method": "rtn"}')),
    ],
    "Other models and widths": [
        Run(PEER, "gptq_imatrix_w3a16"),
        Run(OURS, "W3A16"),
        Run(PEER, "gptq_imatrix_w4a16", model=MEDIUM),
        Run(OURS, "W4A16", model=MEDIUM),
        Run(PEER, "gptq_imatrix_w4a16", model=GPT2, flags=("--dense",)),
        Run(OURS, "W4A16", model=GPT2, flags=("--dense", "--group-size", "64")),
    ],
    "Ablation": [
        *_ablation("W4A16", ("correct_drift", "shrink_hessian", "search_scales", "sweeps", *INPUT_STEPS)),
        *_ablation("W8A8", INPUT_STEPS),
        *_ablation("NVFP4", INPUT_STEPS),
    ],
}


def quantize(run: Run, arguments: argparse.Namespace) -> None:
    """Make a run's checkpoint in a process of its own, unless it exists or the peer's Python was not given."""
    folder = run.folder(arguments.work)
    python = sys.executable if run.tool in (OURS, LLAMA_CPP) else arguments.peer_python
    if (folder / "cost.json").exists() or python is None:
        return
    file = HERE / "recipes" / f"{run.name}.yaml"
    recipe = run.recipe
    if not recipe:
        recipe = file if file.exists() else run.name
    device = ("--device", arguments.device) if run.tool == OURS else ()
    folder.mkdir(parents=True, exist_ok=True)
    if run.wikipedia:
        text = ("--text", arguments.calibration)
    else:
        text = () if run.tool == OURS else ("--text", general_file(run.model, arguments.work))
    print(f"Running {folder}", file=sys.stderr)
    with folder.with_name(f"{run.name}.log").open("w") as log:
        command = [python, HERE / "tools" / SCRIPTS[run.tool], run.model, recipe, folder, *text, *device, *run.flags]
        subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, stdout=log, stderr=log, check=True)


def read(run: Run, work: Path, name: str) -> dict:
    """The contents of a JSON file in a run's folder, or an empty dictionary if the run has not written it."""
    path = run.folder(work) / name
    return json.loads(path.read_text()) if path.exists() else {}


def score(runs: list[Run], arguments: argparse.Namespace) -> None:
    """Score each finished run on the texts that it has no score for yet, with one process for each base model."""
    jobs: dict[str, dict[str, dict]] = {}
    for run in runs:
        done = read(run, arguments.work, "scores.json")
        for name in ("evaluation", *DOMAINS):
            if name not in done and read(run, arguments.work, "cost.json"):
                text = (arguments.evaluation, 16) if name == "evaluation" else (domain_file(name, arguments.work), ROWS)
                jobs.setdefault(run.model, {}).setdefault(str(run.folder(arguments.work)), {})[name] = text
    for model, job in jobs.items():
        folder = arguments.work / short_name(model)
        command = [HERE / "tools" / "score.py", model, folder, json.dumps(job, default=str), arguments.device]
        subprocess.run([sys.executable, *command], check=True)


def divergences(run: Run, work: Path) -> list[float]:
    """A run's KL as the columns of KL_COLUMNS show it, or an empty list if the run has not been scored."""
    scores = read(run, work, "scores.json")
    found = [scores[name]["kl"] for name in ("evaluation", *DOMAINS) if name in scores]
    return [geometric_mean(found), *found] if len(found) > len(DOMAINS) else []


def print_table(title: str, runs: list[Run], work: Path) -> None:
    """Print the scores and CPU time of the finished runs as a Markdown table."""
    print(f"\n### {title}\n\n| Model | Tool | Recipe | {KL_COLUMNS} | CPU s |\n{'|---' * 9}|")
    for run in runs:
        if kls := [f"{kl:.3g}" for kl in divergences(run, work)]:
            seconds = f"{read(run, work, 'cost.json')['cpu_s']:,.0f}"
            print("|", " | ".join([short_name(run.model), run.tool, run.name, *kls, seconds]), "|")


def parse_arguments(description: str, name: str) -> argparse.Namespace:
    """The command line of the benchmark `name`, after which the work folder and the chart are named by default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--evaluation", type=Path, required=True)
    parser.add_argument("--peer-python", help="the Python of an environment with llmcompressor and auto-round")
    parser.add_argument("--work", type=Path, default=Path("out", name))
    parser.add_argument("--only", default="", help="a pattern for the runs to make, matched against model/tool/name")
    parser.add_argument("--device", default="cpu", help="where the plugin calibrates, and where all are scored")
    parser.add_argument("--chart", type=Path, default=HERE.parent / "docs" / "images" / f"{name}.png")
    arguments = parser.parse_args()
    require_same_texts({"--calibration": arguments.calibration, "--evaluation": arguments.evaluation}, arguments.work)
    return arguments


def run_chosen(runs: list[Run], arguments: argparse.Namespace) -> None:
    """Quantize and score the runs that match --only."""
    chosen = [run for run in runs if re.search(arguments.only, run.folder(Path()).as_posix())]
    for run in chosen:
        quantize(run, arguments)
    score(chosen, arguments)


def main() -> None:
    """Make the chosen runs, print the tables of all finished ones, and draw the chart."""
    arguments = parse_arguments(__doc__, "accuracy")
    runs = list(dict.fromkeys(run for table in TABLES.values() for run in table))
    run_chosen(runs, arguments)
    for title, table in TABLES.items():
        print_table(title, table, arguments.work)
    points = [
        (run.tool, CHARTED[run.name], read(run, arguments.work, "cost.json")["cpu_s"], kls[0])
        for run in runs
        if run.model == SMALL and run.name in CHARTED and (kls := divergences(run, arguments.work))
    ]
    if points:
        draw(points, arguments.chart)


if __name__ == "__main__":
    main()
