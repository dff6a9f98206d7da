"""A fine-tuning example's pictures, files and sounds, through AutoModel's real dataset and collator."""

import base64
import copy
import inspect
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.activation.wrapping import Call
from nemo_automodel_patch.families.registry import family_of_model
from nemo_automodel_patch.integrations.automodel import bad_rows
from nemo_automodel_patch.integrations.automodel.bad_rows import CheckedCollator, Numbered
from nemo_automodel_patch.integrations.automodel.examples import ServingCollator, overlooks_pictures
from nemo_automodel_patch.rollout import SoundSettings, reproduce
from nemo_automodel_patch.tools.doctor import toy
from tests.support import file_server, vision_processors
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


def ways_to_name(file, server):
    """Each part by which transformers finds a picture."""
    url, encoded = f"{server.url}/{file.name}", base64.b64encode(file.read_bytes()).decode()
    sources = [("path", str(file)), ("url", str(file)), ("url", url), ("image", url), ("base64", encoded)]
    sources += [("image", encoded), ("url", f"data:image/png;base64,{encoded}")]
    return [{"type": "image", key: value} for key, value in sources] + [
        {"type": "image_url", "image_url": {"url": url}}
    ]


def test_a_picture_is_served_however_the_row_names_it(tmp_path):
    processor = vision_processors.qwen_processor("Qwen3VLProcessor")

    def collate(rows):
        options = {"chat_template": vision_processors.QWEN_IMAGE, "tokenize": True, "return_dict": True}
        return processor.apply_chat_template(copy.deepcopy(rows[0]["conversation"]), return_tensors="pt", **options)

    with file_server.serving(tmp_path) as server:
        for name, served in awkward_pictures(tmp_path).items():
            expected = collate([example({"type": "image", "image": served})])["pixel_values"]
            for part in ways_to_name(tmp_path / name, server):
                assert torch.equal(ServingCollator(collate, None)([example(part)])["pixel_values"], expected), part
                assert torch.equal(collate([example(part)])["pixel_values"], expected) == (name == "plain.png")


def test_what_needs_no_repair_or_cannot_be_read_reaches_the_collator_as_it_is(tmp_path):
    awkward_pictures(tmp_path)
    with file_server.serving(tmp_path) as server:
        parts = [*ways_to_name(tmp_path / "plain.png", server), {"type": "video", "path": str(tmp_path / "clear.png")}]
        parts += [{"type": "image", "path": "lost.png"}]
        row = example(*parts)
        assert ServingCollator(list, None)([row])[0] is row


@pytest.mark.parametrize("failure", ["absent", "no picture"])
def test_a_failed_download_is_tried_again_and_never_left_to_the_trainer(tmp_path, monkeypatch, failure, request):
    served, flaky = awkward_pictures(tmp_path)["turned.png"], tmp_path / "flaky.png"
    if failure == "no picture":
        flaky.write_text("Busy. Try again later.")

    def recover(seconds):
        if seconds:
            flaky.write_bytes((tmp_path / "turned.png").read_bytes())

    with file_server.serving(tmp_path) as server:
        row = example({"type": "image", "url": f"{server.url}/flaky.png?token=hunter2"})
        monkeypatch.setattr("nemo_automodel_patch.integrations.served.time", SimpleNamespace(sleep=lambda _: None))
        with pytest.raises(AlignmentError, match=r"3 downloads of \S+flaky.png") as raised:
            ServingCollator(list, None)([row])
        assert raised.value.code == "not-downloaded" and "hunter2" not in str(raised.value)

        with monkeypatch.context() as patched:
            patched.setattr("nemo_automodel_patch.integrations.served.time", SimpleNamespace(sleep=recover))
            (made,) = ServingCollator(list, None)([row])
        assert np.array_equal(made["conversation"][0]["content"][0]["image"], served)

        flaky.unlink()
        counted = request.getfixturevalue("report_mode")
        assert ServingCollator(list, None)([row])[0] is row and counted == {("refuse", "image", "not-downloaded"): 1}


def test_omnis_collator_gets_a_picture_that_it_would_overlook(tmp_path):
    from nemo_automodel.components.config.loader import ConfigNode

    def is_omnis(target):
        config = {"collate_fn": {"_target_": f"nemo_automodel.components.datasets.vlm.collate_fns.{target}"}}
        return overlooks_pictures(SimpleNamespace(cfg=ConfigNode({"dataloader": config}), processor=None))

    assert is_omnis("nemotron_omni_collate_fn") and not is_omnis("default_collate_fn")
    for name, served in awkward_pictures(tmp_path).items():
        row = example({"type": "image", "path": str(tmp_path / name)})
        assert "pixel_values" not in collator()([row])
        expected = collator()([example({"type": "image", "image": served})])
        assert bits(ServingCollator(collator(), None, reads_only_image=True)([row])) == bits(expected)


@pytest.mark.parametrize("store", ["files", "lmdb"])
def test_a_dataset_that_loads_its_own_pictures_loads_them_as_vllm_will(tmp_path, store):
    from nemo_automodel.components.datasets.vlm.datasets import RobustDatasetWrapper

    pictures, prefix = awkward_pictures(tmp_path), f"{tmp_path}/"
    if store == "lmdb":
        prefix = f"{tmp_path}/store::"
        with pytest.importorskip("lmdb").open(f"{tmp_path}/store") as opened, opened.begin(write=True) as writing:
            for name in pictures:
                writing.put(name.encode(), (tmp_path / name).read_bytes())

    def loaded(name):
        rows = RobustDatasetWrapper([example({"type": "image", "image": prefix + name})])
        rows.preload_media, rows.processor = True, type("Qwen3VLProcessor", (), {})()
        return rows[0]["conversation"][0]["content"][0]["image"]

    for name, served in pictures.items():
        assert np.array_equal(loaded(name), served)
        with stock():
            assert np.array_equal(loaded(name), served) == (name == "plain.png")


