"""Causes that only NeMo-RL has. Each code is a heading in docs/nemo-rl.md."""

from ...errors import Cause

_cause = Cause.documented_in("nemo-rl.md")

PROMPT_DIFFERS = _cause(
    "prompt-differs",
    "the engine tokenised the prompt differently from the learner, or expanded another placeholder.",
    "use one tokenizer and chat template on both sides, and keep `<image>` out of the text before an image",
)
RESIZED_BETWEEN_TURNS = _cause(
    "resized-between-turns",
    "the engine gave an image another size than in an earlier turn, so no one sequence holds every turn.",
    "`rollout.pin` the images, or turn off vLLM's processor cache",
)
NOT_REPORTED = _cause(
    "not-reported",
    "the generation worker runs without this package, so its prompt is unknown.",
    "install the package in the generation worker's environment",
)
