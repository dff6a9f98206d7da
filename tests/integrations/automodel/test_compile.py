"""`torch.compile`, which the rest of the suite switches off."""

import pytest

from tests.support.processes import ROOT, run_python


@pytest.mark.automodel
def test_a_compiled_model_gets_each_batchs_own_images():
    code = """
        import torch
        from nemo_automodel_patch.tools.doctor import toy
        from tests.support.omni import framed, noise, rows

        model = toy.build()
        compiled = torch.compile(model, backend="eager")
        for inputs in [{"input_ids": rows([5] * 8)}] + [
            {"input_ids": rows(framed(4)), "pixel_values": noise(1, 3, 64, 64, seed=seed)} for seed in (0, 1)
        ]:
            assert torch.equal(compiled(**inputs).logits, model(**inputs).logits)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    """
    run_python(code, env={"TORCHDYNAMO_DISABLE": "0"}, cwd=ROOT)
