"""A fine-tuning example's pictures, files and sounds, through AutoModel's real dataset and collator."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.cli import toy
from nemo_automodel_patch.families.registry import family_of_model
from nemo_automodel_patch.integrations.automodel.bad_rows import CheckedCollator, Numbered
from nemo_automodel_patch.integrations.automodel.examples import ServingCollator
from nemo_automodel_patch.rollout import SoundSettings, reproduce
from tests.support.checkpoints import bits
from tests.support.fine_tuning import Processor, awkward_pictures
from tests.support.media_files import waveform
from tests.support.omni import stock

pytestmark = pytest.mark.each_release


def collator(processor=None):
    from nemo_automodel.components.datasets.vlm.collate_fns import nemotron_omni_collate_fn

    return partial(nemotron_omni_collate_fn, processor=processor or Processor())


def example(*parts, **fields):
    answer = {"role": "assistant", "content": [{"type": "text", "text": "w8 w9"}]}
    return {"conversation": [{"role": "user", "content": list(parts)}, answer], **fields}


@pytest.mark.parametrize("form", [str, Image.open], ids=["path", "opened"])
def test_the_collator_gets_the_picture_that_vllm_will_serve(form, tmp_path):
    for name, served in awkward_pictures(tmp_path).items():
        expected = collator()([example({"type": "image", "image": served})])
        given = example({"type": "image", "image": form(tmp_path / name)})
        before = given["conversation"][0]["content"][0]["image"]
        assert bits(ServingCollator(collator(), None)([given])) == bits(expected)
        is_healthy = name == "plain.png"
        assert is_healthy or given["conversation"][0]["content"][0]["image"] is before  # the dataset's row is as it was
        assert (bits(collator()([given])) == bits(expected)) == is_healthy


def test_a_dataset_that_loads_its_own_pictures_keeps_their_transparency(tmp_path):
    from nemo_automodel.components.datasets.vlm.datasets import RobustDatasetWrapper

    def loaded():
        rows = RobustDatasetWrapper([example({"type": "image", "image": str(tmp_path / "clear.png")})])
        rows.preload_media, rows.processor = True, type("Qwen3VLProcessor", (), {})()
        return rows[0]["conversation"][0]["content"][0]["image"]

    served = awkward_pictures(tmp_path)["clear.png"]
    with stock():
        assert not np.array_equal(loaded(), served)
    assert np.array_equal(loaded(), served)


def files_by_turn(tmp_path, roles, files):
    from nemo_automodel.components.datasets.vlm.datasets import make_meta_dataset

    row = {"messages": [{"role": role, "content": "<image>w5"} for role in roles.split()], "images": list(files)}
    (tmp_path / "train.jsonl").write_text(json.dumps(row))
    (tmp_path / "datasets.json").write_text('{"rows": {"file_name": "train.jsonl"}}')
    (made,) = make_meta_dataset(str(tmp_path / "datasets.json"))
    return "".join(part["image"] for turn in made["conversation"] for part in turn["content"] if "image" in part)


@pytest.mark.parametrize(
    ("roles", "files", "on_stock", "right"),
    [("user tool user", "abc", "ab", "ac"), ("system user", "ab", "a", "b"), ("user tool user", "ab", "ab", "ab")],
)
def test_a_rows_files_stay_with_their_turns(tmp_path, roles, files, on_stock, right, warnings):
    with stock():
        assert files_by_turn(tmp_path, roles, files) == on_stock
    assert files_by_turn(tmp_path, roles, files) == right and not warnings()


def test_files_that_fit_no_count_of_tags_get_a_warning(tmp_path, warnings):
    assert files_by_turn(tmp_path, "user tool tool user", "abc") == "ab" and "may get another's file" in warnings()


class Hearing(Processor):
    """As the released processor, it counts a sound's frames without cutting it, and hands its samples on."""

    def __init__(self):
        from transformers import ParakeetFeatureExtractor

        super().__init__()
        self._sound_feature_extractor = ParakeetFeatureExtractor(feature_size=16)

    def __call__(self, text, audio, return_tensors):
        run = "w28 " + "w27 " * -(-(1 + len(audio[0]) // 160) // 8) + "w29"
        return super().__call__(text.replace("<so_embedding>", run)) | {"sound_clips": audio}


def test_a_long_sound_is_cut_as_vllm_cuts_it_and_a_short_one_keeps_its_bits():
    pytest.importorskip("librosa")
    model, collate, settings = toy.build(sound=True), collator(Hearing()), SoundSettings(mel_bins=16)
    sounds = waveform(8000), waveform(31 * 16000 + 640, seed=1)
    rows = [
        Numbered(n, example({"type": "text", "text": "<so_embedding>"}, audio=each)) for n, each in enumerate(sounds)
    ]
    with pytest.raises(AlignmentError, match="would last over 30 seconds"):
        CheckedCollator(collate, family_of_model(model), "dataset")(rows)

    serving = CheckedCollator(ServingCollator(collate, settings), family_of_model(model), "dataset")
    batch, alone = serving(rows), collate([rows[0].example])
    assert bits(serving(rows[:1])) == bits(alone) and (batch["input_ids"] == 27).sum(1).tolist() == [7, 375 + 13]
    assert torch.equal(batch["sound_features"][1:], reproduce(sounds[1:], [388], settings).sound_features)
    torch.testing.assert_close(batch["sound_features"][0, :51], alone["sound_features"][0])
    assert model(**{name: each for name, each in batch.items() if name != "labels"}).logits.shape[0] == 2


def test_in_report_mode_a_picture_is_counted_and_left(tmp_path, report_mode):
    awkward_pictures(tmp_path)
    given = example({"type": "image", "image": str(tmp_path / "turned.png")})
    assert ServingCollator(lambda rows: SimpleNamespace(rows=rows), None)([given]).rows[0] is given
    assert report_mode == {("repair", "image", "processed-differently"): 1}
