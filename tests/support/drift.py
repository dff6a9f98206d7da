"""Renames one thing at a time in a copy of a trainer, and reports what a job then trains on."""

import ast
import builtins
import importlib.machinery
import importlib.util
import re
import sys
import traceback
from pathlib import Path

import torch

from tests.support.processes import ROOT

PACKAGE = ROOT / "nemo_automodel_patch"
OWN_OR_PYTHONS = {"Image", "cache", "ids", "length", "prompt", "prompts", "ray", "requests", "self", "torch", "util"}


def _nodes(files):
    return [node for path in files for node in ast.walk(ast.parse(Path(path).read_text()))]


def looked_up(files):
    """The outside names that our code may rely on: attributes, and the words of strings that are not prose."""
    common = {
        name for owner in (builtins, sys, str, dict, list, torch, torch.Tensor, importlib.util) for name in dir(owner)
    }
    nodes = _nodes(files)
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    found = {word for text in strings if re.fullmatch(r"[\w. ]*\w", text) for word in re.findall(r"\w+", text)}
    found |= {getattr(node, "attr", None) for node in nodes} - common
    return {word for word in found if word and word.strip("_") and not word.startswith("__")} - OWN_OR_PYTHONS


def defined(files):
    """The names that some Python files give to modules, classes, functions, arguments, attributes and keys."""
    found = {part for path in files for part in Path(path).with_suffix("").parts[-4:]}
    for node in _nodes(files):
        found |= {getattr(node, field, None) for field in ("name", "arg", "attr")}
        found |= {node.value} if isinstance(node, ast.Constant) else set()
        if isinstance(node, ast.ClassDef):  # methods that are aliases of another
            found |= {getattr(name, "id", None) for line in node.body for name in getattr(line, "targets", ())}
    return found


def renamed(text, name):
    return re.sub(rf"(?<!tests\.support\.)\b{name}\b", "Drifted" if name[0].isupper() else "drifted", text)


def copy_renamed(files, name, folder):
    """Writes {relative path: source file} into `folder`, with `name` renamed in paths and in code."""
    for relative, source in files.items():
        target = Path(folder, renamed(relative, name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(renamed(Path(source).read_text(), name))


def described(error):
    """Starts with "refused" if this package raised the error on purpose, and with "crashed" for any other."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    on_purpose = PACKAGE in Path(last.filename).parents and last.line.startswith("raise ")
    return f"{'refused' if on_purpose else 'crashed'}: {type(error).__name__}: {error}"


class NemotronOmniForConditionalGeneration(torch.nn.Module):
    """What these jobs train: it keeps the first image that it is given. Strict insertion is put around it by name."""

    img_context_token_id, patch_size, downsample_ratio = 18, 16, 0.5

    def __init__(self):
        super().__init__()
        self.language_model = torch.nn.Embedding(32, 4)
        self.language_model.get_input_embeddings = lambda: self.language_model

    def extract_feature(self, pixel_values):
        return self.extract_feature_dynamic(pixel_values, [pixel_values.shape[2:]])

    def extract_feature_dynamic(self, pixel_values, imgs_sizes):
        (height, width), *_ = imgs_sizes
        self.saw = pixel_values[0, :, :height, :width]
        return torch.zeros(height * width // 1024, 4)

    def extract_video_feature(self, pixel_values_videos): ...
    def extract_sound_feature(self, input_features, attention_mask=None): ...

    def forward(
        self, pixel_values=None, input_ids=None, image_flags=None, imgs_sizes=None, sound_features=None,
        sound_attention_mask=None, pixel_values_videos=None, **kwargs
    ):  # fmt: skip
        if pixel_values is not None:
            self.extract_feature(pixel_values)
        self.ids = input_ids
        return self.language_model(input_ids)


def nemo_rl_outcomes(folder):
    """For each kind of job, "right", "wrong" or its `described` error. Runs in a process of its own."""
    import nemo_automodel_patch
    from tests.support.stand_in import MODULE

    sys.path[:0] = [folder, f"{folder}/nemo_rl_stand_in"]
    sys.modules[MODULE] = module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(MODULE, None))
    module.NemotronOmniForConditionalGeneration = NemotronOmniForConditionalGeneration
    nemo_automodel_patch.apply()
    jobs, outcomes = importlib.import_module("drift_jobs"), {}
    for job in jobs.JOBS:
        model = NemotronOmniForConditionalGeneration()
        nemo_automodel_patch.settings.set_job("")
        try:
            slots, pixels = job(model)
        except Exception as error:
            outcomes[job.__name__] = described(error)
        else:
            saw = getattr(model, "saw", torch.zeros(0))
            right = (model.ids == 18).sum() == slots and pixels is not None and saw.shape == pixels.shape
            outcomes[job.__name__] = "right" if right and torch.allclose(saw.float(), pixels, atol=0.02) else "wrong"
    return outcomes
