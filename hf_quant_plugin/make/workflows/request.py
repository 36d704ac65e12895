"""What a user has asked of `quantize_and_push` or `hf-quant quantize`."""

import hashlib
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from hf_quant_plugin.make.evaluation.harness import Harness
from hf_quant_plugin.make.evaluation.samples import EvaluationData
from hf_quant_plugin.make.oneshot.streamed import local_inputs
from hf_quant_plugin.make.options import QuantizeOptions
from hf_quant_plugin.make.options.declaration import checked_values, part_of
from hf_quant_plugin.make.options.pushing import CheckOptions, DestinationOptions, FileOptions, TaskOptions
from hf_quant_plugin.make.recipes.load_recipe import RecipeLike
from hf_quant_plugin.make.workflows.finishing import Checks
from hf_quant_plugin.make.workflows.hub.upload import Destination
from hf_quant_plugin.make.workflows.variants import variants_of


class Request:
    """A recipe, a repository and the given `PipelineOptions`, checked and sorted by the step that uses them.

    Without `repo_id`, nothing is pushed. `measure` asks for the checks even where no push or option does.
    """

    def __init__(
        self, recipe: RecipeLike | None, repo_id: str | None, given: Mapping[str, Any], measure: bool = False
    ) -> None:
        self.recipe = recipe
        #: The values of FileOptions.
        self.files = SimpleNamespace(**checked_values(FileOptions, part_of(FileOptions, given)))
        self.variants = variants_of(recipe, dict(part_of(QuantizeOptions, given)), self.files.output)
        #: The options of the first variant, from which the others' differ at most in the size.
        self.options = self.variants[0].options
        self.overwrite = bool(given.get("overwrite"))
        #: The arguments with which checkpoints are opened.
        self.access = {"token": given.get("token"), "trust_remote_code": self.files.trust_remote_code}
        data = EvaluationData(given.get("eval_dataset"), calibration=self.options)
        self.checks = Checks(data, given.get("max_kl"), self.options, Harness(**part_of(TaskOptions, given)))
        self.destination = None if repo_id is None else Destination(repo_id, **part_of(DestinationOptions, given))
        sets_checks = any(value is not None for value in part_of(CheckOptions, given).values())
        #: Whether the result is measured against its base.
        self.measures = measure or sets_checks or self.destination is not None

    def local_inputs(self) -> list[str]:
        """The arguments that may name a file or a folder which the run reads, and which the output must not replace."""
        return local_inputs(self.recipe, self.options.dataset, self.options.tokenizer, self.checks.data.dataset)

    def key(self) -> str:
        """A hash of what is to be done with the quantized checkpoint: the checks and the push."""
        push = None if self.destination is None else self.destination.arguments()
        steps = [self.measures, self.checks.max_kl, local_inputs(self.checks.data.dataset), push]
        return hashlib.sha256(repr([*steps, *self.checks.harness.flags]).encode()).hexdigest()
