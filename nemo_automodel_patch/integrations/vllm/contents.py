"""Judges by their values which of vLLM's encoder tensors are right, and says why an encoder must not run."""

import re
from collections.abc import Set
from enum import Enum, auto

from ... import settings
from ...errors import count, printable, warn_once
from .supplies import NORM_TENSORS, SCALE
from .weight_values import Digest

ENCODERS_OF = {"image": ("image",), "video": ("image", "video"), "audio": ("sound",)}  # by vLLM's name for a modality
# vLLM takes the first three from the config, and has no place for these biases if the config has none.
UNUSED = re.compile(r"input_conditioner\.|summary_idxs$|feature_extractor\.|\.conv\.\w+_conv\d?\.bias$|_tracked$")


class Change(Enum):
    """What it means that a tensor has changed although it was not sent."""

    WRITTEN = auto()  # some transports write straight into the parameters
    LOST = auto()  # a sleep may discard it, and a layerwise reload builds a layer from only what it is sent
    PATCHED = auto()  # a sparse refit sends differences, which leave it as right or as wrong as it was


class Contents:
    """What one model's encoder tensors hold. A tensor that can be sent in `pieces` counts as those."""

    def __init__(self, filled: Set[str]) -> None:
        self.has_loaded = bool(filled)  # nothing is expected of a dummy load
        self.received: set[str] = set()  # the names of the running refit, both as they were sent and the model's
        self.strays: dict[str, Digest | None] = {}  # what the last refit of an encoder sent, and vLLM did not take
        self.sent: dict[str, Digest | None] = {}  # since the last `judge`; None if the values cannot be predicted
        self.filled = set(filled)
        self._wrong: set[str] = set()
        self._held: dict[str, Digest] = {}  # at the last `judge`

    def has_norm(self) -> bool:
        return self.filled.issuperset(NORM_TENSORS)

    def mark_wrong(self, name: str) -> None:
        self.filled.discard(name)
        self._wrong.add(name)

    def judge(self, held: dict[str, Digest], change: Change, lasting: Set[str]) -> bool:
        """Compares what the model holds with what it was sent. Returns whether its features may have changed."""
        had_norm = self.has_norm()
        strays = set(self.strays.values())
        found = {name: held[name] for name in held.keys() - lasting if held[name] in strays}
        self.strays = {name: digest for name, digest in self.strays.items() if digest not in found.values()}
        for name, digest in held.items():
            has_changed = digest != self._held.get(name, digest)
            if (sent := self.sent.get(name)) and sent.contradicts(digest):
                self.mark_wrong(name)
            elif name in self.sent or name in found or (has_changed and change is Change.WRITTEN):
                self.filled.add(name)
                self._wrong.discard(name)
                self.received.add(name)
            elif has_changed and change is Change.LOST:
                self.filled.discard(name)
        before, self._held, self.sent = self._held, held, {}
        return bool(before) and (held != before or had_norm != self.has_norm())

    def end_refit(self, *, lends_norm: bool) -> str:
        """Returns a refit's error, or "". It may leave an encoder alone, or fill the sound encoder in part."""
        is_whole_without_norm = set(self._needed("image")) - self.received == NORM_TENSORS
        if is_whole_without_norm and lends_norm and not self.has_norm():
            self.filled -= NORM_TENSORS  # an earlier refit sent half of a norm that this model does not have
        error = ""
        for kind in ("image", "video", "sound"):
            received = {name for name in self.received if _kind(name) == kind}
            if received & self.strays.keys() or (received and kind != "sound"):
                error = error or self._fault(kind)
            elif not received and self._fault(kind):
                outcome = "answer with wrong ones for" if settings.reporting() else "refuse"
                warn_once(f"vLLM has been given no weights for its {kind} encoder, so it will {outcome} any {kind}.")
        self.received = set()
        return error

    def faults(self) -> dict[str, str]:
        """By vLLM's name for a modality, why its encoder must not run."""
        found = {}
        for modality, kinds in ENCODERS_OF.items():
            if why := next(filter(None, map(self._fault, kinds)), ""):
                found[modality] = why
        return found

    def _needed(self, kind: str) -> list[str]:
        """The tensors of one encoder. Only a model that has been sent the final norm needs it."""
        unused = () if NORM_TENSORS & (self.filled | self._wrong) else NORM_TENSORS
        return [name for name in self._held if _kind(name) == kind and not is_optional(name) and name not in unused]

    def _fault(self, kind: str) -> str:
        if not self.has_loaded:
            return ""
        if strays := [name for name in self.strays if _kind(name) == kind]:
            return no_place(strays)
        needed = self._needed(kind)
        if wrong := [name for name in needed if name in self._wrong]:
            return (
                f"vLLM accepted {count(len(wrong), 'tensor')} for its {kind} encoder, but holds other values: "
                f"{_some(wrong)}.\nFix: refit in another way, such as with whole tensors through `load_weights` and "
                "no layerwise reload, or use a supported release of vLLM."
            )
        if lacking := [name for name in needed if name not in self.filled]:
            return (
                f"vLLM's {kind} encoder was never given {len(lacking)} of its {len(needed)} tensors, or has lost them, "
                f"and would generate with wrong ones: {_some(lacking)}.\nFix: send the whole encoder, its frozen parts "
                "and buffers included, after a dummy load, after a sleep at level 2 and in every layerwise reload."
            )
        return ""


def is_optional(name: str) -> bool:
    return bool(UNUSED.search(name) or SCALE.search(name))


def _kind(name: str) -> str:
    if name.startswith(("sound", "audio")):
        return "sound"
    return "video" if "video_embedder" in name or "video_patch_projection" in name else "image"


def no_place(names: list[str]) -> str:
    return (
        f"vLLM has no place for {count(len(names), 'encoder tensor')}, and would generate without: {_some(names)}.\n"
        "Fix: send the names and shapes of the released checkpoint, which `nemo-automodel-patch convert --to hf` "
        "writes, and give vLLM the learner's config."
    )


def _some(names: list[str]) -> str:
    return ", ".join(map(printable, names[:4])) + ", ..." * (len(names) > 4)
