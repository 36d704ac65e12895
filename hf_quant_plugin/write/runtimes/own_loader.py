"""The runtime that applies when the user names none: transformers, with this plugin's loader and kernels."""

from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.stock_loader import has_packed_table, stock_refusal
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.write.runtimes.base import PlannedModel, Role, Runtime, integers, named_grids
from hf_quant_plugin.write.runtimes.table import servers
from hf_quant_plugin.write.runtimes.vllm.preset_rules import VllmPresetRules


class OwnLoader(Runtime):
    """transformers with this plugin, which reads every checkpoint that the plugin writes."""

    name = title = "hf-quant-plugin"
    #: Most checkpoints are served by vLLM in the end, so presets keep to its rules without being asked.
    preset_rules = VllmPresetRules()
    rescales_adapters = True
    suggests_packed_embeddings = True

    def candidate_grids(self, role: Role, columns: int) -> list[QuantArgs]:
        """Integers of 2 to 8 bits, per row or in groups of whole vectors of 32 weights, and llama.cpp's best grids.

        Experts get no integers with zero points, which stock transformers would drop.
        """
        divisors = [size for size in range(32, min(columns, 257), 32) if columns % size == 0]
        largest = {max((size for size in divisors if size <= limit), default=None) for limit in (32, 64, 128, 256)}
        sizes = [*sorted(filter(None, largest)), None]
        symmetries = [True] if role == "expert" else [True, False]
        plain = [integers(bits, size, symmetric) for bits in range(2, 9) for size in sizes for symmetric in symmetries]
        return plain + named_grids("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K")

    def check(self, planned: PlannedModel) -> list[str]:
        """Return a note on which other programs can load the planned model, if it is an unusual one."""
        if not planned.is_unusual:
            return []
        model, config = planned.packed()
        readers = [
            "Without the plugin it can" if loads_without_plugin(model, config) else "Without the plugin it cannot"
        ]
        for server in servers():
            if server.verdict(model, config).problems:
                readers.append(f"{server.title} cannot; --runtime {server.name} makes one that it can")
            else:
                readers.append(f"{server.title} can")
        return [f"transformers with hf-quant-plugin reads this checkpoint. {', and '.join(readers)}."]


def loads_without_plugin(model: PreTrainedModel, config: CompressedConfig | None) -> bool:
    """Whether stock transformers with compressed-tensors gets past the features on which it is known to raise."""
    return config is None or not (has_packed_table(model) or stock_refusal(model, config, DiskNames(model)))
