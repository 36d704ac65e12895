"""Loading a model that writes text, and streaming its answer, for `generate`, `chat` and `serve`."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.cli.output import printable, say
from hf_quant_plugin.errors import HfQuantError, UnsupportedError
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.loading.adapter_class import adapters_class
from hf_quant_plugin.loading.auto import find_adapters_base, load_source, model_class
from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.loading.device_choice import device_to_run
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.nn.block import FUSED, block_statuses
from hf_quant_plugin.nn.graphs import use_graphs
from hf_quant_plugin.nn.linear import check_backend
from hf_quant_plugin.utils.wording import size_text


def check_generator(source: CheckpointSource, backend: str, device: str | None) -> PreTrainedTokenizerBase:
    """Return a checkpoint's tokenizer, after refusing what would otherwise fail only once the weights have loaded."""
    check_backend(backend)
    Options(device=device)
    source.refuse_local_revision("--revision")
    source = find_adapters_base(source)
    _refuse_without_effect(source, backend)
    cls = model_class(source.config)
    if isinstance(source, AdapterSource):
        cls = adapters_class(source, cls)
    # An Auto class cannot tell yet, so `load_generator` asks the model again.
    if hasattr(cls, "can_generate") and not cls.can_generate():
        raise UnsupportedError(f"A {cls.__name__} does not generate text.")
    if (tokenizer := source.tokenizer()) is None:
        raise HfQuantError(f"{source.name} has no tokenizer; name the model that has it with --base-model.")
    return tokenizer


def _refuse_without_effect(source: CheckpointSource, backend: str) -> None:
    """Raise if `--backend` or `--base-model` is given for a checkpoint to which it makes no difference."""
    if backend != "auto" and not source.is_quantized:
        raise HfQuantError(f"--backend chooses the kernels for quantized layers, and {source.name} has none.")
    if source.fallback is not None and not isinstance(source, AdapterSource):
        alone = replace(source, fallback=None)
        if alone.file("config.json") is not None and alone.tokenizer() is not None:
            raise HfQuantError(f"{source.name} is a complete model and no adapter; leave out --base-model.")


def choose_device(source: CheckpointSource, device: str | None, dtype: str) -> str:
    """The `device_map` for a checkpoint that is to write text, which is printed. `device` is the user's choice."""
    chosen = device_to_run(source, device, dtype)
    say(f"Device: {chosen}.")
    return chosen.device_map


def load_generator(source: CheckpointSource, backend: str, no_fuse: bool, **kwargs: Any) -> PreTrainedModel:
    """Load a checkpoint or an adapter as a model that writes text. `kwargs` go to `from_pretrained`."""
    kernel_options = HfQuantConfig(fuse_blocks=False) if no_fuse else None
    # On a GPU, newer versions of transformers would download kernels of their own, and fail offline.
    model = load_source(
        find_adapters_base(source), backend, use_kernels=False, quantization_config=kernel_options, **kwargs
    )
    if not model.can_generate():
        raise UnsupportedError(f"A {type(model).__name__} does not generate text.")
    if not no_fuse:
        use_graphs(model)
    return model


def warm_up(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> None:
    """On an accelerator, write two tokens, so that compiling and checking the kernels is not counted as decoding."""
    if not device_for(model.device).is_host:
        model.generate(**inputs, max_new_tokens=2, do_sample=False)


class KernelReport(NamedTuple):
    """What runs a model: its kernels, its fused blocks and the size of its weights."""

    #: The facts as `--json` shows them.
    details: dict[str, Any]
    text: str


def kernel_report(model: PreTrainedModel) -> KernelReport:
    """The report on which kernels run a model, how many of its blocks are fused, and why the others are not."""
    statuses = block_statuses(model) if model.device.type == "cpu" else []
    kernels = sorted({module.kernel_name for module in model.modules() if hasattr(module, "kernel_name")})
    fused = statuses.count(FUSED)
    reasons = sorted(set(statuses) - {FUSED})
    size = model.get_memory_footprint()
    blocks = f", {fused} fused blocks" if fused else ""
    lines = [f"Kernel: {', '.join(kernels) or 'none (dense)'}{blocks}. Weights: {size_text(size)}."]
    lines += [f"{statuses.count(reason)} of {len(statuses)} blocks are not fused: {reason}." for reason in reasons]
    details = {"kernels": kernels, "fused_blocks": fused, "not_fused": reasons, "bytes": size}
    return KernelReport(details, "\n".join(lines))


def sampling(temperature: float | None) -> dict[str, Any]:
    """The arguments for `generate` at a temperature. 0 is greedy, and None keeps the model's own settings."""
    if temperature is None:
        return {}
    return {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}


def echo(text: str) -> None:
    """Print a piece of an answer at once, without ending the line."""
    print(printable(text), end="", flush=True)


class TimedStreamer(TextStreamer):
    """A streamer that collects the answer's text, passes each piece to `write`, and notes when the tokens arrive."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, write: Callable[[str], None] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        #: When each delivery of tokens arrived, and how many tokens it had. The first delivery is the prompt.
        self.times: list[float] = []
        self.counts: list[int] = []
        self.text = ""
        self.write = write

    def put(self, value: Tensor) -> None:
        """Take the next tokens. Diffusion models deliver many at once."""
        self.times.append(time.perf_counter())
        self.counts.append(value.numel())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        """Take the next piece of decoded text."""
        self.text += text
        if self.write:
            self.write(text + "\n" if stream_end else text)
