"""Each rule of `reproduce`, `verify`, `materialize`, the record and the seal, as one test over every modality."""

import dataclasses
from typing import NamedTuple

import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.core.runs import runs_of
from nemo_automodel_patch.families.nemotron_omni import NemotronOmni, framing
from nemo_automodel_patch.insertion.check import check
from nemo_automodel_patch.media.modality import Tensors
from nemo_automodel_patch.media.registry import MODALITIES
from nemo_automodel_patch.record import formats
from nemo_automodel_patch.rollout import ImageSettings, Level, Record, SoundSettings, VideoSettings, reproduce, verify
from nemo_automodel_patch.rollout.materialize import Request, materialize
from tests.support.media_files import decoded, waveform
from tests.support.omni import IMAGE, SOUND, framed, rows
from tests.support.vllm_images import photo

PARAKEET = {"subsampling_factor": 8, "subsampling_conv_kernel_size": 3, "subsampling_conv_stride": 2}
TOKENS = {"image": framing(IMAGE), "tubelet": framing(IMAGE), "clip": framing(SOUND)}
FAMILY = NemotronOmni(TOKENS, cell=32, tubelet=2, hears=True, sound_config=type("Parakeet", (), PARAKEET))


class Case(NamedTuple):
    """Three sources of one size. The `settings` are not the class's defaults, and change the counts."""

    sources: list
    counts: list  # of one source
    settings: object
    swapped: str
    substituted: str


CASES = {
    "image": Case(
        [photo(64, 96, seed) for seed in range(3)], [24], ImageSettings(min_num_patches=4, patch_size=8),
        "swapped", "substituted",
    ),
    "video": Case(
        [decoded(8, seed=seed) for seed in range(3)], [6, 6], VideoSettings(target_patches=24, tubelet=4),
        "reordered", "other-frames",
    ),
    "sound": Case(
        [waveform(8000, seed=seed) for seed in range(3)], [13], SoundSettings(mel_bins=16, subsampling=4),
        "reordered", "other-sound",
    ),
}  # fmt: skip
every_kind = pytest.mark.parametrize("kind", CASES)


def made(kind, order=(0, 1), record=None, settings=None):
    case = CASES[kind]
    return reproduce([case.sources[n] for n in order], case.counts * len(order), settings or case.settings, record)


def values(batch):
    return batch.sound_features if batch.record.sounds else batch.pixel_values


def verified(kind, tensor, settings=None, **evidence):
    frames = {"num_frames": [8, 8]} if kind == "video" else {}
    return verify(tensor, None, CASES[kind].counts * 2, settings or CASES[kind].settings, **frames, **evidence)


def code(function, *arguments, **options):
    with pytest.raises(AlignmentError) as caught:
        function(*arguments, **options)
    return caught.value.code


def test_every_modality_has_a_case():
    assert list(CASES) == [modality.kind for modality in MODALITIES]


@every_kind
def test_the_records_settings_win(kind):
    batch, defaults = made(kind), type(CASES[kind].settings)()
    assert torch.equal(values(made(kind, record=batch.record, settings=defaults)), values(batch))
    for sources in (None, CASES[kind].sources[:2]):
        assert verified(kind, values(batch), defaults, record=batch.record, images=sources) == [Level.GEOMETRY] * 2
    assert code(made, kind, settings=defaults)  # without the record, the defaults do not fit


@pytest.mark.parametrize(("kind", "other"), [(kind, other) for kind in CASES for other in CASES if other != kind])
def test_a_record_of_another_kind_says_nothing_unless_it_lacks_images(kind, other):
    record, batch = made(other).record, made(kind)
    if kind == "image":  # every version of the record lists all images, so one without any means that there were none
        assert code(made, kind, record=record) == code(verified, kind, values(batch), record=record) == "image-count"
    else:
        assert made(kind, record=record).record == batch.record
        assert verified(kind, values(batch), record=record) == [Level.COUNT] * 2


@every_kind
def test_a_record_of_any_kind_is_true_and_a_full_slice_keeps_it(kind):
    record = made(kind).record
    assert record and not Record() and record[:].entries == record.entries and len(record.entries) == 2


