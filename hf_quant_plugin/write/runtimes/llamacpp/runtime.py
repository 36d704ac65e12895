"""llama.cpp as a runtime, and GGUF as its file format."""

import re
import shlex
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.gguf.header import FileTask
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.write.runtimes.base import IntegerGrid, Role, Runtime
from hf_quant_plugin.write.runtimes.file_format import ExportedFile, FileFormat, SizeEstimator, check_file
from hf_quant_plugin.write.runtimes.llamacpp.ggml_types import BLOCK_COLUMNS, INTEGER_TYPES
from hf_quant_plugin.write.runtimes.llamacpp.gguf_writer import header_of, open_for_gguf, require_gguf, write_file
from hf_quant_plugin.write.runtimes.llamacpp.sampling import ollama_params
from hf_quant_plugin.write.runtimes.llamacpp.tensor_table import planned_file_bytes
from hf_quant_plugin.write.runtimes.vllm.preset_rules import VllmPresetRules

#: The names that Ollama accepts, as `owner/model:tag`.
_OLLAMA_NAME = re.compile(r"\w[\w-]{0,79}/\w[\w.-]{0,79}:\w[\w.-]{0,79}", re.ASCII)


@dataclass(frozen=True)
class ExportedGguf(ExportedFile):
    """A GGUF file that has been written."""

    task: FileTask
    #: The model's sampling settings, by Ollama's names.
    ollama_params: dict[str, Any]

    @property
    def side_files(self) -> dict[str, dict[str, Any]]:
        """The file `params`, from which Ollama reads a Hub model's sampling settings, if the model has any."""
        return {"params": self.ollama_params} if self.ollama_params else {}

    def commands(self, repo_id: str, file_name: str) -> dict[str, str]:
        """The commands that run the published file in llama.cpp and, if the model writes text, in Ollama."""
        location = ["--hf-repo", repo_id, "--hf-file", file_name]
        if self.task != "text":
            mode = "--embeddings" if self.task == "embedding" else "--reranking"
            return {"llama.cpp": shlex.join(["llama-server", *location, mode])}
        if _OLLAMA_NAME.fullmatch(f"{repo_id}:{self.path.name}"):
            ollama = [shlex.join(["ollama", "run", f"hf.co/{repo_id}:{file_name}"])]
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
        return super().details() | {"task": self.task, "ollama_params": self.ollama_params}


class Gguf(FileFormat):
    """GGUF, the file format of llama.cpp and Ollama."""

    name = "gguf"
    title = "GGUF"
    suffix = ".gguf"
    runtime = "llama.cpp"
    adapter_advice = "Write it to a folder, and give that to llama.cpp's convert_lora_to_gguf.py."
    how_checked = "The tests of hf-quant-plugin run small models of its architecture in llama.cpp."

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

    def check_source(self, source: CheckpointSource) -> None:
        """Raise if GGUF cannot hold the checkpoint's architecture, its tokenizer or one of its schemes."""
        open_for_gguf(source)

    def write(
        self, source: CheckpointSource, output: PathArgument, overwrite: bool = False, progress: bool = False
    ) -> ExportedGguf:
        """Repack a checkpoint as a GGUF file. Each way in which the file departs from it is a FallbackWarning."""
        path = check_file(output, overwrite)
        repacker = open_for_gguf(source)
        write_file(repacker, path, overwrite, progress)
        header = repacker.header
        return ExportedGguf(
            self,
            path,
            path.stat().st_size,
            repacker.weight_counts(),
            repacker.notes(),
            header.task,
            ollama_params(header),
        )


class LlamaCpp(Runtime):
    """llama.cpp and the programs that are built on it, such as Ollama."""

    name = title = Gguf.runtime
    file_format = Gguf()
    #: The file is repacked from a checkpoint folder, which the user may also keep and serve with vLLM.
    preset_rules = VllmPresetRules()
    preset_group_size = BLOCK_COLUMNS
    preset_embedding_bits = 8

    def integer_grids(self, role: Role, columns: int) -> list[IntegerGrid]:
        """The grids of GGUF's integer block types: Q4_0, Q5_0 and Q8_0."""
        return [IntegerGrid(bits, BLOCK_COLUMNS, symmetric=True) for bits in INTEGER_TYPES.values()]
