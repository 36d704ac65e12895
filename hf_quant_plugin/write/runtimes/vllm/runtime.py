"""vLLM as a runtime."""

from collections.abc import Sequence

from transformers import PreTrainedModel

from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.modeling.fused import fused_sets, model_type_of
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.write.runtimes.base import Role, Server, integers
from hf_quant_plugin.write.runtimes.served_layers import ServedLayer, fused_modules
from hf_quant_plugin.write.runtimes.vllm.layers import has_dense_head, has_dense_tables, layer_refusals
from hf_quant_plugin.write.runtimes.vllm.preset_rules import VllmPresetRules
from hf_quant_plugin.write.runtimes.vllm.schemes import MARLIN_GROUP_SIZES
from hf_quant_plugin.write.runtimes.vllm.verdict import VLLM_VERSION, VllmVerdict, check_serving

_GROUPS_OR_ROWS = (*MARLIN_GROUP_SIZES, None)
#: Linears and experts get the grids of the Marlin kernels.
_GRIDS: dict[Role, list[QuantArgs]] = {
    "linear": [
        *(integers(bits, size) for bits in (4, 8) for size in _GROUPS_OR_ROWS),
        *(integers(4, size, symmetric=False) for size in MARLIN_GROUP_SIZES),
    ],
    "expert": [integers(bits, size) for bits in (4, 8) for size in MARLIN_GROUP_SIZES],
    "table": [integers(bits, size) for bits in (2, 4, 8) for size in _GROUPS_OR_ROWS],
}


class Vllm(Server):
    """The vLLM server, which loads compressed-tensors folders. The plugin knows its rules, and never imports it."""

    name = "vllm"
    title = "vLLM"
    how_checked = "It was checked against rules that are tested on small models in vLLM's loader."
    preset_rules = VllmPresetRules()
    stores_head_apart = True

    def candidate_grids(self, role: Role, columns: int) -> list[QuantArgs]:
        """The integer grids that vLLM runs on its usual kernels, for a weight with this role."""
        return _GRIDS[role]

    def layers_sharing_a_scheme(self, layers: Sequence[ServedLayer], model_type: str) -> list[list[ServedLayer]]:
        """The layers, grouped into vLLM's modules. One kernel runs all projections of a block's experts."""
        return fused_modules(layers, model_type)

    def takes_layers(self, members: Sequence[ServedLayer], model_type: str) -> bool:
        """Whether vLLM loads one of its modules, given its layers' roles, shapes and scheme."""
        return not any(layer_refusals(members, model_type))

    def dense_embeddings(self, tables: Sequence[str], head: str | None, model_type: str) -> list[str]:
        """The tables and the head that vLLM loads only dense. It packs no table but the first, the input embedding."""
        dense = list(tables if has_dense_tables(model_type) else tables[1:])
        if head is not None and has_dense_head(model_type):
            dense.append(head)
        return dense

    def verdict(self, model: PreTrainedModel, config: CompressedConfig | None) -> VllmVerdict:
        """The verdict on whether vLLM loads a checkpoint, and at which tensor-parallel sizes."""
        return check_serving(model, config)

    def command(self, name: str, trust_remote_code: bool) -> list[str]:
        """The words of the `vllm serve` command for a model."""
        words = ["vllm", "serve", name]
        if trust_remote_code:
            words.append("--trust-remote-code")
        return words

    def conversion_warning(self, model: PreTrainedModel, config: CompressedConfig) -> str | None:
        """The verdict's problems with a converted checkpoint, and those that only its NVFP4 global scales show."""
        if problems := check_serving(model, config).problems + _unshared_global_scales(model):
            return f"vLLM {VLLM_VERSION} would refuse or misread the result. {' '.join(problems)}"
        return None


def _unshared_global_scales(model: PreTrainedModel) -> list[str]:
    """A list with one problem if layers that vLLM fuses have different NVFP4 global scales, and otherwise none."""
    scales = {}
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear) and "weight_global_scale" in module.stored_tensors():
            scales[name] = module.stored_tensors()["weight_global_scale"].item()
    for first, *others in fused_sets(scales, model_type_of(model)):
        if any(scales[name] != scales[first] for name in others):
            return [f"It keeps one NVFP4 global scale for {first} and the layers fused with it, whose scales differ."]
    return []
