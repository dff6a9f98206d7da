"""Video and sound."""

import json
import shutil

import pytest

from tests.support.audit import lines
from tests.support.media_files import sound_file, url, video_file

pytest.importorskip("cv2"), pytest.importorskip("soundfile")

VIDEO = {"video_target_num_patches": 1024, "video_maintain_aspect_ratio": True, "video_temporal_patch_size": 2}


@pytest.fixture
def folder(folder):
    config = {"vision_config": {"min_num_patches": 1024, **VIDEO}, "sound_config": {"sampling_rate": 16000}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "clip.mp4").write_bytes(video_file(45))
    (folder / "short.wav").write_bytes(sound_file("WAV", 8000, 1, seconds=30))
    (folder / "long.wav").write_bytes(sound_file("WAV", 16000, 1, seconds=45))  # vLLM need not resample it
    (folder / "text.mp4").write_text("not a video")
    return folder


def found(report):
    return [(each["line"], each["video"], each["sound"], each["code"]) for each in report["findings"]]


def request(*parts):
    return {"responses_create_params": {"input": [{"role": "user", "content": list(parts)}]}}


def frame(name):
    return {"type": "input_image", "image_url": name, "_is_video_frame": True}


def test_they_are_found_in_parts_and_in_columns(audit, folder):
    content = lines(
        {"prompt": "<video><audio>", "video": "clip.mp4", "audio_path": "short.wav"},
        request({"type": "input_video", "video_url": (folder / "clip.mp4").as_uri()}),
        request({"type": "audio_url", "audio_url": {"url": url("audio", sound_file("FLAC", 44100, 2))}}),
        request(*map(frame, ["big.jpg"] * 8)),  # as still images, these would be shrunk
    )
    status, text = audit(content)
    assert status == 0 and text.startswith("No findings in 4 rows with 3 videos, 2 sounds, at a context of 8192.\n")


def test_what_is_wrong_with_them(audit, folder):
    (folder / "endless.wav").write_bytes(sound_file("WAV", 100, 1, seconds=601))
    content = lines(
        {"prompt": "?", "audios": ["short.wav", "long.wav"]},
        {"prompt": "?", "videos": ["clip.mp4", "text.mp4", "none.mp4"], "audio": "text.mp4"},
        {"prompt": "<video><video>", "video": "clip.mp4"},
        {"prompt": "?", "videos": ["clip.mp4"] * 3},
        {"prompt": "?", "audio": "endless.wav"},
        request(frame("big.jpg"), frame("logo.png")),
        request(frame("big.jpg"), frame("none.png")),
    )
    assert found(audit(content, "--json")[1]) == [
        (1, None, 1, "cut"),
        (2, 1, None, "unreadable"),
        (2, 2, None, "unreadable"),
        (2, None, 0, "unreadable"),
        (3, None, None, "placeholders"),
        (4, None, None, "refused"),
        (5, None, 0, "refused"),
        (6, 0, None, "refused"),
        (7, 0, None, "unreadable"),
    ]
    text = audit(content, "--html", folder / "page.html")[1]
    assert "line 1, sound 1 (long.wav): cut: the generator cuts its 45.0 s into 2 clips" in text


def test_a_model_without_a_sound_encoder(audit, folder):
    (folder / "config.json").write_text('{"vision_config": {"min_num_patches": 1024}}')
    assert found(audit(lines({"audio": "short.wav"}), "--json")[1]) == [(1, None, 0, "refused")]


def test_a_video_recipe(audit, folder):
    video = {"type": "input_video", "video_url": "clip.mp4"}
    (folder / "data.jsonl").write_text(lines(request(video), request(video, video)))
    engine = {"vllm_cfg": {"video": {"num_frames": 8, "temporal_patch_size": 2}}}
    policy = {"model_name": str(folder), "max_total_sequence_length": 3000, "generation": engine}
    data = {"train": {"data_path": "data.jsonl"}, "default": {"dataset_name": "NemoGymDataset", **VIDEO}}
    (folder / "recipe.yaml").write_text(json.dumps({"policy": policy, "data": data}))

    def findings(*overrides):
        return found(audit(None, "--config", folder / "recipe.yaml", *overrides, "--json")[1])

    assert findings() == [(2, None, None, "refused")]
    assert (1, 0, None, "video-resized") in findings("data.default.video_target_num_patches=512")
    assert (1, None, None, "refused") in findings("policy.generation.vllm_cfg.video.num_frames=32")


@pytest.mark.vllm
def test_lengths_are_vllms(audit, folder):
    from tests.support import vllm_engine, vllm_media

    shutil.copy(vllm_media.checkpoint() / "config.json", folder)
    llm, core = vllm_engine.start(vllm_media.checkpoint(), mm_processor_cache_gb=0)
    for kind, name, token in (("video", "clip.mp4", vllm_media.IMAGE), ("audio", "long.wav", vllm_media.SOUND)):
        runs = vllm_media.counts(vllm_media.chat(llm, core, kind, (folder / name).read_bytes())[0], token)
        taken = sum(runs) + 2 * len(runs)
        assert f"its media alone take {taken} tokens" in audit(lines({kind: name}), context=taken)[1]
        assert "refused" not in audit(lines({kind: name}), context=taken + 1)[1]
