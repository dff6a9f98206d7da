"""Reads the model, the limits and the datasets from a trainer's recipe, for `audit` and `parity`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ...media.image.settings import WHITE, ImageSettings
from ...media.video.geometry import sampling
from ..prime_config import PrimeConfig, is_prime_config
from ..recipe_file import opened_recipe, selected
from . import loaders
from .dataset import Dataset, is_hub_name
from .loaders import Loader
from .recordings import LEARNER_KEYS

_CLEVR = {"train": "TrainA_70K_Complex", "valA": "ValA", "valB": "ValB"}
_ON_THE_HUB = {"geometry3k": "hiyouga/geometry3k", "refcoco": "jxu124/refcoco", "avqa": "gijs/avqa-processed"}
_ARCHIVES = ("audiomcq", "daily-omni", "intent-train", "intent-bench")  # their loaders download and unpack them
_FILE_LOADERS = ("ResponseDataset", "openai_format", "general-conversation-jsonl")
_KEYS = (
    *("dataset_name", "data_path", "split", "subset", "download_dir", "media_data_dir"),
    *("processor", "prompt_file", *LEARNER_KEYS),
)
_KINDS = {"image": "image", "video": "video", "audio": "sound"}


@dataclass(frozen=True)
class Recipe:
    """What the audit needs from a recipe, with defaults for an audit without one. `AuditedJob` explains the fields."""

    model: str | None = None
    max_model_len: int | None = None
    max_prompt: int | None = None
    most: Mapping[str, int] = field(default_factory=dict)
    background: tuple[int, ...] = WHITE
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # which frames vLLM takes from a video
    learner_video: Mapping[str, Any] = field(default_factory=dict)
    engine: Mapping[str, Any] = field(default_factory=dict)  # arguments for `vllm.LLM`
    datasets: list[Dataset] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_recipe(path: Path, overrides: Sequence[str], data: str | None) -> Recipe:
    """Reads the recipe at `path`. If given, `data` replaces its datasets, and is read by the first one's loader.

    Raises:
        OSError, ValueError: it cannot be read, or lacks what the audit needs.
    """
    if is_prime_config(path):
        return _of_prime(PrimeConfig(path, overrides), data)
    with opened_recipe(path, overrides) as config:
        return _recipe(path, config, data)


def _of_prime(config: PrimeConfig, data: str | None) -> Recipe:
    if data is None:
        raise ValueError(
            f"{config.path} names environments, whose images only their code knows; name a dataset as DATA"
        )
    engine, starts = "inference.vllm", [Path(), *config.path.absolute().parents]
    images = config.first(int, f"{engine}.limit_mm_per_prompt.image")
    background = config.first(list, f"{engine}.media_io_kwargs.image.rgba_background_color") or WHITE
    return Recipe(
        model=_found(config.model, starts),
        max_model_len=config.first(int, f"{engine}.max_model_len"),
        most={} if images is None else {"image": images},
        background=ImageSettings(background=tuple(background)).background,
        processor_kwargs=config.first(dict, f"{engine}.mm_processor_kwargs") or {},
        datasets=[Dataset(data)],
    )


def _recipe(path: Path, config: Any, data: str | None) -> Recipe:
    value = partial(selected, config)

    def length(key: str) -> int | None:
        found = value(key)
        if found is not None and (type(found) is not int or found < 1):
            raise ValueError(f"{path}: `{key}` must be a positive whole number, not {found!r}")
        return found

    if model := value("model.pretrained_model_name_or_path"):  # one of AutoModel's, for fine-tuning
        if not (named := data or value("dataset.path_or_dataset")):
            raise ValueError(f"{path} has no `dataset.path_or_dataset`; name the dataset as DATA")
        names = [named, *filter(None, [not data and value("validation_dataset.path_or_dataset")])]
        splits = [
            value(f"{each}.split") if is_hub_name(str(named)) else None for each in ("dataset", "validation_dataset")
        ]
        sets = [
            Dataset(_found(str(name), [Path(), path.parent]), split) for name, split in zip(names, splits, strict=False)
        ]
        context = length("dataloader.collate_fn.max_length") or length("packed_sequence.max_length")
        return Recipe(_found(str(model), [Path(), path.parent]), context, datasets=list(dict.fromkeys(sets)))
    if not value("policy.model_name"):
        raise ValueError(f"{path} has neither `policy.model_name` nor `model.pretrained_model_name_or_path`")
    entries = _entries(config.get("data") or {})
    gym = bool(value("env.should_use_nemo_gym")) or any(map(_is_gym, entries))
    if not entries and data is None:
        raise ValueError(f"{path} has no `data.train`; name the dataset as DATA")
    # NeMo-RL runs from the root of its checkout, which lies somewhere above its recipes.
    starts = [Path(), *path.absolute().parents]
    entries = (entries or [{}])[:1] if data else entries
    video = value("policy.generation.vllm_cfg.video") or {}  # NeMo-RL copies it to both sides
    datasets = [_dataset(entry, data, starts, gym, bool(video)) for entry in entries]
    learner_video = {key: entries[0].get(key) for key in LEARNER_KEYS}
    learner_video |= (
        {"video_temporal_patch_size": video["temporal_patch_size"]} if "temporal_patch_size" in video else {}
    )

    engine = "policy.generation.vllm_kwargs"
    limits = {kind: value(f"{engine}.limit_mm_per_prompt.{name}") for name, kind in _KINDS.items()}
    limits = {kind: limit.get("count") if isinstance(limit, dict) else limit for kind, limit in limits.items()}
    background = value(f"{engine}.media_io_kwargs.image.rgba_background_color") or WHITE
    return Recipe(
        model=_found(str(value("policy.model_name")), starts),
        max_model_len=length("policy.generation.vllm_cfg.max_model_len") or length("policy.max_total_sequence_length"),
        max_prompt=length("data.max_input_seq_length") if video or not gym else None,  # Gym measures only video
        most={kind: int(limit) for kind, limit in limits.items() if limit is not None},
        background=ImageSettings(background=background).background,
        processor_kwargs=value(f"{engine}.mm_processor_kwargs") or {},
        sampling=sampling((value(f"{engine}.media_io_kwargs.video") or {}) | video),
        learner_video={key: each for key, each in learner_video.items() if each is not None},
        engine=_engine_arguments(value("policy.generation.vllm_cfg") or {}, value(engine) or {}, video),
        datasets=list(dict.fromkeys(datasets)),
        notes=[
            f"what `{entry['dataset_name']}` does to images is not known, and is not allowed for"
            for entry in entries
            if "." in str(entry.get("dataset_name"))
        ],
    )


def _engine_arguments(own: Mapping[str, Any], more: Mapping[str, Any], video: Mapping[str, Any]) -> dict[str, Any]:
    """What NeMo-RL makes of a recipe's `vllm_cfg` and `vllm_kwargs`, as far as it bears on the engine's results."""
    found = {name: own[name] for name in ("tensor_parallel_size", "kv_cache_dtype") if own.get(name)}
    found |= {"dtype": own["precision"]} if "float" in str(own.get("precision")) else {}
    found |= {name: value for name, value in more.items() if value is not None}
    if video.get("num_frames"):
        files = found.get("media_io_kwargs") or {}
        found["media_io_kwargs"] = files | {"video": (files.get("video") or {}) | {"num_frames": video["num_frames"]}}
    return found


def _entries(data: Any) -> list[dict[str, Any]]:
    """Returns the settings of each training and validation set, with the recipe's defaults filled in."""
    defaults, entries = data.get("default") or {}, []
    for part in (data.get("train"), data.get("validation")):
        for entry in [part] if isinstance(part, Mapping) else part or ():
            entries.append({key: entry[key] if key in list(entry) else defaults.get(key) for key in _KEYS})
    return entries


