"""Prime-RL's registry and trainer hook: the real ones where Prime-RL is importable, and otherwise stand-ins."""

import importlib
import importlib.util
import os
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

from nemo_automodel_patch import AlignmentError, rollout
from nemo_automodel_patch.activation.edits import Edits, NotNeeded
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations import prime_rl
from nemo_automodel_patch.integrations.prime_rl import NemotronHOmniAdapter
from tests.support import nemo_rl_job as job
from tests.support.omni import framed, stock
from tests.support.reference import toy_checkpoint
from tests.support.vllm_images import data_url, logo, phone_photo, photo, url

PROCESSOR = SimpleNamespace(image_processor=SimpleNamespace(min_num_patches=1024, max_num_patches=13312))
STAND_IN = {
    "multimodal/base.py": "from types import SimpleNamespace as ForwardPolicy, SimpleNamespace as MaterializedMM",
    "multimodal/registry.py": "_BY_MODEL_TYPE = {}\nget_multimodal_adapter = _BY_MODEL_TYPE.__getitem__",
    "trainer/multimodal.py": """
import base64, io, PIL.Image
def materialize_mm_refs(refs, processor, adapter):
    if not all(ref.url.startswith("data:") for ref in refs.images):
        raise ValueError("base64 data only")
    files = [io.BytesIO(base64.b64decode(ref.url.partition(",")[2])) for ref in refs.images]
    images = [PIL.Image.open(file).convert("RGB") for file in files]
    return adapter.materialize(processor.image_processor, images, [ref.length for ref in refs.images])
""",
}


class OwnAdapter:
    """As Prime-RL's own behaves: the checkpoint's processor, and a refusal where a length differs."""

    model_types, forward_policy = frozenset({"nemotron_h_omni"}), "its own"

    def materialize(self, image_processor, images, placeholder_lengths):
        made = job.NANO(images, "<image>" * len(images), "pt")
        counts = made["imgs_sizes"].prod(1) // 1024
        if counts.tolist() != placeholder_lengths:
            raise ValueError("lengths differ from vLLM")
        kwargs = {name: made[name] for name in ("pixel_values", "imgs_sizes")}
        kwargs |= {"num_tokens": counts, "num_patches": torch.ones_like(counts)}
        return SimpleNamespace(kwargs=kwargs, forward_policy=self.forward_policy)


