"""Our tower against vLLM's own RADIO, run on the CPU with the same weights."""

from types import SimpleNamespace

import pytest
import torch
from einops import rearrange

pytestmark = pytest.mark.vllm

WIDTH, DEPTH, HEADS = 32, 2, 4
ARGS = {
    "model": "toy",
    "teachers": [{"name": name} for name in ("clip", "siglip", "dino", "sam")],
    "cls_token_per_teacher": True,
    "register_multiple": 10,
    "cpe_max_size": 128,
}


@pytest.fixture(params=[224, 128], ids=["stretched table", "cropped table"])
def towers(monkeypatch, request):
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.models import radio

    from nemo_automodel_patch.model.config import TowerConfig
    from nemo_automodel_patch.model.tower import RadioTower

    torch.manual_seed(0)
    dimensions = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": HEADS}
    dimensions["preferred_resolution"] = [request.param] * 2
    ours = RadioTower(TowerConfig(args=ARGS, video_temporal_patch_size=2, **dimensions)).requires_grad_(False)
    for parameter in ours.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))

    if hasattr(radio, "radio_config_from_args"):
        monkeypatch.setitem(radio.VIT_TIMM_DIM_BY_NAME, "toy", (WIDTH, DEPTH, HEADS, 4 * WIDTH))
        config = radio.radio_config_from_args(ARGS, image_size=request.param, video_temporal_patch_size=2)
    else:
        from vllm.transformers_utils.configs import radio as configs

        monkeypatch.setitem(configs.VIT_TIMM_DIM_BY_NAME, "toy", (WIDTH, DEPTH, HEADS, 4 * WIDTH))
        config = configs.RadioConfig("toy", image_size=request.param, video_temporal_patch_size=2, **ARGS)
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0))
    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False, raising=False)
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))), torch.no_grad():
        theirs = radio.RadioModel(config)
        assert len(theirs.load_weights(ours.state_dict())) == len(ours.state_dict())
        for layer in theirs.modules():  # as vLLM's loader does; its CPU platform, once started, depends on it
            if hasattr(layer, "quant_method"):
                layer.quant_method.process_weights_after_loading(layer)
        yield ours, theirs


def test_images_of_mixed_sizes(towers):
    ours, theirs = towers
    sizes = [(96, 32), (64, 160), (64, 160), (128, 128), (32, 192), (512, 544)]
    images = [torch.randn(3, *size) for size in sizes]
    patches = torch.cat([rearrange(image, "c (h y) (w x) -> (h w) (c y x)", y=16, x=16) for image in images])
    _, expected = theirs(patches[None], imgs_sizes=sizes)
    torch.testing.assert_close(ours(images), expected[0], atol=1e-4, rtol=0)


def test_video(towers):
    ours, theirs = towers
    video = torch.randn(3, 3, 64, 96)
    _, expected = theirs(video, num_frames=3)
    tubelets = [video[[0, 1]].flatten(end_dim=1), video[[2, 2]].flatten(end_dim=1)]
    torch.testing.assert_close(ours(tubelets), expected.flatten(end_dim=1), atol=1e-4, rtol=0)
