"""Turns a row into a prompt with one checkpoint's own tokenizer, chat template and processor."""

import io
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from ...errors import printable
from ...families.family import Family
from .gaps import Gap
from .trace import TAGS, Row

_SHOWN = 6  # tokens of each side, from the first that differs


def sources(row: Row) -> dict[str, list[Any]]:
    """The row's media by kind, as `reproduce` takes them. Its frames are one decoded video, a second apart."""
    found: dict[str, list[Any]] = {kind: list(row.of_kind(kind)) for kind in TAGS}
    if frames := [np.asarray(as_stock_opens(content)) for content in row.of_kind("frame")]:
        found["video"].append((np.stack(frames), {"fps": 1.0, "frames_indices": list(range(len(frames)))}))
    return {kind: each for kind, each in found.items() if each}


def opened(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content))


def as_stock_opens(content: bytes) -> Image.Image:
    """An image as NeMo-RL gives it to a processor: not turned, and without its transparency."""
    return opened(content).convert("RGB")


def _tagged(row: Row) -> list[tuple[str, str]]:
    """The row's turns with one tag for each file. Files without a clear place open the user's first turn."""
    turns, media, unplaced = list(row.turns), sources(row), []
    for kind, tag in TAGS.items():
        files = len(media.get(kind, ()))
        if sum(text.count(tag) for _, text in turns) != files:
            turns = [(role, re.sub(f"{tag}\n?", "", text)) for role, text in turns]
            unplaced += [tag] * files
    first = next((number for number, (role, _) in enumerate(turns) if role == "user"), 0)
    role, text = turns[first]
    turns[first] = role, "\n".join([*unplaced, text])
    return turns


def _parts(text: str) -> list[dict[str, str]]:
    """A turn's content as Qwen's and Gemma's templates take it."""
    pieces = filter(None, re.split(f"\n?({TAGS['image']})\n?", text))
    return [{"type": "image"} if piece == TAGS["image"] else {"type": "text", "text": piece} for piece in pieces]


class Prompter:
    """One side's text and ids.

    Attributes:
        processor, tokenizer: the checkpoint's, or None. `lacking` then says why.
    """

    def __init__(self, model: str, family: Family, trust: bool, template: Mapping[str, Any]) -> None:
        self.family, self.lacking, self._template = family, "", template
        self.tokenizer, processor = (self._loaded(each, model, trust) for each in (AutoTokenizer, AutoProcessor))
        self.processor: Any = processor if hasattr(processor, "image_processor") else None
        self.lacking = self.lacking or "it has no image processor"

    def _loaded(self, loader: Any, model: str, trust: bool) -> Any:
        try:
            return loader.from_pretrained(model, trust_remote_code=trust)
        except Exception as error:  # a checkpoint's code may raise anything
            needs_trust = "trust_remote_code" in str(error)
            why = "it needs --trust-remote-code" if needs_trust else printable(str(error).partition("\n")[0])[:200]
            self.lacking = self.lacking or why
            return None

    def text(self, row: Row) -> str:
        """The row's turns in the chat template. Raises `ValueError` if that refuses them."""
        turns = _tagged(row)
        owner = self.processor if getattr(self.processor, "chat_template", None) else self.tokenizer
        if self.family.strict and not (owner.chat_template or "chat_template" in self._template):
            return "\n".join(text for _, text in turns)
        messages = [{"role": role, "content": text if self.family.strict else _parts(text)} for role, text in turns]
        try:
            return owner.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **self._template)
        except TemplateError as error:
            raise ValueError(f"the chat template refuses its turns: {error}") from None

    def processed(self, row: Row, images: Sequence[Image.Image], **options: Any) -> Any:
        """What the processor makes of the row's text with these images."""
        text = self.text(row)
        if not self.family.strict and text.startswith(self.tokenizer.bos_token or "\0"):
            options["add_special_tokens"] = False  # as its `apply_chat_template` does
        return self.processor(text=[text], images=list(images) or None, **options)

    def compare(self, number: int, theirs: list[int], ours: list[int]) -> Gap:
        """Compares the generator's prompt with the learner's. The lengths of a strict family's runs are repaired."""
        if self.family.strict:
            theirs, ours = map(self._without_lengths, (theirs, ours))
        if theirs == ours:
            return Gap("prompt", "", 0, 0, number)
        first = next(n for n, (one, other) in enumerate(itertools.zip_longest(theirs, ours)) if one != other)
        shown = (f"{ids[first:][:_SHOWN]} {self.tokenizer.decode(ids[first:][:_SHOWN])!r}" for ids in (theirs, ours))
        detail = "After {} equal tokens, the generator has {} and the learner {}.".format(first, *shown)
        return Gap("prompt", "", 1, 0, number, detail=detail)

    def _without_lengths(self, ids: list[int]) -> list[int]:
        frames = {token for tokens in self.family.tokens.values() for token in tokens[1:]}
        slots = {tokens.placeholder for tokens in self.family.tokens.values()}
        groups = itertools.groupby(token for token in ids if token not in frames)
        return [each for token, run in groups for each in ([token] if token in slots else run)]
