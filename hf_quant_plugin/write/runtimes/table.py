"""The table of runtimes, and the look-ups in it.

Importing this module does not import torch, so the command's help can list the names. A runtime's own module is
imported when the runtime is first asked for.
"""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from transformers import PreTrainedModel

    from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
    from hf_quant_plugin.write.runtimes.base import Runtime, Server, Verdict
    from hf_quant_plugin.write.runtimes.file_format import FileFormat

#: The valid values of the `runtime` option, each with the module and the class that implement it.
RUNTIMES = {
    "vllm": "hf_quant_plugin.write.runtimes.vllm.runtime:Vllm",
    "llama.cpp": "hf_quant_plugin.write.runtimes.llamacpp.runtime:LlamaCpp",
}
_OWN_LOADER = "hf_quant_plugin.write.runtimes.own_loader:OwnLoader"


def runtime_help() -> str:
    """The help text of the `runtime` option."""
    return f"Keep to what {' or '.join(RUNTIMES)} reads."


def get_runtime(name: str | None) -> Runtime:
    """The runtime that has this name in RUNTIMES. For None, it is transformers with this plugin."""
    return resolve_name(_OWN_LOADER if name is None else RUNTIMES[name])()


def servers() -> list[Server]:
    """The runtimes that load a checkpoint folder as it is."""
    from hf_quant_plugin.write.runtimes.base import Server

    return [runtime for runtime in map(get_runtime, RUNTIMES) if isinstance(runtime, Server)]


def verdicts(model: PreTrainedModel, config: CompressedConfig | None) -> dict[str, Verdict]:
    """The verdict of each server on a quantized model and its saved config, by the server's name."""
    return {server.name: server.verdict(model, config) for server in servers()}


def file_format_of(path: str | PathLike[str] | None) -> FileFormat | None:
    """The file format that a path's suffix names, or None if the path stands for a folder."""
    return next((found for found in _file_formats() if found.matches(path)), None)


def file_format_named(name: str) -> FileFormat:
    """The file format of this name, such as "gguf"."""
    return {found.name: found for found in _file_formats()}[name]


def mixes() -> dict[str, FileFormat]:
    """The file format of each named mix of types, such as Q4_K_M."""
    return {name: found for found in _file_formats() for name in found.mixes}


def _file_formats() -> list[FileFormat]:
    return [runtime.file_format for runtime in map(get_runtime, RUNTIMES) if runtime.file_format is not None]
