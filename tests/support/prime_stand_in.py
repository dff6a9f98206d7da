"""The few functions of Prime-RL that this package hooks, cut down. tests/jobs/prime runs the real ones."""

import contextlib
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from nemo_automodel_patch.integrations.prime_rl import stamps, tally
from nemo_automodel_patch.rollout import ImageSettings
from tests.jobs.checkpoint_code.processing import NemotronH_Nano_Omni_Reasoning_V3ImageProcessor
from tests.support.omni import framed, stock
from tests.support.vllm_checkpoints import MEAN, STD

OBSERVED = ImageSettings(one_grid=True)
LIMITS = {"min_num_patches": 1024, "max_num_patches": 13312, "norm_mean": MEAN, "norm_std": STD}
PROCESSOR = SimpleNamespace(image_processor=NemotronH_Nano_Omni_Reasoning_V3ImageProcessor(**LIMITS))

_LOADER = """
import base64, io, PIL.Image
def load_image(data_url):
    if not data_url.startswith("data:"):
        raise ValueError("inline images only")
    return PIL.Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))).convert("RGB")
"""
_BOTH = {
    "orchestrator/packing.py": """
class BatchPacker:
    def __init__(self, config): pass
    def pack(self, samples): return [samples]
""",
    "trainer/model.py": """
def get_model(config): return config.built
def forward(model, input_ids, position_ids=None, *, seq_lens=None, mm_kwargs=None, mm_token_type_ids=None):
    return mm_kwargs
""",
    "trainer/rl/data.py": """
class DataLoader:
    def get_batch(self): return self.micro_batches
""",
    "trainer/rl/loss.py": "def compute_loss(trainer_logprobs, inference_logprobs): return 0.5",
    "trainer/utils.py": """
class Tensors:
    def compute_stats(self): return {"loss/mean": 0.5}
""",
}
AUGUST = _BOTH | {
    "multimodal/__init__.py": "from .registry import get_multimodal_adapter",
    "multimodal/base.py": "from types import SimpleNamespace as ForwardPolicy, SimpleNamespace as MaterializedMM",
    "multimodal/registry.py": "_BY_MODEL_TYPE = {}\nget_multimodal_adapter = _BY_MODEL_TYPE.__getitem__",
    "trainer/models.py": "_CUSTOM_VLM_MAPPING = {'nemotron_h_omni': 'its own class'}",
    "trainer/model.py": f"from . import models\n{_BOTH['trainer/model.py']}",
    "trainer/multimodal.py": f"""{_LOADER}
def materialize_mm_refs(refs, processor, adapter):
    pictures = [load_image(image.url) for image in refs.images]
    return adapter.materialize(processor.image_processor, pictures, [image.length for image in refs.images])
""",
}
LATER = _BOTH | {"trainer/vlm.py": _LOADER}


class OwnAdapter:
    """As Prime-RL's own for Omni behaves: the checkpoint's processor, and a refusal of what that cannot give."""

    model_types, forward_policy = frozenset({"nemotron_h_omni"}), "its own"

    def materialize(self, image_processor, images, placeholder_lengths):
        made = dict(image_processor(images=images, return_tensors="pt"))
        if not torch.is_tensor(made["pixel_values"]) or made["num_tokens"].tolist() != placeholder_lengths:
            raise ValueError("its adapter refuses these sizes")
        return SimpleNamespace(kwargs=made, forward_policy=self.forward_policy)


class QwenAdapter:
    model_types = frozenset({"qwen3_5"})

    def materialize(self, image_processor, images, placeholder_lengths):
        return images


def write(folder, files):
    for name, source in files.items():
        (path := folder / "prime_rl" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return folder


@contextlib.contextmanager
def installed(folder, files):
    """Makes `files` the importable Prime-RL. Yields a function that imports one of its modules."""

    def forget():
        with stock():  # which also forgets what was patched
            for name in [name for name in sys.modules if name.partition(".")[0] == "prime_rl"]:
                del sys.modules[name]

    with mock.patch.object(sys, "path", [str(write(folder, files)), *sys.path]):
        forget()
        try:
            yield lambda name: importlib.import_module(f"prime_rl.{name}")
        finally:
            forget()
            vars(tally.trainer).update(vars(tally.Trainer()))


def refs(urls, lengths, settings=OBSERVED):
    """The images of a micro-batch, as an orchestrator that has observed these `settings` sends them."""
    images = [SimpleNamespace(url=stamps.stamped(u, settings), length=n) for u, n in zip(urls, lengths, strict=True)]
    return SimpleNamespace(images=images)


def micro_batch(*samples, settings=OBSERVED):
    """A packed row. Each sample is a list of (URL, number of placeholders), and is followed by a sampled token."""
    rows = [[*framed(*(length for _, length in images)), 40] for images in samples]
    ids = torch.tensor([[token for row in rows for token in row]])
    sampled = torch.tensor([[n == len(row) - 1 for row in rows for n in range(len(row))]])
    images = [image for each in samples for image in each]
    found = refs([url for url, _ in images], [length for _, length in images], settings)
    for image, start in zip(found.images, (ids[0] == 19).nonzero().flatten().tolist(), strict=True):
        image.offset = start + 1
    batch = {"input_ids": ids, "loss_mask": sampled, "mm_token_type_ids": (ids == 18).long(), "rl_weights": None}
    batch |= {"sequence_lengths": list(map(len, rows)), "env_names": ["maths"] * ids.shape[1]}
    batch["inference_logprobs"] = -1.0 * sampled
    return batch | {"mm_refs": found if images else None}
