"""Saves a checkpoint from four real ranks in both of AutoModel's formats, for the conversion benchmark.

Usage: rank_saves.py SOURCE SAFETENSORS_OUT DISTRIBUTED_OUT
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from nemo_automodel.components.checkpoint._backports.hf_storage import _HuggingFaceStorageWriter
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.ranks import on_ranks


def save(device: torch.device, source: str, blocks: str, distributed: str) -> None:
    """Experts are cut by columns, as FSDP cuts them under expert parallelism. That is the slower way to read."""
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(int(".experts." in name))], src_data_rank=None)
        for name, tensor in load_file(Path(source, "model.safetensors")).items()
    }
    dcp.save(state, storage_writer=_HuggingFaceStorageWriter(blocks, save_sharded=True))
    dcp.save(state, checkpoint_id=distributed)


if __name__ == "__main__":
    on_ranks(save, 4, seconds=600, **dict(zip(("source", "blocks", "distributed"), sys.argv[1:], strict=True)))
