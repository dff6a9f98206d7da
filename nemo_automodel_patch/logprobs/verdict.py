"""Decides from the evidence whether a run is healthy, and if not, where the fault probably is.

There is one rule: tokens are off if their drift is clearly more than twice that of a reference. The references are
the run's own text, its earlier steps, and the limit for a healthy run. Prompts that are wrong on their own count too.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from ..errors import count
from .evidence import Evidence, Level, Side
from .rollouts import Error

HEALTHY_ERROR = 1.06  # the top of what healthy Nemotron Omni runs report
QUIET_ERROR = 1.01  # bfloat16 alone gives half of this, so even a quiet run's noise has not doubled below it
_MARGIN = 1.2  # a run at the very top of the healthy range must not be called off
_TIMES_OFF, _TIMES_RAISED = 2, 1.5
_SURE, _LIKELY = 3, 1.5  # standard errors. One token or prompt alone gives at most 1.
_LEAST_ROWS, _LEAST_TOKENS, _LEAST_DOUBT = 4, 100, 10  # with less, a mean says nothing
_LEAST_WRONG_SHARE, _LEAST_WRONG_PROMPTS = 0.005, 2
_STREAK = 8  # how many suspect steps in a row are judged together

HEALTHY, CANNOT_TELL = "healthy", "too-little-evidence"
SOME_ROWS, ENCODER, EVERYTHING, UNCLEAR = "some-media-rows", "all-media-rows", "everything", "encoder-or-everything"
UNEXPLAINED, NUCLEUS = "above-the-limit", "top-p"
FAULTS = (SOME_ROWS, ENCODER, EVERYTHING, UNCLEAR, NUCLEUS)
HEADLINES = {
    HEALTHY: "healthy",
    SOME_ROWS: "some rows with media are wrong, which points to their geometry or pixels",
    ENCODER: "all rows with media are off, which points to the encoder",
    EVERYTHING: "everything is off, which points to stale weights, precision or routing",
    UNCLEAR: "the rows with media are off, and the text does not tell whether the encoder or the whole model is why",
    CANNOT_TELL: "cannot tell",
    UNEXPLAINED: "the error is above the limit, and no cause stands out",
    NUCLEUS: "top-p or top-k sampling raises the error",
}
_NEXT = {
    HEALTHY: "Nothing needs mending.",
    SOME_ROWS: "Run `nemo-automodel-patch audit` on the dataset, and look at the media of the worst rows. "
    "`nemo-automodel-patch doctor --config RECIPE.yaml` says whether this package repairs them in your job.",
    ENCODER: "Compare the generator's encoder with the learner's, by `nemo-automodel-patch parity` or by the metric "
    "`images/encoder_gap`. If they agree, look for what changes every image alike, such as its "
    "normalisation or a context that shrinks them all; `nemo-automodel-patch audit` finds both.",
    EVERYTHING: "If the error grows from step to step, check that refits reach the generator, and in an asynchronous "
    "run, how old the rollouts are. If it is there from the first step, compare the two sides' precision, temperature "
    "and top-k. `nemo-automodel-patch parity` names the layer where they part, and with --dump the side that was off.",
    UNCLEAR: "`nemo-automodel-patch parity` names the place. Or run one step with some prompts that have no media and "
    "need a long answer, and diagnose that.",
    UNEXPLAINED: "Look at the worst rows, and score them afresh with `nemo-automodel-patch parity --dump`. If this "
    "model's healthy runs have such an error, give it with --healthy-error.",
    NUCLEUS: "The two sides keep slightly different tokens at the edge of the nucleus. Run a step with `top_p=1.0` and "
    "no `top_k` to see the error without that.",
    CANNOT_TELL: "Give more steps' dumps, with some prompts that have no media and need a long answer. If you know "
    "the error of this model's healthy runs, give it with --healthy-error.",
}
_AFTER_A_JUMP = (
    "Look in the generator's log for weights that the refit did not send, and in an asynchronous run, at the rollouts' "
    "age. `nemo-automodel-patch parity --dump`, with that step's dump and weights, names the side that was off."
)
_LIMIT, _TEXT, _EARLIER = "the limit", "the run's own text", "earlier steps"
_REFIT = "A jump points to the refit before it: the generator has stale or wrong weights, or its rollouts are old."


class Verdict(NamedTuple):
    code: str
    reason: str
    is_suspect: bool = False  # whether anything stands out, if only by what may be chance
    is_raised: bool = False  # whether the error is above that of earlier steps, or the limit, at least by a little
    has_jumped: bool = False

    @property
    def next(self) -> str:
        return _AFTER_A_JUMP if self.has_jumped and self.code != SOME_ROWS else _NEXT[self.code]


class Height(IntEnum):
    USUAL, RAISED, OFF = range(3)


class Finding(NamedTuple):
    """The comparison of one side with one reference."""

    height: Height
    reference: str
    is_partial: bool  # whether many of the side's prompts are as quiet as the reference's
    sentence: str


class Judge:
    """Judges one run. `healthy_error` is the highest error of this model's healthy runs, if the user knows it."""

    def __init__(self, healthy_error: float | None = None) -> None:
        self.healthy_error = healthy_error or HEALTHY_ERROR
        # A mean of exp|d| is at least exp(mean |d|), so no healthy run's typical error is above this.
        self.limit = self.healthy_error**_MARGIN
        self._limit_without_text = healthy_error or QUIET_ERROR
        self._earlier = Evidence()  # of the steps so far that were not raised
        self._suspect = deque[Evidence](maxlen=_STREAK)  # the steps since the last in which nothing stood out
        self._last = Verdict(HEALTHY, "")

    def next_step(self, step: Evidence, steps: int) -> Verdict:
        """Returns a step's verdict. Of many `steps` one looks bad by chance, so more is then demanded."""
        verdict = self.of(step, self._earlier, steps)
        if verdict.is_suspect:
            self._suspect.append(step)
        else:
            self._suspect.clear()
        # What may be chance in one step is none if it follows a fault, or if it lasts.
        if verdict.code not in FAULTS and verdict.is_raised and self._last.code in FAULTS:
            verdict = self._last
        elif verdict.code not in FAULTS and len(self._suspect) > 1:
            together = self.of(sum(self._suspect, Evidence()), self._earlier, steps)
            verdict = together if together.code in FAULTS else verdict
        if not verdict.is_raised:
            self._earlier += step
        self._last = verdict
        return verdict

    def of_run(self, steps: Sequence[Evidence]) -> tuple[Verdict, list[int], list[Verdict]]:
        """Returns the run's verdict, the indices of the steps that it rests on, and each step's own verdict."""
        own = [self.next_step(step, len(steps)) for step in steps]
        whole, every = self.of(sum(steps, Evidence()), Evidence(), 1), list(range(len(steps)))
        if faulty := [index for index in every if own[index].code in FAULTS]:
            # Apart from the others, a late fault is not hidden, and a total one does not look partial.
            narrow = self.of(sum((steps[index] for index in faulty), Evidence()), self._earlier, len(steps))
            first = own[faulty[0]]
            if narrow.code not in FAULTS or (first.has_jumped and not narrow.has_jumped):
                narrow = first
            if narrow.code != whole.code or narrow.has_jumped:
                return narrow, faulty, own
        # These are not judged together: they were picked for being high, so their sum would look certain.
        elif whole.code == HEALTHY and (raised := [index for index in every if own[index].is_raised]):
            return own[raised[0]], raised, own
        return whole, every, own

    def of(self, evidence: Evidence, earlier: Evidence, steps: int) -> Verdict:
        media, text = evidence.media, evidence.text
        of_text = list(self._findings(text, "without media", {_EARLIER: earlier.text}, steps))
        of_media = list(self._findings(media, "with media", {_TEXT: text, _EARLIER: earlier.media}, steps))
        highest = max((finding.height for finding in of_text + of_media), default=Height.USUAL)
        shown = [finding for finding in of_text + of_media if finding.height == highest > Height.USUAL]

        code = _fault(evidence, of_text, of_media)
        has_jumped = highest == Height.OFF and any(finding.reference == _EARLIER for finding in shown)
        is_raised = code is not None or any(finding.reference != _TEXT for finding in shown)
        has_wrong_rows = (media + text).wrong_share >= _LEAST_WRONG_SHARE
        is_suspect = bool(code or shown or has_wrong_rows)
        sentences = [self._levels(evidence), *(finding.sentence for finding in shown)]
        if has_jumped and code != SOME_ROWS:
            sentences.append(_REFIT)
        elif has_wrong_rows or code == SOME_ROWS:
            sentences.append(wrong_rows(evidence))
        if code is None:
            doubt = self._doubt(evidence, is_suspect)
            code = CANNOT_TELL if doubt else HEALTHY
            sentences.append(doubt or self._not_looked_at())
        reason = " ".join(filter(None, sentences))
        return self._in_view_of_error(Verdict(code, reason, is_suspect, is_raised, has_jumped), evidence)

    def _findings(self, side: Side, name: str, references: dict[str, Side], steps: int) -> Iterator[Finding]:
        if not _is_enough(side):
            return
        # As a reference, the limit is the drift that reaches it when doubled. Lone tokens get as much again.
        total = math.log(self.limit) / _TIMES_OFF * side.error.tokens
        limits = [Level(each, side.typical.doubt, each) for each in (total, 2 * total)]
        at_limit = _compare(side.levels, limits, steps)
        if at_limit.height == Height.OFF:
            sentence = f"The error {name} is above the limit{at_limit.how}."
            yield Finding(at_limit.height, _LIMIT, at_limit.is_partial, sentence)
        for reference, other in references.items():
            if other.typical.doubt >= _LEAST_DOUBT:
                found = _compare(side.levels, other.levels, steps)
                sentence = f"The error {name} is {found.times:.1f} times that of {reference}{found.how}."
                yield Finding(found.height, reference, found.is_partial, sentence)

    def _doubt(self, evidence: Evidence, is_suspect: bool) -> str:
        """Returns why evidence without a clear fault does not show a healthy run, or nothing if it does."""
        media, text = evidence.media, evidence.text
        if not _is_enough(main := media if media.rows else text):
            rows = f"{count(main.rows, 'row')} with media" if media.rows else count(main.rows, "row")
            return (
                f"There are {rows} and {main.error.tokens} sampled tokens; it takes {_LEAST_ROWS} and {_LEAST_TOKENS}."
            )
        if is_suspect or max(media.typical_error, (media + text).typical_error) > self.limit:
            return "That may be a small fault, or chance."
        if media.rows and text.typical.doubt < _LEAST_DOUBT and media.error.mean > self._limit_without_text:
            return "There is too little text without media to show this run's own noise."
        return ""

    def _not_looked_at(self) -> str:
        return (
            f"An error of up to {self.healthy_error:g} that all rows share from the first step on is taken for noise."
        )

    def _in_view_of_error(self, found: Verdict, evidence: Evidence) -> Verdict:
        """Nothing is healthy whose `token_mult_prob_error` is above the limit, though one token can put it there."""
        trained, zeroed = evidence.trained, evidence.zeroed
        if found.code in FAULTS or trained.mean <= self.healthy_error or trained.tokens < _LEAST_TOKENS:
            return found
        error = f"The mean error is {trained.mean:.4g}, and a healthy one at most {self.healthy_error:g}."
        rest = Error(trained.tokens - zeroed.tokens, trained.total - zeroed.total)
        if 0 < zeroed.tokens <= trained.tokens / 10 and rest.mean <= self.healthy_error:
            without = f"Without the {count(zeroed.tokens, 'token')} that the learner left out, it is {rest.mean:.4g}."
            return found._replace(code=NUCLEUS, reason=f"{error} {without}")
        if trained.large:
            error += f" It is raised by {count(trained.large, 'lone token')}, each off by a factor of 150 or more;"
            error += " NeMo-RL's `grpo.seq_logprob_error_threshold` masks their rows."
        return found._replace(code=UNEXPLAINED, reason=f"{error} {self._levels(evidence)}")

    def _levels(self, evidence: Evidence) -> str:
        levels = " and ".join(f"{side.typical_error:.3f} {name}" for name, side in _sides(evidence).items())
        return f"The typical error is {levels}, and the limit {self.limit:.3f}." if levels else ""


