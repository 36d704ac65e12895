"""A PEFT adapter as a checkpoint: the model that it gives once it is merged into its base."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE, Folds
from hf_quant_plugin.checkpoint.gguf.names import is_gguf, split_name
from hf_quant_plugin.checkpoint.readers.registry import Declared
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError, HfQuantError
from hf_quant_plugin.utils.files import file_digest, read_json
from hf_quant_plugin.utils.wording import hub_id


@dataclass
class AdapterSource(CheckpointSource):
    """A PEFT adapter together with its base model, read as one checkpoint.

    The name, the card and the tokenizer are the adapter's. The config and the stored tensors are the base's.
    """

    @property
    def base(self) -> CheckpointSource:
        """The checkpoint that the adapter applies to."""
        assert self.fallback is not None
        return self.fallback

    @cached_property
    def adapter(self) -> CheckpointSource:
        """The adapter's own files, without those of its base."""
        return CheckpointSource(**_own_fields(self))

    @cached_property
    def adapter_files(self) -> list[Path]:
        """The paths of the adapter's config and of its weights, which are downloaded now."""
        weights = self.file(ADAPTER_SAFE_WEIGHTS_NAME) or self.file(ADAPTER_WEIGHTS_NAME)
        if weights is None:
            raise CheckpointError(f"{self.name} has no {ADAPTER_SAFE_WEIGHTS_NAME}. Name a complete adapter.")
        self.file(FOLDS_FILE)  # The fold record is downloaded now, since PEFT is given only the folder.
        return [weights.with_name(ADAPTER_CONFIG_NAME), weights]

    @property
    def config_source(self) -> CheckpointSource:
        """The checkpoint that holds the base model's config.json."""
        return self.base.config_source

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """The contents of the base model's config.json."""
        return self.base.raw_config

    @cached_property
    def declared(self) -> Declared | None:
        """The base model's quantization config, or None if it declares none."""
        return self.base.declared

    @property
    def is_quantized(self) -> bool:
        """Whether the base model is quantized."""
        return self.base.is_quantized

    @property
    def is_downloaded(self) -> bool:
        """Whether the base model's weight files are on this machine."""
        return self.base.is_downloaded

    @cached_property
    def weight_files(self) -> list[Path]:
        """The paths of the base model's weight files."""
        return self.base.weight_files

    @property
    def is_pickled(self) -> bool:
        """Whether any of the base model's weight files is a torch pickle."""
        return self.base.is_pickled

    def headers(self) -> Mapping[str, Stored] | None:
        """The shapes and dtypes of the base model's tensors, or None if only a download would tell them."""
        return self.base.headers()

    def folds(self) -> Folds:
        """The record of the scales that were folded into the base model."""
        return self.base.folds()

    @property
    def location(self) -> dict[str, Any]:
        """Where the adapter is, as plain data, with the base model's location under `merged_into`."""
        return {**super().location, "merged_into": self.base.location}

    def digest(self) -> str:
        """A SHA-256 digest that changes with any byte of the adapter, or of the base's config or weights."""
        digests = [self.base.digest(), *map(file_digest, self.adapter_files)]
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()

    def stamp(self) -> str:
        """A cheap sign of whether the weights of a local base or of a local adapter have been replaced."""
        return f"{self.base.stamp()} {'' if self.hub_id else file_digest(self.adapter_files[1])}"


def with_adapter(source: CheckpointSource, base: CheckpointSource | None = None) -> CheckpointSource:
    """An AdapterSource if `source` holds a PEFT adapter, and otherwise `source` itself.

    `base` replaces the base model that the adapter's config names.
    """
    if isinstance(source, AdapterSource):
        return source
    if (path := source.file(ADAPTER_CONFIG_NAME)) is None:
        if base is not None:
            raise HfQuantError(f"--base-model (base_model) is for an adapter, and {source.name} is none; leave it out.")
        return source
    if base is None and source.file("config.json"):  # As in transformers, a model in the same folder is the base.
        base = replace(source)
    elif base is None:
        config = read_json(path)
        name = config.get("base_model_name_or_path")
        revision = config.get("revision")
        # Someone else's adapter must not choose a folder of this machine, so only a local adapter may name one.
        names_folder = not source.hub_id and isinstance(name, str) and name != "" and Path(name).is_dir()
        home, _ = split_name(name) or (None, None)
        names_gguf = home is not None and (not source.hub_id or (hub_id(home) and not is_gguf(str(name))))
        if not (hub_id(name) or names_folder or names_gguf):
            raise CheckpointError(
                f"The adapter's base model, {name!r:.200}, cannot be found. Name it with --base-model (base_model=...)."
            )
        base = source.other(str(name), revision=revision if isinstance(revision, str) else None)
    return AdapterSource(**_own_fields(source), fallback=base)


def _own_fields(source: CheckpointSource) -> dict[str, Any]:
    """The constructor's arguments that make a checkpoint like `source`, but without its fallback."""
    return {field.name: getattr(source, field.name) for field in fields(source) if field.name != "fallback"}
