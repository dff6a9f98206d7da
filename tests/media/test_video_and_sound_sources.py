"""Bad input, limits and stored forms of video and sound. That they equal vLLM's is in tests/integrations/vllm."""

import struct
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_automodel_patch.media.sound import sources as sound_sources
from nemo_automodel_patch.media.sound.modality import SoundRecord
from nemo_automodel_patch.media.video import sources as videos
from nemo_automodel_patch.media.video.modality import VideoRecord
from nemo_automodel_patch.rollout import Record, SoundSettings, VideoSettings, plan, reproduce
from tests.support.media_files import SOUNDS, decoded, sound_file, streamed_flac, url, video_file, waveform
from tests.support.processes import run_python

VIDEO, SOUND = VideoSettings(target_patches=24), SoundSettings(mel_bins=16)


def test_every_way_to_name_a_file_gives_the_same(tmp_path):
    for modality, file, counts, settings in [
        ("video", video_file(3), [6, 6], VIDEO),
        ("audio", sound_file("FLAC", 8000, 2), [9], SOUND),
    ]:
        path = tmp_path / f"Küche 100%d {modality}.bin"  # a name that FFmpeg would take for a pattern
        path.write_bytes(file)
        ways = [file, path, str(path), path.as_uri(), url(modality, file)]
        assert len({reproduce([way], counts, settings).record.to_json() for way in ways}) == 1


def long_wav():
    """Three hours at 100 samples a second."""
    return sound_file("WAV", 100, 1, seconds=3 * 3600, subtype="PCM_U8")


