"""The example of docs/fine-tuning.md, shrunk for the CPU, under AutoModel's real recipe."""

import importlib.util
import io
import json
import logging
import os
import re
import runpy
import shutil
import signal
import sys
from contextlib import redirect_stderr
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml
from PIL import Image

from tests.support import checkpoints, manual, reference
from tests.support.composite import TorchOnCpu

ROW, DATASETS = manual.blocks("fine-tuning", "json")
RECIPE, PEFT = manual.blocks("fine-tuning", "yaml")
COMMANDS, LORA_COMMANDS = manual.blocks("fine-tuning", "bash")
LENGTH = 48


class Processor:
    """Stands in for the checkpoint's code. Images keep their size."""

    def __init__(self):
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        words = {f"w{number}": number for number in range(128) if number not in (18, 19, 20)}
        core = Tokenizer(models.WordLevel(words | {"<image>": 18, "<img>": 19, "</img>": 20}, unk_token="w1"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        template = "{% for message in messages %}w2 {{ message.content }} w3 {% endfor %}"
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0", chat_template=template)

    def __call__(self, text, images=(), videos=(), return_tensors=None):
        if videos:  # one video, in tubelets of two frames
            made = self(text.replace("<video>", "<image>" * len(videos[::2])), videos[::2])
            return made | {"pixel_values": None, "pixel_values_videos": torch.stack(self("", videos)["pixel_values"])}
        images = [(Image.open(image) if isinstance(image, str) else image).convert("RGB") for image in images]
        runs = iter(f" <img> {'<image> ' * (image.width * image.height // 1024)}</img> " for image in images)
        made = dict(self.tokenizer(re.sub("<image>", lambda _: next(runs), text), return_tensors="pt"))
        pixels = [torch.from_numpy(np.array(image)).permute(2, 0, 1) / 128 - 1 for image in images]
        return made | ({"pixel_values": pixels} if pixels else {})


def conversation(number, *sides):
    """A row with one turn for each side of a square image, or for each None without one."""
    row = {key: [] for key in json.loads(ROW)}
    for turn, side in enumerate(sides):
        row["images"] += [f"{side}.png"] if side else []
        row["messages"] += [
            {"role": "user", "content": f"{'<image>' if side else ''}w{30 + number}"},
            {"role": "assistant", "content": f"w{70 + number} w{100 + turn}"},
        ]
    return row


def awkward_pictures(folder):
    """Writes a turned, a transparent and a plain picture. Returns, by name, what vLLM will make of each."""
    upright, exif = (
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)),
        Image.Exif(),
    )
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(folder / "turned.png", exif=exif)
    clear, on_white = upright.convert("RGBA"), upright.copy()
    clear.paste((0, 0, 0, 0), (0, 0, 48, 64))
    on_white.paste("white", (0, 0, 48, 64))
    clear.save(folder / "clear.png")
    upright.save(folder / "plain.png")
    return {"turned.png": upright, "clear.png": on_white, "plain.png": upright}


def workspace(folder, rows, kind="super"):
    """The base checkpoint and the dataset."""
    shutil.copytree(reference.toy_checkpoint(kind), folder / "base")
    (folder / "base/preprocessor_config.json").write_text('{"patch_size": 16}')
    (folder / "images").mkdir()
    for side in (64, 96, 256):
        pixels = np.random.default_rng(side).integers(0, 256, (side, side, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{side}.png")
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "datasets.json").write_text(DATASETS)
    return folder


def recipe(out, steps, lora=False):
    config = yaml.safe_load(RECIPE + (PEFT if lora else ""))
    config["model"] |= {"torch_dtype": "torch.float32", "use_liger_kernel": False}
    config["model"]["backend"]["experts"] = "torch"
    config["processor"] = {"_target_": f"{__name__}.Processor"}
    config["distributed"] |= {
        "ep_size": 2,
        "mp_policy": dict.fromkeys(["param_dtype", "reduce_dtype", "output_dtype"], "float32"),
    }
    config["freeze_config"]["freeze_vision_tower"] = False
    config["dataloader"] |= {"shuffle": False}
    config["dataloader"]["collate_fn"]["max_length"] = LENGTH
    config["optimizer"]["lr"] = 1e-2
    config["step_scheduler"] |= {
        "global_batch_size": 4,
        "local_batch_size": 2,
        "ckpt_every_steps": 2,
        "max_steps": steps,
    }
    config["checkpoint"]["checkpoint_dir"] = out
    if lora:
        config["peft"] |= {"dim": 2, "alpha": 4, "use_triton": False}
    return config | {"dist_env": {"backend": "gloo"}}


def train(device, folder, out="run", steps=4, lora=False, die_after=None, env=()):
    """Runs the recipe's file as AutoModel's launcher does. Returns the trained logits, and what this rank printed."""
    os.chdir(folder)
    rank = torch.distributed.get_rank()
    os.environ.update({"NEMO_AUTOMODEL_PATCH_COMPOSITE": "1", "RANK": str(rank), "WORLD_SIZE": "2"} | dict(env))
    os.environ["LOCAL_RANK"] = str(rank)

    import nemo_automodel_patch

    for logger in ("mlflow", "wandb"):  # the recipe imports them, and must not reach their servers
        sys.modules[logger] = mock.MagicMock(__spec__=ModuleSpec(logger, None), run=None, active_run=lambda: None)
    nemo_automodel_patch.revert()  # this process was forked before the setting was made
    nemo_automodel_patch.apply()
    from nemo_automodel._transformers import auto_model
    from nemo_automodel.components.config import loader
    from nemo_automodel.components.loss.masked_ce import MaskedCrossEntropy
    from nemo_automodel.recipes.base_recipe import BaseRecipe

    loader.ENABLE_USER_MODULES = True
    auto_model.torch = TorchOnCpu()
    torch.cuda.reset_peak_memory_stats, torch.cuda.max_memory_allocated = lambda: None, lambda: 0
    loss = MaskedCrossEntropy.forward  # it needs dense labels, which on a GPU the copy to the device makes
    MaskedCrossEntropy.forward = lambda self, logits, labels, **rest: loss(self, logits, labels.contiguous(), **rest)
    recipes, save, shown = [], BaseRecipe.save_checkpoint, io.StringIO()

    def save_and_perhaps_die(self, epoch, step, *args, **kwargs):
        save(self, epoch, step, *args, **kwargs)
        recipes.append(self)
        if step + 1 == die_after:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    logging.root.handlers.clear()  # an import's handler would hold the real standard error
    BaseRecipe.save_checkpoint = save_and_perhaps_die
    Path(f"recipe-{rank}.yaml").write_text(yaml.safe_dump(recipe(out, steps, lora)))
    script = importlib.util.find_spec("nemo_automodel.recipes.vlm.finetune").origin
    with mock.patch.object(sys, "argv", [script, "-c", f"recipe-{rank}.yaml"]), redirect_stderr(shown):
        runpy.run_path(script, run_name="__main__")
    with torch.no_grad():
        logits = recipes[-1].model_parts[0].eval()(**checkpoints.probe()[1]).logits
    return {"logits": logits, "stderr": shown.getvalue()}
