"""Refusals."""


class DeepseekV3Error(Exception):
    """Base of every refusal.

    It is no ValueError, OSError, TypeError or RuntimeError: `pipeline` answers those by silently loading the stock
    class instead.
    """


class ConfigError(DeepseekV3Error):
    """A config field holds a value that the model cannot honour."""


class CheckpointError(DeepseekV3Error):
    """A checkpoint is damaged, or does not match its config."""


class UnsupportedError(DeepseekV3Error):
    """A mode or a combination of features that would not run correctly."""


class PlacementError(DeepseekV3Error):
    """A device map is incomplete, names something unknown, or does not fit."""


def require(condition: object, field: str, value: object, expected: str) -> None:
    if not condition:
        raise ConfigError(f"{field} is {value!r}, but must be {expected}")