@every_kind
def test_other_sources_or_values_are_named(kind):
    case, record = CASES[kind], made(kind).record
    for order, expected in (((1, 0), case.swapped), ((0, 2), case.substituted)):
        assert code(made, kind, order, record) == expected
        for evidence in ({"record": record}, {"images": case.sources[:2]}):
            assert code(verified, kind, values(made(kind, order)), **evidence) == expected
    assert code(made, kind, (0,), record) == "image-count"


@every_kind
def test_a_copy_of_one_item_does_not_pass_for_another_that_is_nearly_the_same(kind):
    first, second = made(kind).record.entries
    nearly = dataclasses.replace(second, fingerprint=first.fingerprint, sealed=False)
    copies = values(made(kind, (0, 0)))
    assert code(verified, kind, copies, record=Record.of([first, nearly])) == CASES[kind].substituted


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cast_raises_no_alarm(kind, dtype):
    batch = made(kind)
    for evidence in ({"record": batch.record}, {"images": CASES[kind].sources[:2]}):
        assert verified(kind, values(batch).to(dtype), **evidence) == [Level.GEOMETRY] * 2


@every_kind
@pytest.mark.parametrize(("error", "repaired"), [(1e-5, False), (0.014, True)], ids=["rounding", "one grey level"])
def test_values_that_are_right_keep_their_bits_and_others_are_replaced(kind, error, repaired):
    case, right = CASES[kind], values(made(kind, (0,)))
    own = right.clone()
    own.view(-1)[5] += error
    [[(parts, entry)]] = materialize([Request(case.sources[:1], runs_of(case.counts), case.settings, own=Tensors(own))])
    assert entry.repaired == repaired and entry.sealed
    assert parts[0].reshape(-1)[5] == (right if repaired else own).view(-1)[5] and not torch.equal(own, right)


@every_kind
def test_a_stored_entry_is_decoded_once_in_a_process(kind):
    tensor = made(kind).record.to_tensor()
    first, again = Record.from_tensor(tensor), Record.from_tensor(torch.cat([tensor, tensor]))
    assert all(one is other for one, other in zip(first.entries * 2, again.entries, strict=True))


def in_forward(lengths, record, *pictures):
    given = {"pixel_values": list(pictures), "num_frames": list(map(len, pictures)), "image_record": record}
    return check(FAMILY, rows(framed(*lengths)), given)


@pytest.fixture(scope="module")
def squares():
    """A 512x512 image and a square video of one tubelet. Each fills a run of 256."""
    image = reproduce([Image.new("RGB", (512, 512), "red")], [256], ImageSettings())
    return image, reproduce([decoded(2, 64, 64)], [256], VideoSettings())


FORMS = {
    "itself": lambda first, second: first + second,
    "a tensor": lambda first, second: (first + second).to_tensor(),
    "joined tensors": lambda first, second: torch.cat([first.to_tensor(), second.to_tensor()]),
    "JSON": lambda first, second: Record.from_json((first + second).to_json()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("step", [1, -1], ids=["image first", "video first"])
def test_an_image_and_a_video_of_equal_runs_cannot_trade_places(squares, form, step):
    first, second = squares[::step]
    record = FORMS[form](first.record, second.record)
    assert len(in_forward([256, 256], record, first.pixel_values, second.pixel_values)) == 2
    assert code(in_forward, [256, 256], record, second.pixel_values, first.pixel_values) == "reordered"


def test_a_record_that_does_not_know_the_order_refuses_none(squares):
    image, video = squares
    grouped = Record(image.record, video.record.videos).to_tensor()
    assert set(grouped[:, 0].tolist()) == {formats.IMAGE_VERSION, formats.GROUPED_VERSION}
    assert len(in_forward([256, 256], grouped, video.pixel_values, image.pixel_values)) == 2
    small = reproduce([decoded(2)], [6], VideoSettings(target_patches=24))  # its run shows where it stands
    assert len(in_forward([6, 256], image.record + small.record, small.pixel_values, image.pixel_values)) == 2
