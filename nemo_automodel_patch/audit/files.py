"""Turns a row's path or URL into something that can be opened."""

import http.client
import os
import unicodedata
import urllib.parse
import urllib.request
from pathlib import Path
from typing import NamedTuple

from .. import __version__
from ..rollout import sources
from .columns import Source

MAX_DOWNLOAD = 2**30  # bytes
TIMEOUT = 30  # seconds that a server may stay silent


class NotFetched(ValueError):
    pass


class Files(NamedTuple):
    """Where a dataset's media are. `roots` are the folders that a relative path may start from, in order."""

    roots: tuple[Path, ...]
    offline: bool = False

    def locate(self, source: Source) -> Source:
        """A path made absolute, and anything else as it is. Raises `FileNotFoundError` or `ValueError`."""
        if not is_path(source):
            return source
        assert isinstance(source, str)
        name = os.path.expanduser(os.fsdecode(source.encode(errors="surrogateescape")))  # UTF-8, whatever the locale
        for root in self.roots:
            path = os.path.join(root, name)
            if os.path.exists(path):
                return path
        # The two spellings look alike, and the trainer would not find the file either.
        spellings = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
        if any(os.path.exists(os.path.join(root, each)) for root in self.roots for each in spellings):
            raise ValueError("the file's name spells its accents in another Unicode form (NFC or NFD)")
        raise FileNotFoundError("no such file" if os.path.isabs(name) else f"no such file under {self.roots[0]}")

    def content(self, source: Source, first: int | None = None) -> Source:
        """As `locate`, but a URL is fetched: whole, or only its `first` bytes. Raises `NotFetched` if that fails."""
        if isinstance(source, bytes) or not sources.is_remote(source):
            return self.locate(source)
        if self.offline:
            raise NotFetched("it is a remote URL, and --offline fetches nothing")
        if not source.lower().startswith("http"):
            raise NotFetched("only http and https URLs are fetched")
        url = urllib.parse.quote(source, safe="%/:=&?~#+!$,;'@()*[]")
        request = urllib.request.Request(url, headers={"User-Agent": f"nemo-automodel-patch/{__version__}"})
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
                content = response.read(first or MAX_DOWNLOAD + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise NotFetched(f"it could not be fetched: {error}") from None
        if len(content) > MAX_DOWNLOAD:
            raise NotFetched(f"it has more than {MAX_DOWNLOAD:,} bytes")
        return content


def is_path(source: Source) -> bool:
    if isinstance(source, bytes):
        return False
    return not (sources.is_inline(source) or sources.is_remote(source) or source[:5].lower() == "file:")


def is_embedded(source: Source) -> bool:
    return isinstance(source, bytes) or sources.is_inline(source)


def label(source: Source) -> str:
    """A short name for a source."""
    if isinstance(source, bytes):
        return f"{len(source):,} embedded bytes"
    if sources.is_inline(source):
        return "a data URL"
    return source if len(source) <= 200 else f"{source[:100]}...{source[-97:]}"
