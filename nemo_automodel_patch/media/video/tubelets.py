"""Finds the videos in a batch from its shapes, and tells their runs from those of images, which look the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, Self

import numpy as np

from ...core import causes
from ...core.fit import Item, Media
from ...core.images import Images, Size
from ...core.runs import Run
from ...errors import AlignmentError, Misfit, count


@dataclass(frozen=True)
class Videos:
    """A batch's videos. Their entries are tubelets, numbered through all of them."""

    frames: Images  # the argument that they came in
    places: list[int]  # where each video starts among its entries
    lengths: list[int]  # in frames
    tubelet: int  # the frames in one
    ordered: bool = True  # whether they came among the images, so that the places give the order of both
    delimited: bool = True  # otherwise the one video may be several

    @classmethod
    def read(cls, given: Any, tubelet: int) -> Self:
        """Reads `pixel_values_videos`: one tensor, or a list with a tensor for each video."""
        tensors = [given] if hasattr(given, "shape") else list(given)
        if not all(hasattr(video, "dim") and video.dim() == 4 for video in tensors):
            causes.malformed(
                "`pixel_values_videos` must be shaped [frames, channels, height, width], or be a list of such."
            )
        lengths = [len(video) for video in tensors if len(video)]
        places = list(accumulate(lengths[:-1], initial=0))[: len(lengths)]
        return cls(Images.read(given), places, lengths, tubelet, ordered=False, delimited=not hasattr(given, "shape"))

    @property
    def owners(self) -> list[int]:
        """For each tubelet, the index of its video."""
        return [index for index, length in enumerate(self.lengths) for _ in range(0, length, self.tubelet)]

    @property
    def sizes(self) -> list[Size]:
        """For each tubelet, the (height, width) of its frames."""
        return [self.frames.sizes[self.places[owner]] for owner in self.owners]

    def entries(self, index: int) -> range:
        """Where a video's frames lie in the argument that it came in."""
        return range(self.places[index], self.places[index] + self.lengths[index])

    def tensors(self) -> list[Any]:
        """Each video as [frames, channels, height, width], without padding."""
        return list(map(self.frames.stacked, self.places, self.lengths))


def separate(entries: Images, num_frames: np.ndarray, tubelet: int) -> tuple[Images, Videos]:
    """Splits the entries of `pixel_values` into images and videos, by `num_frames`, which is 1 for an image."""
    lengths = num_frames.reshape(-1).tolist()
    if min(lengths) < 0 or sum(lengths) != len(entries.sizes):
        causes.malformed(f"`num_frames` is {lengths}, but `pixel_values` holds {count(len(entries.sizes), 'frame')}.")
    spans = list(zip(accumulate(lengths, initial=0), lengths, strict=False))
    videos = [(first, length) for first, length in spans if length > 1]
    for index, (first, length) in enumerate(videos):
        if len(set(entries.sizes[first : first + length])) > 1:
            misfit = Misfit("video", index, detail=f"its {length} frames differ in size")
            raise AlignmentError(
                "`num_frames` joins frames that cannot be one video's.", [misfit], causes.JOINED_VIDEOS
            )
    stills = entries.subset([first for first, length in spans if length == 1])
    return stills, Videos(entries, [first for first, _ in videos], [length for _, length in videos], tubelet)


def share_runs(
    runs: Sequence[Run], tubelets: Media, images: Media, documents: Mapping[Run, int]
) -> tuple[list[Run], list[Run]]:
    """Divides the runs into the images' and the tubelets'. If no order fits, `fit` later reports on a guess.

    Raises `AlignmentError` if several orders fit. `documents` numbers the row or packed sample of each run.
    """
    if not images.items:
        return [], list(runs)
    videos: Videos = tubelets.data
    if not videos.ordered:
        is_tubelet = _only_order(runs, images.items, _groups(tubelets), documents)
    else:
        owners = videos.owners
        places = [(images.data.places[item.entries[0]], False) for item in images.items]
        places += [(videos.places[owners[item.entries[0]]], True) for item in tubelets.items]
        is_tubelet = [flag for _, flag in sorted(places)]
    is_tubelet += is_tubelet[-1:] * (len(runs) - len(is_tubelet))
    shared = list(zip(runs, is_tubelet, strict=False))
    return [run for run, flag in shared if not flag], [run for run, flag in shared if flag]


def refuse_joined(runs: Sequence[Run], tubelets: Media, documents: Mapping[Run, int]) -> None:
    """Raises `AlignmentError` if the runs of one video lie in several samples.

    A tensor of `pixel_values_videos` may hold the videos of several, as in AutoModel, if its frames fill whole
    tubelets: the number of runs then shows that each video's do.
    """
    videos: Videos = tubelets.data
    owners = videos.owners
    for owner, pairs in groupby(zip(tubelets.items, runs, strict=True), lambda pair: owners[pair[0].entries[0]]):
        frames, samples = videos.lengths[owner], {documents[run] for _, run in pairs}
        if len(samples) > 1 and (videos.ordered or frames % videos.tubelet):
            misfit = Misfit("video", owner, detail=f"its {frames} frames fill the runs of {len(samples)} samples")
            raise AlignmentError("A video runs on from one sample into the next.", [misfit], causes.JOINED_VIDEOS)


def _groups(tubelets: Media) -> list[list[Item]]:
    """Groups the tubelets that must be adjacent: those of one video, if the videos' lengths are known."""
    owners = tubelets.data.owners
    if not tubelets.data.delimited:
        return [[item] for item in tubelets.items]
    return [list(items) for _, items in groupby(tubelets.items, lambda item: owners[item.entries[0]])]


def _only_order(
    runs: Sequence[Run], images: Sequence[Item], groups: list[list[Item]], documents: Mapping[Run, int]
) -> list[bool]:
    """For each run, whether it is a tubelet's, by the only interleaving of images and videos that fits."""
    firsts = list(accumulate(map(len, groups), initial=0))

    def fits(items: Sequence[Item], first: int) -> bool:
        taken = runs[first : first + len(items)]
        return len({documents[run] for run in taken}) == 1 and all(map(Item.takes, items, taken))

    # By the number of images and of groups that are placed: up to two orders that get there.
    orders: dict[tuple[int, int], list[list[bool]]] = {(0, 0): [[]]}
    for _ in range(len(images) + len(groups) if len(runs) == len(images) + firsts[-1] else 0):
        reached, orders = orders, {}
        for (image, group), ways in reached.items():
            steps = [((image + 1, group), images[image : image + 1], False)]
            steps += [((image, group + 1), each, True) for each in groups[group : group + 1]]
            for state, items, flag in steps:
                if fits(items, image + firsts[group]):
                    orders[state] = [*orders.get(state, []), *(way + [flag] * len(items) for way in ways)][:2]
    found = orders.get((len(images), len(groups)), [])
    if len(found) > 1:
        raise AlignmentError("The images and the video fit the runs in several orders.", cause=causes.AMBIGUOUS_ORDER)
    return found[0] if found else [False] * len(images) + [True] * firsts[-1]
