"""Opening a text file, and reading its lines within the size limit."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from vlm_encoder.data.options import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from vlm_encoder.errors import InputError


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Decode as `encoding`, or else as the byte-order mark specifies, or else as UTF-8."""
    with path.open("rb") as binary_file:
        encoding = encoding or json.detect_encoding(binary_file.read(4))
    try:
        file = path.open(encoding=encoding)
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}") from None
    try:
        with file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text, and its encoding cannot be inferred; "
            "specify it with --encoding (Excel on Windows writes cp1252)"
        ) from error


def iter_numbered_lines(file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, row {line_number}: {ROW_TOO_LONG}")
        yield line_number, line.removeprefix("\ufeff")  # each of several concatenated files has a byte-order mark
