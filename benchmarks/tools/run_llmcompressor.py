"""Quantize a model with llm-compressor, in that tool's own environment, and record the cost.

The model is loaded in float32, the peer's faster choice on CPUs without bfloat16 instructions.
"""

import torch
from datasets import Dataset
from job import Job
from llmcompressor import oneshot
from transformers import AutoModelForCausalLM, AutoTokenizer


def conv1d_to_linear(model: torch.nn.Module) -> list[str]:
    """Replace GPT-2's Conv1D layers by Linears, which are all that llm-compressor quantizes, and return their names."""
    layers = {name: module for name, module in model.named_modules() if type(module).__name__ == "Conv1D"}
    for name, layer in layers.items():
        linear = torch.nn.Linear(*layer.weight.shape)
        linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
        model.set_submodule(name, linear)
    return list(layers)


def main() -> None:
    """Run the job on the command line with llm-compressor's `oneshot`."""
    job = Job.from_arguments()
    if not torch.cuda.is_available():
        # The peer's AWQ pins memory, which raises without a GPU.
        torch.Tensor.pin_memory = lambda self, *_, **__: self
    with job.measured():
        tokenizer = AutoTokenizer.from_pretrained(job.model)
        dataset = Dataset.from_dict(dict(tokenizer(job.texts(), truncation=True, max_length=job.length)))
        model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
        replaced = conv1d_to_linear(model)
        oneshot(
            model=model,
            dataset=dataset,
            recipe=job.recipe,
            max_seq_length=job.length,
            num_calibration_samples=job.rows,
            output_dir=None if job.dense else str(job.output),
        )
        if job.dense:  # GPTQ leaves the rounded values in `weight`
            plain = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
            for name in replaced:
                plain.get_submodule(name).weight.data.copy_(model.get_submodule(name).weight.T)
            plain.save_pretrained(job.output)


if __name__ == "__main__":
    main()
