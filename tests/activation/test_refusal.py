"""An AutoModel that we do not recognise imports as usual, and its model refuses to run."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch.activation.edits import Edits
from nemo_automodel_patch.activation.wrapping import wrap
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.nemo_rl.rows import check_rows
from tests.support import stand_in
from tests.support.stand_in import MODULE, SOURCE

IDS = torch.tensor([[1, 2]])


@pytest.fixture
def release(tmp_path):
    """Imports a stand-in with one piece of its source replaced."""

    def automodel():
        return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "nemo_automodel"}

    def load(old, new):
        assert old in SOURCE
        stand_in.write(tmp_path, SOURCE.replace(old, new))
        return importlib.import_module(MODULE).ModelClass()

    nemo_automodel_patch.revert()
    real = automodel()
    for name in real:
        del sys.modules[name]
    sys.path.insert(0, str(tmp_path))
    nemo_automodel_patch.apply()
    yield load
    nemo_automodel_patch.revert()
    sys.path.remove(str(tmp_path))
    for name in automodel():
        del sys.modules[name]
    sys.modules.update(real)
    nemo_automodel_patch.apply()


def test_the_unchanged_stand_in_runs(release):
    assert release("", "")(input_ids=IDS).shape == (1, 2, 4)


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("NemotronOmniForConditionalGeneration", "Renamed", "no class NemotronOmniForConditionalGeneration"),
        ("imgs_sizes=None", "image_grid=None", "`forward` has no `imgs_sizes`"),
        ("def extract_video_feature", "def see_video", "`extract_video_feature` is gone"),
        ("pixel_values, imgs_sizes)", "pixel_values, sizes, frames)", "`extract_feature_dynamic` takes other"),
        (
            "    def forward",
            "    def prepare_model_inputs_for_cp(self, x): ...\n    def forward",
            "no argument `batch`",
        ),
    ],
)
def test_a_changed_class_refuses(release, old, new, change):
    model = release(old, new)
    with pytest.raises(UnsupportedUpstreamError, match=f"(?s){change}.*NEMO_AUTOMODEL_PATCH=0"):
        model(input_ids=IDS)
    patch = nemo_automodel_patch.status()["strict-insertion"]
    assert patch.state == "failed" and change in patch.detail
    nemo_automodel_patch.revert()
    assert model(input_ids=IDS).shape == (1, 2, 4)


def test_a_new_argument_is_refused_when_it_is_used(release):
    model = release("inputs_embeds=None", "inputs_embeds=None, depth_maps=None")
    model(input_ids=IDS)
    with pytest.raises(UnsupportedUpstreamError, match="`depth_maps`"):
        model(input_ids=IDS, depth_maps=torch.zeros(1))


def test_a_forward_that_bypasses_its_embedding_is_refused(release):
    model = release("self.language_model(input_ids)", "self.language_model.weight[input_ids]")
    with pytest.raises(UnsupportedUpstreamError, match="did not call the token embedding"):
        model(input_ids=IDS)


def test_a_broken_installer_refuses_too(release, monkeypatch):
    monkeypatch.setitem(sys.modules, "nemo_automodel_patch.integrations.automodel.forward", None)
    with pytest.raises(UnsupportedUpstreamError, match="ModuleNotFoundError"):
        release("", "")(input_ids=IDS)
    monkeypatch.undo()


@pytest.mark.automodel
def test_a_model_that_moved_to_another_module_cannot_be_built(monkeypatch):
    from nemo_automodel._transformers import registry

    name = "NemotronH_Nano_Omni_Reasoning_V3"
    try:
        nemo_automodel_patch.revert()
        monkeypatch.setitem(registry.MODEL_ARCH_MAPPING, name, ("nemo_automodel.elsewhere", "Omni"))
        nemo_automodel_patch.apply()
        with pytest.raises(UnsupportedUpstreamError, match=r"now builds it from nemo_automodel\.elsewhere\.Omni"):
            registry.ModelRegistry.resolve_custom_model_cls(name, None).from_config(None)
    finally:
        monkeypatch.undo()
        nemo_automodel_patch.revert()
        nemo_automodel_patch.apply()


def test_a_renamed_field_is_refused_and_the_trainers_own_error_is_left_alone():
    trainer = SimpleNamespace(train=lambda data: data["loss"])
    wrap(Edits(), trainer, "train", lambda call: check_rows(call["data"], None, None) and call())
    with pytest.raises(UnsupportedUpstreamError, match=r"`train`: .*KeyError: 'input_ids'"):
        trainer.train({"token_ids": IDS})
    with pytest.raises(KeyError, match="loss"):
        trainer.train({"input_ids": IDS[:0]})
