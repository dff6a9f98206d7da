"""The task: name the colour of each picture, tubelet or sound, in order. Nothing but the media give the answer."""

import random
from dataclasses import dataclass
from pathlib import Path

import recordings
from PIL import Image, ImageDraw

QUESTION = "w2"  # a word of the toy tokenizer
END, IMAGE, SOUND = 3, 18, 27
COLOURS = {4: "red", 5: "green", 6: "blue", 7: "yellow"}  # by the token that names each

# A request without pictures asks for any colours. A token that is certain could not show a fault in the weights.
FREE_CHOICES = 3

GROUP, TOP_K, TEMPERATURE = 8, 4, 0.9  # how the answers are sampled
SIZES = [(160, 120), (120, 160), (192, 108), (120, 180)]


@dataclass(frozen=True)
class Problem:
    files: list[str]
    answer: list[int]


def pose(kind: str, pictures: int, folder: Path, rng: random.Random) -> Problem:
    """`kind` is "images", "video" or "sound". `pictures` is the number of runs of placeholders."""
    answer = rng.choices(list(COLOURS), k=pictures or FREE_CHOICES)
    colours = [COLOURS[token] for token in answer[:pictures]]
    if kind == "sound":
        files = [recordings.sound(colour, folder, rng) for colour in colours]
    elif kind == "video":
        files = recordings.videos([_draw(colour, rng) for colour in colours], folder, rng)
    else:
        files = [_save(_draw(colour, rng), folder, rng) for colour in colours]
    return Problem(files, [*answer, END])


def placeholder(kind: str) -> int:
    return SOUND if kind == "sound" else IMAGE


def reward(problem: Problem, response: list[int]) -> float:
    """The share of the colours that are right. Without pictures, every colour is."""
    pairs = list(zip(response, problem.answer[:-1], strict=False))
    return sum(given == right if problem.files else given in COLOURS for given, right in pairs) / len(pairs)


def _draw(colour: str, rng: random.Random) -> Image.Image:
    width, height = rng.choice(SIZES)
    image = Image.new("RGB", (width, height), (rng.randrange(96, 160),) * 3)
    left, top, right, bottom = (rng.uniform(0, 0.2) * side for side in (width, height) * 2)
    ImageDraw.Draw(image).ellipse((left, top, width - right, height - bottom), fill=colour)
    return image


def _save(image: Image.Image, folder: Path, rng: random.Random) -> str:
    path = folder / f"{rng.getrandbits(64):x}.bmp"
    image.save(path)
    return str(path)
