"""Compares what needs no engine: two checkpoints' configs, tokenizers, chat templates and tensors."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig

from ...checkpoint import catalogue
from ...checkpoint.folder import Checkpoint, open_checkpoint
from ...checkpoint.layouts import AUTOMODELS
from ...checkpoint.model_io import read_tensor, released_readers
from ...checkpoint.rounding import MOST_LOST, Loss
from ...checkpoint.shard import read_shard
from ...errors import CheckpointError, count
from ...model import pretrained
from .prompts import Prompter
from .samples import Scoring
from .trace import Row

Readers = Mapping[str, Callable[[torch.dtype], Tensor]]
# Fields that say how a checkpoint was saved or is to be loaded. Both sides run in one dtype, whatever they state.
_BOOKKEEPING = re.compile(r"_.*|transformers_version|(torch_)?dtype|auto_map|architectures|model_type|use_cache")
_CONVERSATIONS = {
    "a user's turn": ["user"],
    "a system turn": ["system", "user"],
    "an earlier answer": ["user", "assistant", "user"],
    "a tool's result": ["user", "assistant", "tool"],
}
_SHOWN = 200  # characters of a value


@dataclass
class Findings:
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)


def compare(scoring: Scoring, generator: Path, prompter: Prompter) -> Findings:
    """Compares the checkpoint in `generator`, whose `prompter` this is, with the learner's, in whatever layout."""
    found, strict = Findings(), prompter.family.strict
    theirs, ours = dict(_fields(generator, prompter)), dict(_fields(scoring.folder, scoring.prompter))
    for name in theirs:
        if name in ours and theirs[name] != ours[name]:
            found.differences.append(_difference(name, theirs[name], ours[name]))
    if lone := sorted(theirs.keys() ^ ours.keys()):
        found.notes.append(f"Only one checkpoint has {', '.join(lone[:8])}{', ...' if lone[8:] else ''}.")
    try:
        readers = _readers(generator, strict), _readers(scoring.weights, strict)
    except CheckpointError as error:  # such as a quantised copy, which only vLLM can read
        found.not_compared.append(f"The two checkpoints' tensors: {str(error).splitlines()[0]}")
    else:
        _compare_tensors(scoring, *readers, found)
    return found


def _fields(folder: Path, prompter: Prompter) -> Iterator[tuple[str, object]]:
    """Yields all but the weights, with the defaults filled in that one writer states and another leaves out."""
    config = pretrained.load_config(folder) if prompter.family.strict else AutoConfig.from_pretrained(folder)
    yield from _flat("", config.to_dict())
    if prompter.processor is not None and not prompter.family.strict:  # Omni's settings are in its config
        yield from _flat("image_processor.", prompter.processor.image_processor.to_dict())
    if prompter.tokenizer is None:
        return
    yield "the tokenizer's vocabulary", prompter.tokenizer.get_vocab()
    yield "the tokenizer's `eos_token`", prompter.tokenizer.eos_token
    if backend := getattr(prompter.tokenizer, "backend_tokenizer", None):
        parts = json.loads(backend.to_str())
        parts["merges"] = parts["model"].get("merges")
        yield from ((f"the tokenizer's `{name}`", parts[name]) for name in ("normalizer", "pre_tokenizer", "merges"))
    for name, roles in _CONVERSATIONS.items():
        try:
            text = prompter.text(Row("", [(role, f"{role} {number}") for number, role in enumerate(roles)]))
        except ValueError:
            text = None
        yield f"the chat template's text for {name}", text


def _flat(prefix: str, fields: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for name, value in fields.items():
        if _BOOKKEEPING.fullmatch(str(name)):
            continue
        if isinstance(value, Mapping):
            yield from _flat(f"{prefix}{name}.", value)
        else:
            yield f"`{prefix}{name}`", list(value) if isinstance(value, tuple) else value


def _difference(name: str, theirs: object, ours: object) -> str:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        key = next(key for key in theirs | ours if theirs.get(key) != ours.get(key))
        return _difference(f"{key!r} in {name}", theirs.get(key), ours.get(key))
    return f"{name} is {repr(theirs)[:_SHOWN]} for the generator and {repr(ours)[:_SHOWN]} for the learner"


def _readers(weights: Path | Checkpoint, strict: bool) -> Readers:
    if strict or isinstance(weights, Checkpoint):
        return released_readers(weights if isinstance(weights, Checkpoint) else open_checkpoint(weights))
    tensors = {name: stored for file in weights.glob("*.safetensors") for name, stored in read_shard(file)[0].items()}
    return {  # releases of transformers nest these models' parts differently
        re.sub(r"^(model\.|language_model\.)+", "", name): lambda dtype, stored=stored: read_tensor(stored).to(dtype)
        for name, stored in tensors.items()
    }


def _compare_tensors(scoring: Scoring, theirs: Readers, ours: Readers, found: Findings) -> None:
    """Compares the values that each side would hold, so that a float32 save equals its export in bfloat16."""
    base = _readers(scoring.folder, True) if isinstance(scoring.weights, Checkpoint) else {}
    updates: dict[str, Loss] = defaultdict(Loss)
    for number, name in enumerate(names := [name for name in ours if name in theirs]):
        scoring.progress(number, len(names))
        dtype = torch.float32 if catalogue.stays_float32(name) else scoring.dtypes[0]
        one, other = theirs[name](dtype), ours[name](torch.float32 if base else dtype)
        if one.shape != other.shape:
            found.differences.append(_difference(f"the shape of `{name}`", list(one.shape), list(other.shape)))
            continue
        equal = torch.equal(one, other.to(dtype))
        if base and (update := other - (before := base[name](torch.float32))).any():
            # A merge may round either way, so each value may be one step off. Together they must hold the update.
            step = max(torch.finfo(dtype).eps, 1e-5)
            equal = torch.allclose(one.float(), other, rtol=step, atol=step * float(update.abs().max()))
            kind = re.sub(r"\.\d+\.", ".*.", name)
            updates[kind].add(update.numpy(), (one.float() - before).numpy())
        if not equal:
            share = (one.float() - other.float()).norm() / other.float().norm()
            found.differences.append(f"`{name}` differs by {share:.2g} of its norm")
    for kind, loss in updates.items():
        if abs(loss.kept / loss.wanted - 1) > MOST_LOST:
            found.differences.append(f"`{kind}` holds {loss.kept / loss.wanted:.0%} of the LoRA's update")

    for side, names in (("generator", sorted(ours.keys() - theirs)), ("learner", sorted(theirs.keys() - ours))):
        if scoring.prompter.family.strict:  # no answer depends on the MTP head, and trainers keep no constants
            needed = [name for name in names if ".mtp." not in name and AUTOMODELS[0].holds(name)]
            found.differences += [f"the {side} lacks `{name}`" for name in needed]
        elif names := [name for name in names if name != "lm_head.weight"]:  # a tied head may be saved or not
            found.not_compared.append(f"{count(len(names), 'tensor')} unknown to the {side}, such as `{names[0]}`.")
