"""`doctor --config`: predicts how far a NeMo-RL recipe is protected. Needs no GPU, torch, Ray or NeMo-RL."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ... import settings
from ...activation import hook
from ...checkpoint.hub import checkpoint_config
from ...checkpoint.installed import installed_source
from ...errors import printable
from ...families.family import Family, UnknownForm
from ...families.nemotron_omni import SUPER, NemotronOmni
from ...integrations.nemo_rl.job import known_family, runs_own_code
from ...integrations.nemo_rl.protections import lacking, protections, summary
from ...integrations.nemo_rl.route import Route
from ..recipe_file import opened_recipe
from . import installed
from .advice import advice

_OMNI_NAME = re.compile(r"nemotron.*(omni|3\.5-super|super-3\.5)", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# NeMo-RL's own datasets that hold more than images.
_WITH_VIDEO = {"daily-omni", "intent-train", "intent-bench"}
_WITH_SOUND = {"audiomcq", "avqa", *_WITH_VIDEO}
_VLM_PROCESSOR = "vlm_hf_data_processor"
_OTHER_MODEL = "NOT A NEMOTRON OMNI, QWEN VL OR GEMMA 4 RECIPE: it runs as on stock."
_TEXT_RECIPE = f"NOT A RECIPE FOR IMAGES: its data does not use `{_VLM_PROCESSOR}`. Any that it has are only counted."
_FIRST_DTENSOR = "nemo_rl/models/policy/workers/dtensor_policy_worker.py"


def examine(path: Path, overrides: Sequence[str]) -> tuple[dict[str, Any], str]:
    """Returns the report on a recipe as JSON data and as text. Raises `ValueError` or `OSError` for a bad recipe."""
    settings.validate()
    with opened_recipe(path, overrides) as config:
        return _report(path, config)


def _report(path: Path, config: Any) -> tuple[dict[str, Any], str]:
    policy = config.get("policy")
    if not isinstance(policy, Mapping) or not policy.get("model_name"):
        raise ValueError(f"{path} is not a NeMo-RL recipe: it has no `policy.model_name`")
    model = str(policy["model_name"])
    family = family_of(model, "policy.model_name", (policy.get("generation") or {}).get("bad_words") or ())
    omni = family is NemotronOmni
    report: dict[str, Any] = {"recipe": str(path), "model": model, "omni": omni, "family": family and family.name}
    heading = f"{printable(path)}\nmodel: {printable(model)}"
    if family is None or not (omni or _may_have_images(config)):
        report |= {"protected": False, "route": None, "protections": [], "set": {}}
        return report, f"{heading}\n{_TEXT_RECIPE if family else _OTHER_MODEL}"

    trees = installed.trees()
    route = _route(path, config, family)
    to_set = advice(route, policy, _learner_gpus(config)) if omni else {}
    undeduplicated = "grpo" in config and not config["grpo"].get("deduplicate_multimodal_data")
    if omni and undeduplicated and route.generator == "vllm" and not route.data_plane:
        to_set["grpo.deduplicate_multimodal_data=true"] = "a prompt's rollouts then share one copy of its files"
    found = protections(route, installed.lacks(route))
    report |= {"protected": not (lacking(found) or settings.reporting()), "route": dataclasses.asdict(route)}
    report |= {"protections": [each._asdict() for each in found], "set": to_set}
    report["checked_against"] = [name for name, why in trees.items() if not why]
    basis = (
        f"{name} was not checked: {why}" if why else f"the installed {name} was checked" for name, why in trees.items()
    )
    text = summary(route, found, advice=[f"  set  {assignment}: {why}" for assignment, why in to_set.items()])
    return report, f"{heading}\nThis is a prediction; {'; '.join(basis)}.\n{text}"


def family_of(model: str, key: str, banned: Sequence[str] = ()) -> type[Family] | None:
    """Returns the family of the model that a recipe has under `key`, by its config or else by its name.

    `banned` are the words that the recipe keeps the generator from writing, which may give the model away.
    """
    if checkpoint_config(model):
        return known_family("", model)
    named = known_family(re.sub(r"[.-]", "_", Path(model).name.lower().replace("gemma-", "gemma")), "")
    if _OMNI_NAME.search(model) or (named is None and "<so_embedding>" in banned):
        return NemotronOmni
    if named or _HUB_NAME.fullmatch(model):
        return named
    raise ValueError(
        f"{printable(model)} has no config.json here, and its name does not say which model it is. "
        f"Add {key}=NAME, with its folder or its name on the hub."
    )


def _may_have_images(config: Any) -> bool:
    """False for an RL recipe that trains on text alone. A fine-tuning recipe does not show whether it has images."""
    policy = config["policy"]
    return (
        _VLM_PROCESSOR in _of_datasets(config, "processor")
        or bool(policy.get("is_vlm"))
        or not policy.get("generation")
    )


def _of_datasets(config: Any, key: str) -> list[Any]:
    """The value of one key in each training dataset's section, or else its default."""
    data = config.get("data") or {}
    train, default = data.get("train") or {}, (data.get("default") or {}).get(key)
    return [each.get(key, default) for each in ([train] if isinstance(train, Mapping) else train)]


