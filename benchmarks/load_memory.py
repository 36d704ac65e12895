"""Peak resident memory of loading a checkpoint and generating, above the imports, against the size of its files.

python benchmarks/load_memory.py CHECKPOINT [--dtype float32]

Linux only. Mapped pages count as resident once they have been read.
"""

import argparse
import re
import time
from pathlib import Path

import torch

from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.loading import reading  # noqa: F401 (it is imported on first use otherwise)
from hf_quant_plugin.loading.auto import load, model_class


def resident(field: str) -> int:
    """The bytes of a memory field in /proc/self/status, such as VmRSS or its peak VmHWM."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def main() -> None:
    """Load the checkpoint and generate, and print the peak memory and CPU time after each step."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder or a GGUF file")
    parser.add_argument("--dtype", default="auto")
    arguments = parser.parse_args()
    source = CheckpointSource.of(arguments.checkpoint)
    size = sum(file.stat().st_size for file in source.weight_files)
    model_class(source.config)
    imports = resident("VmRSS")
    start = time.process_time()

    def report(step: str) -> None:
        peak = resident("VmHWM") - imports
        seconds = time.process_time() - start
        print(f"{step}: peak {peak / 1e6:,.0f} MB, {peak / size:.2f}x the files, {seconds:.1f} CPU-s")

    print(f"files: {size / 1e6:,.0f} MB")
    model = load(arguments.checkpoint, dtype=arguments.dtype)
    report("loaded")
    model.generate(torch.arange(3, 11)[None], min_new_tokens=8, max_new_tokens=8, do_sample=False)
    report("generated")


if __name__ == "__main__":
    main()
