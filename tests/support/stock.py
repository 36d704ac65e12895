"""Logits from stock transformers with compressed-tensors, in a process that never imports the plugin."""

import atexit
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import IO

import torch


class StockError(Exception):
    """What the stock loader raised, or the keys that it could not fill."""


@cache
def _worker() -> tuple[subprocess.Popen, IO[str]]:
    """The stock process and its log. All tests share it, since starting one takes ten seconds."""
    log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed at exit)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    process = subprocess.Popen([sys.executable, __file__], text=True, cwd=Path(__file__).parent, **pipes)

    def stop() -> None:
        with log, process:
            process.kill()

    atexit.register(stop)
    return process, log


def _run(job: Path) -> None:
    """Have the stock process replace the job's file by its results."""
    process, log = _worker()
    try:
        print(job, file=process.stdin, flush=True)
        if not process.stdout.readline():
            log.seek(0)
            raise RuntimeError(f"The stock process failed:\n{log.read()[-4000:]}")
    except BaseException:
        # The next test gets a new process, and not this job's late answer.
        process.kill()
        _worker.cache_clear()
        raise


def stock_logits(
    folders: Sequence[Path],
    input_ids: torch.Tensor | Sequence[Mapping],
    dtype: torch.dtype = torch.float32,
    dequantize: bool = False,
) -> list[torch.Tensor | StockError]:
    """One float32 result per folder. `input_ids` may also be each folder's keyword arguments.

    FP4 checkpoints are expanded in bfloat16 whatever `dtype` says, so they agree to about 2e-3 only.
    """
    inputs = [{"input_ids": input_ids}] * len(folders) if torch.is_tensor(input_ids) else list(input_ids)
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job.pt")
        torch.save(
            {
                "folders": [str(Path(folder).resolve()) for folder in folders],
                "inputs": inputs,
                "dtype": dtype,
                "dequantize": dequantize,
            },
            job,
        )
        _run(job)
        return [StockError(result) if isinstance(result, str) else result for result in torch.load(job)]


def _logits(folder: str, inputs: dict, dtype: torch.dtype, dequantize: bool) -> torch.Tensor:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    more = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if dequantize else {}
    model, info = getattr(transformers, config.architectures[0]).from_pretrained(
        folder, config=config, dtype=dtype, output_loading_info=True, **more
    )
    if info["missing_keys"]:
        raise StockError(f"missing {sorted(info['missing_keys'])[:3]}")
    if config.is_encoder_decoder or config.model_type == "diffusion_gemma":
        inputs = {"decoder_input_ids": inputs.get("input_ids"), **inputs}
    if any(getattr(tensor, "dtype", None) == torch.uint8 for tensor in model.parameters()):
        # The first forward pass would expand FP4 weights to bfloat16, and then fail on other dtypes.
        model.hf_quantizer.compressor.decompress_model(model)
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.data = module.weight.data.to(dtype)
    return model(**inputs)[0].float()


def _work(path: str) -> None:
    job = torch.load(path)
    results = []
    for folder, inputs in zip(job["folders"], job["inputs"], strict=True):
        try:
            results.append(_logits(folder, inputs, job["dtype"], job["dequantize"]))
        except Exception as error:
            results.append(f"{type(error).__name__}: {error}")
    assert "hf_quant_plugin" not in sys.modules
    torch.save(results, path)


def _main() -> None:
    """Read a job's path from each line of stdin, and answer with a line when it is done."""
    torch.set_grad_enabled(False)
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # What libraries print goes to the log.
        for line in sys.stdin:
            _work(line.rstrip("\n"))
            print("done", file=answers, flush=True)


if __name__ == "__main__":
    _main()
