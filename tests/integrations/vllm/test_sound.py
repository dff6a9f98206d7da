"""`observe`, `plan`, `reproduce`, `verify` and the record for sound, against vLLM's real loader and processor."""

import dataclasses

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.vllm import captured_record, observe
from nemo_automodel_patch.rollout import Level, Record, SoundSettings, plan, reproduce, verify
from tests.support import vllm_engine, vllm_media
from tests.support.media_files import ODD_SOUNDS, SOUNDS, waveform
from tests.support.vllm_media import SOUND, chat, counts, generate

pytestmark = pytest.mark.vllm

CLIP = 30 * 16000


@pytest.fixture(scope="module")
def engine():
    llm, core = vllm_engine.start(vllm_media.checkpoint(mel_bins=128), mm_processor_cache_gb=0)
    return llm, core, observe(llm, modality="sound")


def mel_of(items):
    fields = [item.get_data() for item in items]
    return [torch.cat([each[name] for each in fields]) for name in ("input_audio_features", "feature_attention_mask")]


def assert_vllms_features(made, items):
    features, mask = mel_of(items)
    assert torch.equal(made.sound_attention_mask, mask.long())
    assert torch.equal(made.sound_features, features)


@pytest.mark.parametrize("name", SOUNDS)
def test_a_file_gives_vllms_features_with_a_record_and_without(engine, name):
    llm, core, settings = engine
    file = SOUNDS[name]()
    output, items = chat(llm, core, "audio", file)
    made = reproduce([file], counts(output, SOUND), settings)
    assert_vllms_features(made, items)
    assert made.levels == [Level.GEOMETRY]

    record = Record.from_tensor(captured_record(output).to_tensor())
    made = reproduce([file], counts(output, SOUND), SoundSettings(), record)  # its settings win
    assert_vllms_features(made, items)
    assert made.levels == [Level.PIXELS]


@pytest.mark.parametrize("name", ODD_SOUNDS)
def test_an_odd_file_is_taken_or_refused_as_by_vllm(engine, name):
    llm, core, settings = engine
    file = ODD_SOUNDS[name]()
    if name == {"soundfile": "flac without a length", "torchcodec": "empty wav at another rate"}[settings.decoder]:
        with pytest.raises((ValueError, RuntimeError), match=r"maximum allowed duration|0 elements"):
            chat(llm, core, "audio", file)
        with pytest.raises(ValueError, match="sound 0 cannot be read"):
            reproduce([file], [2], settings)
        return
    output, items = chat(llm, core, "audio", file)
    made = reproduce([file], counts(output, SOUND), settings, captured_record(output))
    assert_vllms_features(made, items)
    assert made.levels == [Level.PIXELS]


def test_counts_are_vllms_around_every_boundary(engine):
    llm, _, settings = engine
    extractor = llm.renderer.mm_processor.info.get_hf_processor().audio_extractor
    steps = [0, 160, 1280, 1600, 2560]  # a frame, a token, the shortest clip, and the token after it
    ends = [clips * CLIP + sign * step for clips in (0, 1, 2, 20) for sign in (-1, 1) for step in steps]
    lengths = sorted({end + offset for end in ends for offset in (-161, -160, -1, 0, 1, 159, 160) if end + offset >= 0})
    for length, planned in zip(lengths, plan([(length, 16000) for length in lengths], settings), strict=True):
        assert planned.tokens == extractor.audio_token_count(length)
        assert list(planned.clips) == extractor._clip_sizes(length)


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 48000])
def test_counts_are_vllms_after_resampling(engine, rate):
    llm, core, settings = engine
    edge = 2720 * rate // 16000  # where a third token starts
    for length in (1, 100, edge - 1, edge, edge + 1, edge + 2):
        output, items = generate(llm, core, "<so_embedding>", audio=[(waveform(length), rate)])
        assert [plan([(length, rate)], settings)[0].tokens] == counts(output, SOUND)
        assert_vllms_features(reproduce([(waveform(length), rate)], counts(output, SOUND), settings), items)


def test_long_and_short_sounds_in_one_request(engine):
    llm, core, settings = engine
    sounds = [(waveform(45 * 16000), 16000), (waveform(CLIP + 1, seed=1), 16000), (waveform(9000, 2).T.copy(), 44100)]
    output, items = generate(llm, core, "a<so_embedding>" * 3, audio=sounds)
    made = reproduce(sounds, counts(output, SOUND), settings, captured_record(output))
    assert_vllms_features(made, items)
    assert [len(sound.clips) for sound in made.record.sounds] == [2, 2, 1] and made.levels == [Level.PIXELS] * 3


@pytest.fixture(scope="module")
def two(engine):
    llm, core, settings = engine
    sounds = [waveform(8000, seed=1), waveform(8000, seed=2)]
    output, items = generate(llm, core, "a<so_embedding>b<so_embedding>", audio=sounds)
    return sounds, counts(output, SOUND), settings, captured_record(output), *mel_of(items)


def test_verify_earns_each_level(two):
    sounds, lengths, settings, record, features, mask = two
    assert verify(features, mask, lengths, settings) == [Level.COUNT] * 2
    assert verify(features.bfloat16(), None, lengths, settings, images=sounds) == [Level.GEOMETRY] * 2
    assert verify(features, mask, lengths, settings, record=record) == [Level.PIXELS] * 2


def test_another_sound_of_the_same_count_is_refused(two):
    sounds, lengths, settings, record, features, mask = two
    faults = [
        ("reordered", lambda: reproduce(sounds[::-1], lengths, settings, record)),
        ("other-sound", lambda: reproduce([waveform(8000, seed=3), sounds[1]], lengths, settings, record)),
        ("other-sound", lambda: reproduce([sounds[0][:-160], sounds[1]], lengths, settings, record)),
        ("sound", lambda: reproduce([(sounds[0], 8000), sounds[1]], lengths, settings)),
        ("reordered", lambda: verify(features.flip(0), mask, lengths, settings, record=record)),
        ("other-sound", lambda: verify(features * 1.01, mask, lengths, settings, images=sounds)),
    ]
    for code, fault in faults:
        with pytest.raises(AlignmentError) as raised:
            fault()
        assert raised.value.code == code


def test_a_server_is_observed_from_a_wrong_first_guess(engine):
    llm, core, settings = engine
    file = SOUNDS["wav at 44100 in 2"]()
    output, items = chat(llm, core, "audio", file)
    guess = dataclasses.replace(settings, resampler={"pyav": "torchaudio", "torchaudio": "pyav"}[settings.resampler])
    with vllm_engine.server(vllm_media.checkpoint(mel_bins=128)) as address:
        assert_vllms_features(
            reproduce([file], counts(output, SOUND), observe(address, modality="sound", expected=guess)), items
        )
        with pytest.raises(UnsupportedUpstreamError, match="cannot reproduce this vLLM's sound"):
            observe(address, modality="sound", expected=SoundSettings(preemphasis=0.5))
