"""From a recipe and the options to a Plan, and what that plan will store. Only shapes are needed."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from hf_quant_plugin.checkpoint import unused as unused_tensors
from hf_quant_plugin.checkpoint.shards import largest_file_bytes
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.oneshot.installing import packed_meta_model
from hf_quant_plugin.make.recipes.allocation import Allocation
from hf_quant_plugin.make.recipes.choices import with_choices
from hf_quant_plugin.make.recipes.diagnostics import dense_tables_note
from hf_quant_plugin.make.recipes.load_recipe import DEFAULT_PRESET
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.make.recipes.resolve import resolve
from hf_quant_plugin.utils.options import Options
from hf_quant_plugin.write.runtimes.llamacpp.gguf_writer import header_of
from hf_quant_plugin.write.runtimes.llamacpp.header import Header
from hf_quant_plugin.write.runtimes.llamacpp.tensor_table import planned_file_bytes
from hf_quant_plugin.write.runtimes.vllm.verdict import check_serving, readers
from hf_quant_plugin.write.saving.checkpoint_writer import MAX_SHARD_BYTES
from hf_quant_plugin.write.saving.stored_keys import StoredKeys


class Planner:
    """`model` is dense and has its experts split. `source` and `unused` are those of its Provenance."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        source: CheckpointSource | None = None,
        unused: Mapping[str, Stored] | None = None,
        max_shard_bytes: int = MAX_SHARD_BYTES,
    ) -> None:
        self.model, self.options, self.source, self.unused = model, options, source, unused or {}
        self.max_shard_bytes = max_shard_bytes

    def plan(self, recipe: Recipe) -> Plan:
        options = self.options
        if options.has_target:
            if recipe.preset != DEFAULT_PRESET:
                raise RecipeError(
                    "A size target chooses the schemes itself. Leave out the recipe; --method still applies."
                )
            return Allocation(self.model, options, self.file_bytes, self._finish).choose()
        plan = resolve(with_choices(recipe, self.model, options), self.model, options.group_size)
        if options.changes_recipe:
            plan.recipe.preset = None
        if not options.embedding_bits and not options.runtime:
            plan.notes += dense_tables_note(plan, self.model)
        return self._finish(plan)

    def _finish(self, plan: Plan) -> Plan:
        """Hold the plan to its runtime, or else say who reads it."""
        options = self.options
        if options.runtime == "vllm":
            if problems := check_serving(*self.packed(plan)).problems:
                raise RecipeError(f"vLLM could not load the result. {' '.join(problems)} Or leave out --runtime.")
        elif options.runtime == "llama.cpp":
            self.file_bytes(plan)  # It refuses what a GGUF file cannot hold.
        elif options.runtime is None and (options.has_target or any(layer.tables for layer in plan.weights)):
            plan.notes.append(readers(*self.packed(plan)))
        return plan

    def packed(self, plan: Plan) -> tuple[Any, CompressedConfig | None]:
        """The quantized model on the meta device, and its config, which is None if the recipe only smooths."""
        model = packed_meta_model(self.model, plan, {})
        config = getattr(getattr(model.config, "quantization_config", None), "checkpoint", None)
        ignore = unused_tensors.ignore_entries(self.unused)
        return model, config and replace(config, ignore=tuple(dict.fromkeys([*config.ignore, *ignore])))

    def tensors(self, plan: Plan) -> dict[str, Tensor]:
        """A placeholder for each stored tensor."""
        layout = StoredKeys(LazyState.of(self.packed(plan)[0]), self.source, values=False).placeholders()
        return {name: stored.placeholder() for name, stored in self.unused.items()} | layout

    @cached_property
    def _gguf_header(self) -> Header:
        return header_of(self.model, find_tokenizer(self.options.tokenizer, self.source), self.source)

    def file_bytes(self, plan: Plan) -> int:
        if self.options.runtime == "llama.cpp":
            return planned_file_bytes(self._gguf_header, self.model, plan.layers)
        return largest_file_bytes(self.tensors(plan), self.max_shard_bytes)
