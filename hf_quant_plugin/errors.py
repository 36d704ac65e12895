"""The errors and the warning that users can catch."""


class HfQuantError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class CheckpointError(HfQuantError):
    """A checkpoint is damaged, or contradicts its own config."""


class UnsupportedError(HfQuantError):
    """The input is valid, but asks for a feature that this package lacks."""


class RecipeError(HfQuantError):
    """A recipe is malformed, or does not fit the model."""


class DataError(HfQuantError):
    """Calibration or evaluation data cannot be read or used."""


class FallbackWarning(UserWarning):
    """A slower or less accurate path was taken."""


class OutputError(HfQuantError):
    """The output folder cannot be written, or must not be."""
