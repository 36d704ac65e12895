"""Quantize a model with llm-compressor, in that tool's own environment, and record the cost.

The model is loaded in float32, the peer's faster choice on CPUs without bfloat16 instructions.
"""

import torch
from datasets import Dataset
from job import Job
from llmcompressor import oneshot
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    job = Job.from_arguments()
    if not torch.cuda.is_available():
        # The peer's AWQ pins memory, which raises without a GPU.
        torch.Tensor.pin_memory = lambda self, *_, **__: self
    with job.measured():
        tokenizer = AutoTokenizer.from_pretrained(job.model)
        dataset = Dataset.from_dict(dict(tokenizer(job.texts(), truncation=True, max_length=job.length)))
        oneshot(
            model=AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32),
            dataset=dataset,
            recipe=job.recipe,
            max_seq_length=job.length,
            num_calibration_samples=job.rows,
            output_dir=str(job.output),
        )


if __name__ == "__main__":
    main()
