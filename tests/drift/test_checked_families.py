"""Whichever one name a checked model's module changes, a healthy job runs as on stock, and is warned if unchecked."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.activation import installing
from nemo_automodel_patch.activation.table import PATCHES
from nemo_automodel_patch.cli.main import main
from nemo_automodel_patch.families.registry import FAMILIES
from tests.support import drift, vision_models
from tests.support.omni import stock
from tests.support.vision_models import batch_of, media_of, module_of, run, shared, text_of

NAME, CLASS = "kimi-vl", "KimiVLForConditionalGeneration"


@pytest.fixture
def renamed():
    """Loads Kimi VL's real module with one name changed, and gives its model the toy's weights."""
    real, toy = module_of(NAME), shared(NAME)

    def load(name):
        module = sys.modules[real.__name__] = importlib.util.module_from_spec(ModuleSpec(real.__name__, None))
        exec(compile(drift.renamed(Path(real.__file__).read_text(), name), real.__name__, "exec"), vars(module))
        installing.install_patches(module)
        with mock.patch("torch.cuda.current_device", return_value="cpu"):
            config = module.KimiVLConfig.from_dict(
                {drift.renamed(key, name): value for key, value in toy.config.to_dict().items()}
            )
            model = getattr(module, drift.renamed(CLASS, name))(config, backend=toy.backend).float()
        model.load_state_dict(toy.state_dict())
        return model

    yield load
    sys.modules[real.__name__] = real
    with stock():
        pass


@pytest.mark.automodel
@pytest.mark.parametrize("name", [CLASS, "input_ids", "pixel_values", "image_grid_hws", "media_placeholder_token_id"])
def test_a_renamed_thing_gives_one_warning_and_stocks_result(renamed, warnings, name):
    batch = batch_of(NAME, [(24, 60)])
    expected = run(shared(NAME), batch)
    model = renamed(name)
    for _ in range(2):
        assert torch.equal(run(model, {drift.renamed(key, name): value for key, value in batch.items()}), expected)
    status = nemo_automodel_patch.status()[NAME]
    assert warnings().count("NOT checked") == 1 and status.detail
    assert status.state == ("unchecked" if name in (CLASS, "input_ids") else "live")


@pytest.mark.automodel
def test_the_unchanged_copy_is_checked(renamed):
    with pytest.raises(AlignmentError):
        run(renamed("nothing_at_all"), text_of(batch_of(NAME, [(16, 16)])) | media_of(batch_of(NAME, [(24, 60)])))


@pytest.mark.automodel
def test_doctor_names_an_unknown_release(renamed, capsys):
    renamed(CLASS)
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"UNCHECKED   `{CLASS}` is gone" in output and output.endswith("but NOT for kimi-vl.\n")


@pytest.mark.automodel
def test_a_checkpoints_own_code_is_left_alone_with_a_warning(warnings):
    from nemo_automodel._transformers import model_init

    def forward(self, input_ids, pixel_values=None, **others):
        return "ran"

    model = type("OwnKimi", (torch.nn.Module,), {"forward": forward, "__module__": "transformers_modules.kimi"})()
    model.config = vision_models.TOYS[NAME].config()
    with mock.patch.object(model_init, "__init_model", return_value=(False, model)):
        model_init._init_model(None, model.config, "sdpa", None, None, True)
    assert model(**text_of(batch_of(NAME, [(16, 16)]))) == "ran"
    assert "OwnKimi is the checkpoint's own code, and is NOT checked" in warnings()


def test_the_table_and_the_registry_agree_on_each_models_family():
    for patch in (patch for patch in PATCHES if patch.model):
        (family,) = (each for each in FAMILIES if each.is_named(patch.model, {}))
        assert (family.name, family.strict) == (patch.family, not patch.lenient)
