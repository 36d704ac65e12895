"""Quantize a model with AutoRound, in that tool's own environment, and record the cost.

The recipe is a JSON object of AutoRound's arguments. The rounded weights are saved as a dense model, since
AutoRound's symmetric scales can be negative, and so fit a grid that is a little better than compressed-tensors'.
"""

import json

import torch
from auto_round import AutoRound
from job import Job
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    """Run the job on the command line with AutoRound, in float32 on the CPU."""
    job = Job.from_arguments()
    arguments = json.loads(job.recipe)
    with job.measured():
        tokenizer = AutoTokenizer.from_pretrained(job.model)
        rows = tokenizer(job.texts(), truncation=True, max_length=job.length, return_tensors="pt").input_ids
        AutoRound(
            AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32),
            tokenizer=tokenizer,
            dataset=list(rows.split(arguments["batch_size"])),
            nsamples=job.rows,
            seqlen=job.length,
            device_map="cpu",
            amp=False,
            **arguments,
        ).quantize()[0].save_pretrained(job.output)


if __name__ == "__main__":
    main()
