"""Opens what `convert` is given as a whole model: what a trainer never held is taken from the run's base."""

from dataclasses import replace
from pathlib import Path

from ..errors import CheckpointError, printable
from . import origin, plan, saves, validate
from .catalogue import SPELLINGS
from .folder import MANIFEST, Checkpoint, StrPath, open_base, open_checkpoint, require_file
from .layouts import AUTOMODELS, PRIME, PRIME_OURS

# The parts that a trainer may leave out as a whole, by what their tensors' names hold.
_PARTS = {".mtp.": "MTP head", "sound_": "sound encoder", ".video_embedder.": "video embedder"}


def open_whole(source: StrPath, base: StrPath | None = None) -> Checkpoint:
    """Opens a checkpoint, a LoRA or a training save. A save's `base` is by default the one that its run names."""
    weights = saves.weights_in(Path(source))
    if base is not None:
        require_file(Path(base, "config.json"))
    elif saves.is_save(weights) or weights.resolve().name == "consolidated":
        base = origin.base_of(weights)
    checkpoint = open_checkpoint(source, base)
    if checkpoint.is_adapter:
        return checkpoint
    whole = open_base(checkpoint.base) if checkpoint.base else None
    if whole:
        checkpoint = _filled(checkpoint, whole)
    _check_parts(checkpoint, compared=whole is not None)
    return checkpoint


def _filled(checkpoint: Checkpoint, base: Checkpoint) -> Checkpoint:
    """Adds the base's constants, and each of its parts of which `checkpoint` has nothing."""
    present = {group.pattern for group in checkpoint.groups}
    absent = _absent_parts(checkpoint)
    added = []
    for group in base.groups:
        part = _part_of(group.pattern)
        is_constant = not AUTOMODELS[0].holds(group.pattern)
        if group.pattern in present or (part == "sound encoder" and not validate.declares_sound(checkpoint.config)):
            continue
        if part in absent or is_constant:
            added.append(group)
    patterns = {group.pattern for group in added}
    return replace(
        checkpoint,
        tensors=checkpoint.tensors | {name: base.tensors[name] for group in added for name in group.stored},
        groups=plan.in_order([*checkpoint.groups, *added]),
        like=plan.spellings([*checkpoint.like, *(name for name in base.like if SPELLINGS.get(name, name) in patterns)]),
        filled=tuple(group.pattern for group in added),
    )


def _check_parts(checkpoint: Checkpoint, compared: bool) -> None:
    """Raises if a declared part is absent. Only the MTP head may be: no answer depends on it."""
    folder, absent = checkpoint.folder, _absent_parts(checkpoint)
    in_its_layout = checkpoint.layout in (PRIME, PRIME_OURS) and not (folder / MANIFEST).exists()
    from_prime = in_its_layout or (folder / saves.PRIME_MARKER).exists()
    # Prime-RL always drops the head, so there only the base can show that there was none.
    if compared or not from_prime:
        absent.discard("MTP head")
    if absent:
        remedy = origin.ASK if not compared else f"{printable(checkpoint.base)} lacks that too; give another --base."
        raise CheckpointError(
            f"{printable(folder)} lacks the {' and the '.join(sorted(absent))} that its config declares.\nFix: {remedy}"
        )


def _absent_parts(checkpoint: Checkpoint) -> set[str]:
    config = checkpoint.config
    declared = {
        "MTP head": validate.declares_mtp(config),
        "sound encoder": validate.declares_sound(config),
        "video embedder": validate.declares_video(config),
    }
    present = {_part_of(group.pattern) for group in checkpoint.groups}
    return {part for part in declared if declared[part] and part not in present}


def _part_of(pattern: str) -> str | None:
    return next((part for mark, part in _PARTS.items() if mark in pattern), None)
