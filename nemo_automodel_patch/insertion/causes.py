"""Names the likely cause of a mismatch. Each code is a heading in docs/errors.md."""

from collections.abc import Sequence
from itertools import pairwise

from ..errors import Cause, Misfit
from .runs import Run

_cause = Cause.documented_in("errors.md")

RESIZED = _cause(
    "resized",
    "the generator and the learner resized these differently; vLLM shrinks images to fit its context.",
    "use the generator's sizes, or run `nemo-automodel-patch audit` on the dataset",
)
TRUNCATED = _cause(
    "truncated",
    "truncation: the token ids were cut inside a run of placeholders, and the media were kept whole.",
    "raise the maximum length, or drop the samples that exceed it",
)
REORDERED = _cause(
    "reordered",
    "the counts are right but their order is not: the media and the rows were ordered differently.",
    "keep the media in the order of their placeholders, row by row",
)
MEDIA_MISSING = _cause(
    "media-missing",
    "media were lost on the way to the model, or text spells out a framed placeholder.",
    "pass the media, or mark those tokens false in `media_token_validity_mask`",
)
PLACEHOLDERS_MISSING = _cause(
    "placeholders-missing",
    "the prompt lacks some placeholders, through truncation or its template, or there are too many tiles.",
    "make the ids and the media in one processor call, and do not cut the ids afterwards",
)
NOT_EXPANDED = _cause(
    "not-expanded",
    "the prompt went through the tokenizer alone, so each item has a single placeholder.",
    "tokenize with the model's processor, together with the media",
)
EXPANDED_TWICE = _cause(
    "expanded-twice",
    "ids whose placeholders were already expanded went to the generator, which expanded them again.",
    "send the generator the prompt with one placeholder for each image",
)
TILING = _cause(
    "tiling",
    "the ids and the pixels were made with different tilings, or `num_patches` does not describe these tiles.",
    "use the same tile size and tile limit on both sides",
)
VIDEO = _cause(
    "video",
    "the generator sampled other frames or sizes, or pruned the video (EVS).",
    "use the same frames on both sides, with video pruning off",
)
SOUND = _cause(
    "sound",
    "the clips were cut or resampled differently, or were padded and came without `sound_attention_mask`.",
    "make the ids and the features from the same waveforms, and pass the mask",
)
NO_SOUND_ENCODER = _cause(
    "no-sound-encoder",
    "the prompt holds sound, and this model was built without a sound encoder.",
    "load a checkpoint with a `sound_config`, or leave these samples out",
)
MALFORMED = _cause(
    "malformed",
    "the media arguments contradict each other, or were made for another model.",
    "check how the batch is collated",
)


def diagnose(kind: str, runs: Sequence[Run], features: Sequence[int], misfits: Sequence[Misfit]) -> Cause:
    """`features` holds each item's count."""
    lengths = [run.length for run in runs]
    pairs = list(zip(runs, features, strict=False))
    if not features:
        return MEDIA_MISSING
    if any(run.length == 2 * size - 1 > 1 for run, size in pairs) or any(map(_second_expansion, pairwise(runs))):
        return EXPANDED_TWICE
    if any(map(_cut, runs)) and any((misfit.placeholders or 0) < (misfit.features or 0) for misfit in misfits):
        return TRUNCATED
    if sorted(lengths) == sorted(features):
        return REORDERED
    if len(runs) == len(features) and set(lengths) == {1}:
        return NOT_EXPANDED
    if kind == "tubelet" and runs:
        return VIDEO
    if any(misfit.tiles > 1 for misfit in misfits):
        return TILING
    if len(runs) != len(features):
        return MEDIA_MISSING if len(runs) > len(features) else PLACEHOLDERS_MISSING
    return SOUND if kind == "clip" else RESIZED


def _cut(run: Run) -> bool:
    """It has half of its frame, or starts its row without one."""
    return run.opened != run.closed or (not run.opened and run.start == 0 and run.length > 1)


def _second_expansion(pair: tuple[Run, Run]) -> bool:
    """Expanding the first of n placeholders again leaves a framed run of n, and then the other n - 1."""
    first, second = pair
    follows = second.row == first.row and second.start == first.start + first.length + 1
    return follows and first.closed and not second.opened and second.length == first.length - 1
