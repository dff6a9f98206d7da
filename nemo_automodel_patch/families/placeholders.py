"""The placeholders of released models, for where there are token ids and no model to ask."""

from typing import NamedTuple

from ..core.runs import Tokens
from .nemotron_omni import framing


class Placeholder(NamedTuple):
    family: str
    kind: str  # "image", "video" or "sound"
    tokens: Tokens
    vocabulary: int | None = None  # a row with a larger id is another model's


# Nemotron's ids are the digits 3, 4 and 5 in Qwen's vocabulary, whose chat template always brings a larger id.
_NEMOTRON_VOCABULARY = 131_072

RELEASED = (
    Placeholder("Nemotron Omni", "image", framing(18), _NEMOTRON_VOCABULARY),  # video too, with a run for each tubelet
    Placeholder("Nemotron Omni", "sound", framing(27), _NEMOTRON_VOCABULARY),
    Placeholder("Qwen", "image", Tokens(151_655, 151_652, 151_653)),
    Placeholder("Qwen", "video", Tokens(151_656, 151_652, 151_653)),
    Placeholder("Qwen", "sound", Tokens(151_646, 151_647, 151_648)),
    Placeholder("Qwen", "sound", Tokens(151_675, 151_669, 151_670)),
    Placeholder("Qwen3.5", "image", Tokens(248_056, 248_053, 248_054)),
    Placeholder("Qwen3.5", "video", Tokens(248_057, 248_053, 248_054)),
    Placeholder("Gemma 3", "image", Tokens(262_144, 255_999, 256_000)),
    Placeholder("Gemma 4", "image", Tokens(258_880, 255_999, 258_882)),
    Placeholder("Gemma 4", "video", Tokens(258_884, 255_999, 258_882)),
    Placeholder("Gemma 4", "sound", Tokens(258_881, 256_000, 258_883)),
)
