"""AutoModel's own tower, timm's blocks at the released width, as its loader leaves it and with the fast path."""

from functools import partial

import torch
from common import add_dtype, clock_for, parser, show, speed_up, time_in_turns
from memory import peak_bytes
from stock import by_image, loaded_tower

from nemo_automodel_patch.integrations.automodel.fast_tower import fast_encoder

WIDTH = 1280
CASES = {
    "square": [(1024, 1024)],
    "screen": [(1088, 1920)],
    "small": [(384 + 32 * (n % 4), 448 + 64 * (n // 4)) for n in range(16)],
}


def operations(patches: list[int], layers: int) -> int:
    return sum(layers * (24 * WIDTH**2 * n + 4 * WIDTH * n**2) for n in patches)


@torch.no_grad()
def main() -> None:
    arguments = parser(__doc__, repeats=5)
    add_dtype(arguments)
    arguments.add_argument("--layers", type=int, help="by default the released 32, and 1 on a CPU")
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = arguments.parse_args()
    device, dtype, clock = options.device, getattr(torch, options.dtype), clock_for(options.device)
    layers, side = (options.layers or 1, 2048) if device == "cpu" else (options.layers or 32, 8192)
    tower, square = loaded_tower(layers, device, dtype), torch.randn(side, side, device=device, dtype=dtype)

    for case in options.cases:
        images = [torch.randn(3, *size, device=device, dtype=dtype) for size in CASES[case]]
        patches = [height * width // 16**2 for height, width in CASES[case]]
        works = {"stock": partial(by_image, tower, images), "fast": partial(fast_encoder(tower), images)}
        peaks = {name: peak_bytes(work, device) for name, work in works.items()}  # also the warm-up
        works["product"] = lambda: square @ square
        timings = time_in_turns(works, options.repeats, warm_up=int(device != "cpu"), clock=clock)
        least = operations(patches, layers) / (2 * side**3) * timings["product"].median
        show(
            f"Tower, {case}: {sum(patches):,} patches, {layers} of 32 layers, {options.dtype}, {device}",
            {
                name: f"{timings[name]}, peak {peak / 2**20:,.0f} MiB, {least / timings[name].median:.0%} of the limit"
                for name, peak in peaks.items()
            }
            | {"fast, times stock's speed": speed_up(timings["stock"], timings["fast"])},
        )


if __name__ == "__main__":
    main()
