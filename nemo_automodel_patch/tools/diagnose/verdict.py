"""Decides from the evidence whether a run is healthy, and if not, where the fault probably is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import count
from .evidence import ROUNDING, GapEvidence, Measure, Side

HEALTHY_ERROR = 1.06  # the top of what healthy Nemotron Omni runs report
_MARGIN, _STANDARD_ERRORS = 1.2, 3  # a run at the very top of the healthy range must not be called off
_LEAST_ROWS, _LEAST_TOKENS, _LEAST_DOUBT = 4, 100, 10  # with less, a mean says nothing
_LEAST_WRONG, _LEAST_RIGHT = 0.005, 0.1  # shares of the rows
_TIMES_TEXT = 2  # what makes the rows with media stand out from the others
_MOST_TIMES_TEXT = 5  # what a healthy encoder's rounding cannot explain
_TIMES_CHANCE = 2  # how many more rows must agree than would by chance
_LEAST_LARGE, _LEAST_PROMPTS = 8, 3  # with fewer large errors, or in fewer prompts, they may be a healthy run's
_COMMON, _MOSTLY = 1e-3, 0.8  # a share of the tokens that no healthy run's large errors reach; a share of the rows
_NOISY_TEXT = (
    " That takes the text's error for noise. If this model's healthy runs have less, the weights may be stale: "
    "give their error with --healthy-error."
)
_NOT_MEDIA = "Media cannot explain an error where there are none."

HEALTHY, TOO_LITTLE = "healthy", "too-little-evidence"
SOME_ROWS, ENCODER, EVERYTHING, UNCLEAR = "some-media-rows", "all-media-rows", "everything", "encoder-or-everything"
UNEXPLAINED, NUCLEUS = "above-the-limit", "top-p"
_NO_FAULT = (HEALTHY, TOO_LITTLE)
HEADLINES = {
    HEALTHY: "healthy",
    SOME_ROWS: "some rows with media are wrong, which points to their geometry or pixels",
    ENCODER: "all rows with media are off, which points to the encoder",
    EVERYTHING: "everything is off, which points to stale weights, precision or routing",
    UNCLEAR: "the rows with media are off, and the text does not tell whether the encoder or the whole model is why",
    TOO_LITTLE: "too little evidence",
    UNEXPLAINED: "the error is above the limit, and no cause stands out",
    NUCLEUS: "top-p or top-k sampling raises the error",
}
NEXT = {
    HEALTHY: "Nothing needs mending.",
    SOME_ROWS: "Run `nemo-automodel-patch audit` on the dataset, and look at the media of the worst rows. "
    "`nemo-automodel-patch doctor --config RECIPE.yaml` says whether this package repairs them in your job.",
    ENCODER: "Compare the generator's encoder with the learner's, by `nemo-automodel-patch parity` or by the metric "
    "`images/encoder_gap`. If they agree, look for what changes every image alike, such as its "
    "normalisation or a context that shrinks them all; `nemo-automodel-patch audit` finds both. If the error "
    "appears only after the first step, check the refit.",
    EVERYTHING: "If the error grows from step to step, check that refits reach the generator, and in an asynchronous "
    "run, how old the rollouts are. If it is there from the first step, compare the two sides' precision, temperature "
    "and top-k. `nemo-automodel-patch parity` names the layer where they part, and with --dump the side that was off.",
    UNCLEAR: "`nemo-automodel-patch parity` names the place. Or run one step with some prompts that have no media and "
    "need a long answer, and diagnose that.",
    UNEXPLAINED: "Look at the worst rows, and score them afresh with `nemo-automodel-patch parity --dump`. If this "
    "model's healthy runs have such an error, give it with --healthy-error.",
    NUCLEUS: "The two sides keep slightly different tokens at the edge of the nucleus. Run a step with `top_p=1.0` and "
    "no `top_k` to see the error without that.",
    TOO_LITTLE: "Give more steps' dumps, or the folder that holds them.",
}


class Verdict(NamedTuple):
    code: str
    reason: str


class Judge:
    def __init__(self, healthy_error: float) -> None:
        self.healthy_error = healthy_error
        # A mean of exp|d| is at least exp(mean |d|), so no healthy run's mean gap is above this.
        self.healthy_gap = math.log(healthy_error)
        self.limit = _MARGIN * self.healthy_gap

    def of_run(self, steps: Sequence[GapEvidence]) -> tuple[Verdict, list[int]]:
        """Returns the run's verdict, and the indices of the steps that it rests on."""

        def pooled(indices: list[int]) -> tuple[Verdict, list[int]]:
            return self.of(sum((steps[index] for index in indices), GapEvidence())), indices

        whole, every = pooled(list(range(len(steps))))
        codes = [self.of(each).code for each in steps]
        if whole.code in _NO_FAULT:
            # Look for a late fault that healthy steps hide. Demand more, as one step of many looks bad by chance.
            errors = math.sqrt(_STANDARD_ERRORS**2 + 4 * math.log(len(steps)))
            sides = [(index, side) for index in every for side in (steps[index].media, steps[index].text)]
            narrow, chosen = pooled(sorted({index for index, side in sides if _is_off(side, self.limit, errors)}))
        else:
            # Leave out healthy steps, so that a total fault does not look partial.
            narrow, chosen = pooled([index for index in every if codes[index] != HEALTHY])
        if narrow.code == UNCLEAR and EVERYTHING in codes:
            return pooled([index for index in every if codes[index] == EVERYTHING])
        if narrow.code in _NO_FAULT or narrow.code == whole.code == SOME_ROWS:
            return whole, every
        return narrow, chosen

    def of(self, evidence: GapEvidence) -> Verdict:
        media, text = evidence.media, evidence.text
        limit = self.media_limit(evidence)
        levels = self._levels(evidence, limit)
        if _is_off(text, self.limit):
            return Verdict(EVERYTHING, f"{self._levels(evidence, self.limit)} {_NOT_MEDIA}")
        if _share(media) >= _TIMES_TEXT * _share(text) and _is_divided(media, limit, text):
            return Verdict(SOME_ROWS, wrong_rows(evidence))
        if _is_off(media, limit):
            if text.whole.doubt < _LEAST_DOUBT:
                return Verdict(UNCLEAR, f"{levels} There is too little text that the generator was unsure of.")
            if text.whole.mean > self.limit or media.whole.drift < _TIMES_TEXT * text.whole.drift:
                return Verdict(UNCLEAR, f"{levels} The text is neither clearly right nor clearly off.")
            caveat = _NOISY_TEXT if text.whole.mean > self.limit / 2 else ""
            return Verdict(ENCODER, f"{levels} The error is spread over the rows with media.{caveat}")
        if _is_divided(text, self.limit):
            return Verdict(EVERYTHING, f"{wrong_rows(evidence)} {_NOT_MEDIA}")

        if large := _of_large_errors(media, text):
            return large

        main = media if media.rows else text
        if not _is_enough(main):
            size = f"{count(main.rows, 'row')} {'with media ' * bool(media.rows)}and {main.whole.tokens} sampled tokens"
            return Verdict(TOO_LITTLE, f"The dumps have {size} to judge; it takes {_LEAST_ROWS} and {_LEAST_TOKENS}.")
        if media.whole.mean > limit or (media + text).whole.mean > self.limit:
            return Verdict(TOO_LITTLE, f"{levels} With so few prompts, that may be chance.")
        return Verdict(HEALTHY, levels)

    def in_view_of(self, found: Verdict, trained: Measure, zeroed: Measure) -> Verdict:
        """The verdict, corrected by NeMo-RL's own error. `zeroed` are those of the `trained` tokens that top-p cut."""
        if trained.error_sum <= self.healthy_error * trained.tokens:
            return found
        error = f"NeMo-RL's error is {trained.error_sum / trained.tokens:.4g}, and the limit {self.healthy_error:g}."
        rest = (trained.error_sum - zeroed.error_sum) / max(trained.tokens - zeroed.tokens, 1)
        if (
            0 < zeroed.tokens <= trained.tokens / 10
            and rest <= self.healthy_error
            and found.code not in (SOME_ROWS, ENCODER)
        ):
            return Verdict(
                NUCLEUS,
                f"{error} Without the {count(zeroed.tokens, 'token')} that the learner left out, it is {rest:.4g}.",
            )
        if found.code != HEALTHY:
            return found
        lone = f" It is raised by {count(trained.large, 'lone token')}, each off by a factor of 150 or more;"
        lone += " `grpo.seq_logprob_error_threshold` masks their rows."
        return Verdict(UNEXPLAINED, f"{error}{lone * bool(trained.large)} {found.reason}")

    def media_limit(self, evidence: GapEvidence) -> float:
        """Returns the limit on the media's mean gap: up to half lower if the text shows an unusually quiet run."""
        media, text = evidence.media.whole, evidence.text.whole
        if not media.tokens or text.doubt < _LEAST_DOUBT:
            return self.limit
        as_text = text.drift * media.doubt / media.tokens
        return min(max(_MOST_TIMES_TEXT * as_text, self.limit / 2), self.limit)

    @staticmethod
    def _levels(evidence: GapEvidence, limit: float) -> str:
        levels = " and ".join(f"{math.exp(side.whole.mean):.3f} {name}" for name, side in _sides(evidence).items())
        return f"The typical error is {levels}; the limit for this run is {math.exp(limit):.3f}."


