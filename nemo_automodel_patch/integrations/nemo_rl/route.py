"""`Route`: the way that a job's media take, read from its config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

Config = Mapping[str, Any]

AUTOMODEL, MEGATRON, FIRST_DTENSOR = "AutoModel", "Megatron", "the first DTensor worker"
OWN_CODE = "the checkpoint's own code"
PRUNING = "policy.generation.vllm_kwargs.video_pruning_rate"
_OTHER_GENERATORS = ("megatron", "sglang", "trtllm")  # Dynamo is not among them: its engines are vLLM's


@dataclass(frozen=True)
class Route:
    """What a job's config says about the way from its generator to its learner. `doctor --config` prints it too."""

    learner: str  # AUTOMODEL is the only one whose `forward` checks anything
    generator: str | None  # NeMo-RL's name for the backend; None where nothing is generated
    gym: bool = False
    data_plane: bool = False
    video: bool = False
    pruning: float = 0  # vLLM's `video_pruning_rate`
    obstacle: str = ""  # why the package stands aside
    strict: bool = True  # whether the model's family is strict, and not only checked
    sound: bool = False  # whether the config gives vLLM a limit for sounds, or names a dataset of them
    resized: bool = False  # whether vLLM has `mm_processor_kwargs`, which the learner's processor lacks
    replay: bool = False  # whether the job asks for router replay, and NeMo-RL would ignore that
    packs: bool = False  # whether a microbatch's rows are packed into one, or sharded by context parallelism
    carried: bool = False  # whether NeMo-RL itself carries vLLM's pixels to the learner
    gathers_late: bool = False  # whether Megatron's ranks get each other's new weights only in the next forward pass

    @classmethod
    def of(cls, policy: Config, *, has_first_dtensor: bool, own_code: bool, replays_itself: bool, **known: Any) -> Self:
        """Reads a config's `policy` section. `known` are fields that it does not show.

        Args:
            has_first_dtensor: whether this NeMo-RL still has the first DTensor worker, which is then the default.
            own_code: whether AutoModel has no class for the checkpoint's label.
            replays_itself: whether this NeMo-RL has router replay for AutoModel.
        """
        dtensor, generation = learner_config(policy), policy.get("generation") or {}
        learner, megatron = AUTOMODEL, policy.get("megatron_cfg") or {}
        if megatron.get("enabled"):
            learner = MEGATRON
        elif has_first_dtensor and policy.get("dtensor_cfg") and not dtensor.get("_v2"):
            learner = FIRST_DTENSOR
        elif own_code or (dtensor.get("automodel_kwargs") or {}).get("force_hf"):
            learner = OWN_CODE
        generator = generation.get("backend", "vllm") if generation else None
        engine, options = generation.get("vllm_cfg") or {}, generation.get("vllm_kwargs") or {}
        limits = {**(engine.get("limit_mm_per_prompt") or {}), **(options.get("limit_mm_per_prompt") or {})}
        overlaps = (megatron.get("distributed_data_parallel_config") or {}).get("overlap_param_gather")
        return cls(
            learner,
            generator,
            video=bool(engine.get("video") or (limits.get("video") and not known.get("strict", True))),
            pruning=options.get("video_pruning_rate") or 0,
            sound=bool(limits.get("audio")),
            resized=bool(options.get("mm_processor_kwargs")),
            replay=_enabled(policy, "router_replay") and learner != MEGATRON and not replays_itself,
            packs=_enabled(policy, "sequence_packing") or (dtensor.get("context_parallel_size") or 1) > 1,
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
        if self.obstacle:
            return False
        if self.strict:
            return self.generator not in _OTHER_GENERATORS
        return self.generator == "vllm" and not self.gym

    @property
    def compares_encoders(self) -> bool:
        """Whether the probe picture can be run through the vision encoders of both sides."""
        return self.strict and self.generator == "vllm" and self.learner in (AUTOMODEL, MEGATRON)

    @property
    def takes_sound(self) -> bool:
        """Whether the names are known under which the learner takes vLLM's clips."""
        return self.strict and self.learner in (AUTOMODEL, MEGATRON)

    def makes(self, kind: str) -> bool:
        """Returns whether this package makes every rollout's media of this kind, so that each must have its record."""
        if not (self.strict and self.repairs) or self.carried:
            return False
        if self.gym:
            return kind == "image" or (kind == "video" and self.generator == "vllm")
        return self.generator == "vllm" and (kind == "image" or (kind == "sound" and self.takes_sound))

    @property
    def replay_obstacle(self) -> str:
        """Why this package cannot replay the job's routes, or ""."""
        if not self.strict_forward:
            return "they can be replayed only in AutoModel's class for a strict family"
        if self.packs or self.data_plane:
            return "they cannot be replayed with sequence packing, context parallelism or the data plane"
        return ""


def _enabled(policy: Config, section: str) -> bool:
    return bool((policy.get(section) or {}).get("enabled"))


def learner_config(policy: Config) -> Config:
    """Returns AutoModel's section of a policy's config, which later releases renamed."""
    return policy.get("automodel_cfg") or policy.get("dtensor_cfg") or {}
