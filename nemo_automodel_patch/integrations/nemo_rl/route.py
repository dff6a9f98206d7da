"""Which way a job's images take, read from its config, and what protects them on it. `doctor` and every job say so."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ... import settings

AUTOMODEL, MEGATRON, FIRST_DTENSOR = "AutoModel", "Megatron", "the first DTensor worker"
RAN_UNPROTECTED = (MEGATRON, FIRST_DTENSOR)  # release 0.1 let these run on any NeMo-RL, so they still may
PRUNING = "policy.generation.vllm_kwargs.video_pruning_rate"
_OTHER_GENERATORS = ("megatron", "sglang", "trtllm")  # Dynamo is not among them: its engines are vLLM's


class Protection(NamedTuple):
    name: str
    applies: bool
    detail: str  # how it works here, or why it does not
    needed: bool = True  # whether the job counts as unprotected without it


@dataclass(frozen=True)
class Route:
    learner: str  # AUTOMODEL is the only one whose `forward` checks anything
    generator: str | None  # NeMo-RL's name for the backend; None where nothing is generated
    context: int  # vLLM's `max_model_len`, or 0
    gym: bool = False
    data_plane: bool = False
    video: bool = False
    pruning: float = 0  # vLLM's `video_pruning_rate`
    obstacle: str = ""  # why the package stands aside

    @classmethod
    def of(cls, policy: Mapping[str, Any], *, has_first_dtensor: bool, **known: Any) -> Self:
        """From a config's `policy`. What it does not positively say otherwise counts as AutoModel and vLLM.

        Args:
            has_first_dtensor: whether this NeMo-RL still has the first DTensor worker, which is then the default.
        """
        dtensor, generation = learner_config(policy), policy.get("generation") or {}
        learner = AUTOMODEL
        if (policy.get("megatron_cfg") or {}).get("enabled"):
            learner = MEGATRON
        elif has_first_dtensor and policy.get("dtensor_cfg") and not dtensor.get("_v2"):
            learner = FIRST_DTENSOR
        elif (dtensor.get("automodel_kwargs") or {}).get("force_hf"):
            learner = "the checkpoint's own code"
        generator, vllm = generation.get("backend", "vllm" if generation else None), generation.get("vllm_cfg") or {}
        context = (vllm.get("max_model_len") or 0) if generator == "vllm" else 0
        pruning = (generation.get("vllm_kwargs") or {}).get("video_pruning_rate") or 0
        return cls(learner, generator, context, video=bool(vllm.get("video")), pruning=pruning, **known)

    @property
    def repairs(self) -> bool:
        """Another generator processes images in its own way, so making vLLM's pixels would do harm."""
        return self.generator not in _OTHER_GENERATORS and not self.obstacle

    @property
    def protected(self) -> bool:
        return all(each.applies or not each.needed for each in self.protections())

    def protections(self) -> list[Protection]:
        if self.obstacle:
            return [Protection("any protection", False, self.obstacle)]
        found = [*self._of_the_generator(), *self._of_the_batch()] if self.generator else self._of_the_batch()[:1]
        strict = self.learner == AUTOMODEL
        detail = "`forward` checks each item again" if strict else f"{self.learner} runs as on stock"
        found.append(Protection("strict insertion", strict, detail, needed=False))
        found += [self._of_video()] if self.video else []
        return found

    def summary(self, advice: Mapping[str, str]) -> str:
        """The route, each protection, the `advice` on what to set, and the verdict."""
        parts = [f"learner: {self.learner}", f"generator: {self.generator or 'none'}"]
        parts += [f"rollouts: {'Gym' if self.gym else 'plain'}"] * bool(self.generator)
        lines = [", ".join(parts + ["on the data plane"] * self.data_plane)]
        lines += [f"  {'yes' if each.applies else 'no ':3}  {each.name}: {each.detail}" for each in self.protections()]
        lines += [f"  set  {assignment}: {why}" for assignment, why in advice.items()]
        lacking = " and ".join(each.name for each in self.protections() if each.needed and not each.applies)
        verdict = "NOT PROTECTED" if self.obstacle else f"NOT FULLY PROTECTED: it lacks {lacking}."
        return "\n".join([*lines, verdict if lacking else "PROTECTED"])

    def _of_the_generator(self) -> list[Protection]:
        vllm, other = self.generator == "vllm", f"{self.generator} cannot be asked what it did with an image"
        pixels = "remade at the size that the rollout's ids give" if self.gym else "the ids and pixels that vLLM used"
        unpaired = other if not vllm else f"the probe cannot be run in {self.learner}"
        compared = vllm and self.learner == AUTOMODEL
        return [
            Protection("the generator's pixels", vllm, pixels if vllm else other),
            Protection("vLLM's settings and weights", vllm, "observed, and accounted for" if vllm else other, False),
            Protection("encoder comparison", compared, "after a refit" if compared else unpaired, needed=False),
        ]

    def _of_video(self) -> Protection:
        why = "" if self.gym and self.generator == "vllm" else "only the counts are checked, except with vLLM on Gym"
        if self.pruning:
            why = f"the job stops, because no learner can follow pruned video. Set `{PRUNING}` to 0"
        detail = "remade at vLLM's size and sealed; its timestamps must be the learner's"
        return Protection("the generator's video", not why, why or detail)

    def _of_the_batch(self) -> list[Protection]:
        strict = self.learner == AUTOMODEL
        where = "in `forward`" if strict else "on the driver"
        if not self.data_plane:
            share = settings.max_masked()
            outcome = f"up to {share:.0%} of a step is masked" if share else "a misfit stops the job"
            return [
                Protection("the driver's check", True, f"each image is checked and counted; {outcome}"),
                Protection("the seal", True, f"every pixel is checked {where}", needed=False),
            ]
        detail = (
            "batches go around the driver, so there is no masking and no metric, and an image that cannot be repaired "
            "stops the job. NeMo-RL of August 2026 sends no pixels this way. Set `data_plane.enabled=false`"
        )
        sealed = f"every pixel is checked {where}" if strict else "no process on this route can check it"
        return [Protection("the driver's check", False, detail), Protection("the seal", strict, sealed, needed=False)]


def learner_config(policy: Mapping[str, Any]) -> Mapping[str, Any]:
    """AutoModel's part of a policy's config, under its later name or its first."""
    return policy.get("automodel_cfg") or policy.get("dtensor_cfg") or {}