def files_by_turn(tmp_path, roles, files):
    from nemo_automodel.components.datasets.vlm.datasets import make_meta_dataset

    row = {"messages": [{"role": role, "content": "<image>w5"} for role in roles.split()], "images": list(files)}
    (tmp_path / "train.jsonl").write_text(json.dumps(row))
    (tmp_path / "datasets.json").write_text('{"rows": {"file_name": "train.jsonl"}}')
    (made,) = make_meta_dataset(str(tmp_path / "datasets.json"))
    return "".join(part["image"] for turn in made["conversation"] for part in turn["content"] if "image" in part)


@pytest.mark.parametrize(
    ("roles", "files", "on_stock", "right"),
    [
        ("user tool user", "abc", "ab", "ac"),
        ("system user", "ab", "a", "b"),
        ("user tool user", "ab", "ab", "ab"),
        ("user tool tool", "ab", "a", "a"),
        ("user", "", "", ""),
    ],
)
def test_a_rows_files_stay_with_their_turns(tmp_path, roles, files, on_stock, right, warnings):
    with stock():
        assert files_by_turn(tmp_path, roles, files) == on_stock
    assert files_by_turn(tmp_path, roles, files) == right and not warnings()


@pytest.mark.parametrize(
    ("roles", "files", "on_stock"), [("user tool tool user", "abc", "ab"), ("user user", "a", "a"), ("user", "ab", "a")]
)
def test_files_that_fit_no_count_of_tags_stop_the_job(tmp_path, roles, files, on_stock, request):
    with stock():
        assert files_by_turn(tmp_path, roles, files) == on_stock
    with pytest.raises(AlignmentError, match=f"row whose first image is a has {len(files)} image") as raised:
        files_by_turn(tmp_path, roles, files)
    assert raised.value.code == "unpaired-files"
    counted = request.getfixturevalue("report_mode")
    assert files_by_turn(tmp_path, roles, files) == on_stock and counted == {("refuse", "image", "unpaired-files"): 1}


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


@pytest.mark.parametrize("rate", [8000, 44100])
def test_a_short_sound_is_resampled_as_vllm_resamples_it(rate, request):
    av = pytest.importorskip("av")
    collate, samples = collator(Hearing()), waveform(rate)
    frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
    frame.sample_rate, resampler = rate, av.AudioResampler(format="fltp", layout="mono", rate=16000)
    blocks = [*resampler.resample(frame), *resampler.resample(None)]
    heard = np.concatenate([block.to_ndarray()[0] for block in blocks])[:16000]

    def row(audio):
        return [example({"type": "text", "text": "<so_embedding>"}, audio=audio)]

    serving, on_stock = ServingCollator(collate, SoundSettings(mel_bins=16)), bits(collate(row((samples, rate))))
    assert bits(serving(row((samples, rate)))) == bits(collate(row(heard))) != on_stock
    counted = request.getfixturevalue("report_mode")
    assert bits(serving(row((samples, rate)))) == on_stock and counted == {("repair", "sound", "sound"): 1}


def test_qwen3_omnis_sound_is_padded_to_a_whole_frame_by_the_recipes_loaders(request):
    from torch.utils.data import DataLoader

    processor = vision_processors.qwen_processor("Qwen3OmniMoeProcessor")

    def collate(rows):
        sounds = [row["conversation"][0]["content"][0]["audio"] for row in rows]
        made = processor(text=["<|audio|>"] * len(rows), audio=sounds, padding=True, return_tensors="pt")
        return {name: tensor.contiguous() for name, tensor in made.items()}

    rows = [example({"type": "audio", "audio": waveform(samples)}) for samples in (16001, 8000)]
    padded = [example({"type": "audio", "audio": np.pad(waveform(16001), (0, 159))}), rows[1]]
    model = torch.nn.Module()
    model.config = SimpleNamespace(model_type="qwen3_omni_moe")
    loader = DataLoader(rows, batch_size=2, collate_fn=collate)
    recipe = SimpleNamespace(model_parts=[model], processor=copy.copy(processor), dataloader=loader)
    bad_rows._guard(Call(lambda self: None, inspect.signature(lambda self: None), (recipe,), {}))
    assert bits(next(iter(loader))) == bits(collate(padded)) != bits(collate(rows))
    counted = request.getfixturevalue("report_mode")
    assert bits(next(iter(loader))) == bits(collate(rows)) and counted == {("repair", "sound", "sound"): 1}


@pytest.mark.parametrize("clips", [[(0, 30), (30, 45)], [(0, 30)], [(5, 15)]], ids=["cuts", "truncates", "crops"])
def test_a_collator_that_shortens_a_long_sound_itself_keeps_its_batch(clips):
    settings = SoundSettings(mel_bins=16)

    def collate(rows):
        sound = rows[0].pop("audio")
        pieces = [sound[start * 16000 : end * 16000] for start, end in clips]
        made = reproduce(pieces, [-(-len(piece) // 1280) for piece in pieces], settings)
        return {"sound_features": made.sound_features, "sound_attention_mask": made.sound_attention_mask}

    row = example(audio=waveform(45 * 16000))
    assert bits(ServingCollator(collate, settings)([dict(row)])) == bits(collate([dict(row)]))


def test_in_report_mode_a_picture_is_counted_and_left(tmp_path, report_mode):
    awkward_pictures(tmp_path)
    given = example({"type": "image", "image": str(tmp_path / "turned.png")})
    assert ServingCollator(lambda rows: SimpleNamespace(rows=rows), None)([given]).rows[0] is given
    assert report_mode == {("repair", "image", "processed-differently"): 1}
