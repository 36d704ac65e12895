"""Let llama.cpp's own `llama-perplexity` score our Q4_K_M file and that of `llama-quantize`. Prints a Markdown table.

It needs the `gguf` package, and llama.cpp's programs on the PATH. Both files are calibrated on the general text, and
scored on Wikipedia. Our run is that of size.py, and is kept in the same --work folder.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

from accuracy import LLAMA_CPP, OURS, SMALL, parse_arguments, quantize
from accuracy_texts import general_file
from size import mix

KIND = "Q4_K_M"
#: llama-perplexity reads this many chunks of 512 tokens, and scores the second half of each.
CHUNKS = 16
#: The title of each column, and the words before its figure in the output of llama-perplexity.
FIGURES = {"KL": r"Mean +KLD", "Perplexity over the original's": r"Mean PPL\(Q\)/PPL\(base\)", "Top-1": "Same top p"}


def call(*command: object) -> str:
    """Run a program, and return all that it printed."""
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        sys.exit(output)
    return output


def plain_text(rows: Path, target: Path) -> Path:
    """Write the texts of a JSON lines file to `target` as one text, and return that path."""
    lines = rows.read_bytes().splitlines()
    target.write_text("\n\n".join(json.loads(line)["text"] for line in lines), encoding="utf-8")
    return target


def main() -> None:
    """Make both files and the original's logits, and print the scores."""
    arguments = parse_arguments(__doc__, "size")
    run = mix(KIND, SMALL)
    quantize(run, arguments)
    work = arguments.work / "llama-perplexity"
    work.mkdir(exist_ok=True)
    dense, importance, theirs, logits = (work / name for name in ("dense.gguf", "imatrix.gguf", "model.gguf", "logits"))
    general = plain_text(general_file(SMALL, arguments.work), work / "general.txt")
    wikipedia = plain_text(arguments.evaluation, work / "wikipedia.txt")
    call(sys.executable, "-m", "hf_quant_plugin.cli", "convert", SMALL, "--output", dense, "--overwrite")
    call("llama-imatrix", "-m", dense, "-f", general, "-o", importance, "--parse-special", "--no-ppl", "-t", 1)
    call("llama-quantize", "--imatrix", importance, dense, theirs, KIND, 1)
    scoring = ["llama-perplexity", "-c", 512, "--chunks", CHUNKS, "-t", 1, "--kl-divergence-base", logits]
    call(*scoring, "-m", dense, "-f", wikipedia)
    print(f"| Tool | MB | {' | '.join(FIGURES)} |\n{'|---' * (2 + len(FIGURES))}|")
    for tool, file in {OURS: run.folder(arguments.work) / "model.gguf", LLAMA_CPP: theirs}.items():
        output = call(*scoring, "-m", file, "--kl-divergence")
        cells = (" ".join(re.findall(rf"{words} *:(.*)", output)[0].split()) for words in FIGURES.values())
        print(f"| {tool} | {file.stat().st_size / 1e6:.1f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
