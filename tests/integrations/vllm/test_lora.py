"""A LoRA that AutoModel's checkpointer saved, in vLLM's real loader."""

import pytest

from tests.support import vllm_checkpoints, vllm_engine
from tests.support.processes import ROOT, python_in, run
from tests.support.reference import toy_checkpoint

pytestmark = pytest.mark.vllm


def test_every_saved_module_is_one_of_vllms(tmp_path):
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper
    from vllm.lora.utils import get_supported_lora_modules, process_packed_modules_mapping
    from vllm.model_executor.models.nano_nemotron_vl import NemotronH_Nano_VL_V2

    if not getattr(NemotronH_Nano_VL_V2, "supports_lora", False):
        pytest.skip("this vLLM takes no LoRA for the model")
    code = "import sys; from tests.support.checkpoint_jobs import save_lora; save_lora(*sys.argv[1:])"
    run([*python_in("automodel-0.6.0"), "-c", code, toy_checkpoint("nano"), tmp_path], cwd=ROOT)
    model = vllm_engine.model_of(vllm_engine.start(vllm_checkpoints.toy("nano"))[0])
    packed, folder = process_packed_modules_mapping(model), str(tmp_path / "model")
    packed["experts"] = [name.rstrip(".") for _, name, _, _ in model.language_model.model.get_expert_mapping()]
    expected = {
        name for module in [*get_supported_lora_modules(model), "experts"] for name in packed.get(module, [module])
    }
    loaded = LoRAModel.from_local_checkpoint(
        folder,
        expected,
        PEFTHelper.from_local_dir(folder, None),
        device="cpu",
        weights_mapper=model.hf_to_vllm_mapper,
    )
    places = {
        f"{parent}.{part}"
        for parent, _, leaf in (name.rpartition(".") for name, _ in model.named_modules())
        for part in packed.get(leaf, [leaf])
    }
    assert loaded.loras.keys() <= places and any(".experts.3.up_proj" in name for name in loaded.loras)
