"""`doctor` for Prime-RL: proves its hooks in this environment, and predicts how far a config is protected."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ... import settings
from ...activation import hook
from ...activation.control import is_gone, require, status
from ...activation.table import PATCHES
from ...errors import UnsupportedUpstreamError, printable
from ..prime_config import PrimeConfig
from .installed import import_failure
from .recipe import family_of

_LATER_LAYOUT = (
    "this Prime-RL has no `prime_rl.multimodal`, and cannot train Nemotron Omni on images with this package. "
    "Other families get vLLM's rotation and transparency. Use Prime-RL 59bbc3d30"
)
_NOT_COMPARED = "Not compared: the outputs of the two vision encoders."
# What Prime-RL and our model need of an Omni job, by the keys that may set it.
_NEEDED: Mapping[tuple[str, ...], str | bool] = {
    ("model.vlm.vision_encoder_attr", "trainer.model.vlm.vision_encoder_attr"): "model.vision_model",
    ("model.vlm.language_model_attr", "trainer.model.vlm.language_model_attr"): "model.language_model",
    ("trainer.model.impl", "model.impl"): "custom",
    ("trainer.model.optimization_dtype", "model.optimization_dtype"): "bfloat16",
    ("trainer.model.reduce_dtype", "model.reduce_dtype"): "bfloat16",
}
_VARIABLES = ("env_vars", "trainer.env_vars", "orchestrator.env_vars", "inference.env_vars")


def is_installed() -> bool:
    """Its package of configs alone, which has no trainer, does not count."""
    return not import_failure("prime_rl") and not is_gone("prime_rl.trainer")


def obstacle() -> str:
    """Why the installed Prime-RL would not train Nemotron Omni on vLLM's images, or ""."""
    if is_gone("prime_rl.multimodal.registry"):
        return _LATER_LAYOUT
    for patch in PATCHES:
        if patch.target.startswith("prime_rl.") and not patch.lenient and (why := import_failure(patch.target)):
            return f"run this where Prime-RL's trainer runs; {why}"
    try:
        require("prime_rl")
    except UnsupportedUpstreamError as error:
        return str(error).partition("\n")[0].rstrip(".")
    return ""


def run_mismatch() -> tuple[bool, str]:
    """Sends a rotated photo through Prime-RL's own functions, and then its pixels as if another had made them."""
    if status()["prime-rl-sources"].state != "live" or settings.reporting():
        return False, "not tried, because the hooks do not enforce"
    import torch
    from PIL import Image
    from prime_rl.multimodal import get_multimodal_adapter
    from prime_rl.trainer import model, multimodal

    from ...integrations.prime_rl.stamps import stamped
    from ...integrations.vllm.front_ends import data_url
    from ...media.image.settings import ImageSettings
    from ...media.image.sources import ORIENTATION

    exif, known = Image.Exif(), ImageSettings()
    exif[ORIENTATION] = 6  # a quarter turn
    Image.new("RGB", (640, 480)).save(file := io.BytesIO(), "JPEG", exif=exif)
    photo = SimpleNamespace(url=stamped(data_url("image/jpeg", file.getvalue()), known), offset=0, length=300)
    refs, processor = SimpleNamespace(images=[photo]), SimpleNamespace(image_processor=known)
    pixels = multimodal.materialize_mm_refs(refs, processor, get_multimodal_adapter("nemotron_h_omni")).kwargs
    if pixels["imgs_sizes"].tolist() != [[640, 480]]:
        return False, "a photo with an EXIF rotation was not turned upright"

    omni, ids = SimpleNamespace(config=SimpleNamespace(model_type="nemotron_h_omni")), torch.zeros(1, 1)
    try:
        model.forward(omni, ids, ids, seq_lens=ids, mm_kwargs={"pixel_values": pixels["pixel_values"]})
    except UnsupportedUpstreamError:
        return True, "a rotated photo was turned upright, and pixels from elsewhere were refused"
    return False, "pixels from elsewhere were let into the model"


def examine(path: Path, overrides: Sequence[str]) -> tuple[dict[str, Any], str]:
    """Returns the report on a config as JSON data and as text, with the fields of a NeMo-RL recipe's."""
    settings.validate()
    config = PrimeConfig(path, overrides)
    family = family_of(config.model, "model.name")
    omni = family is not None and family.strict
    report: dict[str, Any] = {"recipe": str(path), "model": config.model, "omni": omni, "protected": False}
    report |= {"family": family and family.name, "protections": [], "set": {}, "checked_against": []}
    report["route"] = {"trainer": "Prime-RL"} if omni else None
    lines = [printable(path), f"model: {printable(config.model)}"]
    if not omni:
        lines += [
            "NOT A NEMOTRON OMNI CONFIG. Any images get vLLM's rotation and transparency, and nothing else changes."
        ]
        return report, "\n".join(lines)

    checked = is_installed()
    report["checked_against"] = ["Prime-RL"] if checked else []
    basis = "the installed Prime-RL was checked" if checked else "Prime-RL was not checked: it is not installed"
    lines += [f"This is a prediction; {basis}."]
    report["set"] = _lacking(config)
    why = _switched_off(config) or (obstacle() if checked else "")
    if not why and report["set"]:
        why = f"the job would not train on images. Set {', '.join(report['set'])}"
    report["protected"] = not why
    lines += [f"NOT PROTECTED: {why}." if why else f"PROTECTED, if vLLM has this package too. {_NOT_COMPARED}"]
    return report, "\n".join(lines)


def _lacking(config: PrimeConfig) -> dict[str, str]:
    """The overrides that the config needs, each with its reason."""
    found = {}
    for keys, value in _NEEDED.items():
        if config.first(type(value), *keys) != value:
            found[f"{keys[0]}={value}"] = "Prime-RL trains Nemotron Omni on images only with this"
    if config.first(dict, "inference") is not None and not config.first(bool, "inference.vllm.trust_remote_code"):
        found["inference.vllm.trust_remote_code=true"] = "vLLM needs the checkpoint's config class"
    return found


def _switched_off(config: PrimeConfig) -> str:
    """What would keep the package from enforcing in one of the job's processes, or ""."""
    for section in _VARIABLES:
        for name, value in (config.first(dict, section) or {}).items():
            if settings.disables(name, str(value)):
                return f"`{section}` has {name}={printable(value)}"
    if settings.reporting() or not settings.enabled():
        return f"unset {settings.MODE if settings.enabled() else settings.SWITCH}"
    return "" if hook.installed() else "the start-up hook did not run; see `nemo-automodel-patch doctor`"
