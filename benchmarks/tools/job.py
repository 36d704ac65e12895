"""What the scripts that run one quantization tool have in common: arguments, text and the clock."""

import argparse
import contextlib
import json
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Job:
    """The arguments of one quantization by one tool."""

    model: str
    recipe: str
    output: Path
    text: Path | None
    rows: int
    length: int
    dense: bool
    group_size: int | None
    device: str
    options: dict

    @classmethod
    def from_arguments(cls) -> "Job":
        """The job that the command line describes."""
        parser = argparse.ArgumentParser()
        parser.add_argument("model")
        parser.add_argument("recipe")
        parser.add_argument("output", type=Path)
        parser.add_argument("--text", type=Path, help="JSON lines with a 'text' field")
        parser.add_argument("--rows", type=int, default=32)
        parser.add_argument("--length", type=int, default=512)
        parser.add_argument(
            "--dense", action="store_true", help="save rounded floats, for what stock transformers cannot load"
        )
        parser.add_argument("--group-size", type=int, help="for a preset")
        parser.add_argument("--device", default="cpu", help="for the plugin")
        parser.add_argument("--options", type=json.loads, default={}, help="more of the plugin's, as JSON")
        return cls(**vars(parser.parse_args()))

    def texts(self) -> list[str] | None:
        """The first `rows` calibration texts, or None if no file was given."""
        if self.text is None:
            return None
        return [json.loads(line)["text"] for line in self.text.read_text(encoding="utf-8").splitlines()[: self.rows]]

    @contextlib.contextmanager
    def measured(self) -> Iterator[dict]:
        """A context that times its body, which loads, quantizes and saves, and then writes cost.json to the output.

        It yields a dictionary to which the body may add figures.
        """
        wall, cpu = time.perf_counter(), time.process_time()
        cost = {}
        yield cost
        cost |= {
            "wall_s": round(time.perf_counter() - wall, 1),
            "cpu_s": round(time.process_time() - cpu, 1),
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6,
        }
        (self.output / "cost.json").write_text(json.dumps(cost))
