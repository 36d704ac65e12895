"""The errors and the warning that users can catch."""


class HfQuantError(ValueError):
    """The base of the errors for bad input. Each message names the cause and the remedy."""


class CheckpointError(HfQuantError):
    """A checkpoint is damaged, or contradicts its own config."""


class UnsupportedError(HfQuantError):
    """The input is valid, but asks for a feature that this package lacks."""


class RecipeError(HfQuantError):
    """A recipe is malformed, or does not fit the model."""


class DataError(HfQuantError):
    """Calibration or evaluation data cannot be read or used."""


class FallbackWarning(UserWarning):
    """The package took a slower or less accurate path than was asked for."""


class OutputError(HfQuantError):
    """The output cannot be written, or writing it would destroy something."""
