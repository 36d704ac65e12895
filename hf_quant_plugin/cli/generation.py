"""The commands `hf-quant generate`, `chat` and `serve`."""

import errno
import io
import os
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from hf_quant_plugin.checkpoint.gguf.names import split_name
from hf_quant_plugin.cli import arguments
from hf_quant_plugin.cli.arguments import flag
from hf_quant_plugin.cli.output import hide_progress_bars, one_line, say, show_json
from hf_quant_plugin.cli.startup import import_for_generating
from hf_quant_plugin.errors import DataError, HfQuantError

Backend = Annotated[str, flag("The kernels: auto (the default), int8 or reference.", metavar="NAME")]
NoFuse = Annotated[bool, flag("Run decoder blocks module by module, with no CUDA graph.", "--no-fuse")]
Seed = Annotated[int | None, flag("The seed for sampling. Default: 0.", min=0, metavar="N")]


def generate(
    checkpoint: arguments.Checkpoint,
    prompt: Annotated[str, arguments.argument("The text to answer or continue; - reads standard input.")],
    max_new_tokens: Annotated[int, flag("The longest answer. Default: 128.", min=1, metavar="N")] = 128,
    temperature: Annotated[float, flag("Sample at this temperature. Default: greedy.", min=0, metavar="T")] = 0,
    seed: Seed = None,
    raw: Annotated[bool, flag("Do not apply the chat template.", "--raw")] = False,
    backend: Backend = "auto",
    dtype: arguments.Dtype = "auto",
    device: arguments.Device = None,
    base_model: arguments.BaseModel = None,
    revision: arguments.SourceRevision = None,
    trust_remote_code: arguments.TrustCode = False,
    as_json: arguments.Json = False,
    no_fuse: NoFuse = False,
) -> None:
    """Stream the answer to a prompt, then show the speed and the kernel."""
    _check_seed(seed, temperature)
    _replace_bad_input_bytes()
    prompt = sys.stdin.read() if prompt == "-" else os.fsencode(prompt).decode(errors="replace")
    if not prompt.strip():
        raise HfQuantError("The prompt is empty; give some text.")

    import_for_generating()
    import torch

    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.cli import generators

    hide_progress_bars()
    source = CheckpointSource.of(checkpoint, base_model, revision=revision, trust_remote_code=trust_remote_code)
    tokenizer = generators.check_generator(source, backend, device)
    device_map = generators.choose_device(source, device, dtype)
    model = generators.load_generator(source, backend, no_fuse, dtype=dtype, device_map=device_map)
    if tokenizer.chat_template and not raw:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    generators.warm_up(model, inputs.to(model.device))
    kernels = generators.kernel_report(model)
    torch.manual_seed(seed or 0)
    streamer = generators.TimedStreamer(tokenizer, None if as_json else generators.echo)
    sampling = generators.sampling(temperature)
    model.generate(**inputs.to(model.device), max_new_tokens=max_new_tokens, streamer=streamer, **sampling)

    times, counts = streamer.times, streamer.counts
    result: dict[str, Any] = {
        "text": streamer.text,
        "prompt_tokens": inputs["input_ids"].shape[1],
        "new_tokens": sum(counts[1:]),
        "seconds_to_first_token": times[1] - times[0],
        "tokens_per_second": sum(counts[2:]) / (times[-1] - times[1]) if len(times) > 2 else None,
    }
    if as_json:
        show_json(result | kernels.details)
    else:
        speed = f", then {result['tokens_per_second']:.1f} tokens/s" if result["tokens_per_second"] else ""
        say(f"First token after {result['seconds_to_first_token']:.2f} s{speed}. {kernels.text}")


