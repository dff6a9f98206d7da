"""`Claim`: what a running job may say about its own protection, from what its steps have shown."""

import logging
from collections.abc import Sequence

from ... import reporting, settings
from ...errors import warn_once
from . import liveness
from . import protections as names
from .actors import Actor
from .job import Job, logger
from .protections import lacking, protections, summary
from .route import MEGATRON, Route
from .rows import Row

# For each protection that lies in the policy's workers, what they must have done.
_DEEDS = {
    names.INSERTION: reporting.INSERTION,
    names.FORWARD: reporting.INSERTION,
    names.SEAL: reporting.SEAL,
    names.REPLAY: reporting.REPLAY,
}


class Claim:
    """Starts as the route's prediction. Each step confirms parts of it, or withdraws them for good."""

    def __init__(self, route: Route, title: str) -> None:
        self._route, self._title = route, title
        self._kinds: set[str] = set()  # of the media that have been trained on
        self._lacks: dict[str, str] = {}

    @property
    def holds(self) -> bool:
        """Whether a step with media has shown the job to be fully protected, and none has shown otherwise."""
        return bool(self._kinds) and not settings.reporting() and not lacking(protections(self._route, self._lacks))

    def log(self) -> None:
        """Logs the summary, as a warning if anything is lacking."""
        found = protections(self._route, self._lacks)
        unseen = {name for kind, name in names.OF_KIND.items() if kind not in self._kinds}
        seen = {protection.name for protection in found} - unseen if self._kinds else set()
        level = logging.WARNING if settings.reporting() or lacking(found) else logging.INFO
        logger.log(level, "%s, %s", self._title, summary(self._route, found, seen))

    def update(self, trained: Sequence[Row], compared: bool, workers: Sequence[Actor]) -> None:
        """Takes in the rows that reached the loss, and whether the encoders were `compared`. Logs any change."""
        kinds = {kind for row in trained for kind, _ in row.levels} - self._kinds
        lacks = {name: why for row in trained for name, why in row.lacks.items() if name not in self._lacks}
        if not (kinds or lacks):
            return
        for why in lacks.values():
            warn_once(f"{why}.")
        self._kinds |= kinds
        self._lacks |= lacks
        if kinds:
            self._lacks = self._lacking_elsewhere(compared, workers) | self._lacks
        self.log()

    def _lacking_elsewhere(self, compared: bool, workers: Sequence[Actor]) -> dict[str, str]:
        """Returns the reason for each protection that is due in another process, and has not happened there."""
        due = {protection.name for protection in protections(self._route, self._lacks) if protection.applies}
        lacks = {}
        if names.ENGINES in due and not Job.current().observed:
            lacks[names.ENGINES] = "vLLM's engines were not observed before the first step"
        if names.ENCODERS in due and not compared:
            lacks[names.ENCODERS] = "no refit has passed where the encoders could be compared"
        deeds = {name: deed for name, deed in _DEEDS.items() if name in due}
        if self._route.learner == MEGATRON and self._route.strict and "sound" in self._kinds:
            deeds[names.SOUND] = reporting.SOUND_ENCODER
        if deeds and not settings.reporting():
            performed = liveness.performed_in(workers)
            for name, deed in deeds.items():
                if performed is None:
                    lacks[name] = "the policy workers could not be asked"
                elif not performed[deed]:
                    lacks[name] = "no policy worker has done its part"
        return lacks
