"""llama.cpp as a runtime, and GGUF as its file format."""

import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.gguf.header import FileTask
from hf_quant_plugin.checkpoint.gguf.links import column_runs
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.write.runtimes.base import Role, Runtime, integers, named_grids
from hf_quant_plugin.write.runtimes.file_format import ExportedFile, FileFormat, SizeEstimator, check_file
from hf_quant_plugin.write.runtimes.llamacpp.ggml_types import BLOCK_COLUMNS, BLOCK_SIZES, INTEGER_TYPES, block_type
from hf_quant_plugin.write.runtimes.llamacpp.gguf_writer import (
    file_type_of,
    header_of,
    open_for_gguf,
    require_gguf,
    write_file,
)
from hf_quant_plugin.write.runtimes.llamacpp.mixes import MIXES, in_mix
from hf_quant_plugin.write.runtimes.llamacpp.sampling import ollama_params
from hf_quant_plugin.write.runtimes.llamacpp.tensor_table import largest_file_bytes, lay_out, planned_file_bytes
from hf_quant_plugin.write.runtimes.vllm.preset_rules import VllmPresetRules

#: The names that Ollama accepts, as `owner/model:tag`.
_OLLAMA_NAME = re.compile(r"\w[\w-]{0,79}/\w[\w.-]{0,79}:\w[\w.-]{0,79}", re.ASCII)


@dataclass(frozen=True)
class ExportedGguf(ExportedFile):
    """A GGUF file that has been written."""

    task: FileTask
    #: The model's sampling settings, by Ollama's names.
    ollama_params: dict[str, Any]
    #: The name in the file's `general.file_type`, such as Q4_K_M.
    file_type: str

    @property
    def label(self) -> str:
        """The file's type, which the Hub and Ollama look for at the end of its name."""
        return self.file_type

    @property
    def side_files(self) -> dict[str, dict[str, Any]]:
        """The file `params`, from which Ollama reads a Hub model's sampling settings, if the model has any."""
        return {"params": self.ollama_params} if self.ollama_params else {}

    def commands(self, repo_id: str, file_name: str, others: Collection[str] = ()) -> dict[str, str]:
        """The commands that run the published file in llama.cpp and, if the model writes text, in Ollama."""
        location = ["--hf-repo", repo_id, "--hf-file", file_name]
        if self.task != "text":
            mode = "--embeddings" if self.task == "embedding" else "--reranking"
            return {"llama.cpp": shlex.join(["llama-server", *location, mode])}
        # The type is a tag too, if it leads to this file alone.
        ending = Path(file_name).stem.rpartition("-")[2]
        label = ending if ending in MIXES else self.label
        is_only_one = label in file_name and not any(label in name.upper() for name in others)
        tag = label if is_only_one else file_name
        if _OLLAMA_NAME.fullmatch(f"{repo_id}:{tag}"):
            ollama = [shlex.join(["ollama", "run", f"hf.co/{repo_id}:{tag}"])]
        else:
            ollama = [
                shlex.join(["hf", "download", repo_id, file_name, "--local-dir", "."]),
                shlex.join(["mv", f"./{file_name}", "ollama-model.gguf"]),
                "echo 'FROM ./ollama-model.gguf' > Modelfile",
                "ollama create quantized && ollama run quantized",
            ]
        return {"llama.cpp": shlex.join(["llama-cli", *location]), "Ollama": "\n".join(ollama)}

    def details(self) -> dict[str, Any]:
        """The facts about the file that `--json` shows, including its task and its settings for Ollama."""
        return super().details() | {"file_type": self.file_type, "task": self.task, "ollama_params": self.ollama_params}


class Gguf(FileFormat):
    """GGUF, the file format of llama.cpp and Ollama."""

    name = "gguf"
    title = "GGUF"
    suffix = ".gguf"
    runtime = "llama.cpp"
    adapter_advice = "Write it to a folder, and give that to llama.cpp's convert_lora_to_gguf.py."
    how_checked = "The tests of hf-quant-plugin run small models of its architecture in llama.cpp."
    install_pages = MappingProxyType(
        {"llama.cpp": "https://github.com/ggml-org/llama.cpp", "Ollama": "https://ollama.com/download"}
    )
    mixes = tuple(MIXES)

    def require(self) -> None:
        """Raise if the `gguf` package is not installed."""
        require_gguf()

    def size_estimator(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
        source: CheckpointSource | None,
    ) -> SizeEstimator:
        """A function that gives the size of the GGUF file for any plan of this dense model."""
        return partial(planned_file_bytes, header_of(model, tokenizer, source), model)

    def mix_bytes(
        self,
        mix: str,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
        source: CheckpointSource | None,
    ) -> int:
        """The size of the file that llama-quantize makes of this dense model, for a mix such as Q4_K_M."""
        header = header_of(model, tokenizer, source)
        return largest_file_bytes(header, in_mix(mix, header, lay_out(header, model, {}, lambda *_: "F32")))

    def check_source(self, source: CheckpointSource) -> None:
        """Raise if GGUF cannot hold the checkpoint's architecture, its tokenizer or one of its schemes."""
        open_for_gguf(source)

    def write(
        self, source: CheckpointSource, output: PathArgument, overwrite: bool = False, progress: bool = False
    ) -> ExportedGguf:
        """Repack a checkpoint as a GGUF file. Each way in which the file departs from it is a FallbackWarning."""
        path = check_file(output, overwrite)
        repacker = open_for_gguf(source)
        report = source.report()
        file_type = file_type_of(repacker, None if report is None else report.mix)
        write_file(repacker, path, file_type, overwrite, progress)
        header = repacker.header
        return ExportedGguf(
            self,
            path,
            path.stat().st_size,
            repacker.weight_counts(),
            repacker.notes(),
            header.task,
            ollama_params(header),
            file_type,
        )


class LlamaCpp(Runtime):
    """llama.cpp and the programs that are built on it, such as Ollama."""

    name = title = Gguf.runtime
    file_format = Gguf()
    #: The file is repacked from a checkpoint folder, which the user may also keep and serve with vLLM.
    preset_rules = VllmPresetRules()
    preset_group_size = BLOCK_COLUMNS
    preset_embedding_bits = 8

    def candidate_grids(self, role: Role, columns: int) -> list[QuantArgs]:
        """The grids of GGUF's types. Where a row is no multiple of 256, those with blocks of 32 stand in for others."""
        plain = [integers(bits, BLOCK_COLUMNS) for bits in INTEGER_TYPES.values()]
        if columns % BLOCK_SIZES["Q4_K"][0] == 0:
            return plain + named_grids("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K")
        return plain + named_grids("IQ4_NL", "Q5_1")

    def column_runs(self, model: PreTrainedModel) -> dict[str, int]:
        """For each Linear whose columns a GGUF file reorders, how many stay together."""
        return column_runs(model)

    def weight_bytes(self, args: QuantArgs, rows: int, columns: int, dtype: torch.dtype) -> int:
        """The bytes of a weight's blocks in a GGUF file."""
        block, size = BLOCK_SIZES[block_type("a layer", Scheme(weights=args), columns)]
        return rows * columns // block * size
