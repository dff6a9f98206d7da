"""Finds the values of a row that look like media, in places that the audit does not read."""

import os
from collections.abc import Collection, Iterator
from typing import Any

from ...media.files import is_inline
from .columns import Source, shown_kind


def unread(
    content: Any, read: Collection[Source], texts: Collection[str], known: Collection[str]
) -> list[tuple[str, Source]]:
    """Returns each such value with its place, such as `meta.pages[0]`.

    Args:
        read, texts: the row's media, and its prompt's text. A value with the name of a file that was read is a copy.
        known: the places that are accounted for.
    """
    found = [(place, value) for place, value in _values(content, "", known) if value not in read and value not in texts]
    names = {os.path.basename(each) for each in read if isinstance(each, str)} if found else ()
    return [(place, value) for place, value in found if is_embedded(value) or os.path.basename(value) not in names]


def is_embedded(value: Source) -> bool:
    return isinstance(value, bytes) or is_inline(value)


def _values(value: Any, place: str, known: Collection[str]) -> Iterator[tuple[str, Source]]:
    if place in known:
        return
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _values(inner, f"{place}.{name}" if place else name, known)
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        for index, inner in enumerate(value):
            yield from _values(inner, f"{place}[{index}]", known)
    elif isinstance(value, str | bytes) and shown_kind(value):
        yield place, value if isinstance(value, bytes) else value.strip()
