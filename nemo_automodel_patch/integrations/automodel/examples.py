"""Mends the examples of AutoModel's fine-tuning on their way to the processor: their files, pictures and sounds."""

import copy
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...core.causes import REORDERED, SOUND, UNPAIRED_FILES
from ...errors import AlignmentError, count, printable, redacted
from ...families.registry import family_named
from ...media.sound import sources
from ...media.sound.geometry import CLIP_SECONDS, SoundSettings
from ...rollout.reproduction import Reproduction
from ..served import is_served, with_served_pictures

_FEATURES, _MASK = "sound_features", "sound_attention_mask"

# Opens a block in which sounds are padded as vLLM pads them.
Padding = Callable[[], AbstractContextManager[None]]


def install(module: ModuleType, edits: Edits) -> None:
    def preload(call: Call) -> Any:
        if is_served(family_named(type(call.get("processor")).__name__, {})):
            call["example"] = with_served_pictures(call["example"], "conversation", _from_lmdb)
        return call()

    name = "convert_sharegpt_to_conversation"
    wrap(edits, module, name if hasattr(module, name) else f"_{name}", _convert, "example", report=_convert)
    wrap(edits, module, "_preload_media", preload, "example", report=preload)  # it drops the transparency


def _from_lmdb(source: str) -> str | bytes:
    """The file that AutoModel's `STORE::KEY` names, or else `source`. Its own reader drops the transparency."""
    store, is_stored, key = source.partition("::")
    if not is_stored:
        return source
    utils = importlib.import_module("nemo_automodel.components.datasets.vlm.utils")
    if store not in utils._lmdb_env_cache:  # a process may open a store only once, so AutoModel must
        utils._resolve_lmdb_image(source)
    with utils._lmdb_env_cache[store].begin() as transaction:
        return transaction.get(key.encode()) or source


def _convert(call: Call) -> Any:
    """Leaves out the files of the turns whose media AutoModel drops. It would hand them to the user's next turn.

    Raises:
        AlignmentError: the row does not show which tag each file belongs to.
    """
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
        if len(files) in (0, sum(kept)):  # without any file, a tag may be text, such as HTML
            continue
        if sum(kept) < len(files) <= len(kept) and all(kept[: sum(kept)]):
            continue  # the other turns' tags come last
        if len(files) != len(kept):
            first = printable(redacted(str(files[0])))[:200]
            raise AlignmentError(
                f"The dataset's row whose first {kind} is {first} has {count(len(files), kind)}, but "
                f"{count(sum(kept), f'<{kind}> tag')} in the user's turns and {len(kept)} in all.",
                cause=UNPAIRED_FILES,
            )
        if settings.reporting():
            reporting.would("repair", kind, REORDERED.code, "a turn of the user gets the file of a dropped turn")
        else:
            call["example"] = {
                **call["example"],
                column: [file for file, keep in zip(files, kept, strict=True) if keep],
            }
    return call()


def overlooks_pictures(recipe: Any) -> bool:
    """Whether the recipe uses AutoModel's Omni collator, which drops a picture that is not under `image`."""
    collators = importlib.import_module("nemo_automodel.components.datasets.vlm.collate_fns")
    chosen = getattr(recipe, "cfg", {}).get("dataloader.collate_fn._target_")
    usual = collators.COLLATE_FNS.get(type(recipe.processor).__name__)
    return (chosen or usual) is collators.nemotron_omni_collate_fn


@dataclass(frozen=True)
class ServingCollator:
    """Wraps the recipe's collator, so that it gets vLLM's pictures, and resamples, pads and cuts sounds as vLLM."""

    collate: Callable[[list[Any]], Any]
    sound: SoundSettings | None
    reads_only_image: bool = False  # the collator overlooks a picture under any other key
    padding: Padding = nullcontext

    def __call__(self, examples: Sequence[Any]) -> Any:
        with self.padding():
            return self._batch(examples)

    def _batch(self, examples: Sequence[Any]) -> Any:
        given = [with_served_pictures(example, "conversation", rename=self.reads_only_image) for example in examples]
        heard = [n for n, each in enumerate(given) if isinstance(each, Mapping) and each.get("audio") is not None]
        for number in heard:
            given[number] = self._resampled(number, given[number])
        long = {number: sound for number in heard if (sound := self._long_sound(given[number]["audio"]))}
        if self.sound is None or not long:
            return self.collate(given)
        # A collator may cut sounds by itself, which only its batch shows. It may also empty its rows.
        uncut = self.collate(list(map(copy.copy, given)))
        if not _has_a_clip_each(uncut, heard):
            return uncut
        frames = dict(zip(heard, uncut[_MASK].sum(dim=1).tolist(), strict=True))
        most = CLIP_SECONDS * self.sound.rate // self.sound.hop + 1
        cut = {n: Reproduction([sound], None, self.sound).batch() for n, sound in long.items() if frames[n] > most}
        if not cut:
            return uncut
        for number, made in cut.items():
            given[number] = {**given[number], "audio": _silence(made.record.sounds[0])}
        batch = self.collate(given)
        if not _has_a_clip_each(batch, heard):
            return uncut  # which the check refuses. The silence must never train.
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

    def _resampled(self, number: int, example: Mapping[str, Any]) -> Mapping[str, Any]:
        """The example, with its sound at the model's rate. AutoModel's collator would interpolate linearly."""
        audio = example["audio"]
        if self.sound is None or not isinstance(audio, tuple) or len(audio) != 2 or audio[1] == self.sound.rate:
            return example
        if settings.reporting():
            reporting.would("repair", "sound", SOUND.code, "the collator does not resample it as vLLM will")
            return example
        samples = sources.load(number, (np.asarray(audio[0], np.float32), audio[1]), self.sound)
        return {**example, "audio": (samples, self.sound.rate)}

    def _long_sound(self, audio: Any) -> tuple[np.ndarray, int] | None:
        """The samples and the rate of a sound that is too long for one clip, and otherwise None."""
        if self.sound is None or settings.reporting() or not isinstance(audio, tuple | list | np.ndarray):
            return None
        samples, rate = audio if isinstance(audio, tuple) else (audio, self.sound.rate)
        if np.ndim(samples) != 1 or len(samples) <= CLIP_SECONDS * rate:
            return None
        return np.asarray(samples, np.float32), rate


def _has_a_clip_each(batch: object, heard: list[int]) -> bool:
    return isinstance(batch, Mapping) and all(len(batch.get(name, ())) == len(heard) for name in (_FEATURES, _MASK))


def _silence(sound: Any) -> np.ndarray:
    """A sound for which the processor, which does not cut, writes as many placeholders as the clips fill."""
    return np.zeros((sound.token_counts[0] * sound.settings.subsampling - 1) * sound.settings.hop, np.float32)