class _Comparison(NamedTuple):
    height: Height
    times: float
    is_partial: bool
    how: str


def _compare(levels: Sequence[Level], references: Sequence[Level], steps: int) -> _Comparison:
    """Compares the typical and the rare errors with their references, and returns the first that is highest."""
    found = []
    for level, reference, how in zip(levels, references, ("", ", from rare large errors"), strict=True):
        mean, usual = level.mean, level.usual
        times, height = mean.value / reference.mean.value, Height.USUAL
        sure = _SURE + _chance(steps)
        likely = _LIKELY + _chance(steps / times**3)  # the higher an error, the less often chance gives it
        if max(mean.above(reference.mean, _TIMES_OFF), usual.above(reference.mean, _TIMES_OFF)) > sure:
            height = Height.OFF
        elif times > _TIMES_RAISED and mean.above(reference.mean, 1) > likely:
            height = Height.RAISED
        is_partial = usual.value < min(_TIMES_OFF * reference.usual.value, mean.value / _TIMES_OFF)
        found.append(_Comparison(height, times, is_partial, how))
    return max(found, key=lambda comparison: comparison.height)


def _chance(steps: float) -> float:
    """Returns how many more standard errors it takes for one of so many steps to stand out."""
    return math.sqrt(_SURE**2 + 4 * math.log(max(steps, 1))) - _SURE


