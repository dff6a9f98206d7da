"""Which runs are images', which tubelets', and which clips share one: against every possible answer."""

from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.core.fit import fit
from nemo_automodel_patch.core.runs import runs_of
from nemo_automodel_patch.families.nemotron_omni import NemotronOmni
from nemo_automodel_patch.insertion.pairing import pair_all
from nemo_automodel_patch.media.sound.geometry import clip_items, join_clips

FAMILY = NemotronOmni({}, cell=32, tubelet=2)
items = st.lists(st.tuples(st.booleans(), st.integers(1, 3), st.integers(1, 5)), min_size=1, max_size=6)


def lengths_of(order):
    return [features for is_video, features, frames in order for _ in range(-(-frames // 2) if is_video else 1)]


@given(items)
def test_two_arguments_are_interleaved_rightly_or_called_ambiguous(order):
    images, videos = ([item for item in order if item[0] == wanted] for wanted in (False, True))
    given = {
        "pixel_values": [torch.empty(3, 32, 32 * features) for _, features, _ in images],
        "pixel_values_videos": [torch.empty(frames, 3, 32, 32 * features) for _, features, frames in videos],
    }
    found = FAMILY.items({name: value for name, value in given.items() if value}, {})
    runs = [run._replace(start=start) for start, run in enumerate(runs_of(lengths_of(order)))]

    def with_videos_at(places):
        kinds = iter(images), iter(videos)
        return [next(kinds[place in places]) for place in range(len(order))]

    fitting = [
        p for p in combinations(range(len(order)), len(videos)) if lengths_of(with_videos_at(p)) == lengths_of(order)
    ]
    if len(fitting) > 1:
        with pytest.raises(AlignmentError, match="several orders"):
            pair_all(runs, found)
        return
    kinds = {run.start: paired.media.kind for paired in pair_all(runs, found) for run in paired.runs}
    assert [kinds[run.start] for run in runs] == [
        "tubelet" if item[0] else "image" for item in order for _ in lengths_of([item])
    ]


@given(st.lists(st.integers(1, 100), min_size=1, max_size=5))
def test_clips_are_joined_into_the_sounds_that_they_were_cut_from(frames):
    full = 32
    sounds = [[full] * (total // full) + [max(total % full, 10)] * bool(total % full) for total in frames]
    real = np.array([clip for sound in sounds for clip in sound])
    clips = clip_items(torch.empty(len(real), full + 1, 4), np.arange(full + 1) < real[:, None], full, (8, 3, 2))
    runs = runs_of(sum(-(-clip // 8) for clip in sound) for sound in sounds)
    assert [len(item.entries) for item in fit(runs, join_clips(runs, clips), "clip")] == list(map(len, sounds))