def _of_large_errors(media: Side, text: Side) -> Verdict | None:
    """The verdict on errors that are too rare to move the typical error, or None if they may be a healthy run's."""

    def are_many(side: Side) -> bool:
        spread = side.large_prompts >= _LEAST_PROMPTS or (side.rows >= _LEAST_ROWS and side.large_rows == side.rows)
        return spread and (side.whole.large >= _LEAST_LARGE or side.whole.broken >= _LEAST_ROWS)

    def are_common(side: Side) -> bool:
        return are_many(side) and (side.whole.large_share >= _COMMON or side.whole.broken >= side.rows / 10)

    sides = _sides(GapEvidence(media, text)).items()
    counts = " and ".join(f"{side.whole.large} of {side.whole.tokens} {name}" for name, side in sides)
    reason = f"These tokens are off by a factor of 150 or more, or have no number for a log-prob: {counts}."
    expected = media.whole.large_share * text.whole.tokens  # in the text, if the media were not why
    if are_many(media) and expected >= _LEAST_LARGE and text.whole.large <= expected / _MOST_TIMES_TEXT:
        return Verdict(ENCODER if media.large_rows >= _MOSTLY * media.rows else SOME_ROWS, reason)
    if are_common(text):
        return Verdict(EVERYTHING, f"{reason} {_NOT_MEDIA}")
    return Verdict(UNCLEAR, reason) if are_common(media) else None


