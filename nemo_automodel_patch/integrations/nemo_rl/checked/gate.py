"""The driver's decisions for a job of a `Family`."""

from collections.abc import Sequence
from typing import Any

from ....core import causes
from ....errors import AlignmentError, warn_once
from ....families.family import Family
from ....insertion.certain import TYPES
from ..gate import Gate
from ..job import logger
from ..route import Route
from ..rows import Row
from ..transport import NOTES, part_of, row_repairs
from .rows import check_rows, has_strays


class CheckedGate(Gate):
    """`by_type` says that the model finds its slots by their token type, so that other placeholders do it no harm."""

    def __init__(self, family: Family, route: Route, *, trains: bool, by_type: bool) -> None:
        super().__init__(family, route, trains=trains)
        self.family, self._by_type = family, by_type
        self._strays: dict[int, Row] = {}  # as `_masked`, but under no limit: these never stop a run
        self._repaired = 0

    def admit(self, data: Any, *, final: bool = False) -> list[Row]:
        """Masks the rows whose images do not fit, or raises `AlignmentError` if that is not allowed."""
        rows, decides = check_rows(data, self.family), final or "sample_mask" in data
        broken = [row for row in rows if row.problem and not row.masked]
        if broken and decides:
            self._mask(broken, data, len(rows))
        for row in rows:
            if not decides and not row.entries:
                row.problem = None  # without PPO's masks, what the policy sampled looks like a prompt
            if has_strays(row, self.tokens) and not (self._by_type and TYPES in data):
                self._set_aside(row, data)
        if final:
            self._count_repairs([row for row in rows if row.items and not row.masked], data)
        return rows

    def close_step(self, rows: Sequence[Row]) -> dict[str, float]:
        self._masked, self._strays = self._masked | self._strays, {}
        return super().close_step(rows) | {"images/repaired": self._repaired}

    def _set_aside(self, row: Row, data: Any) -> None:
        summary = f"Sample {row.index} has a placeholder outside of its images, which the model would take for a slot."
        row.problem = AlignmentError(summary, cause=causes.STRAY_PLACEHOLDER)
        if not row.masked and "sample_mask" in data:
            logger.warning("Masked out of the loss: %s", row.problem)
            data["sample_mask"][row.index], row.masked = 0, True
            self._strays[row.index] = row

    def _count_repairs(self, trained: Sequence[Row], data: Any) -> None:
        notes = [part_of(data, NOTES, row.index) for row in trained]
        counts = [row_repairs(note[0].numpy()) if note else None for note in notes]
        self._repaired = sum(filter(None, counts))
        if None in counts and "generation_logprobs" in data and self.route.repairs:
            warn_once(
                "Some prompts were made without this package, or not by `vlm_hf_data_processor`, so their images are "
                "only counted, and neither turned nor flattened as vLLM does."
            )
