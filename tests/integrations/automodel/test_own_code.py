"""A Super 3.5 folder that brings its own code loads as on stock when the user asks for that code."""

import json
import shutil
import sys

import pytest

import nemo_automodel_patch
from tests.support import reference
from tests.support.composite import TorchOnCpu
from tests.support.omni import stock

pytestmark = pytest.mark.each_release

CODE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel


class OwnConfig(PretrainedConfig):
    model_type = "nemotron_h_omni"

    def __init__(self, llm_config=None, vision_config=None, **fields):
        super().__init__(**fields)
        self.llm_config = PretrainedConfig(**llm_config or {})
        self.vision_config = PretrainedConfig(**vision_config or {})
        self.only_ours_has = 3


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(config.only_ours_has, 1)
        self.post_init()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    pytest.importorskip("torchao", reason="AutoModel's loader needs torchao")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("nemo_automodel._transformers.auto_model.torch", TorchOnCpu())
    folder = shutil.copytree(reference.toy_checkpoint("super"), tmp_path / f"super_{abs(hash(tmp_path))}")
    (folder / "own.py").write_text(CODE)
    configure(folder)
    yield folder
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def configure(folder, **language):
    config = reference.toy_config("super")
    config["llm_config"] |= language
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config))


def through_automodel(folder, **options):
    from nemo_automodel import NeMoAutoModelForCausalLM

    options = {"torch_dtype": "float32", "use_liger_kernel": False, "attn_implementation": "eager"} | options
    return NeMoAutoModelForCausalLM.from_pretrained(str(folder), trust_remote_code=True, **options)


def through_transformers(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def names(model):
    return type(model).__name__, type(model.config).__name__


@pytest.mark.parametrize("load", [through_transformers, lambda folder: through_automodel(folder, force_hf=True)])
def test_its_own_classes_load(folder, load):
    assert names(load(folder)) == ("OwnModel", "OwnConfig")
    with stock():
        assert names(load(folder)) == ("OwnModel", "OwnConfig")


@pytest.fixture
def where_ours_is_registered(folder):
    if nemo_automodel_patch.status()["composite-model"].state != "live":
        pytest.skip("this AutoModel has its own class for Super 3.5")


@pytest.mark.usefixtures("where_ours_is_registered")
class TestBesideTheComposite:
    def test_trusting_the_code_alone_still_gives_the_composite_as_it_gives_automodels_own_classes(self, folder):
        assert names(through_automodel(folder)) == ("NemotronHOmniForCausalLM", "NemotronHOmniConfig")

    def test_a_language_model_that_the_composite_lacks_goes_to_the_own_code_with_a_warning(self, folder, warnings):
        configure(folder, model_type="nemotron_h_puzzle")
        assert names(through_automodel(folder)) == ("OwnModel", "OwnConfig")
        assert "NOT checked" in warnings() and "nemotron_h_puzzle" in warnings()

    def test_without_trust_or_without_the_file_our_config_serves_and_no_code_runs(self, folder):
        from transformers import AutoConfig

        (folder / "own.py").write_text("raise SystemExit('it ran')")
        assert type(AutoConfig.from_pretrained(folder)).__name__ == "NemotronHOmniConfig"
        (folder / "own.py").unlink()
        assert type(AutoConfig.from_pretrained(folder, trust_remote_code=True)).__name__ == "NemotronHOmniConfig"
