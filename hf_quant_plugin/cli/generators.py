"""Loading a model that writes text, and streaming its answer, for `generate`, `chat` and `serve`."""

import time
from collections.abc import Callable
from typing import Any

from transformers import TextStreamer

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.cli.output import printable
from hf_quant_plugin.errors import HfQuantError, UnsupportedError
from hf_quant_plugin.loading.adapter_class import adapters_class
from hf_quant_plugin.loading.auto import find_adapters_base, load_source, model_class
from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.nn.block import FUSED, block_statuses
from hf_quant_plugin.nn.linear import check_backend
from hf_quant_plugin.utils.wording import size_text


def check_generator(source: CheckpointSource, backend: str, device: str | None) -> Any:
    """Refuse what would fail after the weights have loaded. Returns the tokenizer."""
    check_backend(backend)
    if device != "auto":
        Options(device=device)
    source = find_adapters_base(source)
    cls = model_class(source.config)
    if isinstance(source, AdapterSource):
        cls = adapters_class(source, cls)
    if hasattr(cls, "can_generate") and not cls.can_generate():  # an Auto class cannot tell yet
        raise UnsupportedError(f"A {cls.__name__} does not generate text.")
    if (tokenizer := source.tokenizer()) is None:
        raise HfQuantError(f"{source.name} has no tokenizer; name the model that has it with --base-model.")
    return tokenizer


def load_generator(source: CheckpointSource, backend: str, no_fuse: bool, **kwargs: Any) -> Any:
    kernel_options = HfQuantConfig(fuse_blocks=False) if no_fuse else None
    # On a GPU, newer versions of transformers would download kernels of their own, and fail offline.
    model = load_source(
        find_adapters_base(source), backend, use_kernels=False, quantization_config=kernel_options, **kwargs
    )
    if not model.can_generate():
        raise UnsupportedError(f"A {type(model).__name__} does not generate text.")
    return model


def kernel_report(model: Any) -> tuple[dict[str, Any], str]:
    """What runs the model, for JSON and in words."""
    statuses = block_statuses(model) if model.device.type == "cpu" else []
    kernels = sorted({module.kernel_name for module in model.modules() if hasattr(module, "kernel_name")})
    fused, reasons, size = statuses.count(FUSED), sorted(set(statuses) - {FUSED}), model.get_memory_footprint()
    blocks = f", {fused} fused blocks" if fused else ""
    lines = [f"Kernel: {', '.join(kernels) or 'none (dense)'}{blocks}. Weights: {size_text(size)}."]
    lines += [f"{statuses.count(reason)} of {len(statuses)} blocks are not fused: {reason}." for reason in reasons]
    return {"kernels": kernels, "fused_blocks": fused, "not_fused": reasons, "bytes": size}, "\n".join(lines)


def sampling(temperature: float | None) -> dict[str, Any]:
    """Arguments for `generate`. None leaves the choice to the model's generation config."""
    if temperature is None:
        return {}
    return {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}


def echo(text: str) -> None:
    print(printable(text), end="", flush=True)


class TimedStreamer(TextStreamer):
    """`times` and `counts` start with the prompt. Diffusion models deliver many tokens at once."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []
        self.counts: list[int] = []
        self.text, self.write = "", write

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(value.numel())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        if self.write:
            self.write(text + "\n" * stream_end)
