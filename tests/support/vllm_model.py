"""vLLM's real model class, loaders and encoders on the CPU, behind its real front end. The language model is absent."""

import contextlib
import functools
import importlib
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file

from tests.support import vllm_frontend
from tests.support.reference import toy_checkpoint, toy_config

TEACHERS = [{"name": name} for name in ("clip", "siglip", "dino")]
TOWER = {"model": "toy", "teachers": TEACHERS, "cls_token_per_teacher": True, "register_multiple": 10}
LIMITS = {"min_num_patches": 16, "max_num_patches": 1024}
_folders = tempfile.TemporaryDirectory()


def weights(kind, dtype=torch.bfloat16):
    """A checkpoint that transformers saved, under the released names."""
    stored = load_file(toy_checkpoint(kind) / "model.safetensors")
    return {
        f"vision_projector.{name}" if name.startswith("vision_final") else name: tensor.to(dtype)
        for name, tensor in stored.items()
        if "layer_scale" not in name
    }


class Core(vllm_frontend.Core):
    """Encodes each image unless its cache has it, and runs calls on one real worker object."""

    model = None

    def __init__(self):
        super().__init__()
        self.cache, self.pixels, self.features = {}, {}, []

    def add_request(self, request):
        super().add_request(request)
        for feature in request.mm_features or ():
            item = self.pixels.setdefault(feature.mm_hash, feature.data)
            if feature.identifier not in self.cache:
                self.cache[feature.identifier] = embed(self.model, item)
            self.features.append(self.cache[feature.identifier])

    def reset_encoder_cache(self):
        self.cache.clear()

    async def reset_encoder_cache_async(self):
        self.cache.clear()

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder, run_method
        from vllm.v1.worker.worker_base import WorkerBase

        def sent(value):
            return MsgpackDecoder().decode(MsgpackEncoder().encode(value))

        worker = object.__new__(WorkerBase)
        vars(worker).update(get_model=lambda: self.model, update_weights=lambda: refit(self.model, self.next_weights))
        return sent([run_method(worker, method, sent(args), kwargs or {})])


@functools.cache
def checkpoint(kind, dynamic=True):
    toy = toy_config(kind)
    folder = Path(_folders.name, f"{kind}-{dynamic}")
    fields = {
        name: toy[name] for name in ("vit_hidden_size", "projector_hidden_size", "force_image_size", "ps_version")
    }
    text = {"hidden_size": toy["llm_config"]["hidden_size"], "num_nextn_predict_layers": int(kind == "super")}
    vision = {"args": TOWER | {"cpe_max_size": 128} | (LIMITS if dynamic else {}), "video_temporal_patch_size": 2}
    fields |= {"text_config": text, "vision_config": vision, "template": "", "image_tag_type": ""}
    return vllm_frontend.write_checkpoint(folder, dtype="bfloat16", **fields)


@contextlib.contextmanager
def running(config, dimensions=(32, 2, 4, 128)):
    """What vLLM's worker sets up before it builds a model: one rank, and the config."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.models import radio

    named = radio if hasattr(radio, "VIT_TIMM_DIM_BY_NAME") else None
    named = named or importlib.import_module("vllm.transformers_utils.configs.radio")
    with (
        mock.patch.dict(named.VIT_TIMM_DIM_BY_NAME, toy=dimensions),
        mock.patch.object(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0)),
        mock.patch.object(parallel_state, "_PP", SimpleNamespace(world_size=1, is_first_rank=True)),
        mock.patch("vllm.utils.torch_utils.PIN_MEMORY", False, create=True),
        set_current_vllm_config(config),
    ):
        yield


class LanguageModel(torch.nn.Module):
    config = SimpleNamespace(dtype=torch.bfloat16)

    def load_weights(self, weights):
        self.given = [name for name, _ in weights]


def build(config, *, dummy=True, sound=None, **options):
    """The model as it stands before its first weights come: after a dummy load, or new."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
    from vllm.model_executor.models import nano_nemotron_vl as module

    with (
        running(config, **options),
        mock.patch.object(module, "init_vllm_registered_model", lambda **_: LanguageModel()),
        mock.patch.object(config.model_config.hf_config, "sound_config", sound),
    ):
        model = module.NemotronH_Nano_VL_V2(vllm_config=config).requires_grad_(False).eval()
    model.vllm_config = config
    if dummy:
        DummyModelLoader(config.load_config).load_weights(model, config.model_config)
    return model


def refit(model, tensors, calls=3, finish=True):
    """As NeMo-RL does it: in several calls, and then vLLM's own post-processing."""
    from vllm.model_executor.model_loader import utils

    with running(model.vllm_config):
        for call in range(calls):
            model.load_weights(weights=list(tensors.items())[call::calls])
        if finish:
            # vLLM's CPU kernels would repack each weight and free it, which no later refit survives.
            with mock.patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm", _plain_product):
                utils.process_weights_after_loading(model, model.model_config, torch.device("cpu"))


def _plain_product(layer, *args, **kwargs):
    layer.cpu_linear = torch.nn.functional.linear


def embed(model, item):
    """The features of one item of the front end, by the call that vLLM's model runner makes."""
    from vllm.multimodal.inputs import MultiModalKwargsItems

    with running(model.vllm_config), torch.no_grad():
        return model.embed_multimodal(**MultiModalKwargsItems({"image": [item]}).get_data())[0]


def start(kind, dynamic=True, **options):
    """A front end whose engine has had a dummy load, and its core."""
    llm, core = vllm_frontend.start(checkpoint(kind, dynamic), core=Core(), dtype="bfloat16", **options)
    core.model = build(getattr(llm, "llm_engine", llm).vllm_config)
    return llm, core
