"""Writing a GGUF file, one tensor at a time. It appears whole or not at all."""

import math
import os
import shutil
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.checkpoint.tokenizer import text_tokenizer
from hf_quant_plugin.errors import FallbackWarning, OutputError, UnsupportedError
from hf_quant_plugin.loading.meta_model import build_meta_model
from hf_quant_plugin.loading.streaming import open_checkpoint
from hf_quant_plugin.utils.files import nearest_folder, publish
from hf_quant_plugin.utils.progress import Progress
from hf_quant_plugin.utils.wording import size_text
from hf_quant_plugin.write.runtimes.llamacpp import ggml_types
from hf_quant_plugin.write.runtimes.llamacpp.architectures import describe
from hf_quant_plugin.write.runtimes.llamacpp.chat_templates import add_templates, find_templates
from hf_quant_plugin.write.runtimes.llamacpp.draft import draft_of, remove_leftover
from hf_quant_plugin.write.runtimes.llamacpp.header import FileTask, Header
from hf_quant_plugin.write.runtimes.llamacpp.purpose import add_purpose
from hf_quant_plugin.write.runtimes.llamacpp.repacking import Tensors
from hf_quant_plugin.write.runtimes.llamacpp.sampling import add_sampling, ollama_params
from hf_quant_plugin.write.runtimes.llamacpp.side_files import SideFiles
from hf_quant_plugin.write.runtimes.llamacpp.tensor_table import largest_file_bytes
from hf_quant_plugin.write.runtimes.llamacpp.tokenizer_metadata import add_vocabulary

#: `general.file_type` is a label. These are its names for the tensor types that it does not call MOSTLY_ and the type.
_LABELS = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}


@dataclass(frozen=True)
class Exported:
    path: Path
    file_bytes: int
    #: The number of weights in each type, the commonest first.
    types: dict[str, int]
    notes: list[str]
    task: FileTask = "text"
    #: The model's sampling settings for Ollama, as the Hub takes them in a file named `params`.
    ollama_params: dict[str, Any] = field(default_factory=dict)

    @property
    def main_type(self) -> str:
        return next(iter(self.types))

    @property
    def shares(self) -> str:
        """Such as "79% Q4_0, 21% Q8_0"."""
        total = sum(self.types.values())
        return ", ".join(f"{count / total:.0%} {kind}" for kind, count in self.types.items() if count >= total / 200)

    def details(self) -> dict[str, Any]:
        return {
            "file_bytes": self.file_bytes,
            "types": self.types,
            "notes": self.notes,
            "task": self.task,
            "ollama_params": self.ollama_params,
        }

    def __str__(self) -> str:
        return f"Saved to {self.path} (GGUF, {size_text(self.file_bytes)}: {self.shares})."


def is_gguf(output: PathArgument | None) -> bool:
    return output is not None and Path(output).suffix.lower() == ".gguf"


def require_gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise UnsupportedError("Writing GGUF needs the gguf package: pip install 'hf-quant-plugin[gguf]'.") from None
    return gguf


def check_file(output: PathArgument, overwrite: bool) -> Path:
    """The absolute path of `output`, if a new file may go there. A link is replaced, and not followed.

    The draft of a killed run is removed first, so that it neither stays behind nor counts as used disk space.
    """
    path = Path(output).expanduser().absolute()
    try:
        path.name.encode()
    except UnicodeEncodeError:
        # safetensors and the Hub take names only as text.
        raise OutputError(f"The name {os.fsencode(path.name)!r} is not UTF-8. Choose another name.") from None
    parent = nearest_folder(path.parent)
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise OutputError(f"{output} cannot be created, as {parent} is not a folder that you can write to.")
    remove_leftover(path)
    _refuse_existing(path, overwrite)
    return path


def _refuse_existing(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise OutputError(f"{path} is a folder. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise OutputError(f"{path} exists. Choose another name, or replace it with --overwrite.")


def header_of(model: PreTrainedModel, tokenizer: Any, source: CheckpointSource | None) -> Header:
    """All of the file's metadata. A model that llama.cpp would run differently is refused.

    The model may be on the meta device. `tokenizer` may be a processor or None. `source` has the model's other files.
    """
    header, files, text_part = describe(model), SideFiles(source), text_tokenizer(tokenizer)
    task_templates = add_purpose(header, model, text_part, files)
    add_vocabulary(header, model, text_part, _public_name(source) or header.architecture)
    add_templates(header, find_templates(tokenizer, files) | task_templates)
    if header.generates:
        add_sampling(header, model.generation_config, model.config.get_text_config().vocab_size)
    return header


def _public_name(source: CheckpointSource | None) -> str | None:
    """The name on the Hub of the model that was quantized. A local name would be published with the file."""
    if source is None:
        return None
    report = source.report()
    repository = report.base_model if report is not None else source.hub_id
    return repository.rpartition("/")[2] if repository else None


def open_for_gguf(source: CheckpointSource) -> Tensors:
    """Any checkpoint that the plugin reads. Its config and its tokenizer are checked before a weight is downloaded."""
    require_gguf()
    header = header_of(build_meta_model(source, None), source.tokenizer(), source)
    if (opened := open_checkpoint(source)) is None:
        raise UnsupportedError(f"{source.name} is in a format that this plugin does not read. {ggml_types.REMEDY}")
    return Tensors(opened, header)


def write_gguf(
    source: CheckpointSource, output: PathArgument, overwrite: bool = False, progress: bool = False
) -> Exported:
    """Repack a checkpoint. Each way in which the file departs from it is a FallbackWarning."""
    path = check_file(output, overwrite)
    tensors = open_for_gguf(source)
    counts: Counter[str] = Counter()
    for entry in tensors.entries:
        counts[entry.kind] += math.prod(entry.shape)
    types = dict(counts.most_common())

    needed, free = (
        largest_file_bytes(tensors.header, tensors.entries),
        shutil.disk_usage(nearest_folder(path.parent)).free,
    )
    if needed > free:
        raise OutputError(f"{output} needs {size_text(needed)}, but {size_text(free)} are free there. Make room.")
    with draft_of(path) as draft:
        _write(draft, tensors, next(iter(types)), Progress(progress))
        # The user may have put something there in the meantime.
        _refuse_existing(path, overwrite)
        publish(draft, path)
    notes = tensors.notes()
    for note in notes:
        warnings.warn(note, FallbackWarning, stacklevel=2)
    return Exported(path, path.stat().st_size, types, notes, tensors.header.task, ollama_params(tensors.header))


def _write(path: Path, tensors: Tensors, label: str, progress: Progress) -> None:
    gguf, header, entries = require_gguf(), tensors.header, tensors.entries
    writer = gguf.GGUFWriter(path, header.architecture)
    writer.add_file_type(gguf.LlamaFileType[_LABELS.get(label, f"MOSTLY_{label}")])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in header.values.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for entry in entries:
        # With any dtype but uint8, the shape counts weights and not bytes.
        kind = gguf.GGMLQuantizationType[entry.kind]
        writer.add_tensor_info(entry.name, entry.shape, np.float32, entry.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress.stage("Writing GGUF", sum(entry.nbytes for entry in entries)) as advance:
            for entry in entries:
                writer.write_tensor_data(tensors.read(entry).numpy())
                advance(entry.nbytes)
    finally:
        writer.close()