BAD = {
    "a missing video": (VIDEO, lambda: "nowhere.mp4", "video 0 cannot be read: .*No such file"),
    "an empty video": (VIDEO, lambda: b"", "not in a video format"),
    "a video that was cut off": (VIDEO, lambda: video_file(9)[:900], "not in a video format"),
    "a remote video": (VIDEO, lambda: "https://localhost/a.mp4", "nothing is downloaded"),
    "bare frames": (VIDEO, lambda: decoded(2)[0], r"pass \(frames, metadata\)"),
    "float frames": (VIDEO, lambda: (decoded(2)[0] / 255, decoded(2)[1]), "must all be uint8"),
    "no frames": (VIDEO, lambda: ([], {"fps": 1, "frames_indices": []}), "must all be uint8"),
    "frames without numbers": (VIDEO, lambda: (decoded(2)[0], {"fps": 1}), "frames_indices"),
    "frames without a rate": (VIDEO, lambda: (decoded(2)[0], {"frames_indices": [0, 1]}), "at 0 a second"),
    "a day of video": (VIDEO, lambda: video_file(30, rate="1/3000"), "lasts 25.0 hours, and the limit is 12"),
    "text for a sound": (SOUND, lambda: b"hello" * 99, "sound 0 cannot be read: neither libsndfile nor FFmpeg"),
    "a silent film": (SOUND, lambda: video_file(2), "no sound track"),
    "a flac without a length": (SOUND, streamed_flac, "does not state its length"),
    "three hours of sound": (SOUND, long_wav, "over 2 hours"),
    "samples that are not finite": (SOUND, lambda: np.full(900, np.nan), "not finite"),
    "channels last": (SOUND, lambda: (waveform(900, 2), 8000), r"\[channels, time\], not \[900, 2\]"),
    "a rate of zero": (SOUND, lambda: (waveform(900), 0), "at 0 a second"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_source_is_named_with_its_cause(case):
    settings, source, message = BAD[case]
    with pytest.raises(ValueError, match=message):
        reproduce([source()], [6], settings)


def test_too_many_frames_are_refused_from_the_header():
    with pytest.raises(ValueError, match=r"video 1: 90,000 of its frames .* set `num_frames`"):
        plan([(9, 64, 64, 25), (90_000, 1080, 1920, 25)], VideoSettings(num_frames=0))
    with pytest.raises(ValueError, match=r"sound 0: a size is \(samples, rate\)"):
        plan([16000], SOUND)


def test_a_missing_decoder_names_its_extra():
    for module, settings, extra in (("cv2", VIDEO, "video"), ("soundfile", SOUND, "sound")):
        with mock.patch.dict(sys.modules, {module: None}), pytest.raises(ImportError, match=rf"patch\[{extra}\]"):
            reproduce([b"file"], [1], settings)


def test_memory_follows_the_frames_that_are_used():
    def peak(frames):
        file = video_file(frames, size=(96, 160))
        tracemalloc.start()
        videos.load(0, file, VideoSettings(num_frames=4))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(300)[0] < 1.5 * peak(8)[0]


@pytest.mark.parametrize("name", ["wav at 44100 in 2", "flac at 8000 in 1", "mp3 at 48000 in 2", "m4a"])
def test_a_header_tells_the_count_that_decoding_gives(name):
    file = SOUNDS[name]()
    decoded_length = len(sound_sources.load(0, file, SOUND))
    assert plan([sound_sources.header(file)], SOUND)[0].tokens == plan([(decoded_length, 16000)], SOUND)[0].tokens


digests = st.none() | st.binary(min_size=8, max_size=8).map(bytes.hex)
evidence = {
    "source": digests,
    "checksum": digests,
    "fingerprint": st.none() | st.tuples(*[st.integers(-(2**40), 2**40)] * 24),
    **dict.fromkeys(["captured", "sealed", "repaired"], st.booleans()),
}
numbers = st.lists(st.integers(1600, 10**6), min_size=1, max_size=200).map(tuple)
records = st.builds(
    Record,
    videos=st.lists(
        st.builds(
            VideoRecord,
            frames=numbers,
            frame_ms=st.integers(0, 999),
            size=st.just((64, 96)),
            settings=st.just(VIDEO),
            **evidence,
        ),
        max_size=2,
    ),
    sounds=st.lists(st.builds(SoundRecord, clips=numbers, settings=st.just(SOUND), **evidence), max_size=2),
)


@given(records, records)
def test_records_survive_both_forms_and_concatenation(first, second):
    both = first + second
    assert Record.from_json(both.to_json()).to_json() == both.to_json()
    assert Record.from_tensor(torch.cat([first.to_tensor(), second.to_tensor()])).to_json() == both.to_json()


def test_a_damaged_row_of_a_video_is_named():
    tensor = reproduce([decoded(2)], [6], VIDEO).record.to_tensor()
    tensor[0, 1] = struct.unpack("<q", b'{"kin":"')[0]
    with pytest.raises(ValueError, match="The image record is damaged"):
        Record.from_tensor(tensor)


THREADS = """
import gc, os
import av, cv2, soundfile
from nemo_automodel_patch.media.sound import geometry as sound, sources as sounds
from nemo_automodel_patch.media.video import geometry as video, sources as videos
from tests.support.media_files import SOUNDS, video_file

files, film = [SOUNDS[name]() for name in ("wav at 44100 in 2", "m4a", "webm")], video_file(4, size=(720, 1280))
if {old}:  # before PyAV 18, a resampler takes no `threads`
    av.AudioResampler = (lambda cls: lambda format, layout, rate: cls(format, layout, rate))(av.AudioResampler)
videos.load(0, film, video.VideoSettings())  # OpenCV starts one pool, which is never garbage
gc.collect()
gc.disable()
before = set(os.listdir("/proc/self/task"))
for file in files:
    sounds.load(0, file, sound.SoundSettings())
    assert set(os.listdir("/proc/self/task")) <= before, "a sound"
videos.load(0, film, video.VideoSettings())
assert set(os.listdir("/proc/self/task")) <= before, "a video"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("old", [False, True], ids=["PyAV 18", "an older PyAV"])
def test_decoding_leaves_no_thread_behind_for_a_fork_to_wait_for(old):
    run_python(THREADS.format(old=old))
