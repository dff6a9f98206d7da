"""Mends the examples of AutoModel's fine-tuning on their way to the processor: their files, pictures and sounds."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...core.causes import REORDERED
from ...errors import warn_once
from ...families.registry import family_named
from ...media.sound.geometry import CLIP_SECONDS, SoundSettings
from ...rollout.reproduction import Reproduction
from ..served import is_served, with_served_pictures

_FEATURES, _MASK = "sound_features", "sound_attention_mask"


def install(module: ModuleType, edits: Edits) -> None:
    def preload(call: Call) -> Any:
        if is_served(family_named(type(call.get("processor")).__name__, {})):
            call["example"] = with_served_pictures(call["example"], "conversation")
        return call()

    name = "convert_sharegpt_to_conversation"
    wrap(edits, module, name if hasattr(module, name) else f"_{name}", _convert, "example", report=_convert)
    wrap(edits, module, "_preload_media", preload, "example", report=preload)  # it drops the transparency


def _convert(call: Call) -> Any:
    """Leaves out the files of the turns whose media AutoModel drops. It would hand them to the user's next turn."""
    example, columns, tags = call["example"], call.get("columns") or {}, call.get("tags") or {}
    turns = example.get(columns.get("messages", "messages")) or ()
    for kind in ("image", "video"):
        column = columns.get(f"{kind}s", f"{kind}s")
        files = example.get(column) or []
        kept = [  # for each tag, whether it stands in a turn of the user
            turn.get(tags.get("role_tag", "role")) == tags.get("user_tag", "user")
            for turn in turns
            for _ in re.findall(f"<{kind}>", str(turn.get(tags.get("content_tag", "content"))), re.IGNORECASE)
        ]
        if len(files) <= sum(kept) or all(kept[: sum(kept)]):
            continue  # the other turns' tags have no files, or come last
        if len(files) != len(kept):
            warn_once(f"A row's {column} fit neither the user's tags nor all tags, so a turn may get another's file.")
        elif settings.reporting():
            reporting.would("repair", kind, REORDERED.code, "a turn of the user gets the file of a dropped turn")
        else:
            call["example"] = {
                **call["example"],
                column: [file for file, keep in zip(files, kept, strict=True) if keep],
            }
    return call()


@dataclass(frozen=True)
class ServingCollator:
    """Wraps the recipe's collator, so that it gets vLLM's pictures, and a long sound is cut into vLLM's clips."""

    collate: Callable[[list[Any]], Any]
    sound: SoundSettings | None

    def __call__(self, examples: Sequence[Any]) -> Any:
        given = [with_served_pictures(example, "conversation") for example in examples]
        heard = [n for n, each in enumerate(given) if isinstance(each, Mapping) and each.get("audio") is not None]
        cut = {n: made for n in heard if (made := self._clips(given[n]["audio"]))}
        for number, made in cut.items():
            given[number] = {**given[number], "audio": _silence(made.record.sounds[0])}
        batch = self.collate(given)
        if not cut or len(batch.get(_FEATURES, ())) != len(heard):
            return batch
        clips = []
        for place, number in enumerate(heard):
            own = batch[_FEATURES][place, None], batch[_MASK][place, None]
            features, masks = (cut[number].sound_features, cut[number].sound_attention_mask) if number in cut else own
            # A clip ends with one frame of padding.
            clips += [
                (each[: mask.sum() + 1], mask[: mask.sum() + 1]) for each, mask in zip(features, masks, strict=True)
            ]
        features, masks = (pad_sequence(list(each), batch_first=True) for each in zip(*clips, strict=True))
        return batch | {_FEATURES: features, _MASK: masks.to(torch.long)}

    def _clips(self, audio: Any) -> Any:
        """vLLM's clips of a sound that is too long for one, and otherwise None."""
        if self.sound is None or settings.reporting() or not isinstance(audio, tuple | list | np.ndarray):
            return None
        samples, rate = audio if isinstance(audio, tuple) else (audio, self.sound.rate)
        if np.ndim(samples) != 1 or len(samples) <= CLIP_SECONDS * rate:
            return None
        return Reproduction([(np.asarray(samples, np.float32), rate)], None, self.sound).batch()


def _silence(sound: Any) -> np.ndarray:
    """A sound for which the processor, which does not cut, writes as many placeholders as the clips fill."""
    return np.zeros((sound.token_counts[0] * sound.settings.subsampling - 1) * sound.settings.hop, np.float32)
