"""The task: name the colour of each picture, in order. Nothing but the pixels gives the answer."""

import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

START, QUESTION, END = 1, 2, 3
IMAGE, IMAGE_START, IMAGE_END = 18, 19, 20
COLOURS = {4: "red", 5: "green", 6: "blue", 7: "yellow"}  # by the token that names each

# A request without pictures asks for any colours. A token that is certain could not show a fault in the weights.
FREE_CHOICES = 3

# One picture may have 64 patches, but a request's share 112, so the generator shrinks them when there are several.
LIMITS = {"max_model_len": 44, "min_num_patches": 16, "max_num_patches": 64}
TEXT_TOKENS = 12
SIZES = [(320, 240), (240, 320), (320, 180), (200, 300)]


@dataclass(frozen=True)
class Problem:
    images: list[str]  # paths
    answer: list[int]


def pose(pictures: int, folder: Path, rng: random.Random) -> Problem:
    colours = rng.choices(list(COLOURS), k=pictures or FREE_CHOICES)
    return Problem([_draw(COLOURS[colour], folder, rng) for colour in colours[:pictures]], [*colours, END])


def prompt(token_counts: list[int]) -> list[int]:
    runs = ([IMAGE_START, *[IMAGE] * count, IMAGE_END] for count in token_counts)
    return [START, *(token for run in runs for token in run), QUESTION]


def reward(problem: Problem, response: list[int]) -> float:
    """The share of the colours that are right. Without pictures, every colour is."""
    pairs = list(zip(response, problem.answer[:-1], strict=False))
    return sum(given == right if problem.images else given in COLOURS for given, right in pairs) / len(pairs)


def _draw(colour: str, folder: Path, rng: random.Random) -> str:
    width, height = rng.choice(SIZES)
    image = Image.new("RGB", (width, height), (rng.randrange(96, 160),) * 3)
    left, top, right, bottom = (rng.uniform(0, 0.2) * side for side in (width, height) * 2)
    ImageDraw.Draw(image).ellipse((left, top, width - right, height - bottom), fill=colour)
    path = folder / f"{rng.getrandbits(64):x}.bmp"
    image.save(path)
    return str(path)
