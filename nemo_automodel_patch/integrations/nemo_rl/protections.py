"""The protections that are due on a `Route`, and the summary of them that a job logs and `doctor --config` prints."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ... import reporting, settings
from .route import AUTOMODEL, MEGATRON, PRUNING, Route

PIXELS, PICTURE, SIZES = "the generator's pixels", "the generator's picture", "the generator's image sizes"
ENGINES, ENCODERS = "vLLM's settings and weights", "encoder comparison"
ROWS, SEAL, REPLAY = "the driver's check", "the seal", "router replay"
INSERTION, FORWARD = "strict insertion", "the check in `forward`"
VIDEO, SOUND = "the generator's video", "the generator's sound"
OF_KIND = {"image": PIXELS, "video": VIDEO, "sound": SOUND}  # for a strict family
CHECK_OF = {"video": "a check of its video", "sound": "a check of its sound"}  # which a checked family lacks


class Protection(NamedTuple):
    """One line of a job's summary."""

    name: str
    applies: bool
    detail: str  # how it works here, or why it does not
    needed: bool = True  # whether the job counts as unprotected without it


def protections(route: Route, lacks: Mapping[str, str]) -> list[Protection]:
    """Returns each protection that such a job could have. `lacks` gives the reason for each that it has not."""
    if route.obstacle:
        return [Protection("any protection", False, route.obstacle)]
    due = _of_a_strict_family(route) if route.strict else _of_a_checked_family(route)
    if route.replay and route.replay_obstacle:
        due.append(Protection(REPLAY, False, f"the job stops, because {route.replay_obstacle}"))
    elif route.replay:
        due.append(Protection(REPLAY, True, "each token takes the experts that vLLM chose"))
    found = {protection.name: protection for protection in due}
    for name, why in lacks.items():
        protection = found.get(name, Protection(name, True, ""))
        if protection.applies:
            found[name] = protection._replace(applies=False, detail=why)
    return list(found.values())


def lacking(found: Sequence[Protection]) -> list[str]:
    """Returns the names of those without which the job is not fully protected."""
    return [protection.name for protection in found if protection.needed and not protection.applies]


def summary(route: Route, found: Sequence[Protection], seen: Collection[str] = (), advice: Sequence[str] = ()) -> str:
    """Returns the route, each protection, any `advice`, and the verdict. Until a step has `seen` any, it predicts."""
    lines = [f"learner: {route.learner}, generator: {route.generator or 'none'}"]
    if route.generator:
        lines[0] += f", rollouts: {'Gym' if route.gym else 'plain'}"
    if route.data_plane:
        lines[0] += ", on the data plane"
    for name, applies, detail, _ in found:
        state = "yes" if name in seen and not settings.reporting() else "due"
        lines.append(f"  {state if applies else 'no '}  {name}: {detail}")
    lines += advice
    gaps = " and ".join(lacking(found))
    if route.obstacle:
        lines.append("NOT PROTECTED")
    elif settings.reporting():
        libraries = {AUTOMODEL: ["nemo_automodel"], MEGATRON: ["megatron"]}.get(route.learner, [])
        lines += [f"  off  {correction}" for correction in reporting.corrections_off("nemo_rl", "vllm", *libraries)]
        lines.append("REPORT MODE: the job runs as on stock, and its faults are only counted.")
        if gaps:
            lines[-1] += f" Even when enforced, it would lack {gaps}."
    elif gaps:
        lines.append(f"NOT FULLY PROTECTED: it lacks {gaps}.")
    elif seen:
        lines.append("PROTECTED")
    else:
        lines.append("PREDICTED: full protection, which the first step with media must confirm.")
    return "\n".join(lines)


def _of_a_strict_family(route: Route) -> list[Protection]:
    found = _of_the_generator(route) if route.generator else []
    found += [_of_the_driver(), _in_forward(route, INSERTION, "`forward` checks each item again")]
    if route.generator and not route.carried:
        found.append(_in_forward(route, SEAL, "`forward` checks every pixel")._replace(needed=route.strict_forward))
    if route.video and route.pruning:
        why = f"the job stops, because no learner can follow pruned video. Set `{PRUNING}` to 0"
        found.append(Protection(VIDEO, False, why))
    elif route.video and route.makes("video"):
        found.append(Protection(VIDEO, True, "made at vLLM's size; its timestamps must be the learner's"))
    elif route.video:
        found.append(Protection(VIDEO, False, "only the counts are checked, except with vLLM on Gym"))
    if route.sound and route.makes("sound"):
        found.append(Protection(SOUND, True, "the clips that vLLM used"))
    elif route.sound:
        found.append(Protection(SOUND, False, "it is made only with vLLM on the plain path, for AutoModel or Megatron"))
    return found


def _of_the_generator(route: Route) -> list[Protection]:
    if route.generator != "vllm":
        why = f"{route.generator} cannot be asked what it did with an image"
        return [Protection(PIXELS, False, why), Protection(ENCODERS, False, why, needed=False)]
    pixels = "made at the size that the rollout's ids give" if route.gym else "held to vLLM's ids and checksums"
    compared = "after a refit" if route.compares_encoders else f"the probe cannot be run in {route.learner}"
    return [
        Protection(PIXELS, True, "NeMo-RL carries vLLM's own, which are left as they are" if route.carried else pixels),
        Protection(ENGINES, True, "observed, and accounted for"),
        Protection(ENCODERS, route.compares_encoders, compared, needed=False),
    ]


def _of_a_checked_family(route: Route) -> list[Protection]:
    found = []
    if route.repairs:
        found.append(Protection(PICTURE, True, "with EXIF rotation and alpha compositing, as in vLLM"))
        why = "only vLLM gets `mm_processor_kwargs`. Put them in the checkpoint's preprocessor_config.json"
        found.append(Protection(SIZES, not route.resized, why if route.resized else "vLLM's ids must be the learner's"))
    elif route.gym:
        found.append(Protection(PICTURE, False, "NeMo-RL itself refuses this model's processor on Gym"))
    elif route.generator:
        found.append(Protection(PICTURE, False, f"what {route.generator} does with an image is not known"))
    found += [_of_the_driver(), _in_forward(route, FORWARD, "each image is checked again")]
    found.append(Protection(SEAL, False, "pixels are counted, and not checksummed", needed=False))
    for kind, present in (("sound", route.sound), ("video", route.video)):
        if present:
            found.append(Protection(CHECK_OF[kind], False, "only images are checked"))
    return found


def _of_the_driver() -> Protection:
    share = settings.max_masked()
    outcome = f"up to {share:.0%} of a step is masked" if share else "a misfit stops the job"
    return Protection(ROWS, True, f"each image is checked and counted; {outcome}")


def _in_forward(route: Route, name: str, detail: str) -> Protection:
    applies = route.learner == AUTOMODEL
    return Protection(name, applies, detail if applies else f"{route.learner} runs as on stock", needed=False)
