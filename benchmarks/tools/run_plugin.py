"""Quantize a model with this package, and record the cost. Without --text, it uses its general text."""

from pathlib import Path

import torch
from job import Job
from transformers import AutoModelForCausalLM

from hf_quant_plugin import cli, quantize


def gguf_tensor_bytes(folder: Path) -> int:
    """The size of the tensors in a checkpoint's GGUF file, which is what is counted of llama.cpp's files."""
    import gguf

    path = folder.with_name("model.gguf")
    cli.main(["convert", str(folder), "--output", str(path), "--overwrite"])
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def main() -> None:
    """Run the job on the command line with the plugin's `quantize`."""
    job = Job.from_arguments()
    with job.measured() as cost:
        model = AutoModelForCausalLM.from_pretrained(job.model)
        options = {"num_samples": job.rows, "max_length": job.length, "group_size": job.group_size}
        report = quantize(model, job.recipe, dataset=job.texts(), device=job.device, **options, **job.options)
        packed = job.output / "packed" if job.dense else job.output
        model.save_pretrained(packed)
        cost["bytes"] = sum(path.stat().st_size for path in packed.glob("*.safetensors"))
        if report.mix:
            cost["bytes"] = gguf_tensor_bytes(packed)
        if job.dense:
            model.dequantize(torch.float32)
            model.save_pretrained(job.output)


if __name__ == "__main__":
    main()
