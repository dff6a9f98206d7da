"""`Route`: the way that a job's media take, read from its config, and the protections that are due on it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ... import reporting, settings

AUTOMODEL, MEGATRON, FIRST_DTENSOR = "AutoModel", "Megatron", "the first DTensor worker"
OWN_CODE = "the checkpoint's own code"
RAN_UNPROTECTED = (MEGATRON, FIRST_DTENSOR)  # on an unknown NeMo-RL these run with a warning, and do not stop
PRUNING = "policy.generation.vllm_kwargs.video_pruning_rate"
_OTHER_GENERATORS = ("megatron", "sglang", "trtllm")  # Dynamo is not among them: its engines are vLLM's

# The names of the protections.
PIXELS, PICTURE, SIZES = "the generator's pixels", "the generator's picture", "the generator's image sizes"
ENGINES, ENCODERS = "vLLM's settings and weights", "encoder comparison"
ROWS, SEAL, REPLAY = "the driver's check", "the seal", "router replay"
INSERTION, FORWARD = "strict insertion", "the check in `forward`"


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
    sound: bool = False  # whether the config gives vLLM a limit for sounds, or names a dataset of them
    resized: bool = False  # whether vLLM has `mm_processor_kwargs`, which the learner's processor lacks
    replay: bool = False  # whether the job asks for router replay, and this package must do it
    carried: bool = False  # whether NeMo-RL itself carries vLLM's pixels to the learner
    gathers_late: bool = False  # whether Megatron's ranks get each other's new weights only in the next forward pass

    @classmethod
    def of(
        cls,
        policy: Mapping[str, Any],
        *,
        has_first_dtensor: bool,
        strict: bool = True,
        own_code: bool = False,
        **known: Any,
    ) -> Self:
        """Reads a config's `policy` section. Unless that says otherwise, the job runs on AutoModel and vLLM.

        Args:
            has_first_dtensor: whether this NeMo-RL still has the first DTensor worker, which is then the default.
            own_code: whether AutoModel has no class for the checkpoint's label.
            known: fields that the section does not show.
        """
        dtensor, generation = learner_config(policy), policy.get("generation") or {}
        learner, megatron = AUTOMODEL, policy.get("megatron_cfg") or {}
        if megatron.get("enabled"):
            learner = MEGATRON
        elif has_first_dtensor and policy.get("dtensor_cfg") and not dtensor.get("_v2"):
            learner = FIRST_DTENSOR
        elif own_code or (dtensor.get("automodel_kwargs") or {}).get("force_hf"):
            learner = OWN_CODE
        generator = generation.get("backend", "vllm" if generation else None)
        engine, options = generation.get("vllm_cfg") or {}, generation.get("vllm_kwargs") or {}
        limits = {**(engine.get("limit_mm_per_prompt") or {}), **(options.get("limit_mm_per_prompt") or {})}
        overlaps = (megatron.get("distributed_data_parallel_config") or {}).get("overlap_param_gather")
        return cls(
            learner,
            generator,
            context=(engine.get("max_model_len") or 0) if generator == "vllm" else 0,
            video=bool(engine.get("video") or (not strict and limits.get("video"))),
            pruning=options.get("video_pruning_rate") or 0,
            strict=strict,
            sound=bool(limits.get("audio")),
            resized=bool(options.get("mm_processor_kwargs")),
            replay=strict and learner == AUTOMODEL and bool((policy.get("router_replay") or {}).get("enabled")),
            gathers_late=bool(learner == MEGATRON and overlaps and generator not in (None, "megatron")),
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
    def compares_encoders(self) -> bool:
        """Whether the probe picture can be run through the vision encoders of both sides."""
        return self.strict and self.generator == "vllm" and self.learner in (AUTOMODEL, MEGATRON)

    @property
    def takes_sound(self) -> bool:
        """Whether the names are known under which the learner takes vLLM's clips."""
        return self.strict and self.learner in (AUTOMODEL, MEGATRON)

    def protections(self, lacks: Mapping[str, str] | None = None) -> list[Protection]:
        """Returns each protection that such a job could have. `lacks` gives the reason for each that it has not."""
        if self.obstacle:
            return [Protection("any protection", False, self.obstacle)]
        found = {each.name: each for each in (self._of_a_strict_family() if self.strict else self._of_a_checked_one())}
        for name, why in (lacks or {}).items():
            due = found.get(name, Protection(name, True, ""))
            found[name] = due._replace(applies=False, detail=why) if due.applies else due
        return list(found.values())

    def summary(
        self, protections: Sequence[Protection], advice: Mapping[str, str], seen: Collection[str] | None = None
    ) -> str:
        """Returns the text that shows the route, each protection, the `advice` on what to set, and the verdict.

        Args:
            seen: the names of the protections that a batch has shown at work. Without it, the text is a prediction.
        """
        parts = [f"learner: {self.learner}", f"generator: {self.generator or 'none'}"]
        parts += [f"rollouts: {'Gym' if self.gym else 'plain'}"] * bool(self.generator)
        lines = [", ".join(parts + ["on the data plane"] * self.data_plane)]
        for name, applies, detail, _ in protections:
            shown = name in (seen or ()) and not settings.reporting()
            lines.append(f"  {'no ' if not applies else 'yes' if shown else 'due'}  {name}: {detail}")
        lines += [f"  set  {assignment}: {why}" for assignment, why in advice.items()]
        gaps = " and ".join(lacking(protections))
        if self.obstacle:
            verdict = "NOT PROTECTED"
        elif settings.reporting():
            lines += [f"  off  {each}" for each in reporting.corrections_off("nemo_rl", "vllm", *self._libraries())]
            verdict = "REPORT MODE: the job runs as on stock, and its faults are only counted."
            verdict += f" Even when enforced, it would lack {gaps}." * bool(gaps)
        elif gaps:
            verdict = f"NOT FULLY PROTECTED: it lacks {gaps}."
        else:
            verdict = (
                "PROTECTED" if seen else "PREDICTED: full protection, which the first step with media must confirm."
            )
        return "\n".join([*lines, verdict])

    def _libraries(self) -> list[str]:
        return {AUTOMODEL: ["nemo_automodel"], MEGATRON: ["megatron"]}.get(self.learner, [])

    def _of_a_strict_family(self) -> list[Protection]:
        seal = Protection(SEAL, True, f"every pixel is checked {self._place_of_the_seal()}")
        if self.carried:
            seal = Protection(SEAL, False, "NeMo-RL carries vLLM's pixels without a checksum", needed=False)
        found = [*self._of_the_generator(), self._of_the_driver(), seal] if self.generator else [self._of_the_driver()]
        found.append(self._of_forward(INSERTION, "`forward` checks each item again"))
        found += [self._of_video()] * self.video + [self._of_sound()] * self.sound
        return found + [Protection(REPLAY, True, "each token takes the experts that vLLM chose", False)] * self.replay

    def _place_of_the_seal(self) -> str:
        if self.strict_forward:
            return "in `forward`"
        return "before it enters the data plane" if self.data_plane else "on the driver"

    def _of_the_generator(self) -> list[Protection]:
        vllm, other = self.generator == "vllm", f"{self.generator} cannot be asked what it did with an image"
        pixels = "remade at the size that the rollout's ids give" if self.gym else "the ids and pixels that vLLM used"
        pixels = "NeMo-RL carries vLLM's own, which are left as they are" if self.carried else pixels
        unpaired = other if not vllm else f"the probe cannot be run in {self.learner}"
        compared = self.compares_encoders
        return [
            Protection(PIXELS, vllm, pixels if vllm else other),
            Protection(ENGINES, vllm, "observed, and accounted for" if vllm else other, needed=vllm),
            Protection(ENCODERS, compared, "after a refit" if compared else unpaired, needed=False),
        ]

    def _of_video(self) -> Protection:
        why = "" if self.gym and self.generator == "vllm" else "only the counts are checked, except with vLLM on Gym"
        if self.pruning:
            why = f"the job stops, because no learner can follow pruned video. Set `{PRUNING}` to 0"
        detail = "remade at vLLM's size and sealed; its timestamps must be the learner's"
        return Protection(of_kind("video"), not why, why or detail)

    def _of_sound(self) -> Protection:
        applies = self.generator == "vllm" and not self.gym and self.takes_sound
        detail = "the clips that vLLM used" + ", if the policy workers have this package" * (self.learner == MEGATRON)
        why = "it is repaired only with vLLM on the plain path, for AutoModel or Megatron"
        return Protection(of_kind("sound"), applies, detail if applies else why)

    def _of_the_driver(self) -> Protection:
        share = settings.max_masked()
        outcome = f"up to {share:.0%} of a step is masked" if share else "a misfit stops the job"
        return Protection(ROWS, True, f"each image is checked and counted; {outcome}")

    def _of_forward(self, name: str, detail: str) -> Protection:
        applies = self.learner == AUTOMODEL
        return Protection(name, applies, detail if applies else f"{self.learner} runs as on stock", needed=False)

    def _of_a_checked_one(self) -> list[Protection]:
        why = f"what {self.generator} does with an image is not known"
        why = "NeMo-RL itself refuses this model's processor on Gym" if self.gym else why
        picture, sizes = "turned upright and laid over white, as vLLM does", "vLLM's ids are compared in every turn"
        if self.resized:
            sizes = "only vLLM gets `mm_processor_kwargs`. Put them in the checkpoint's preprocessor_config.json"
        generator = [
            Protection(PICTURE, self.repairs, picture if self.repairs else why),
            Protection(SIZES, self.repairs and not self.resized, sizes if self.repairs else why),
        ]
        unchecked = ["sound"] * self.sound + ["video"] * self.video
        return [
            *(generator if self.generator else []),
            self._of_the_driver(),
            self._of_forward(FORWARD, "each image is checked again"),
            Protection(SEAL, False, "pixels are counted, and not checksummed", needed=False),
            *(Protection(check_of(kind), False, "only images are checked") for kind in unchecked),
        ]


def of_kind(kind: str) -> str:
    """The name of the protection that gives a strict family's learner the generator's media of one kind."""
    return PIXELS if kind == "image" else f"the generator's {kind}"


def check_of(kind: str) -> str:
    """The name of the protection that a checked family lacks for any kind but images."""
    return f"a check of its {kind}"


def lacking(protections: Sequence[Protection]) -> list[str]:
    """The names of those without which the job is not fully protected."""
    return [each.name for each in protections if each.needed and not each.applies]


def learner_config(policy: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns AutoModel's section of a policy's config, which later releases renamed."""
    return policy.get("automodel_cfg") or policy.get("dtensor_cfg") or {}