def wrong_rows(evidence: GapEvidence) -> str:
    shares = " and ".join(f"{side.wrong_rows} of {side.rows} {name}" for name, side in _sides(evidence).items())
    masked = evidence.media.masked_wrong_rows + evidence.text.masked_wrong_rows
    kept_out = f" Masking kept {masked} of them out of the loss." if masked else ""
    return f"While other rows agree, these are off beyond doubt: {shares}.{kept_out}"


def _sides(evidence: GapEvidence) -> dict[str, Side]:
    sides = {"with media": evidence.media, "without media": evidence.text}
    return {name: side for name, side in sides.items() if side.rows}


def _is_off(side: Side, limit: float, errors: float = _STANDARD_ERRORS) -> bool:
    return _is_enough(side) and side.whole.mean - errors * side.standard_error > limit


def _is_divided(side: Side, limit: float, text: Side | None = None) -> bool:
    """True if some rows are wrong while others are right. A fault in all rows also makes some stand out."""
    if side.rows < _LEAST_ROWS or _share(side) < _LEAST_WRONG:
        return False
    excess = side.whole.gap - limit * side.whole.tokens
    if excess <= 0:
        return True
    right = side.right_rows / side.rows
    if right < _LEAST_RIGHT:
        return False
    if side.wrong.gap - limit * side.wrong.tokens >= excess / 2:
        return True
    # Short answers are seldom wrong beyond doubt, so count the right rows. If all rows were off by n times the
    # text's noise, fewer than 1 in n would look right.
    if text is None or text.whole.doubt < _LEAST_DOUBT:
        return False
    return right * side.whole.drift >= _TIMES_CHANCE * (text.whole.drift + ROUNDING)


def _is_enough(side: Side) -> bool:
    return side.rows >= _LEAST_ROWS and side.whole.tokens >= _LEAST_TOKENS


def _share(side: Side) -> float:
    return side.wrong_rows / max(side.rows, 1)
