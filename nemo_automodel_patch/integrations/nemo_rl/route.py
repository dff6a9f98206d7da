"""`Route`: the way that a job's media take, read from its config, and the protections that they get on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ... import settings

AUTOMODEL, MEGATRON, FIRST_DTENSOR = "AutoModel", "Megatron", "the first DTensor worker"
RAN_UNPROTECTED = (MEGATRON, FIRST_DTENSOR)  # on an unknown NeMo-RL these run with a warning, and do not stop
PRUNING = "policy.generation.vllm_kwargs.video_pruning_rate"
_OTHER_GENERATORS = ("megatron", "sglang", "trtllm")  # Dynamo is not among them: its engines are vLLM's


class Protection(NamedTuple):
    """One line of a job's summary."""

    name: str
    applies: bool
    detail: str  # how it works here, or why it does not
    needed: bool = True  # whether the job counts as unprotected without it


@dataclass(frozen=True)
class Route:
    """What a job's config says about the way from its generator to its learner. `doctor --config` prints it too."""

    learner: str  # AUTOMODEL is the only one whose `forward` checks anything
    generator: str | None  # NeMo-RL's name for the backend; None where nothing is generated
    context: int  # vLLM's `max_model_len`, or 0
    gym: bool = False
    data_plane: bool = False
    video: bool = False
    pruning: float = 0  # vLLM's `video_pruning_rate`
    obstacle: str = ""  # why the package stands aside
    strict: bool = True  # whether the model's family is strict, and not only checked
    sound: bool = False  # whether the config gives vLLM a limit for sounds
    resized: bool = False  # whether vLLM has `mm_processor_kwargs`, which the learner's processor lacks

    @classmethod
    def of(cls, policy: Mapping[str, Any], *, has_first_dtensor: bool, strict: bool = True, **known: Any) -> Self:
        """Reads a config's `policy` section. Unless that says otherwise, the job runs on AutoModel and vLLM.

        Args:
            has_first_dtensor: whether this NeMo-RL still has the first DTensor worker, which is then the default.
            known: fields that the section does not show.
        """
        dtensor, generation = learner_config(policy), policy.get("generation") or {}
        learner = AUTOMODEL
        if (policy.get("megatron_cfg") or {}).get("enabled"):
            learner = MEGATRON
        elif has_first_dtensor and policy.get("dtensor_cfg") and not dtensor.get("_v2"):
            learner = FIRST_DTENSOR
        elif (dtensor.get("automodel_kwargs") or {}).get("force_hf"):
            learner = "the checkpoint's own code"
        generator = generation.get("backend", "vllm" if generation else None)
        engine, options = generation.get("vllm_cfg") or {}, generation.get("vllm_kwargs") or {}
        limits = {**(engine.get("limit_mm_per_prompt") or {}), **(options.get("limit_mm_per_prompt") or {})}
        return cls(
            learner,
            generator,
            context=(engine.get("max_model_len") or 0) if generator == "vllm" else 0,
            video=bool(engine.get("video") or (not strict and limits.get("video"))),
            pruning=options.get("video_pruning_rate") or 0,
            strict=strict,
            sound=bool(limits.get("audio")),
            resized=bool(options.get("mm_processor_kwargs")),
            **known,
        )

    @property
    def strict_forward(self) -> bool:
        """Whether the learner's `forward` has strict insertion, and so takes the record."""
        return self.strict and self.learner == AUTOMODEL

    @property
    def repairs(self) -> bool:
        """Whether the learner's media are made as vLLM makes them. With another generator that would do harm."""
        vllm = self.generator not in _OTHER_GENERATORS if self.strict else self.generator == "vllm" and not self.gym
        return vllm and not self.obstacle

    @property
    def protected(self) -> bool:
        return all(each.applies or not each.needed for each in self.protections())

    def protections(self) -> list[Protection]:
        """Returns each protection that such a job could have, and whether it applies here."""
        if self.obstacle:
            return [Protection("any protection", False, self.obstacle)]
        if not self.strict:
            return self._of_a_checked_family()
        found = [*self._of_the_generator(), self._of_the_driver(), self._of_the_seal()]
        found = found if self.generator else [self._of_the_driver()]
        found.append(self._of_forward("strict insertion", "`forward` checks each item again"))
        return [*found, self._of_video()] if self.video else found

    def summary(self, advice: Mapping[str, str]) -> str:
        """Returns the text that shows the route, each protection, the `advice` on what to set, and the verdict."""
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

    def _of_the_driver(self) -> Protection:
        share = settings.max_masked()
        outcome = f"up to {share:.0%} of a step is masked" if share else "a misfit stops the job"
        if not self.data_plane:
            return Protection("the driver's check", True, f"each image is checked and counted; {outcome}")
        effects = (
            ", so there is no masking and no metric, and an image that cannot be repaired stops the job. "
            "NeMo-RL of August 2026 sends no pixels this way"
        )
        detail = f"batches go around the driver{effects if self.strict else ''}. Set `data_plane.enabled=false`"
        return Protection("the driver's check", False, detail)

    def _of_the_seal(self) -> Protection:
        if self.data_plane and not self.strict_forward:
            return Protection("the seal", False, "no process on this route can check it", needed=False)
        where = "in `forward`" if self.strict_forward else "on the driver"
        return Protection("the seal", True, f"every pixel is checked {where}", needed=False)

    def _of_forward(self, name: str, detail: str) -> Protection:
        applies = self.learner == AUTOMODEL
        return Protection(name, applies, detail if applies else f"{self.learner} runs as on stock", needed=False)

    def _of_a_checked_family(self) -> list[Protection]:
        picture = "turned upright and laid over white, as vLLM does"
        if self.gym:
            picture = "NeMo-RL itself refuses this model's processor on Gym"
        elif not self.repairs:
            picture = f"what {self.generator} does with an image is not known"
        sizes = "both sides run the checkpoint's processor, and their results are not compared"
        if self.resized:
            sizes = "only vLLM gets `mm_processor_kwargs`. Put them in the checkpoint's preprocessor_config.json"
        generator = [
            Protection("the generator's picture", self.repairs, picture),
            Protection("the generator's image sizes", False, sizes, needed=self.resized),
        ]
        unchecked = ["sound"] * self.sound + ["video"] * self.video
        return [
            *(generator if self.generator else []),
            self._of_the_driver(),
            self._of_forward("the check in `forward`", "each image is checked again"),
            Protection("the seal", False, "pixels are counted, and not checksummed", needed=False),
            *(Protection(f"a check of its {kind}", False, "only images are checked") for kind in unchecked),
        ]


def learner_config(policy: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns AutoModel's section of a policy's config, which later releases renamed."""
    return policy.get("automodel_cfg") or policy.get("dtensor_cfg") or {}