@pytest.fixture(scope="module")
def prime(tmp_path_factory):
    with pytest.MonkeyPatch.context() as changes:
        if importlib.util.find_spec("prime_rl") is None:
            folder = tmp_path_factory.mktemp("stand-in")
            for name, source in STAND_IN.items():
                (path := folder / "prime_rl" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(source)
            changes.syspath_prepend(folder)
        registry, trainer = map(
            importlib.import_module, ("prime_rl.multimodal.registry", "prime_rl.trainer.multimodal")
        )

        def materialize(urls, lengths, adapter=None):
            refs = SimpleNamespace(
                images=[SimpleNamespace(url=u, length=n) for u, n in zip(urls, lengths, strict=True)]
            )
            adapter = adapter or registry.get_multimodal_adapter("nemotron_h_omni")
            return trainer.materialize_mm_refs(refs, PROCESSOR, adapter)

        yield SimpleNamespace(registry=registry, materialize=materialize)


def test_the_registry_returns_an_adapter_whose_output_trains(prime):
    from nemo_automodel_patch.tools.doctor import toy

    with stock(), pytest.raises((NotImplementedError, KeyError)):
        prime.registry.get_multimodal_adapter("nemotron_h_omni")
    made = prime.materialize([url(480, 640), url(480, 640, 1)], [300, 300])
    assert made.kwargs.pop("pixel_values").shape == (2, 3, 480, 640)
    described = {name: value.tolist() for name, value in made.kwargs.items()}
    assert described == {"imgs_sizes": [[480, 640]] * 2, "num_tokens": [300, 300], "num_patches": [1, 1]}
    assert made.forward_policy.requires_mm_token_type_ids and made.forward_policy.defer_context_parallelism

    kwargs = prime.materialize([url(480, 640)], [300]).kwargs
    model, ids = toy.build(), torch.tensor([framed(300)])
    with stock():
        expected = model(kwargs["pixel_values"], ids, imgs_sizes=kwargs["imgs_sizes"]).logits
    assert torch.equal(model(input_ids=ids, **kwargs).logits, expected)


@pytest.mark.vllm
def test_the_pixels_are_vllms_also_when_shrunk_turned_or_transparent(prime, tmp_path):
    from nemo_automodel_patch.integrations.vllm import captured_record
    from tests.support import vllm_checkpoints, vllm_engine

    llm, core = vllm_engine.start(vllm_checkpoints.write_checkpoint(tmp_path), max_model_len=1024)
    for urls in ([url(768, 1024, 1), url(768, 1024, 2)], [data_url(phone_photo(), "jpeg")], [data_url(logo())]):
        output = vllm_engine.chat(llm, urls)
        features = core.requests[-1].mm_features
        lengths = [feature.mm_position.get_num_embeds() for feature in features]
        adapter = NemotronHOmniAdapter(resize=captured_record(output)[0].settings.resize)
        expected = torch.cat([vllm_engine.tower_input(feature.data) for feature in features])
        assert max(lengths) < 768
        torch.testing.assert_close(prime.materialize(urls, lengths, adapter).kwargs["pixel_values"], expected)

        with stock(), pytest.raises((ValueError, AssertionError)):
            torch.testing.assert_close(prime.materialize(urls, lengths, OwnAdapter()).kwargs["pixel_values"], expected)
        with mock.patch.dict(os.environ, NEMO_AUTOMODEL_PATCH_RESIZE=captured_record(output)[0].settings.resize):
            corrected = prime.materialize(urls, lengths, OwnAdapter())
        torch.testing.assert_close(corrected.kwargs["pixel_values"], expected)
        assert corrected.kwargs["num_tokens"].tolist() == lengths and corrected.forward_policy == "its own"


def test_what_prime_rls_own_adapter_gets_right_stays_bit_for_bit(prime):
    request = [url(400, 900, 1), url(400, 900, 2)], [377, 377], OwnAdapter()
    with stock():
        expected = prime.materialize(*request).kwargs
    torch.testing.assert_close(prime.materialize(*request).kwargs, expected, rtol=0, atol=0)
    with pytest.raises(AlignmentError, match="image 1: 378 placeholders"):
        prime.materialize(request[0], [377, 378], OwnAdapter())


def test_report_mode_leaves_prime_rls_pixels_and_counts_the_wrong_ones(prime, report_mode):
    for source, length in ((url(480, 640), 300), (data_url(phone_photo(), "jpeg"), 300), (data_url(logo()), 256)):
        with stock():
            expected = prime.materialize([source], [length], OwnAdapter()).kwargs
        found = prime.materialize([source], [length], OwnAdapter()).kwargs
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert report_mode == {("repair", "image", "transposed"): 1, ("repair", "image", "processed-differently"): 1}
    with pytest.raises(ValueError, match="lengths differ from vLLM"):  # as on stock
        prime.materialize([url(768, 1024)], [494], OwnAdapter())
    assert report_mode["repair", "image", "resized"] == 1


class TestTheMaskOfSlots:
    @pytest.fixture
    def forward(self, monkeypatch):
        def forward(model, input_ids, *, mm_kwargs=None, mm_token_type_ids=None):
            return model(input_ids=input_ids, mm_token_type_ids=mm_token_type_ids, **mm_kwargs)

        monkeypatch.setitem(sys.modules, "its_trainer", module := ModuleType("its_trainer"))
        module.forward = forward
        prime_rl.install_slots(module, Edits())
        return module.forward

    def test_each_image_is_held_to_its_own_run(self, forward):
        model = mock.Mock(config=SimpleNamespace(model_type="nemotron_h_omni", img_context_token_id=18))
        ids = torch.tensor([framed(4, 6)])
        forward(model, ids, mm_kwargs={"num_tokens": torch.tensor([4, 6])}, mm_token_type_ids=(ids == 18).long())
        assert model.call_args.kwargs.keys() == {"input_ids", "mm_token_type_ids", "num_tokens"}
        with pytest.raises(AlignmentError, match="2 of 2 images do not fit"):
            forward(model, ids, mm_kwargs={"num_tokens": torch.tensor([6, 4])}, mm_token_type_ids=(ids == 18).long())

    def test_report_mode_only_counts(self, forward, report_mode):
        model = mock.Mock(config=SimpleNamespace(model_type="nemotron_h_omni", img_context_token_id=18))
        ids, media = torch.tensor([framed(4, 6)]), {"num_tokens": torch.tensor([6, 4])}
        assert forward(model, ids, mm_kwargs=media, mm_token_type_ids=(ids == 18).long()) is model.return_value
        assert model.call_count == 1 and report_mode == {("refuse", "image", "reordered"): 2}

    def test_a_strict_model_takes_what_a_packed_text_sample_spells_out_as_text(self, forward, prime):
        from nemo_automodel_patch import NemotronHOmniForCausalLM

        model = NemotronHOmniForCausalLM.from_pretrained(toy_checkpoint("super"))
        ids, media = torch.tensor([framed(300, 2)]), prime.materialize([url(480, 640)], [300]).kwargs
        types = ((ids == 18) & (torch.arange(ids.shape[1]) < 303)).long()
        with pytest.raises(AlignmentError, match="1 image for 2 runs"):
            model(input_ids=ids, **media)
        assert forward(model, ids, mm_kwargs=media, mm_token_type_ids=types).logits.isfinite().all()


def test_each_length_is_validated(prime):
    with pytest.raises(AlignmentError, match="image 1: 301 placeholders"):
        prime.materialize([url(480, 640)] * 2, [300, 301])
    with pytest.raises(AlignmentError, match="2 images for 1 run"):
        NemotronHOmniAdapter().materialize(PROCESSOR.image_processor, [photo(480, 640)] * 2, [600])


def test_mixed_shapes_are_rejected_unless_the_model_crops(prime):
    urls = [url(480, 640), url(640, 480)]
    with pytest.raises(ValueError, match=r"stacks .* 480x640 and 640x480"):
        prime.materialize(urls, [300, 300])
    padded = prime.materialize(urls, [300, 300], NemotronHOmniAdapter(pad=True)).kwargs["pixel_values"]
    assert padded.shape == (2, 3, 640, 640)
    assert torch.equal(
        padded[1, :, :, :480], rollout.reproduce(urls[1:], [300], rollout.ImageSettings()).pixel_values[0]
    )


def test_a_rollout_cannot_name_a_file(prime, tmp_path):
    photo(480, 640).save(path := tmp_path / "image.png")
    with pytest.raises(ValueError, match="base64 data"):
        prime.materialize([str(path)], [300])


def test_prime_rls_own_adapter_stays():
    registry, own = ModuleType("registry"), type("Own", (OwnAdapter,), {})()
    registry._BY_MODEL_TYPE = {"nemotron_h_omni": own}
    with pytest.raises(NotNeeded):
        prime_rl.install(registry, Edits())
    assert registry._BY_MODEL_TYPE["nemotron_h_omni"] is own


@pytest.mark.parametrize("change", ["its function", "an argument", "its module"])
def test_the_adapter_stops_if_the_trainer_would_drop_transparency_first(tmp_path, change):
    source = STAND_IN["trainer/multimodal.py"]
    moved = {
        "its function": {"trainer/multimodal.py": source.replace("materialize_mm_refs", "materialize")},
        "an argument": {"trainer/multimodal.py": source.replace("refs,", "references,")},
        "its module": {"trainer/media.py": source},
    }[change]
    for name, text in ({name: text for name, text in STAND_IN.items() if "trainer" not in name} | moved).items():
        (path := tmp_path / "prime_rl" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    module = "prime_rl." + next(iter(moved)).removesuffix(".py").replace("/", ".")
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(tmp_path)]):
        with stock():
            for name in [name for name in sys.modules if name.startswith("prime_rl")]:
                del sys.modules[name]
        importlib.import_module(module)
        adapter = importlib.import_module("prime_rl.multimodal.registry").get_multimodal_adapter("nemotron_h_omni")
        with pytest.raises(UnsupportedUpstreamError, match="prime-rl-sources"):
            adapter.materialize(PROCESSOR.image_processor, [photo(480, 640)], [300])
    with stock():
        pass  # patches the modules that are back in place
