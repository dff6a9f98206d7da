"""Converts a checkpoint folder to another layout, in a few tens of megabytes of memory whatever its size."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import CheckpointError, printable
from . import companions, lora, origin, peft, plan, saves, validate, write
from .complete import open_whole
from .dtypes import with_true_dtype
from .folder import (
    FORMAT_VERSION,
    MANIFEST,
    MERGES,
    SIDE_FILE,
    Checkpoint,
    StrPath,
    open_checkpoint,
    read_json,
    require_file,
)
from .installed import TOWER_CODE, layout_named
from .layouts import HF, TRANSFORMERS, Layout
from .merge import merged
from .rounding import ROUNDINGS, Rounding
from .shard import Stored, read_shard
from .staging import check_destination, flush, resolved, staged


@dataclass(frozen=True)
class Conversion:
    """The report of `convert_checkpoint`: what it wrote, or in a dry run would write.

    Attributes:
        tensors, nbytes: the number and total size of the written tensors, including those set aside.
        shards: the names of the weight files that a trainer reads.
        set_aside: the HF names of tensors that the target layout has no place for, which are kept in a side file.
        copied, left_behind: the names of the source's other files that were copied, and that were not.
        to_do: the steps that remain before the target's trainer will load the folder.
        base: the checkpoint that a LoRA was merged into, or that supplied what a save lacks, if any did.
        filled: the HF names of the tensors that a save lacked and `base` supplied, with `*` for an expert's number.
        lacking: what the config declares and the output lacks. That can only be the MTP head, or some of it.
        lost: in a merge, the largest share of its update that any kind of weight lost to rounding.
    """

    source_layout: str
    target_layout: str
    tensors: int
    nbytes: int
    shards: tuple[str, ...]
    set_aside: tuple[str, ...]
    copied: tuple[str, ...]
    left_behind: tuple[str, ...]
    to_do: tuple[str, ...] = ()
    base: Path | None = None
    filled: tuple[str, ...] = ()
    lacking: tuple[str, ...] = ()
    lost: float = 0.0


def convert_checkpoint(
    source: StrPath,
    destination: StrPath,
    to: str,
    *,
    base: StrPath | None = None,
    merge: bool = False,
    rounding: Rounding | None = None,
    overwrite: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    shard_bytes: int = write.SHARD_BYTES,
    progress: Callable[[int, int], object] | None = None,
) -> Conversion:
    """Converts a checkpoint folder to another layout, and returns a report of what was written.

    Args:
        source: a checkpoint of any layout, a LoRA, or a training step's save. It is never changed.
        destination: the folder to create. It appears whole or not at all.
        to: "hf", "prime", "automodel" (as the installed release builds this checkpoint) or "automodel:TOWER".
            A LoRA may also go to "transformers", for PEFT to load over transformers' built-in class.
        base: the checkpoint that a run started from, which has what a save lacks (default: the one that it names).
        merge: for a LoRA, writes `base` with the LoRA added to its weights.
        rounding: how a merge rounds, whatever that loses. By default to the nearest, unless much would be lost.
        overwrite: replaces a checkpoint at `destination` once the new one is complete, if nothing else is there.
        verify: flushes the output to the disk and compares it with the source before it appears.
        dry_run: makes every check and writes nothing.
        shard_bytes: the most that a shard holds, unless one tensor is larger.
        progress: called with the bytes done and the bytes in all, from worker threads, one call at a time.

    Raises:
        CheckpointError: the source is damaged, the destination is taken, the disk is full, or verification fails.
        ValueError: `to` or `rounding` is unknown, or `shard_bytes` is not positive.
    """
    if shard_bytes <= 0:
        raise ValueError(f"the shard size must be positive, not {shard_bytes}")
    if rounding is not None and (rounding not in ROUNDINGS or not merge):
        raise ValueError(f"--rounding goes with --merge, and is {' or '.join(ROUNDINGS)}")
    if Path(source, saves.PRIME_ADAPTER).is_dir():  # the weights beside it lack what the LoRA has learnt
        source = Path(source, saves.PRIME_ADAPTER)
    with saves.naming_lost_shards(saves.weights_in(Path(source))):
        checkpoint = given = open_whole(source, base)
        records, lost = {}, 0.0
        if merge:
            checkpoint, records[MERGES], lost = merged(given, base, rounding)
        copied, left = companions.sort_files(checkpoint)
        if merge:
            copied |= companions.tokenizer_of_run(given.folder)
        target = _target(to, checkpoint, copied)
        planned = _checked_plan(checkpoint, target)
    records |= _changed_configs(checkpoint, target, planned)
    read = {Path(source), *given.files, *checkpoint.files}
    outputs = lora.for_stacked_experts(planned, checkpoint.tensors) if target is TRANSFORMERS else planned
    sizes = {o.name: sum(piece.nbytes for piece in write.sources(o, checkpoint.tensors)) for o in outputs}
    placed, aside = [o for o in outputs if not o.aside], [o for o in outputs if o.aside]
    shards = {lora.WEIGHTS: placed} if checkpoint.is_adapter else _into_shards(placed, sizes, shard_bytes)
    folder, for_prime = resolved(destination), target.name == "prime"
    to_do = companions.obstacles_for_prime(checkpoint.config, list(map(str, copied)), folder) if for_prime else []
    if saves.is_save(checkpoint.folder) and checkpoint.base is None:
        to_do.append(f"the base was not found. For the processor's files, {origin.ASK}")
    used_base = checkpoint.folder if merge else checkpoint.base
    report = Conversion(
        source_layout=checkpoint.layout.name,
        target_layout=target.name,
        tensors=len(outputs),
        nbytes=sum(sizes.values()),
        shards=tuple(shards),
        set_aside=tuple(output.name for output in aside),
        copied=tuple(map(str, copied)),
        left_behind=tuple(map(str, left)),
        to_do=tuple(to_do),
        base=used_base.absolute() if used_base else None,
        filled=checkpoint.filled,
        lacking=() if checkpoint.is_adapter else tuple(validate.mtp_gaps(checkpoint.groups, checkpoint.config)),
        lost=lost,
    )
    for each in (given, checkpoint):
        _check_apart(each, copied, folder)
    check_destination(folder, overwrite, copied)
    if dry_run:
        _check_room(folder, report.nbytes)
        return report

    advance = _counter(progress, report.nbytes * (2 if verify else 1))
    with staged(folder, overwrite=overwrite, incoming=copied, sources=read) as new:
        _check_room(new, report.nbytes)  # not earlier, because `staged` frees what a killed run left
        companions.copy_files(copied, new)
        for name, content in records.items():
            write.write_json(new / name, content)
        files = shards | ({SIDE_FILE: aside} if aside else {})
        for name, members in files.items():
            write.write_shard(new / name, members, checkpoint.tensors, advance)
        if not checkpoint.is_adapter:
            weight_map = {output.name: name for name, members in shards.items() for output in members}
            write.write_index(new, weight_map, sum(sizes[name] for name in weight_map))
        if target not in (HF, TRANSFORMERS):  # their readers expect no file of ours
            spellings = plan.servable(checkpoint.like)
            manifest = {"layout": target.name, "set_aside": report.set_aside, "hf_spellings": spellings}
            write.write_json(new / MANIFEST, {"format_version": FORMAT_VERSION} | manifest)
        if verify:
            flush(new)
            write.check_written(outputs, checkpoint.tensors, _read_back(new, files), advance)
    return report


def _changed_configs(
    checkpoint: Checkpoint, target: Layout, planned: Sequence[plan.Output]
) -> dict[str, dict[str, object]]:
    """Returns, by its name, the content of each config that cannot be copied as it is."""
    if checkpoint.is_adapter:
        options = lora.converted_options(checkpoint, target, planned)
        return {} if options == read_json(checkpoint.folder / peft.CONFIG) else {peft.CONFIG: options}
    config = with_true_dtype(checkpoint)
    if target.name == "prime":
        config = companions.config_for_prime(config) or config
    return {} if config == checkpoint.config else {"config.json": config}


def _read_back(folder: Path, files: Iterable[str]) -> dict[str, Stored]:
    open_checkpoint(folder)  # which checks the index, the manifest and the configs
    return {name: tensor for file in files for name, tensor in read_shard(folder / file)[0].items()}


def _target(to: str, checkpoint: Checkpoint, copied: Mapping[Path, Path]) -> Layout:
    if to != TRANSFORMERS.name:
        code = copied.get(Path(TOWER_CODE))
        return layout_named(to, code.parent if code else checkpoint.folder, checkpoint.config)
    if not checkpoint.is_adapter:
        raise CheckpointError("only a LoRA is converted to transformers' names.\nFix: for a whole model, choose hf.")
    require_file(checkpoint.folder / peft.CONFIG)
    return TRANSFORMERS


def _checked_plan(checkpoint: Checkpoint, target: Layout) -> list[plan.Output]:
    validate.check_shapes(checkpoint.groups, checkpoint.config)
    if not checkpoint.is_adapter:
        validate.check_complete(checkpoint.groups, checkpoint.config)
    plan.check_values(checkpoint.groups, target, lambda name: checkpoint.tensors[name].values())
    return plan.outputs(checkpoint.groups, target, plan.servable(checkpoint.like))


def _into_shards(outputs: Sequence[plan.Output], sizes: Mapping[str, int], limit: int) -> dict[str, list[plan.Output]]:
    shards: list[list[plan.Output]] = []
    room = 0
    for output in outputs:
        if sizes[output.name] > room:
            shards.append([])
            room = limit
        shards[-1].append(output)
        room -= sizes[output.name]
    return {write.shard_name(number, len(shards)): members for number, members in enumerate(shards)}


def _check_apart(checkpoint: Checkpoint, copied: Mapping[Path, Path], destination: Path) -> None:
    source = checkpoint.folder.resolve()
    files = checkpoint.files | set(copied.values())
    if destination.is_relative_to(source) or any(p.resolve().is_relative_to(destination) for p in (source, *files)):
        raise CheckpointError(
            f"{printable(destination)} overlaps the source, which is never changed.\nFix: choose a folder outside it."
        )


def _check_room(destination: Path, needed: int) -> None:
    usage = shutil.disk_usage(next(path for path in (destination, *destination.parents) if path.exists()))
    if usage.total and usage.free < needed:  # some network file systems report no size at all
        raise CheckpointError(f"not enough disk space: the output needs {needed:,} bytes, and {usage.free:,} are free")


def _counter(progress: Callable[[int, int], object] | None, total: int) -> write.Advance:
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress and nbytes:
            progress(done, total)

    return advance