def chat(
    checkpoint: arguments.Checkpoint,
    system: Annotated[str | None, flag("The system prompt.", metavar="TEXT")] = None,
    max_new_tokens: Annotated[int, flag("The longest answer. Default: 1024.", min=1, metavar="N")] = 1024,
    temperature: Annotated[
        float | None, flag("The temperature; 0 is greedy. Default: the model's.", min=0, metavar="T")
    ] = None,
    seed: Seed = None,
    backend: Backend = "auto",
    dtype: arguments.Dtype = "auto",
    device: arguments.Device = None,
    base_model: arguments.BaseModel = None,
    revision: arguments.SourceRevision = None,
    trust_remote_code: arguments.TrustCode = False,
    no_fuse: NoFuse = False,
) -> None:
    """Talk to a model in the terminal."""
    _check_seed(seed, temperature)
    import_for_generating()
    import torch

    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.cli import generators
    from hf_quant_plugin.cli.conversation import Conversation

    hide_progress_bars()
    source = CheckpointSource.of(checkpoint, base_model, revision=revision, trust_remote_code=trust_remote_code)
    tokenizer = generators.check_generator(source, backend, device)
    if not tokenizer.chat_template:
        raise HfQuantError(f"{checkpoint} has no chat template. `hf-quant generate` continues plain text.")
    device_map = generators.choose_device(source, device, dtype)
    model = generators.load_generator(source, backend, no_fuse, dtype=dtype, device_map=device_map)
    say(generators.kernel_report(model).text)
    say("Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D ends.")
    torch.manual_seed(seed or 0)
    conversation = Conversation(model, tokenizer, system, max_new_tokens, **generators.sampling(temperature))
    _replace_bad_input_bytes()
    prompt = ""
    if sys.stdin.isatty():
        prompt = "> "
        with suppress(ImportError):
            import readline  # noqa: F401 (this import gives `input` editing and history)
    with suppress(EOFError):
        while (message := input(prompt).strip()) != "/exit":
            if message == "/clear":
                conversation.turns.clear()
            elif message:
                try:
                    conversation.answer(message)
                except DataError as error:
                    say(one_line(error))


def serve(
    context: typer.Context,
    checkpoint: arguments.Checkpoint,
    host: Annotated[str, flag("The address to listen on. Default: localhost.", metavar="HOST")] = "localhost",
    port: Annotated[int, flag("The port to listen on. Default: 8000.", min=1, max=65535, metavar="N")] = 8000,
    media_folder: Annotated[
        Path | None, flag("Let requests name the files in this folder.", metavar="DIR", exists=True, file_okay=False)
    ] = None,
    media_urls: Annotated[bool, flag("Let requests name http and https addresses.", "--media-urls")] = False,
    backend: Backend = "auto",
    dtype: arguments.Dtype = "auto",
    device: arguments.Device = None,
    revision: arguments.SourceRevision = None,
    trust_remote_code: arguments.TrustCode = False,
    no_fuse: NoFuse = False,
) -> None:
    """Start transformers' OpenAI-compatible server.

    Other options go to `transformers serve`, such as --continuous-batching, which answers several requests at once.
    """
    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        raise HfQuantError("The server needs more packages: pip install 'transformers[serving]'.")

    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.cli import generators
    from hf_quant_plugin.cli.batching import cache_settings
    from hf_quant_plugin.cli.request_guard import MediaPolicy
    from hf_quant_plugin.cli.server import Server

    _check_port(host, port)
    source = CheckpointSource.of(checkpoint, revision=revision, trust_remote_code=trust_remote_code)
    if source.file("adapter_config.json") is not None:
        raise HfQuantError(f"{checkpoint} is an adapter. Merge it with `hf-quant quantize`, and serve the result.")
    if source.file("config.json") is None or source.tokenizer() is None:
        remedy = "`hf-quant convert --packed --base-model MODEL` writes a complete checkpoint"
        raise HfQuantError(f"The server needs a config.json and a tokenizer, and {checkpoint} lacks one. {remedy}.")
    generators.check_generator(source, backend, device)
    # The server's own spelling is repository@revision:file.gguf.
    home, file = split_name(source.name) or (source.name, None)
    name = home + (f"@{revision}" if revision and source.hub_id else "") + (f":{file}" if file else "")
    words = [name, "--host", host, "--port", str(port), "--dtype", dtype]
    if trust_remote_code:
        words.append("--trust-remote-code")
    server = Server([*words, *context.args])
    server.settings["device"] = device_map = generators.choose_device(source, device, dtype)
    if server.settings["continuous_batching"] and device_map.startswith("cpu"):
        server.settings.update(cache_settings(source, server.settings))
    say(f"Requests name the model as {checkpoint}.")
    # The server pickles the source, so it gets a fresh one. What the first has read may not pickle.
    unread = CheckpointSource.of(source.name, revision=source.commit, trust_remote_code=trust_remote_code)
    load = partial(generators.load_generator, unread, backend, no_fuse)
    server.run(load, MediaPolicy(media_folder, media_urls), checkpoint)


def _check_seed(seed: int | None, temperature: float | None) -> None:
    """Raise if a seed is given for greedy decoding."""
    if seed is not None and temperature == 0:
        raise HfQuantError("--seed is for sampling, and decoding is greedy. Add --temperature 0.7, or leave it out.")


def _replace_bad_input_bytes() -> None:
    """Make standard input read bytes that are not text as U+FFFD.

    A terminal sends such bytes when half a character is erased.
    """
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")


def _check_port(host: str, port: int) -> None:
    """Raise if the port is taken or reserved. The server would find that out only after it has loaded the model."""
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            raise HfQuantError(f"Port {port} of {host} is taken or reserved; choose another with --port.") from None
