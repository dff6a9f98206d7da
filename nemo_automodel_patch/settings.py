"""Reads every environment variable of this package, anew on each use. Imported at start-up, so it stays light."""

import os

from .activation.table import CHECKED_FAMILIES

SWITCH = "NEMO_AUTOMODEL_PATCH"
MODE = "NEMO_AUTOMODEL_PATCH_MODE"
FSDP_VISION = "NEMO_AUTOMODEL_PATCH_FSDP_VISION"
FAST_VISION = "NEMO_AUTOMODEL_PATCH_FAST_VISION"
COMPOSITE = "NEMO_AUTOMODEL_PATCH_COMPOSITE"
FEATURE_CACHE_MB = "NEMO_AUTOMODEL_PATCH_FEATURE_CACHE_MB"
MAX_MASKED = "NEMO_AUTOMODEL_PATCH_MAX_MASKED"
MAX_ENCODER_GAP = "NEMO_AUTOMODEL_PATCH_MAX_ENCODER_GAP"
RESIZE = "NEMO_AUTOMODEL_PATCH_RESIZE"
FAMILIES_OFF = "NEMO_AUTOMODEL_PATCH_FAMILIES_OFF"
_JOB = "_NEMO_AUTOMODEL_PATCH_JOB"  # not for users

_YES = ("1", "true", "on", "yes")
_NO = ("0", "false", "off", "no")


def enabled() -> bool:
    """Whether the package is on. Only a clear no switches it off, so that a typo cannot remove the protection."""
    return _read(SWITCH) not in _NO


def reporting() -> bool:
    """Whether jobs run as on stock, and faults are only counted. A typo enforces, and `validate` names it."""
    return _read(MODE) == "report"


def disables(name: str, value: str) -> bool:
    """Whether a process with this variable would not enforce."""
    return value.strip().lower() in {SWITCH: _NO, MODE: ("report",)}.get(name, ())


def fsdp_vision() -> bool:
    """Whether AutoModel's own Omni class opts in to FSDP that survives uneven image counts."""
    return _flag(FSDP_VISION)


def fast_vision() -> bool:
    """Whether AutoModel's own Omni class gets fused attention in its tower, also where the loader leaves it eager."""
    return _flag(FAST_VISION)


def prefer_composite() -> bool:
    """Whether our model is chosen even where AutoModel has a class of its own."""
    return _flag(COMPOSITE)


def feature_cache_bytes() -> int:
    """The size of each model's cache of frozen vision features; 0 is off."""
    value = _read(FEATURE_CACHE_MB) or "0"
    if not value.isdecimal():
        raise ValueError(f"{FEATURE_CACHE_MB} must be a whole number of megabytes, not {value!r}")
    return int(value) * 2**20


def max_masked() -> float:
    """The share of a step's samples that may be masked when their media do not fit; 0 raises."""
    value = _read(MAX_MASKED) or "0"
    if not value.replace(".", "", 1).isdecimal() or float(value) > 1:
        raise ValueError(f"{MAX_MASKED} must be a share from 0 to 1, such as 0.05, not {value!r}")
    return float(value)


def max_encoder_gap() -> float | None:
    """The largest relative difference allowed between the two vision encoders, or None to derive it from rounding."""
    value = _read(MAX_ENCODER_GAP)
    try:
        if not value or float(value) > 0:
            return float(value) if value else None
    except ValueError:
        pass
    raise ValueError(f"{MAX_ENCODER_GAP} must be a number above 0, such as 0.1 for 10%, or inf, not {value!r}")


def resize() -> str:
    """The arithmetic in which the generator resizes images, for a job that can neither observe nor record it."""
    value = _read(RESIZE) or "float32"
    if value not in ("float32", "uint8"):
        raise ValueError(f"{RESIZE} must be float32 or uint8, not {value!r}")
    return value


def resize_is_set() -> bool:
    return bool(_read(RESIZE))


def families_off() -> set[str]:
    """The names of the families whose check the user has turned off."""
    return set(_read(FAMILIES_OFF).replace(",", " ").split())


def problems() -> list[str]:
    """A message for each setting whose value is not valid."""
    found = []
    if _read(MODE) not in ("", "enforce", "report"):
        found.append(f"{MODE} must be enforce or report, not {_read(MODE)!r}")
    for read in (fsdp_vision, fast_vision, prefer_composite, feature_cache_bytes, max_masked, max_encoder_gap, resize):
        try:
            read()
        except ValueError as error:
            found.append(str(error))
    if families_off() - set(CHECKED_FAMILIES):
        known = ", ".join(CHECKED_FAMILIES)
        found.append(f"{FAMILIES_OFF} must be a list of some of {known}, not {_read(FAMILIES_OFF)!r}")
    return found


def validate() -> None:
    """Raises `ValueError` if any setting is invalid, so that a job fails at its start and not hours later."""
    if problems():
        raise ValueError("; ".join(problems()))


def unknown() -> list[str]:
    """A message for each variable that looks like ours and is not, which is usually a typo."""
    known = [value for value in globals().values() if isinstance(value, str) and value.startswith(f"{SWITCH}_")]
    names = [name for name in os.environ if name.startswith(f"{SWITCH}_") and name not in known]
    return [f"{name} is not a setting; they are {', '.join(known)}" for name in names]


def job() -> str:
    """The JSON description of the job that a NeMo-RL driver has declared, or "" if there is none."""
    return os.environ.get(_JOB, "")


def set_job(description: str) -> None:
    os.environ[_JOB] = description


def _read(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _flag(name: str) -> bool:
    value = _read(name)
    if value not in ("", *_YES, *_NO):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return value in _YES