def _is_gym(entry: Mapping[str, Any]) -> bool:
    return entry.get("processor") == "nemo_gym_data_processor" or entry.get("dataset_name") == "NemoGymDataset"


def _dataset(entry: Mapping[str, Any], data: str | None, starts: Sequence[Path], gym: bool, video: bool) -> Dataset:
    name = "NemoGymDataset" if gym else entry.get("dataset_name")
    plain = name in _FILE_LOADERS or entry.get("processor") == "vlm_hf_data_processor"
    loader = loaders.BUILT_IN.get(name or "", loaders.PLAIN if plain else Loader())
    loader = dataclasses.replace(loader, one_video=gym and video)
    if name == "refcoco":
        images = _found(entry.get("download_dir") or "coco_images", starts)
        loader = dataclasses.replace(loader, rename=("coco/", f"{images}/"))

    dataset = Dataset(data) if data else _located(name, entry, starts)
    media = entry.get("download_dir") if name == "mmpr-tiny" else entry.get("media_data_dir")
    roots = (Path(_found(media, starts)).absolute(),) if media else ()
    template = Path(_found(entry.get("prompt_file") or "", starts))
    text = template.read_text(encoding="utf-8", errors="replace") if template.is_file() and not gym else ""
    return dataclasses.replace(dataset, roots=(*roots, Path.cwd(), dataset.folder), loader=loader, template=text)


def _located(name: str | None, entry: Mapping[str, Any], starts: Sequence[Path]) -> Dataset:
    split = entry["split"] or "train"
    if name == "clevr-cogent":
        if split not in _CLEVR:
            raise ValueError(f"`clevr-cogent` has no split {split!r}; it has {', '.join(_CLEVR)}")
        return Dataset(f"MMInstruction/Clevr_CoGenT_{_CLEVR[split]}", "train")
    if name in _ON_THE_HUB:
        return Dataset(_ON_THE_HUB[name], split)
    if name == "mmpr-tiny":
        table = Path(_found(entry["download_dir"] or "", starts), "mmpr_tiny.parquet")
        if not table.is_file():
            raise ValueError(f"{table} does not exist. NeMo-RL's first run unpacks it there; or name a copy as DATA")
        return Dataset(str(table))
    if name in _ARCHIVES or not entry["data_path"]:
        raise ValueError(f"where `{name}` keeps its rows is not known; name its file or folder as DATA")
    return Dataset(_found(str(entry["data_path"]), starts), entry["split"], entry["subset"])


def _found(name: str, starts: Sequence[Path]) -> str:
    """Resolves a relative path against the first of `starts` that has it. Returns any other name as it is."""
    return next((str(start / name) for start in starts if (start / name).exists()), name)
