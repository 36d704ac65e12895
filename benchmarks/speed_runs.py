"""The measurements of speed.py. Each model has a fresh process, so that memory and thread pools are its own."""

import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """The conditions of a measurement. `prompt` is the prompt's length in tokens."""

    threads: int
    prompt: int
    new_tokens: int
    repeats: int
    device: str


#: This process's model: it takes prompts and a count, and gives the time of the start and of each new token.
_generate: Callable[[list[list[int]], int], list[float]]
#: llama.cpp is told the length and the number of texts beforehand.
_start: Callable[[int, int], None] | None = None


def time_once(settings: Settings, batch: int = 1) -> dict[str, float]:
    """Tokens per second of the model that this process has loaded, summed over the batch."""
    prompts = [[10 + (index * 37 + row) % 200 for index in range(settings.prompt)] for row in range(batch)]
    if _start:
        _start(settings.prompt + settings.new_tokens, batch)
    _generate([prompt[:2] for prompt in prompts], 2)  # wakes the threads, and reads any weights that were paged out
    times = _generate(prompts, settings.new_tokens)
    prompt_seconds, token_seconds = times[1] - times[0], (times[-1] - times[1]) / (len(times) - 2)
    return {"prompt": batch * settings.prompt / prompt_seconds, "decode": batch / token_seconds}


def spin() -> None:
    """Keep one core busy until the process is killed."""
    while True:
        pass


class _Clock(list):
    """A streamer for `generate` that records the time at which it gets the prompt and each new token on the CPU."""

    def put(self, _: object) -> None:
        """Record the time."""
        self.append(time.perf_counter())

    def end(self) -> None:
        """Do nothing. `generate` calls this when it has finished."""
        pass


def _peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the parent's peak too
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def make_checkpoint(source: Path, target: Path, options: dict) -> None:
    """Quantize and save a model with these options. It is rounded to nearest, since speed is the same either way."""
    import torch
    from transformers import AutoModelForCausalLM

    from hf_quant_plugin import quantize

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    quantize(model, method="rtn", progress=False, **options)
    model.save_pretrained(target)


def load_transformers(
    path: Path, dtype: str, backend: str, settings: Settings, rank: int = 0, sampling: dict | None = None
) -> dict:
    """Load a model as this process's model, and return its size, peak memory, kernels and number of fused blocks.

    With a `rank`, all its Linears get a LoRA. `sampling` has the arguments of `generate` if it is not to be greedy.
    """
    global _generate
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    import hf_quant_plugin.loading.quantizer  # noqa: F401
    from hf_quant_plugin import HfQuantConfig
    from hf_quant_plugin.nn.block import FUSED, block_statuses

    torch.set_num_threads(settings.threads)
    folder, file = (path.parent, {"gguf_file": path.name}) if path.is_file() else (path, {})
    AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(folder, **file))]  # imports the model's code
    imports = _peak_bytes()
    options = {} if backend == "auto" else {"quantization_config": HfQuantConfig(backend)}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **file, **options).to(settings.device)
    model.generation_config.eos_token_id = None  # every run is as long as the others
    if rank:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear")).eval()
    how = sampling or {"do_sample": False}

    def generate(prompts: list[list[int]], count: int) -> list[float]:
        ids = torch.tensor(prompts, device=settings.device)
        clock = _Clock()
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, max_new_tokens=count, **how)
        assert len(clock) == count + 1
        return clock

    generate([[10]], 1)  # mapped weights count as memory only once they are read
    peak = _peak_bytes() - imports
    _generate = generate
    storages = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in (*model.parameters(), *model.buffers())
    }
    kernels = {module.kernel_name for module in model.modules() if hasattr(module, "kernel_name")}
    file_bytes = sum(each.stat().st_size for each in ([path] if file else folder.glob("*.safetensors")))
    result = {"bytes": sum(storages.values()), "peak": peak / file_bytes, "kernel": ", ".join(sorted(kernels))}
    return result | {"fused_blocks": block_statuses(model).count(FUSED)}


def make_gguf(source: Path, target: Path, kind: str) -> None:
    """Write a model as a GGUF file of this kind, for llama.cpp to time."""
    from speed_peer import write_gguf

    write_gguf(source, target, kind)


def load_llama_cpp(path: Path, settings: Settings) -> dict:
    """Load a GGUF file in llama.cpp as this process's model, and return its size."""
    global _generate, _start
    from speed_peer import Peer

    peer = Peer(path, settings.threads)
    _generate, _start = peer.generate, peer.start
    return {"bytes": peer.bytes}


def bandwidth(settings: Settings) -> float:
    """Bytes per second that the device reads from memory, in the best of several passes over 1 GiB."""
    import torch

    from hf_quant_plugin.kernels import native

    torch.set_num_threads(settings.threads)
    native.share_torch_threads()
    data = torch.ones(2**28, device=settings.device)
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        if data.is_cpu:
            native.extension.read(data.numpy(), settings.threads)
        else:
            data.sum().item()
        seconds.append(time.perf_counter() - start)
    return data.nbytes / min(seconds)
