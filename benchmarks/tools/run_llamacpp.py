"""Quantize a Llama with `llama-quantize` and an importance matrix, and save the rounded weights as floats.

The recipe is one of its types, such as Q4_K_M. Scoring floats leaves out llama.cpp's rounding of activations.
"""

import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf_files import finish, write_model
from job import Job
from transformers import AutoModelForCausalLM, AutoTokenizer


def write_importance(path: Path, model, names: gguf.TensorNameMap, rows: list[torch.Tensor]) -> None:
    """Write the importance matrix of the `rows`: each Linear's sums of squared inputs, as llama-imatrix writes them.

    Like llama-imatrix, this leaves the head out.
    """
    sums: dict[str, torch.Tensor] = {}

    def watch(name: str):
        return lambda _, args: sums.update({name: sums.get(name, 0) + args[0][0].square().sum(0)})

    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(watch(names.get_name(name)))
    for ids in rows:
        model.model(ids)
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration"])
    writer.add_uint32("imatrix.chunk_count", len(rows))
    writer.add_uint32("imatrix.chunk_size", rows[0].numel())
    for name, total in sums.items():
        writer.add_tensor(f"{name}.weight.in_sum2", total[None].numpy())
        writer.add_tensor(f"{name}.weight.counts", np.full((1, 1), sum(map(torch.numel, rows)), np.float32))
    finish(writer)


@torch.no_grad()
def main() -> None:
    """Run the job on the command line with `llama-quantize`, and save its dequantized weights for transformers."""
    job = Job.from_arguments()
    # bfloat16 is many times slower on a CPU without instructions for it.
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    weights = {names.get_name(name, [".weight"]): weight for name, weight in model.named_parameters()}
    dense, importance = job.output.with_name("dense.gguf"), job.output.with_name("importance.gguf")
    if not importance.exists():
        arrays = ((name, weight.data.numpy()) for name, weight in weights.items())
        write_model(dense, "llama", model.config.to_dict(), arrays, "F16")
        rows = [tokenizer(text, return_tensors="pt").input_ids[:, : job.length] for text in job.texts()]
        write_importance(importance, model, names, rows)
    with job.measured() as cost:
        result = job.output / "model.gguf"
        subprocess.run(["llama-quantize", "--imatrix", importance, dense, result, job.recipe, "1"], check=True)
        tensors = gguf.GGUFReader(result).tensors
        cost["bytes"] = sum(int(tensor.n_bytes) for tensor in tensors)
        for tensor in tensors:
            values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            weights[tensor.name].data = values.view_as(weights[tensor.name])
        model.save_pretrained(job.output)


if __name__ == "__main__":
    main()
