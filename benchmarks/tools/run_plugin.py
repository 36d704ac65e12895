"""Quantize a model with this package, and record the cost. Without --text, it uses its general text."""

import torch
from job import Job
from transformers import AutoModelForCausalLM

from hf_quant_plugin import quantize


def main() -> None:
    """Run the job on the command line with the plugin's `quantize`."""
    job = Job.from_arguments()
    with job.measured() as cost:
        model = AutoModelForCausalLM.from_pretrained(job.model)
        options = {"num_samples": job.rows, "max_length": job.length, "group_size": job.group_size}
        quantize(model, job.recipe, dataset=job.texts(), device=job.device, **options, **job.options)
        packed = job.output / "packed" if job.dense else job.output
        model.save_pretrained(packed)
        cost["bytes"] = sum(path.stat().st_size for path in packed.glob("*.safetensors"))
        if job.dense:
            model.dequantize(torch.float32)
            model.save_pretrained(job.output)


if __name__ == "__main__":
    main()
