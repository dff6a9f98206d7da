"""`Claim`: what a running job may say about its own protection, from what its steps have shown."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from ... import reporting, settings
from ...errors import warn_once
from . import route as names
from .job import Job, logger
from .route import MEGATRON, Route
from .verdicts import Verdict

AskWorkers = Callable[[], Counter[str] | None]


class Claim:
    """Starts as the route's prediction. Each step confirms parts of it, or withdraws them for good."""

    def __init__(self, route: Route, title: str) -> None:
        self._route, self._title = route, title
        self._seen, self._lacks = set[str](), dict[str, str]()

    @property
    def holds(self) -> bool:
        """Whether a step with media has shown the job to be fully protected, and none has shown otherwise."""
        return bool(self._seen) and not settings.reporting() and not names.lacking(self._route.protections(self._lacks))

    def log(self, advice: Mapping[str, str] | None = None) -> None:
        """Logs the summary, as a warning if anything is lacking."""
        protections = self._route.protections(self._lacks)
        level = logging.WARNING if settings.reporting() or names.lacking(protections) else logging.INFO
        logger.log(level, "%s, %s", self._title, self._route.summary(protections, advice or {}, self._seen))

    def update(self, trained: Sequence[Verdict], compared: bool, ask_workers: AskWorkers) -> None:
        """Takes in a step's evidence, and logs the summary anew if that changes it.

        Args:
            trained: the rows that reached the loss.
            compared: whether the two vision encoders have been compared.
            ask_workers: returns what the policy's workers have `reporting.performed`, or None if they do not answer.
        """
        found = {name: "" for row in trained for name in row.shows}
        found |= {name: why for row in trained for name, why in row.lacks.items()}
        news = {name: why for name, why in found.items() if name not in (self._lacks if why else self._seen)}
        if not news:
            return
        for why in filter(None, news.values()):
            warn_once(f"{why}.")
        if any(row.counts for row in trained):
            news |= self._of_the_processes(news, compared, ask_workers)
        self._seen |= {name for name, why in news.items() if not why}
        self._lacks = {name: why for name, why in news.items() if why} | self._lacks
        self.log()

    def _of_the_processes(self, news: Mapping[str, str], compared: bool, ask_workers: AskWorkers) -> dict[str, str]:
        """For each protection that lies in another process, why it is lacking, or "". `news` is what rows show."""
        due = {protection.name for protection in self._route.protections() if protection.applies}
        found = {
            names.ENGINES: "" if Job.current().observed else "vLLM's engines were not observed before the first step",
            names.ENCODERS: "" if compared else "no refit has passed where the encoders could be compared",
        }
        found = {name: why for name, why in found.items() if name in due}
        expected = self._expected_of_the_workers(news, due)
        if not expected or settings.reporting():
            return found
        performed = ask_workers()
        for name, (deed, why) in expected.items():
            if performed is None:
                found[name] = "the policy workers could not be asked"
            elif not performed[deed]:
                found[name] = why
            elif name not in news:
                found[name] = ""
        return found

    def _expected_of_the_workers(self, news: Mapping[str, str], due: Collection[str]) -> dict[str, tuple[str, str]]:
        """For each protection that the policy workers must confirm: what they must have done, and what it is if not."""
        route, sound, expected = self._route, names.of_kind("sound"), {}
        for name in (names.INSERTION, names.FORWARD):
            if name in due:
                expected[name] = reporting.INSERTION, "no policy worker has run this package's check in `forward`"
        if names.REPLAY in due:
            expected[names.REPLAY] = reporting.REPLAY, "no policy worker has replayed any routes"
        if route.strict_forward and names.SEAL in news:
            expected[names.SEAL] = reporting.SEAL, "no policy worker has checked one in `forward`"
        if route.learner == MEGATRON and news.get(sound) == "":
            why = "Megatron's workers lack this package, so its encoder has dropout and batch norm"
            expected[sound] = reporting.SOUND_ENCODER, why
        return expected
