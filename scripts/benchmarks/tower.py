"""Our vision tower beside AutoModel's and transformers', at the released width, on images of mixed sizes.

Run it in the base environment: older releases of transformers have no RADIO.
"""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import torch
import transformers
from common import add_dtype, clock_for, parser, show, speed_up, time_in_turns
from einops import rearrange
from memory import peak_bytes
from safetensors.torch import load_file
from stock import by_image, loaded_tower
from torch import Tensor, nn
from transformers import RadioConfig, RadioModel

from nemo_automodel_patch.model.config import TowerConfig
from nemo_automodel_patch.model.tower import RadioTower

GRIDS = [(64, 64), (30, 40), (36, 64)]  # in patches of 16 pixels
OURS, STOCK = "ours", "AutoModel as loaded, by image"

Encode = Callable[[], Tensor]


def packed(tower: nn.Module, images: Sequence[Tensor]) -> Tensor:
    """The features of all images from one call, as transformers' own Omni model makes it."""
    patches = torch.cat([rearrange(image, "c (h y) (w x) -> (h w) (c y x)", y=16, x=16) for image in images])
    return tower(patches, image_grid_hw=torch.tensor(GRIDS, device=patches.device)).features


def contenders(layers: int, device: str, dtype: torch.dtype) -> dict[str, tuple[nn.Module, Encode]]:
    """Towers with the same weights, each with its call on the same images."""
    torch.manual_seed(0)
    images = [torch.randn(3, 16 * rows, 16 * columns).to(device, dtype) for rows, columns in GRIDS]
    ours = RadioTower(TowerConfig(num_hidden_layers=layers))
    with tempfile.TemporaryDirectory() as folder:
        RadioModel(RadioConfig(num_hidden_layers=layers)).save_pretrained(folder)
        saved = load_file(f"{folder}/model.safetensors")
        ours.load_state_dict({name: saved[name] for name in ours.state_dict()})
        theirs = RadioModel.from_pretrained(folder).to(device, dtype)
    theirs.make_preprocessor_external()
    stock = loaded_tower(layers, device, dtype)
    stock.load_state_dict(ours.to(device, dtype).state_dict())
    return {
        OURS: (ours, partial(ours, images)),
        STOCK: (stock, partial(by_image, stock, images)),
        "transformers, packed": (theirs, partial(packed, theirs, images)),
    }


def main() -> None:
    arguments = parser(__doc__, repeats=5)
    add_dtype(arguments)
    arguments.add_argument("--layers", type=int, help="by default the released 32, and 1 on a CPU")
    arguments.add_argument("--backward", action="store_true", help="as when the tower trains")
    options = arguments.parse_args()
    dtype, layers = options.dtype, options.layers or (1 if options.device == "cpu" else 32)
    clock = clock_for(options.device)
    transformers.logging.disable_progress_bar()

    features: dict[str, Tensor] = {}

    def step(name: str, tower: nn.Module, encode: Encode) -> None:
        with torch.set_grad_enabled(options.backward):
            output = encode()
        if options.backward:
            output.backward(torch.ones_like(output))
            tower.zero_grad()
        features.setdefault(name, output.detach())

    towers = contenders(layers, options.device, getattr(torch, dtype))
    works = {name: partial(step, name, *each) for name, each in towers.items()}
    peaks = {name: peak_bytes(work, options.device) for name, work in works.items()}  # also the warm-up
    timings = time_in_turns(works, options.repeats, warm_up=0, clock=clock)

    show(
        f"Tower, forward{' and backward' * options.backward}: {layers} of 32 layers at width 1,280, {dtype}, "
        f"{options.device}; images of {', '.join(str(rows * columns) for rows, columns in GRIDS)} patches",
        {name: f"{timing}, peak {peaks[name] / 2**20:,.0f} MiB" for name, timing in timings.items()},
    )
    for name in (name for name in works if name != OURS):
        ours, theirs = features[OURS].float(), features[name].float()
        speed, gap = speed_up(timings[name], timings[OURS]), (ours - theirs).norm() / theirs.norm()
        print(f"  => against {name}: {speed} times the speed; the features differ by {gap:.1e} of their norm")


if __name__ == "__main__":
    main()
