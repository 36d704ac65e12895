"""The Recipe class, and the table of the modifiers that a recipe can list."""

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
    """The modifiers to apply to a model, in order."""

    modifiers: list[Modifier]
    #: The preset's name, if the recipe is one. Presets leave heads, routers and image or audio towers dense.
    preset: str | None = None
    #: The name of a runtime's mix of types, such as Q4_K_M. Such a recipe is a size target: the size of that file.
    mix: str | None = None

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
        """The recipe's modifiers that round weights, as opposed to those that smooth, rotate or tune them."""
        return [modifier for modifier in self.modifiers if isinstance(modifier, Quantizer)]

    def to_yaml(self) -> str:
        """The recipe as plain YAML, with one stage for each modifier and every setting written out."""
        stages = {}
        for index, modifier in enumerate(self.modifiers, 1):
            stages[f"step{index}_stage"] = {"default_modifiers": {modifier.name: modifier.to_dict()}}
        return yaml.safe_dump(stages, sort_keys=False, default_flow_style=None, width=120)
