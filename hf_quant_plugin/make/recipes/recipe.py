"""The table of modifiers, and a recipe: a list of them."""

from dataclasses import dataclass

import yaml

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.make.algorithms import autoround, awq, gptq, qad, realign, rtn, smoothquant, spinquant, teq
from hf_quant_plugin.make.algorithms.modifier import Modifier, Quantizer

#: Every algorithm, by its name in recipes.
MODIFIERS: dict[str, type[Modifier]] = {
    cls.name: cls
    for cls in (
        spinquant.SpinQuant,
        smoothquant.SmoothQuant,
        awq.Awq,
        rtn.Rtn,
        gptq.Gptq,
        teq.Teq,
        realign.Realign,
        autoround.AutoRound,
        qad.Qad,
    )
}


@dataclass
class Recipe:
    modifiers: list[Modifier]
    #: The name, if this is a preset. Presets leave heads, routers and image or audio towers dense.
    preset: str | None = None

    def __post_init__(self) -> None:
        for modifier in self.modifiers:
            if isinstance(modifier, Quantizer) and modifier.config_groups:
                break
            if modifier.needs.scope == "block" and not isinstance(modifier, Quantizer):
                raise RecipeError(
                    f"{modifier.name} tunes quantized weights. Put it after a modifier with a scheme, such as "
                    "QuantizationModifier or GPTQModifier."
                )

    @property
    def quantizers(self) -> list[Quantizer]:
        return [modifier for modifier in self.modifiers if isinstance(modifier, Quantizer)]

    def to_yaml(self) -> str:
        """Plain YAML, one stage per modifier, with every setting written out."""
        stages = {}
        for index, modifier in enumerate(self.modifiers, 1):
            stages[f"step{index}_stage"] = {"default_modifiers": {modifier.name: modifier.to_dict()}}
        return yaml.safe_dump(stages, sort_keys=False, default_flow_style=None, width=120)
