"""Prime-RL trains on the images that vLLM saw. The files follow an image's way through a job.

`engines` observes vLLM in the orchestrator, and `stamps` carries the result to the trainer. There `gate` stops or masks
what cannot be repaired, `pixels` makes the rest, `models` guards the model, and `tally` counts.
"""

from .adapter import NemotronHOmniAdapter

__all__ = ["NemotronHOmniAdapter"]
