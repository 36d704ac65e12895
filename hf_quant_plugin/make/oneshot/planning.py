"""Planning a run: from a recipe and the options to a Plan, and to the tensors and the size that it will store.

Planning needs only the model's shapes.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint import unused as unused_tensors
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.oneshot.installing import packed_meta_model
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.allocation import Allocation, Target
from hf_quant_plugin.make.recipes.choices import with_choices
from hf_quant_plugin.make.recipes.diagnostics import dense_tables_note
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.make.recipes.resolve import resolve
from hf_quant_plugin.utils.defaults import DEFAULT_PRESET
from hf_quant_plugin.write.runtimes.base import PlannedModel
from hf_quant_plugin.write.runtimes.file_format import SizeEstimator
from hf_quant_plugin.write.runtimes.table import get_runtime
from hf_quant_plugin.write.saving.checkpoint_writer import MAX_SHARD_BYTES
from hf_quant_plugin.write.saving.shard_writer import largest_file_bytes
from hf_quant_plugin.write.saving.stored_keys import StoredKeys


class Planner:
    """The maker of plans for one dense model, whose experts are split.

    `options` are those that `choices.options_for` gives. `source` and `unused` are those of the model's Provenance.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        options: Options,
        source: CheckpointSource | None = None,
        unused: Mapping[str, Stored] | None = None,
        max_shard_bytes: int = MAX_SHARD_BYTES,
    ) -> None:
        self.model = model
        self.options = options
        self.source = source
        self.unused = unused or {}
        self.max_shard_bytes = max_shard_bytes
        self.runtime = get_runtime(options.runtime)

    def plan(self, recipe: Recipe) -> Plan:
        """The plan for a recipe as the options change it, checked against the runtime."""
        options = self.options
        if options.has_target or recipe.mix:
            if recipe.preset != DEFAULT_PRESET:
                raise RecipeError(
                    "A size target chooses the schemes itself. Leave out the recipe; --method still applies."
                )
            target = self._target(recipe.mix)
            return Allocation(self.model, target, options, self.runtime, self.file_bytes, self._checked).choose()
        recipe = with_choices(recipe, self.model, options, self.runtime)
        plan = resolve(recipe, self.model, options.group_size, self.runtime)
        if options.changes_recipe:
            plan.recipe.preset = None
        if self.runtime.suggests_packed_embeddings and not options.embedding_bits:
            plan.notes += dense_tables_note(plan, self.model)
        return self._checked(plan)

    def _target(self, mix: str | None) -> Target:
        """The size that the weights must fit in: that of the runtime's own file for a mix, or else the options'."""
        if mix is None:
            count = sum(parameter.numel() for parameter in self.model.parameters())
            return Target(self.options.size or math.floor((self.options.bits or 0) * count / 8))
        assert self.runtime.file_format is not None
        tokenizer = find_tokenizer(self.options.tokenizer, self.source)
        return Target(self.runtime.file_format.mix_bytes(mix, self.model, tokenizer, self.source), mix)

    def _checked(self, plan: Plan) -> Plan:
        """The plan with the runtime's notes added. The runtime raises if it could not run the result."""
        is_unusual = self.options.has_target or any(layer.tables for layer in plan.weights)
        planned = PlannedModel(partial(self.packed, plan), partial(self.file_bytes, plan), is_unusual)
        plan.notes += self.runtime.check(planned)
        return plan

    def packed(self, plan: Plan) -> tuple[PreTrainedModel, CompressedConfig | None]:
        """The quantized model on the meta device, and its config, which is None if the recipe only smooths."""
        model = packed_meta_model(self.model, plan, {})
        config = getattr(getattr(model.config, "quantization_config", None), "checkpoint", None)
        if config is None:
            return model, None
        ignore = unused_tensors.ignore_entries(self.unused)
        return model, replace(config, ignore=tuple(dict.fromkeys([*config.ignore, *ignore])))

    def tensors(self, plan: Plan) -> dict[str, Tensor]:
        """A tensor on the meta device for each tensor that the plan's checkpoint will store, by its name."""
        layout = StoredKeys(LazyState.of(self.packed(plan)[0]), self.source, values=False).placeholders()
        return {name: stored.placeholder() for name, stored in self.unused.items()} | layout

    def file_bytes(self, plan: Plan) -> int:
        """The size of the plan's weights on disk: in the runtime's own file if it has one, else in safetensors."""
        if self._size_of_runtimes_file is not None:
            return self._size_of_runtimes_file(plan.layers)
        return largest_file_bytes(self.tensors(plan), self.max_shard_bytes)

    @cached_property
    def _size_of_runtimes_file(self) -> SizeEstimator | None:
        if self.runtime.file_format is None:
            return None
        tokenizer = find_tokenizer(self.options.tokenizer, self.source)
        return self.runtime.file_format.size_estimator(self.model, tokenizer, self.source)
