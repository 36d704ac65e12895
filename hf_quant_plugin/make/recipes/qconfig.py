"""Neural Compressor's `qconfig.json` as a recipe. Every option is honoured, or refused by name."""

import re
from typing import Any, Literal

from pydantic import Field

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.make.algorithms.modifier import Modifier
from hf_quant_plugin.make.algorithms.rtn import Rtn
from hf_quant_plugin.make.algorithms.settings import Names, Strict
from hf_quant_plugin.make.algorithms.teq import Teq
from hf_quant_plugin.make.recipes.messages import expect_mapping, validate

#: Keys are Python tuples written as text. `.orig_layer` is left over from that tool's training wrapper.
KEY = re.compile(r"""\(\s*(['"])([^'"]+?)(?:\.orig_layer)?\1\s*,[^()]*\)""")
_HEADS = ("lm_head", "embed_out", "output_layer")
_GRID_OPTIONS = {name for name in Rtn.model_fields if "double_quant" in name} | {"use_full_range"}


class _LayerEntry(Strict):
    """One layer's entry, with Neural Compressor's defaults."""

    dtype: Literal["int", "int2", "int3", "int4", "int5", "int6", "int7", "int8"] = "int"
    bits: int = Field(4, ge=2, le=8)
    use_sym: bool = True
    group_size: int = Field(32, ge=-1)
    group_dim: Literal[1] = 1
    use_full_range: bool = False
    use_mse_search: bool = False
    use_layer_wise: bool = False
    use_double_quant: bool = False
    double_quant_dtype: Literal["int"] = "int"
    double_quant_bits: int = 8
    double_quant_use_sym: bool = True
    double_quant_group_size: int = 256
    quant_lm_head: bool = False
    absorb_to_layer: dict[str, Names] = Field(default_factory=dict)
    folding: bool = True
    # Its bookkeeping.
    model_path: Any = Field(None, exclude=True)
    non_tunable_params: Any = Field(None, exclude=True)
    white_list: Any = Field(None, exclude=True)


def read_qconfig(data: dict[str, Any]) -> list[Modifier]:
    """One modifier for each distinct set of options, with its layers as targets."""
    alike: dict[tuple[str, str], tuple[_LayerEntry, list[str]]] = {}
    for key, entry in data.items():
        if not (match := KEY.fullmatch(key.strip())):
            raise RecipeError(
                f"The qconfig key {key!r:.80} is not of the form \"('layer name', 'Linear')\"; correct it."
            )
        name, entry = match[2], expect_mapping(entry, key)
        if list(entry) not in (["teq"], ["rtn"]):
            raise RecipeError(f"{name} asks for {' and '.join(entry) or 'nothing'}; a qconfig may use teq or rtn.")
        ((algorithm, raw),) = entry.items()
        raw = expect_mapping(raw, f"{name}.{algorithm}")
        if raw.get("dtype") == "fp32":
            continue
        options = validate(_LayerEntry, raw, f"{name}.{algorithm}")
        if options.quant_lm_head or name.rpartition(".")[2] not in _HEADS:
            alike.setdefault((algorithm, options.model_dump_json()), (options, []))[1].append(name)
    return [_modifier(algorithm, options, names) for (algorithm, _), (options, names) in alike.items()]


def _modifier(algorithm: str, options: _LayerEntry, names: list[str]) -> Modifier:
    where = f"{names[0]}.{algorithm}"
    weights = {
        "num_bits": int(options.dtype.removeprefix("int") or options.bits),  # dtype wins there too
        "symmetric": options.use_sym,
        "group_size": options.group_size,
        "observer": "mse" if options.use_mse_search else None,
    }
    fields = options.model_dump(include=_GRID_OPTIONS)
    fields["config_groups"] = {"group_0": {"targets": names, "weights": weights}}
    if algorithm == "rtn":  # use_layer_wise asks for what the runner always does
        if options.absorb_to_layer:
            raise RecipeError(f"{where}: absorb_to_layer is for teq; remove it.")
        return validate(Rtn, fields, where)
    if options.use_layer_wise:
        raise RecipeError(f"{where}: use_layer_wise cannot be true, since TEQ trains the whole model; set it to false.")
    pairs = [[balance, smooth] for smooth, balance in options.absorb_to_layer.items() if balance != [smooth]]
    return validate(Teq, {**fields, "folding": options.folding, "mappings": pairs or None}, where)
