"""The ways in which trainers refit vLLM, as methods of its worker. The weights come from a safetensors file."""

from dataclasses import dataclass

from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.model_loader import reload, utils

CALLS = 3  # a trainer sends its weights in buckets


class Refits:
    """A `worker_extension_cls`, which is how NeMo-RL and Prime-RL add theirs."""

    def load_buckets(self, path):
        weights = list(load_file(path).items())
        for call in range(CALLS):
            self.get_model().load_weights(weights=weights[call::CALLS])

    def refit_in_place(self, path):
        """As NeMo-RL does it."""
        self.load_buckets(path)
        with set_current_vllm_config(self.vllm_config):
            utils.process_weights_after_loading(self.get_model(), self.model_config, self.device)

    def refit_layerwise(self, path):
        """As Prime-RL does it."""
        with set_current_vllm_config(self.vllm_config):
            reload.initialize_layerwise_reload(self.get_model())
            self.load_buckets(path)
            reload.finalize_layerwise_reload(self.get_model(), self.model_config)

    def refit_by_reload(self, path, is_checkpoint_format=True):
        """As later releases of NeMo-RL do it with `refit_with_reload_api`."""
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.reload_weights(iter(load_file(path).items()), None, is_checkpoint_format)


@dataclass
class FileUpdate(WeightTransferUpdateInfo):
    path: str = ""


class FileTransfer(NCCLWeightTransferEngine):
    """vLLM's own start and finish of a weight update, with a file in place of NCCL."""

    update_info_cls = FileUpdate

    def receive_weights(self, update_info):
        self.model.load_weights(load_file(update_info.path).items())


WeightTransferEngineFactory.register_engine("file", FileTransfer)
