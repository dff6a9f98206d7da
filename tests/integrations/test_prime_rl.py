"""Prime-RL's registry and trainer hook: the real ones where Prime-RL is importable, and otherwise stand-ins."""

import importlib
import importlib.util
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
from tests.support.omni import framed, stock
from tests.support.vllm_images import data_url, logo, phone_photo, photo, url

PROCESSOR = SimpleNamespace(image_processor=SimpleNamespace(min_num_patches=1024, max_num_patches=13312))
STAND_IN = {
    "multimodal/base.py": "from types import SimpleNamespace as ForwardPolicy, SimpleNamespace as MaterializedMM",
    "multimodal/registry.py": "_BY_MODEL_TYPE = {}\nget_multimodal_adapter = _BY_MODEL_TYPE.__getitem__",
    "trainer/multimodal.py": "def materialize_mm_refs(refs, processor, adapter): raise ValueError('base64 data only')",
}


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
    from nemo_automodel_patch.cli import toy

    with stock(), pytest.raises((NotImplementedError, KeyError)):
        prime.registry.get_multimodal_adapter("nemotron_h_omni")
    made = prime.materialize([url(480, 640), url(480, 640, 1)], [300, 300])
    assert made.kwargs.pop("pixel_values").shape == (2, 3, 480, 640)
    described = {name: value.tolist() for name, value in made.kwargs.items()}
    assert described == {"imgs_sizes": [[480, 640]] * 2, "num_tokens": [300, 300], "num_patches": [1, 1]}
    assert made.forward_policy.requires_mm_token_type_ids and made.forward_policy.defer_context_parallelism

    kwargs = prime.materialize([url(480, 640)], [300]).kwargs
    assert toy.build()(input_ids=torch.tensor([framed(300)]), **kwargs).logits.isfinite().all()


@pytest.mark.vllm
def test_the_pixels_are_vllms_also_when_shrunk_turned_or_transparent(prime, tmp_path):
    from vllm import SamplingParams

    from nemo_automodel_patch.integrations.vllm import captured_record
    from tests.support import vllm_frontend

    llm, core = vllm_frontend.start(vllm_frontend.write_checkpoint(tmp_path), max_model_len=1024)
    for urls in ([url(768, 1024, 1), url(768, 1024, 2)], [data_url(phone_photo(), "jpeg")], [data_url(logo())]):
        content = [{"type": "image_url", "image_url": {"url": each}} for each in urls]
        (output,) = llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=1), use_tqdm=False)
        features = core.requests[-1].mm_features
        lengths = [feature.mm_position.get_num_embeds() for feature in features]
        adapter = NemotronHOmniAdapter(resize=captured_record(output)[0].settings.resize)
        expected = torch.cat([vllm_frontend.tower_input(feature.data) for feature in features])
        assert max(lengths) < 768
        torch.testing.assert_close(prime.materialize(urls, lengths, adapter).kwargs["pixel_values"], expected)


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
    registry, own = ModuleType("registry"), object()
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
