"""AutoModel's own tower, timm's blocks at the released width, as stock runs it and with the fast path."""

from functools import partial

import torch
from common import add_dtype, parser, show, time_in_turns, verdict
from memory import peak_bytes

from nemo_automodel_patch.cli.timm_tower import TimmTower
from nemo_automodel_patch.integrations.automodel.fast_tower import fast_encoder

WIDTH = 1280
# The sizes, and the targets on a GPU and on a CPU: times stock's speed, share of its memory, share of the limit.
CASES = {
    "4,096 patches": ([(1024, 1024)], None, (2, 0.2, None)),
    "a 1080p screen": ([(1088, 1920)], (4, 0.1, 0.6), None),
    "16 mixed small images": ([(384 + 32 * (n % 4), 448 + 64 * (n // 4)) for n in range(16)], (2, None, None), None),
}


def operations(sizes: list[tuple[int, int]], layers: int) -> int:
    return sum(layers * (24 * WIDTH**2 * n + 4 * WIDTH * n**2) for n in (h * w // 16**2 for h, w in sizes))


@torch.no_grad()
def main() -> None:
    arguments = parser(__doc__, repeats=5)
    add_dtype(arguments)
    arguments.add_argument("--layers", type=int, help="by default the released 32, and 1 on a CPU")
    options = arguments.parse_args()
    on_cpu, place = options.device == "cpu", {"device": options.device, "dtype": getattr(torch, options.dtype)}
    layers = options.layers or (1 if on_cpu else 32)
    tower = TimmTower(TimmTower.config_class(num_hidden_layers=layers)).to(**place).eval()
    side = 2048 if on_cpu else 8192
    square = torch.randn(side, side, **place)

    for name, (sizes, *targets) in CASES.items():
        images = [torch.randn(3, *size, **place) for size in sizes]
        works = {
            "stock": lambda images=images: [tower(image[None]) for image in images],
            "fast": partial(fast_encoder(tower), images),
        }
        peaks = {each: peak_bytes(work, options.device) for each, work in works.items()}
        timings = time_in_turns(works | {"product": lambda: square @ square}, options.repeats)
        speed, memory = timings["stock"].median / timings["fast"].median, peaks["fast"] / peaks["stock"]
        limit = operations(sizes, layers) / timings["fast"].median / (2 * side**3 / timings["product"].median)
        figures = f"{speed:.2f} times stock's speed", f"{memory:.2f} of its memory", f"{limit:.0%} of the limit"
        show(
            f"Tower, {name}: {layers} of 32 layers, {options.dtype}, {options.device}",
            {each: f"{timings[each]}, peak {peaks[each] / 2**20:,.0f} MiB" for each in works}
            | {"fast has": ", ".join(figures)},
        )
        least_speed, most_memory, least_limit = targets[on_cpu] or (None, None, None)
        if least_speed:
            verdict(figures[0], f"at least {least_speed}", speed >= least_speed)
        if most_memory:
            verdict(figures[1], f"at most {most_memory}", memory <= most_memory)
        if least_limit:
            verdict(figures[2], f"at least {least_limit:.0%}", limit >= least_limit)


if __name__ == "__main__":
    main()
