"""A PEFT adapter as a checkpoint: the model that it gives once it is merged into its base."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE, Folds
from hf_quant_plugin.checkpoint.readers.registry import Declared
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError, HfQuantError
from hf_quant_plugin.utils.files import file_digest, read_json
from hf_quant_plugin.utils.wording import hub_id


@dataclass
class AdapterSource(CheckpointSource):
    """Its name, card and tokenizer are the adapter's. Its config and stored tensors are those of its base."""

    @property
    def base(self) -> CheckpointSource:
        assert self.fallback is not None
        return self.fallback

    @cached_property
    def adapter(self) -> CheckpointSource:
        """The adapter's own files, without those of its base."""
        return CheckpointSource(**_own_fields(self))

    @cached_property
    def adapter_files(self) -> list[Path]:
        """The config and the weights."""
        weights = self.file(ADAPTER_SAFE_WEIGHTS_NAME) or self.file(ADAPTER_WEIGHTS_NAME)
        if weights is None:
            raise CheckpointError(f"{self.name} has no {ADAPTER_SAFE_WEIGHTS_NAME}. Name a complete adapter.")
        self.file(FOLDS_FILE)  # PEFT will read the folder.
        return [weights.with_name(ADAPTER_CONFIG_NAME), weights]

    @property
    def config_source(self) -> CheckpointSource:
        return self.base.config_source

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        return self.base.raw_config

    @cached_property
    def declared(self) -> Declared | None:
        return self.base.declared

    @property
    def is_quantized(self) -> bool:
        return self.base.is_quantized

    @property
    def is_downloaded(self) -> bool:
        return self.base.is_downloaded

    @cached_property
    def weight_files(self) -> list[Path]:
        return self.base.weight_files

    def headers(self) -> Mapping[str, Stored] | None:
        return self.base.headers()

    def folds(self) -> Folds:
        return self.base.folds()

    @property
    def location(self) -> dict[str, Any]:
        return {**super().location, "merged_into": self.base.location}

    def digest(self) -> str:
        return hashlib.sha256(
            " ".join([self.base.digest(), *map(file_digest, self.adapter_files)]).encode()
        ).hexdigest()

    def stamp(self) -> str:
        return f"{self.base.stamp()} {'' if self.hub_id else file_digest(self.adapter_files[1])}"


def with_adapter(source: CheckpointSource, base: CheckpointSource | None = None) -> CheckpointSource:
    """`source`, as an AdapterSource if it holds an adapter. `base` replaces the one that its config names."""
    if isinstance(source, AdapterSource):
        return source
    if (path := source.file(ADAPTER_CONFIG_NAME)) is None:
        if base is not None:
            raise HfQuantError(f"--base-model (base_model) is for an adapter, and {source.name} is none; leave it out.")
        return source
    if base is None and source.file("config.json"):  # as in transformers
        base = replace(source)
    elif base is None:
        config = read_json(path)
        name, revision = config.get("base_model_name_or_path"), config.get("revision")
        # Someone else's adapter must not choose a folder of this machine.
        if not (hub_id(name) or (not source.hub_id and isinstance(name, str) and name and Path(name).is_dir())):
            raise CheckpointError(
                f"The adapter's base model, {name!r:.200}, cannot be found. Name it with --base-model (base_model=...)."
            )
        base = source.other(str(name), revision=revision if isinstance(revision, str) else None)
    return AdapterSource(**_own_fields(source), fallback=base)


def _own_fields(source: CheckpointSource) -> dict[str, Any]:
    return {field.name: getattr(source, field.name) for field in fields(source) if field.name != "fallback"}
