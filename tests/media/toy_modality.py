"""A fourth modality: a list of numbers, drawn as a bar chart, with one placeholder for each bar."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nemo_automodel_patch.core import causes
from nemo_automodel_patch.core.fit import Item
from nemo_automodel_patch.media.entry import Entry
from nemo_automodel_patch.media.modality import Loaded, Modality, Split


@dataclass(frozen=True)
class ChartSettings:
    height: int = 8


class ChartHeader(NamedTuple):
    bars: int


@dataclass(frozen=True, kw_only=True)
class ChartRecord(Entry):
    kind = "chart"

    bars: int
    settings: ChartSettings

    @property
    def shape(self):
        return 1, (self.settings.height, self.bars)

    @property
    def token_counts(self):
        return (self.bars,)


class ChartModality(Modality):
    kind = unit = "chart"
    settings_type, entry_type, header = ChartSettings, ChartRecord, ChartHeader
    argument = "charts"
    swapped, substituted, miscounted = causes.REORDERED, causes.SUBSTITUTED, causes.IMAGE_COUNT

    def plan_one(self, header, settings):
        return header.bars

    def load(self, index, source, settings, recorded, tokens):
        digest = hashlib.sha256(bytes(source)).hexdigest()[:16]
        return Loaded(source, [ChartRecord(bars=len(source), settings=settings, source=digest)])

    def draw(self, data, entry, out):
        out[:] = torch.arange(entry.settings.height)[:, None] < torch.tensor(data)

    def split(self, own, runs, settings, recorded):
        return Split(items_of(own.values), [chart[None] for chart in own.values])


def items_of(charts):
    """An item for each [3, height, bars] chart."""
    return [Item(chart.shape[2], tuple(chart.shape[1:]), (index,)) for index, chart in enumerate(charts)]
