"""The files of the video task and the sound task. Each tubelet, or each sound, stands for one colour."""

import random
from pathlib import Path

import numpy as np
from PIL import Image

FPS = 4
RATES = [8000, 16000, 22050, 44100]
BEAT = 0.08  # seconds: one token
DELAYS = {"red": 0, "green": 0.02, "blue": 0.04, "yellow": 0.06}  # of the click within each beat


def videos(pictures: list[Image.Image], folder: Path, rng: random.Random) -> list[str]:
    """One or two mp4 files that show each picture for two frames. Their last may have only one."""
    import cv2

    cut, paths = rng.randint(0, len(pictures)), []
    for shown in filter(None, (pictures[:cut], pictures[cut:])):
        size = pictures[0].size  # vLLM fails on a request whose videos differ in shape
        frames = [np.asarray(picture.resize(size))[..., ::-1] for picture in shown for _ in range(2)]
        paths.append(str(folder / f"{rng.getrandbits(64):x}.mp4"))
        writer = cv2.VideoWriter(paths[-1], cv2.VideoWriter.fourcc(*"mp4v"), FPS, size)
        for frame in frames[: len(frames) - (len(shown) > 1) * rng.randint(0, 1)]:
            writer.write(np.ascontiguousarray(frame))
        writer.release()
    return paths


def sound(colour: str, folder: Path, rng: random.Random) -> str:
    """A stereo flac that clicks at the colour's place in each beat. Normalising would erase a steady pitch."""
    import soundfile

    rate = rng.choice(RATES)
    time = np.arange(int(rate * rng.uniform(0.2, 0.5))) / rate
    loudness = np.where((time - DELAYS[colour]) % BEAT < 0.02, 0.2, 0.002)
    samples = np.random.default_rng(rng.getrandbits(64)).normal(0, loudness[:, None], (len(time), 2))
    soundfile.write(path := folder / f"{rng.getrandbits(64):x}.flac", samples, rate)
    return str(path)