def _fault(evidence: Evidence, of_text: Sequence[Finding], of_media: Sequence[Finding]) -> str | None:
    """Returns the code of the fault that is beyond doubt, if there is one."""
    media, text = evidence.media, evidence.text
    if any(finding.height == Height.OFF for finding in of_text):
        return EVERYTHING
    off = {finding.reference: finding for finding in of_media if finding.height == Height.OFF}
    if _TEXT in off:
        return SOME_ROWS if off[_TEXT].is_partial else ENCODER
    if not all(finding.is_partial for finding in off.values()):
        return UNCLEAR
    both = media + text
    if off or (both.wrong_prompts >= _LEAST_WRONG_PROMPTS and both.wrong_share >= _LEAST_WRONG_SHARE):
        return SOME_ROWS if media.wrong_share >= _TIMES_OFF * text.wrong_share else EVERYTHING
    return None


def wrong_rows(evidence: Evidence) -> str:
    """Says how many rows are wrong on their own, or nothing if none is."""
    both = evidence.media + evidence.text
    shares = " and ".join(f"{side.wrong_rows} of {side.rows} {name}" for name, side in _sides(evidence).items())
    kept_out = f" Masking kept {both.masked_wrong_rows} of them out of the loss." if both.masked_wrong_rows else ""
    return f"These rows stand out from the others: {shares}.{kept_out}" if both.wrong_rows else ""


def _sides(evidence: Evidence) -> dict[str, Side]:
    sides = {"with media": evidence.media, "without media": evidence.text}
    return {name: side for name, side in sides.items() if side.rows}


def _is_enough(side: Side) -> bool:
    return side.rows >= _LEAST_ROWS and side.error.tokens >= _LEAST_TOKENS
