"""The exception for invalid input."""


class InputError(ValueError):
    """A file, model or option cannot be used. The message names it, the cause and the fix."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of another library's error, for use inside one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_positive_integer(name: str, value: int) -> None:
    if not hasattr(value, "__index__") or value < 1:
        raise InputError(f"{name} must be an integer of at least 1, not {value!r}")
