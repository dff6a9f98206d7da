"""Time and peak memory of `convert`, beside `cp` and AutoModel's own `from_hf`, on a checkpoint and a tenth of it.

The checkpoint is Super 3.5's MoE layers at their released widths, filled with random bytes. Every contender is a
process of its own, timed from start to exit, with the source in the page cache. Needs room for 5 times the size.

    scripts/benchmark convert [FOLDER] [--gigabytes 4] [--repeats 5]
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import Timing, parser, show, verdict

from nemo_automodel_patch.checkpoint.catalogue import VIT
from nemo_automodel_patch.checkpoint.folder import open_checkpoint
from nemo_automodel_patch.checkpoint.shard import lay_out

HIDDEN, LATENT, INNER, SHARED, LAYERS = 4096, 1024, 2688, 256, 2
EXPERT_BYTES = 2 * 2 * LATENT * INNER

# As AutoModel's checkpointer does in one process: read every shard, then convert. Nothing is written.
FROM_HF = """
import json, pathlib, sys, time, types, torch, safetensors.torch
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.nemotron_omni.state_dict_adapter import NemotronOmniStateDictAdapter
folder = pathlib.Path(sys.argv[1])
lm = types.SimpleNamespace(**json.loads((folder / "config.json").read_text())["llm_config"])
moe = types.SimpleNamespace(**vars(lm), moe_inter_dim=2688, expert_activation="relu2", expert_bias=False)
adapter = NemotronOmniStateDictAdapter(None, lm, moe, BackendConfig())
start = time.perf_counter()
state = {k: v for file in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(file).items()}
assert any(name.endswith("gate_and_up_projs") for name in adapter.from_hf(state))
print("seconds", time.perf_counter() - start)
"""


def shapes(experts: int) -> dict[str, tuple[int, ...]]:
    """Everything but the experts is kept small, as it is beside them in the real model."""
    tensors: dict[str, tuple[int, ...]] = {
        "language_model.backbone.embeddings.weight": (1024, HIDDEN),
        "language_model.lm_head.weight": (1024, HIDDEN),
        "language_model.backbone.norm_f.weight": (HIDDEN,),
        "mlp1.0.weight": (128,),
        "mlp1.1.weight": (64, 128),
        "mlp1.3.weight": (HIDDEN, 64),
        f"{VIT}.patch_generator.embedder.weight": (32, 768),
        f"{VIT}.patch_generator.pos_embed": (1, 64, 32),
        f"{VIT}.patch_generator.cls_token.token": (10, 32),
    }
    layer: dict[str, tuple[int, ...]] = {
        "norm.weight": (HIDDEN,),
        "mixer.gate.weight": (experts, HIDDEN),
        "mixer.gate.e_score_correction_bias": (experts,),
        "mixer.fc1_latent_proj.weight": (LATENT, HIDDEN),
        "mixer.fc2_latent_proj.weight": (HIDDEN, LATENT),
        "mixer.shared_experts.up_proj.weight": (SHARED, HIDDEN),
        "mixer.shared_experts.down_proj.weight": (HIDDEN, SHARED),
    }
    for expert in range(experts):
        layer[f"mixer.experts.{expert}.up_proj.weight"] = (INNER, LATENT)
        layer[f"mixer.experts.{expert}.down_proj.weight"] = (LATENT, INNER)
    return tensors | {f"language_model.backbone.layers.{n}.{k}": v for n in range(LAYERS) for k, v in layer.items()}


def write_checkpoint(folder: Path, experts: int) -> None:
    folder.mkdir()
    lm = {"hybrid_override_pattern": "E" * LAYERS, "n_routed_experts": experts}
    (folder / "config.json").write_text(json.dumps({"llm_config": lm}))
    path, random = folder / "model.safetensors", np.random.default_rng(0)
    header, places = lay_out(path, {name: ("BF16", shape) for name, shape in shapes(experts).items()})
    with open(path, "wb") as file:
        file.write(header)
        for place in sorted(places.values(), key=lambda place: place.offset):
            file.write(random.bytes(place.nbytes))


def cache(folder: Path) -> None:
    """The kernel may have dropped a source while the other contenders ran."""
    for path in folder.iterdir():
        with open(path, "rb") as file:
            while file.read(2**22):
                pass


def measure(command: list[str | Path]) -> tuple[float, float]:
    """Seconds, and peak resident megabytes. A process that prints its own time is taken at its word."""
    os.sync()  # or it would wait for the previous contender's writes
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{command} failed:\n{output}")
    own = [float(line.split()[1]) for line in output.splitlines() if line.startswith("seconds ")]
    return own[0] if own else seconds, usage.ru_maxrss * 1024 / 1e6


def compare(folder: Path, gigabytes: float, repeats: int) -> None:
    source, stacked, out = folder / "hf", folder / "automodel", folder / "out"
    write_checkpoint(source, max(1, round(gigabytes * 1e9 / (LAYERS * EXPERT_BYTES))))
    convert: list[str | Path] = [sys.executable, "-m", "nemo_automodel_patch", "convert"]
    measure([*convert, source, stacked, "--to", "automodel"])
    blocks, distributed = folder / "blocks", folder / "distributed"
    measure([sys.executable, Path(__file__).with_name("rank_saves.py"), source, blocks, distributed])
    sizes = [tensor.nbytes for tensor in open_checkpoint(stacked).tensors.values()]
    contenders: dict[str, list[str | Path]] = {
        "cp": ["cp", "-r", "--reflink=never", source, out],
        "hf to prime": [*convert, source, out, "--to", "prime"],
        "hf to automodel": [*convert, source, out, "--to", "automodel"],
        "automodel to hf": [*convert, stacked, out, "--to", "hf"],
        "ranks' safetensors to hf": [*convert, blocks, out, "--to", "hf", "--base", source],
        "distributed checkpoint to hf": [*convert, distributed, out, "--to", "hf", "--base", source],
        "AutoModel's from_hf": [sys.executable, "-c", FROM_HF, source],
    }
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(repeats):  # in turns, so that noise falls on all alike
        for name, command in contenders.items():
            cache(next(each for each in (stacked, blocks, distributed, source) if each in command))
            runs[name].append(measure(command))
            shutil.rmtree(out, ignore_errors=True)

    timings = {name: Timing([seconds for seconds, _ in results]) for name, results in runs.items()}
    peaks = {name: max(peak for _, peak in results) for name, results in runs.items()}
    speeds = {name: timings["cp"].median / timing.median for name, timing in timings.items()}
    show(
        f"Conversion: {sum(sizes) / 1e9:.2f} GB, and {math.ceil(max(sizes) / 1e6)} MB in the largest output tensor",
        {name: f"{timings[name]}, {speeds[name]:.2f} of cp's speed, peak {peaks[name]:,.0f} MB" for name in runs},
    )
    ours = [name for name in runs if " to " in name]
    slowest, peak, limit = (
        min(map(speeds.__getitem__, ours)),
        max(map(peaks.__getitem__, ours)),
        2 * max(sizes) / 1e6 + 500,
    )
    verdict(f"at worst {slowest:.2f} of cp's speed", "at least 0.7", slowest >= 0.7)
    verdict(f"at most {peak:.0f} MB", f"under {limit:,.0f} MB", peak < limit)


if __name__ == "__main__":
    arguments = parser(__doc__, repeats=5)
    arguments.add_argument("folder", type=Path, nargs="?", help="for the checkpoints (default: the temporary folder)")
    arguments.add_argument("--gigabytes", type=float, default=4)
    options = arguments.parse_args()
    for gigabytes in (options.gigabytes / 10, options.gigabytes):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            compare(Path(folder), gigabytes, options.repeats)
