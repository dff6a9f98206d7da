"""Videos and sounds in the containers that people save them in, made with FFmpeg's and libsndfile's encoders."""

import base64
import functools
import io
import struct
from fractions import Fraction

import numpy as np


def frames(number, height=48, width=80, seed=0):
    """uint8 [number, height, width, 3]: a bright block that moves over a gradient, so that no two are alike."""
    random = np.random.default_rng(seed)
    ramp = np.linspace(0, 1, height)[:, None, None] * np.linspace(0.2, 1, width)[None, :, None]
    video = np.repeat((ramp * random.integers(100, 255, 3))[None], number, axis=0).astype(np.uint8)
    for index, frame in enumerate(video):
        frame[height // 4 : height // 2, index % width : index % width + 8] = random.integers(0, 256, 3)
    return video


def decoded(number, height=48, width=80, seed=0, fps=2.0):
    """As `LLM.generate` takes a video."""
    return frames(number, height, width, seed), {"fps": fps, "frames_indices": list(range(0, 3 * number, 3))}


_CODECS = {"mp4": "libx264", "webm": "libvpx", "mpegts": "libx264", "mpeg": "mpeg2video"}


class _Pipe(io.BytesIO):
    """A recorder cannot go back to write the length into the header."""

    def seekable(self):
        return False


def video_file(number, container="mp4", *, size=(48, 80), rate=10, gaps=(1,), start=0, live=False, seed=0, of=frames):
    """`gaps` are the ticks from frame to frame, in turn. Frames before tick 0 are hidden by an edit list."""
    import av

    file = _Pipe() if live else io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(_CODECS[container], rate=Fraction(rate))
        stream.height, stream.width = size
        tick = start
        for index, picture in enumerate(of(number, *size, seed)):
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            tick += gaps[index % len(gaps)]
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def turned(mp4):
    """With the matrix that a phone writes when it is held upright: a quarter turn."""
    file = bytearray(mp4)
    struct.pack_into(">9i", file, file.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    return bytes(file)


def with_timecodes(ts):
    """As a camcorder's .m2ts, which has four more bytes before each packet."""
    return b"".join(bytes(4) + ts[start : start + 188] for start in range(0, len(ts), 188))


VIDEOS = {
    "mp4": lambda: video_file(45),
    "mp4 at 29.97 a second, of odd length": lambda: video_file(7, rate=Fraction(30000, 1001)),
    "mp4 of one frame": lambda: video_file(1),
    "mp4 with a variable frame rate": lambda: video_file(40, gaps=(1, 1, 5, 2)),
    "mp4 from an upright phone": lambda: turned(video_file(6)),
    "mp4 trimmed by an edit list": lambda: video_file(50, start=-12),
    "webm": lambda: video_file(36, "webm"),
    "webm with a variable frame rate": lambda: video_file(20, "webm", gaps=(1, 4)),
    "webm from a recorder": lambda: video_file(9, "webm", live=True),
    "ts of a minute": lambda: video_file(600, "mpegts"),
    "m2ts of a minute": lambda: with_timecodes(video_file(600, "mpegts")),
    "mpg of a minute": lambda: video_file(1500, "mpeg", rate=25),
}


def waveform(samples, channels=None, seed=0):
    """A rising tone in noise: float32 [samples], or [samples, channels]."""
    noise = np.random.default_rng(seed).uniform(-0.1, 0.1, (samples, channels or 1))
    tone = 0.4 * np.sin((0.05 + 0.01 * seed) * np.arange(samples) ** 1.1)[:, None]
    return (tone + noise).astype(np.float32)[:, slice(None) if channels else 0]


def sound_file(kind, rate, channels, seconds=0.7, seed=0, **options):
    import soundfile

    soundfile.write(file := io.BytesIO(), waveform(int(rate * seconds), channels, seed), rate, format=kind, **options)
    return file.getvalue()


def voice_memo(container, codec, rate, live=False):
    import av

    with av.open(file := _Pipe() if live else io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate)
        frame = av.AudioFrame.from_ndarray(waveform(rate // 2, 2).T.copy(), format="fltp", layout="stereo")
        frame.sample_rate = rate
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def streamed_flac():
    """As an encoder writes it into a pipe: its count of samples stays 0."""
    file = bytearray(sound_file("FLAC", 44100, 2))
    file[21] &= 0xF0
    file[22:26] = bytes(4)
    return bytes(file)


# Files that only some releases of vLLM take.
ODD_SOUNDS = {
    "flac without a length": streamed_flac,
    "two mp3s joined": lambda: sound_file("MP3", 44100, 2) + sound_file("MP3", 44100, 2, seed=1),
    "two unlike mp3s joined": lambda: sound_file("MP3", 44100, 2) + sound_file("MP3", 22050, 1, seed=1),
    "empty wav": lambda: sound_file("WAV", 16000, 1, seconds=0),
    "empty wav at another rate": lambda: sound_file("WAV", 8000, 2, seconds=0),
}
SOUNDS = {
    f"{kind.lower()} at {rate} in {channels}": functools.partial(sound_file, kind, rate, channels)
    for kind in ("WAV", "FLAC", "MP3")
    for rate, channels in ((8000, 1), (16000, 2), (22050, 1), (44100, 2), (48000, 2))
} | {
    "wav of 24 bits in 6": lambda: sound_file("WAV", 48000, 6, subtype="PCM_24"),
    "wav of a few samples": lambda: sound_file("WAV", 44100, 1, seconds=0.01),
    "ogg": lambda: sound_file("OGG", 44100, 2),
    "m4a": lambda: voice_memo("mp4", "aac", 44100),
    "webm": lambda: voice_memo("webm", "libopus", 48000),
}


def url(modality, file):
    """vLLM goes by a file's content, and not by its stated type."""
    return f"data:{modality}/{'mp4' if modality == 'video' else 'wav'};base64,{base64.b64encode(file).decode()}"
