"""`hf-quant generate`."""

import sys
import time
from typing import Annotated, Any

from hf_quant_plugin.cli import options
from hf_quant_plugin.cli.options import general
from hf_quant_plugin.cli.output import hide_progress_bars, printable, say, show_json
from hf_quant_plugin.errors import HfQuantError, UnsupportedError
from hf_quant_plugin.utils.text import size_text


def generate(
    checkpoint: options.Checkpoint,
    prompt: Annotated[str, options.argument("The text to answer or continue; - reads standard input.")],
    max_new_tokens: Annotated[int, general("The longest answer. Default: 128.", min=1, metavar="N")] = 128,
    temperature: Annotated[float, general("Sample at this temperature. Default: greedy.", min=0, metavar="T")] = 0,
    seed: Annotated[int, general("The seed for sampling.", min=0, metavar="N")] = 0,
    raw: Annotated[bool, general("Do not apply the chat template.", "--raw")] = False,
    backend: Annotated[str, general("The kernels: auto (the default), int8 or reference.", metavar="NAME")] = "auto",
    dtype: options.Dtype = "auto",
    device: options.Device = None,
    base_model: options.BaseModel = None,
    revision: options.SourceRevision = None,
    trust_remote_code: options.TrustCode = False,
    as_json: options.Json = False,
    no_fuse: Annotated[bool, general("Run decoder blocks module by module.", "--no-fuse")] = False,
) -> None:
    """Answer a prompt, and show the speed and the kernel."""
    prompt = sys.stdin.read() if prompt == "-" else prompt
    if not prompt.strip():
        raise HfQuantError("The prompt is empty; give some text.")

    import torch

    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.loading.auto import load_source
    from hf_quant_plugin.loading.config import HfQuantConfig
    from hf_quant_plugin.nn.block import FUSED, block_statuses
    from hf_quant_plugin.utils.options import Options

    hide_progress_bars()
    Options(device=device)  # refuses one that cannot be used
    source = CheckpointSource.of(checkpoint, base_model, revision=revision, trust_remote_code=trust_remote_code)
    kernel_options = HfQuantConfig(fuse_blocks=False) if no_fuse else None
    # On a GPU, newer versions of transformers would download kernels of their own, and fail offline.
    model = load_source(
        source, backend, dtype=dtype, device_map=device, use_kernels=False, quantization_config=kernel_options
    )
    if not model.can_generate():
        raise UnsupportedError(f"A {type(model).__name__} does not generate text.")
    if (tokenizer := source.tokenizer()) is None:
        raise HfQuantError(f"{checkpoint} has no tokenizer; name the model that has it with --base-model.")
    if tokenizer.chat_template and not raw:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    statuses = block_statuses(model) if model.device.type == "cpu" else []
    torch.manual_seed(seed)
    streamer = _streamer(tokenizer, echo=not as_json)
    model.generate(**inputs.to(model.device), max_new_tokens=max_new_tokens, streamer=streamer, **sampling)

    times, counts = streamer.times, streamer.counts
    result: dict[str, Any] = {
        "text": streamer.text,
        "prompt_tokens": inputs["input_ids"].shape[1],
        "new_tokens": sum(counts[1:]),
        "seconds_to_first_token": times[1] - times[0],
        "tokens_per_second": sum(counts[2:]) / (times[-1] - times[1]) if len(times) > 2 else None,
        "kernels": sorted({module.kernel_name for module in model.modules() if hasattr(module, "kernel_name")}),
        "fused_blocks": statuses.count(FUSED),
        "not_fused": sorted(set(statuses) - {FUSED}),
        "bytes": model.get_memory_footprint(),
    }
    if as_json:
        show_json(result)
    else:
        speed = f", then {result['tokens_per_second']:.1f} tokens/s" if result["tokens_per_second"] else ""
        kernels = ", ".join(result["kernels"]) or "none (dense)"
        first = f"First token after {result['seconds_to_first_token']:.2f} s"
        fused = f", {result['fused_blocks']} fused blocks" if result["fused_blocks"] else ""
        say(f"{first}{speed}. Kernel: {kernels}{fused}. Weights: {size_text(result['bytes'])}.")
        for reason in result["not_fused"]:
            say(f"{statuses.count(reason)} of {len(statuses)} blocks are not fused: {reason}.")


def _streamer(tokenizer: Any, echo: bool) -> Any:
    from transformers import TextStreamer

    class Timed(TextStreamer):
        """`times` and `counts` start with the prompt. Diffusion models deliver many tokens at once."""

        def put(self, value: Any) -> None:
            self.times.append(time.perf_counter())
            self.counts.append(value.numel())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            self.text += text
            if echo:
                print(printable(text), end="\n" * stream_end, flush=True)

    streamer = Timed(tokenizer, skip_prompt=True, skip_special_tokens=True)
    streamer.times, streamer.counts, streamer.text = [], [], ""
    return streamer
