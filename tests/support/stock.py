"""Logits from stock transformers with compressed-tensors, in a process that never imports the plugin."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch


class StockError(Exception):
    """What the stock loader raised, or the keys that it could not fill."""


def stock_logits(
    folders: Sequence[Path],
    input_ids: torch.Tensor | Sequence[Mapping],
    dtype: torch.dtype = torch.float32,
    dequantize: bool = False,
) -> list[torch.Tensor | StockError]:
    """One float32 result per folder, from one process. `input_ids` may also be each folder's keyword arguments.

    FP4 checkpoints are expanded in bfloat16 whatever `dtype` says, so they agree to about 2e-3 only.
    """
    inputs = [{"input_ids": input_ids}] * len(folders) if torch.is_tensor(input_ids) else list(input_ids)
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job.pt")
        torch.save(
            {
                "folders": [str(folder) for folder in folders],
                "inputs": inputs,
                "dtype": dtype,
                "dequantize": dequantize,
            },
            job,
        )
        done = subprocess.run([sys.executable, __file__, job], capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"The stock process failed:\n{done.stderr[-4000:]}")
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


def _main(path: str) -> None:
    job, results = torch.load(path), []
    torch.set_grad_enabled(False)
    for folder, inputs in zip(job["folders"], job["inputs"], strict=True):
        try:
            results.append(_logits(folder, inputs, job["dtype"], job["dequantize"]))
        except Exception as error:
            results.append(f"{type(error).__name__}: {error}")
    assert "hf_quant_plugin" not in sys.modules
    torch.save(results, path)


if __name__ == "__main__":
    _main(sys.argv[1])
