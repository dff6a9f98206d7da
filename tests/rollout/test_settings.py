import json
from types import SimpleNamespace

import pytest

from nemo_automodel_patch.rollout import ImageSettings

LIMITS = {"min_num_patches": 256, "max_num_patches": 4096}
TILES = {"force_image_size": 448, "use_thumbnail": False}


def checkpoint(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"config": {"vision_config": {"args": LIMITS, "patch_size": 14}, **TILES, "use_thumbnail": True}},
        {"config": {"vision_config": LIMITS}, "preprocessor_config": {"max_num_patches": 9999}},
        {"config": {"vision_config": {}}, "preprocessor_config": LIMITS},
        {"processor_config": {"image_processor": LIMITS}},
    ],
    ids=["nano", "super", "preprocessor", "processor"],
)
def test_limits_are_found_wherever_checkpoints_keep_them(tmp_path, files):
    found = ImageSettings.from_checkpoint(checkpoint(tmp_path, **files), max_model_len=77)
    assert found == ImageSettings(max_model_len=77, **LIMITS)


def test_a_checkpoint_without_limits_has_tiles(tmp_path):
    found = ImageSettings.from_checkpoint(checkpoint(tmp_path, config=TILES | {"norm_mean": [0.5] * 3}))
    assert found == ImageSettings(dynamic=False, tile_size=448, thumbnail=False, mean=(0.5,) * 3)


def test_transformers_processor_has_our_defaults(tmp_path):
    module = pytest.importorskip("transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni")
    kind = module.NemotronH_Omni_Reasoning_V3ImageProcessor
    assert ImageSettings.from_processor(kind()) == ImageSettings()
    processor = kind(**LIMITS, norm_std=[0.5] * 3)
    expected = ImageSettings(**LIMITS, std=(0.5,) * 3)
    assert ImageSettings.from_processor(SimpleNamespace(image_processor=processor)) == expected
    processor.save_pretrained(tmp_path)
    assert ImageSettings.from_checkpoint(tmp_path) == expected


def test_what_is_not_a_checkpoint_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a local folder"):
        ImageSettings.from_checkpoint("nvidia/some-model")
    for config, words in [
        ({"model_type": "llama"}, "is it a vision model"),
        ({"vision_config": LIMITS, "downsample_ratio": 0.25}, "downsample_ratio of 0.25"),
        ({"vision_config": {"min_num_patches": "many"}}, "min_num_patches must be a whole number"),
        ([1], "must hold a JSON object"),
    ]:
        with pytest.raises(ValueError, match=words):
            ImageSettings.from_checkpoint(checkpoint(tmp_path, config=config))


@pytest.mark.parametrize(
    "bad", [{"max_model_len": 0}, {"max_num_patches": -1}, {"resize": "fast"}, {"mean": (1, 2)}, {"std": (1, 1, 0)}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ImageSettings(**bad)
