"""Metadata for options that are declared once, as dataclass fields, for both the Python API and the command line."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args, get_type_hints


@dataclass(frozen=True)
class Option:
    """The second argument of a field's `Annotated` type."""

    help: str
    panel: str | None = None  # the section of `--help`
    flag: str | None = None  # if it is not derived from the field's name
    cli_type: object = None  # if the command line does not take the field's own type
    parse: Callable[[str], object] | None = None  # from the flag's text to the field's value
    is_positive: bool = False
    is_resume_invariant: bool = False  # it changes what a run learns, so a resumed run must keep it


def iter_options(options_class: type) -> Iterator[tuple[str, object, Option]]:
    """Yield each field's name, type and metadata."""
    for name, annotation in get_type_hints(options_class, include_extras=True).items():
        field_type, option = get_args(annotation)
        yield name, field_type, option


def parse_list[Item](parse_item: Callable[[str], Item], separator: str = ",") -> Callable[[str], list[Item]]:
    return lambda text: [parse_item(item.strip()) for item in text.split(separator)]
