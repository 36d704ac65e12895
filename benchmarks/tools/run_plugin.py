"""Quantize a model with this package, and record the cost. Without --text, the model writes its own."""

from job import Job
from transformers import AutoModelForCausalLM

from hf_quant_plugin import quantize


def main() -> None:
    job = Job.from_arguments()
    with job.measured():
        model = AutoModelForCausalLM.from_pretrained(job.model)
        options = {"num_samples": job.rows, "max_length": job.length, "group_size": job.group_size}
        quantize(model, job.recipe, dataset=job.texts(), device=job.device, **options)
        if job.dense:
            model.dequantize()
        model.save_pretrained(job.output)


if __name__ == "__main__":
    main()
