"""Writing a checkpoint as a GGUF file, one tensor at a time."""

import shutil
import warnings
from pathlib import Path

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.gguf.container import require_gguf
from hf_quant_plugin.checkpoint.gguf.header import IS_FOLDED, Header
from hf_quant_plugin.checkpoint.gguf.table import describe
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tokenizer import text_tokenizer
from hf_quant_plugin.errors import FallbackWarning, OutputError, UnsupportedError
from hf_quant_plugin.loading.history import has_own_code
from hf_quant_plugin.loading.meta_model import build_meta_model
from hf_quant_plugin.loading.streaming import open_checkpoint
from hf_quant_plugin.utils.files import nearest_folder
from hf_quant_plugin.utils.progress import Progress
from hf_quant_plugin.utils.wording import size_text
from hf_quant_plugin.write.runtimes.file_format import drafted
from hf_quant_plugin.write.runtimes.llamacpp import ggml_types
from hf_quant_plugin.write.runtimes.llamacpp.chat_templates import add_templates, find_templates
from hf_quant_plugin.write.runtimes.llamacpp.mixes import MIXES, smallest_mix_around
from hf_quant_plugin.write.runtimes.llamacpp.purpose import add_purpose
from hf_quant_plugin.write.runtimes.llamacpp.repacking import Repacker
from hf_quant_plugin.write.runtimes.llamacpp.sampling import add_sampling
from hf_quant_plugin.write.runtimes.llamacpp.side_files import SideFiles
from hf_quant_plugin.write.runtimes.llamacpp.tensor_table import largest_file_bytes
from hf_quant_plugin.write.runtimes.llamacpp.tokenizer_metadata import add_vocabulary

#: A file's type is written to `general.file_type` as MOSTLY_ and its name. These are the exceptions.
_LABELS = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}


def header_of(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None, source: CheckpointSource | None
) -> Header:
    """The metadata of a model's GGUF file. A model that llama.cpp would run differently is refused.

    The model may be on the meta device. `source` is the checkpoint that has the model's other files.
    """
    header = describe(model)
    if has_own_code(model):
        name = type(model).__name__
        raise UnsupportedError(f"llama.cpp does not run the repository's own {name}; leave out --trust-remote-code.")
    if source is not None and source.folds():
        header.values[IS_FOLDED] = True
    files = SideFiles(source)
    text_part = text_tokenizer(tokenizer)
    task_templates = add_purpose(header, model, text_part, files)
    add_vocabulary(header, model, text_part, _public_name(source) or header.architecture)
    add_templates(header, find_templates(tokenizer, files) | task_templates)
    if header.generates:
        add_sampling(header, model.generation_config, model.config.get_text_config().vocab_size)
    return header


def _public_name(source: CheckpointSource | None) -> str | None:
    """The Hub name of the model that was quantized, or None. A local name must not be published with the file."""
    if source is None:
        return None
    report = source.report()
    repository = report.base_model if report is not None else source.hub_id
    return repository.rpartition("/")[2] if repository else None


def open_for_gguf(source: CheckpointSource) -> Repacker:
    """Open any checkpoint that the plugin reads, for repacking as GGUF.

    Its config and its tokenizer are checked before a weight is downloaded.
    """
    require_gguf()
    header = header_of(build_meta_model(source, None), source.tokenizer(), source)
    if (opened := open_checkpoint(source)) is None:
        raise UnsupportedError(f"{source.name} is in a format that this plugin does not read. {ggml_types.REMEDY}")
    return Repacker(opened, header)


def file_type_of(repacker: Repacker, mix: str | None) -> str:
    """The name of a file's type, such as Q4_K_M. `mix` is the one for whose size the checkpoint was made, if any.

    Otherwise a file with K types or IQ4_XS is named for the smallest of llama.cpp's mixes that is no smaller, and any
    other file for the type that holds most of its weights.
    """
    if mix is not None and mix in MIXES:
        return mix
    kinds = list(repacker.weight_counts())
    if any(ggml_types.BLOCK_SIZES[kind][0] == ggml_types.BLOCK_SIZES["Q4_K"][0] for kind in kinds):
        return smallest_mix_around(repacker.header, repacker.entries)
    return kinds[0]


def write_file(repacker: Repacker, path: Path, file_type: str, overwrite: bool, progress: bool) -> None:
    """Write an opened checkpoint to `path`, and warn of each way in which the file departs from the checkpoint."""
    needed = largest_file_bytes(repacker.header, repacker.entries)
    free = shutil.disk_usage(nearest_folder(path.parent)).free
    if needed > free:
        raise OutputError(f"{path} needs {size_text(needed)}, but {size_text(free)} are free there. Make room.")
    with drafted(path, overwrite) as draft:
        _write_draft(draft, repacker, file_type, Progress(progress))
    for note in repacker.notes():
        warnings.warn(note, FallbackWarning, stacklevel=3)


def _write_draft(path: Path, repacker: Repacker, file_type: str, progress: Progress) -> None:
    gguf = require_gguf()
    header, entries = repacker.header, repacker.entries
    writer = gguf.GGUFWriter(path, header.architecture)
    writer.add_file_type(gguf.LlamaFileType[_LABELS.get(file_type, f"MOSTLY_{file_type}")])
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
                writer.write_tensor_data(repacker.read(entry).numpy())
                advance(entry.nbytes)
    finally:
        writer.close()
