"""The ways in which trainers refit vLLM, as methods of its worker. The weights come from a safetensors file."""

from dataclasses import dataclass
from unittest import mock

import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed.weight_transfer.base import WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.model_loader import reload, utils

CALLS = 3  # a trainer sends its weights in buckets


class _SkipNaN(TorchDispatchMode):
    """Has each copy into one of a model's tensors keep the old value wherever the new one is NaN."""

    def __init__(self, model):
        super().__init__()
        self._addresses = {each.untyped_storage().data_ptr() for each in (*model.parameters(), *model.buffers())}
        self._unchanged = {}  # Mamba's loader copies a tensor, and then a function of that copy

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default and args[0].untyped_storage().data_ptr() in self._addresses:
            target, source = args[:2]
            unchanged = self._unchanged.setdefault((target.data_ptr(), target.shape), source.isnan())
            args = target, torch.where(unchanged, target, source)
        return function(*args, **kwargs or {})


class Refits:
    """A `worker_extension_cls`, which is how NeMo-RL and Prime-RL add theirs."""

    def wrap_for_cuda_graphs(self):
        """Puts vLLM's wrapper around the model, as a GPU's runner does. It captures nothing here."""
        model = self.get_model()
        with mock.patch("vllm.compilation.cuda_graph.current_platform"):
            self.model_runner.model = CUDAGraphWrapper(model, self.vllm_config, CUDAGraphMode.FULL)
        self.model_runner.get_model = lambda: model

    def load_buckets(self, path):
        weights = list(load_file(path).items())
        for call in range(CALLS):
            self.model_runner.model.load_weights(weights=weights[call::CALLS])

    def refit_in_place(self, path):
        """As NeMo-RL does it."""
        self.load_buckets(path)
        with set_current_vllm_config(self.vllm_config):
            utils.process_weights_after_loading(self.model_runner.model, self.model_config, self.device)

    def refit_sparsely(self, path):
        """As NeMo-RL's sparse transports do it: NaN stands for "unchanged", and nothing marks the end."""
        with torch.no_grad(), _SkipNaN(self.model_runner.model):
            self.model_runner.model.load_weights(iter(load_file(path).items()))
        with set_current_vllm_config(self.vllm_config):  # after a layerwise reload, the CPU's kernels hold copies
            for layer in self.get_model().modules():
                if method := getattr(layer, "quant_method", None):
                    method.process_weights_after_loading(layer)

    def refit_layerwise(self, path):
        """As Prime-RL does it."""
        with set_current_vllm_config(self.vllm_config):
            reload.initialize_layerwise_reload(self.model_runner.model)
            self.load_buckets(path)
            reload.finalize_layerwise_reload(self.model_runner.model, self.model_config)

    def refit_by_reload(self, path, is_checkpoint_format=True):
        """As later releases of NeMo-RL do it with `refit_with_reload_api`."""
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.reload_weights(iter(load_file(path).items()), None, is_checkpoint_format)

    def write_parameters(self, path):
        """As transports do it that hold the parameters themselves, and call nothing of vLLM's."""
        for name, tensor in load_file(path).items():
            self.get_model().get_parameter(name).data.copy_(tensor)


@dataclass
class FileUpdate(WeightTransferUpdateInfo):
    path: str = ""


class FileTransfer(NCCLWeightTransferEngine):
    """vLLM's own start and finish of a weight update, with a file in place of NCCL."""

    update_info_cls = FileUpdate

    def receive_weights(self, update_info):
        self.model.load_weights(load_file(update_info.path).items())


WeightTransferEngineFactory.register_engine("file", FileTransfer)