def _route(path: Path, config: Any, family: type[Family]) -> Route:
    policy, names = config["policy"], set(map(str, _of_datasets(config, "dataset_name")))
    # Outside of a checkout, only the key `_v2` shows that the recipe's NeMo-RL has the first DTensor worker.
    has_first = any((folder / _FIRST_DTENSOR).exists() for folder in path.resolve().parents)
    route = Route.of(
        policy,
        has_first_dtensor=has_first or "_v2" in (policy.get("dtensor_cfg") or {}),
        replays_itself=bool(installed_source("nemo_rl", "models/automodel/router_replay.py")),
        strict=family.strict,
        own_code=runs_own_code(checkpoint_config(str(policy["model_name"]))),
        carried=bool((config.get("token_capture") or {}).get("enabled")),
        gym=bool((config.get("env") or {}).get("should_use_nemo_gym")),
        data_plane=bool((config.get("data_plane") or {}).get("enabled")),
    )
    video = route.video or any(_of_datasets(config, "video_sampling_style")) or bool(names & _WITH_VIDEO)
    route = dataclasses.replace(route, video=video, sound=route.sound or bool(names & _WITH_SOUND))
    return dataclasses.replace(route, obstacle=_obstacle(route, policy, family))


def _obstacle(route: Route, policy: Mapping[str, Any], family: type[Family]) -> str:
    """Returns why the package would stand aside in this job, or "" if it would not."""
    if family.name in settings.families_off():
        return f"{settings.FAMILIES_OFF} has {family.name}"
    try:
        if checkpoint := checkpoint_config(str(policy["model_name"])):
            family.of_config(checkpoint)
    except UnknownForm as error:
        return str(error)
    if not settings.enabled():
        return f"{settings.SWITCH}=0"
    if not hook.installed():
        return "the start-up hook did not run; see `nemo-automodel-patch doctor`"
    if route.gym and not policy.get("is_vlm"):
        return "without `policy.is_vlm`, NeMo-RL gives the learner none of Gym's images"
    labels = checkpoint.get("architectures") or [SUPER] * ("super" in Path(policy["model_name"]).name.lower())
    return installed.obstacle(route, is_super=SUPER in labels)


def _learner_gpus(config: Any) -> int:
    cluster = config.get("cluster") or {}
    colocated = (config["policy"].get("generation") or {}).get("colocated") or {}
    engines = {} if colocated.get("enabled", True) else colocated.get("resources") or {}
    total, taken = ((each.get("num_nodes") or 1) * (each.get("gpus_per_node") or 0) for each in (cluster, engines))
    return total - taken
