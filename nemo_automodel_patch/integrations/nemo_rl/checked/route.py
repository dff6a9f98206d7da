"""What protects the images of a `Family` on a job's route. `doctor` and every job say so."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ..route import AUTOMODEL, Protection, Route


@dataclass(frozen=True)
class CheckedRoute(Route):
    sound: bool = False
    resized: bool = False  # whether vLLM has settings for the processor that the learner lacks

    @classmethod
    def beside(cls, route: Route, policy: Mapping[str, Any]) -> Self:
        """`route`, with what a config's `policy` says about other media and about vLLM's processor."""
        generation = policy.get("generation") or {}
        engine, options = generation.get("vllm_cfg") or {}, generation.get("vllm_kwargs") or {}
        limits = {**(engine.get("limit_mm_per_prompt") or {}), **(options.get("limit_mm_per_prompt") or {})}
        known = dataclasses.asdict(route)
        known["video"] |= bool(limits.get("video"))
        return cls(**known, sound=bool(limits.get("audio")), resized=bool(options.get("mm_processor_kwargs")))

    @property
    def repairs(self) -> bool:
        return self.generator == "vllm" and not self.gym and not self.obstacle

    def protections(self) -> list[Protection]:
        if self.obstacle:
            return super().protections()
        found = self._of_the_generator() if self.generator else []
        driver = self._of_the_batch()[0]
        if self.data_plane:
            driver = driver._replace(detail="batches go around the driver. Set `data_plane.enabled=false`")
        again = self.learner == AUTOMODEL
        detail = "each image is checked again" if again else f"{self.learner} runs as on stock"
        found += [driver, Protection("the check in `forward`", again, detail, needed=False)]
        found += [Protection("the seal", False, "pixels are counted, and not checksummed", needed=False)]
        others = ["sound"] * self.sound + ["video"] * self.video
        return found + [Protection(f"a check of its {kind}", False, "only images are checked") for kind in others]

    def _of_the_generator(self) -> list[Protection]:
        picture = "turned upright and laid over white, as vLLM does"
        if self.gym:
            picture = "NeMo-RL itself refuses this model's processor on Gym"
        elif not self.repairs:
            picture = f"what {self.generator} does with an image is not known"
        sizes = "both sides run the checkpoint's processor, and their results are not compared"
        if self.resized:
            sizes = "only vLLM gets `mm_processor_kwargs`. Put them in the checkpoint's preprocessor_config.json"
        return [
            Protection("the generator's picture", self.repairs, picture),
            Protection("the generator's image sizes", False, sizes, needed=self.resized),
        ]
