"""Counts a prompt's text with the checkpoint's tokenizer, but only where the count can matter."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

BYTES_PER_TOKEN = 4  # about what English gets; used only where a checkpoint has no tokenizer.json


class Length(NamedTuple):
    tokens: int
    estimated: bool


def at_least(limit: int, texts: Sequence[str], checkpoint: Path) -> Length | None:
    """The length of `texts` if it is `limit` tokens or more, and otherwise None."""
    content = "\n".join(texts).encode(errors="replace")
    if len(content) < limit:  # no token is shorter than a byte
        return None
    tokenizer = _tokenizer(checkpoint / "tokenizer.json")
    if tokenizer is None:
        length = Length(max(len(content) // BYTES_PER_TOKEN, len(content.split())), estimated=True)
    else:
        length = Length(len(tokenizer.encode(content.decode(), add_special_tokens=False)), estimated=False)
    return length if length.tokens >= limit else None


@functools.lru_cache(maxsize=1)
def _tokenizer(path: Path) -> Any:
    if not path.is_file():
        return None
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it has no type of its own
        raise OSError(f"{path} cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
