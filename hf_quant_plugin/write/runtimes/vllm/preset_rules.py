"""How presets adapt to a model so that vLLM loads the result."""

from collections.abc import Sequence

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.write.runtimes.base import PresetRules
from hf_quant_plugin.write.runtimes.served_layers import ServedLayer
from hf_quant_plugin.write.runtimes.vllm import layers, schemes


class VllmPresetRules(PresetRules):
    """The rules of `schemes.py` and `layers.py`, in the form in which presets ask for them."""

    title = "vLLM"

    def is_always_dense(self, name: str) -> bool:
        """Whether vLLM builds the Linear of this name without its quantization config."""
        return layers.is_always_dense(name)

    def with_format(self, scheme: Scheme, routed: bool) -> Scheme:
        """The scheme in the storage format in which vLLM takes it."""
        return schemes.with_served_format(scheme, routed)

    def required_group_size(self, scheme: Scheme) -> tuple[int, str] | None:
        """The group size of vLLM's W4AFP8 kernel, and the reason. Other schemes leave the size free."""
        if schemes.is_w4afp8(scheme):
            return schemes.W4AFP8_GROUP_SIZE, "the only one that vLLM takes for W4AFP8"
        return None

    def takes_experts(self, scheme: Scheme, experts: Sequence[ServedLayer], model_type: str) -> bool:
        """Whether vLLM has a method for experts in this scheme, and for W4AFP8 also in these shapes."""
        scheme = schemes.with_served_format(scheme, routed=True)
        if schemes.scheme_refusal(scheme, routed=True):
            return False
        return not (schemes.is_w4afp8(scheme) and any(layers.layer_refusals(experts, model_type)))

    def reason_to_stay_dense(self, module: Sequence[ServedLayer], model_type: str) -> str | None:
        """The first reason why vLLM could not run a fused module with its layers' schemes, if there is one."""
        for reason, _ in layers.layer_refusals(module, model_type):
            return reason
        if len({layer.scheme is None for layer in module}) > 1:
            return "vLLM fuses them with a dense layer"
        if layers.misses_w4afp8_kernel(module):
            return "vLLM's W4AFP8 kernel does not take their number of outputs"
        return None
