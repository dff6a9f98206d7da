"""The vision work of one GRPO step with a frozen tower, with the feature cache and without.

A prompt's 16 rollouts each pass three times: for log-probs, under the reference policy, and for training.
"""

import os
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from common import add_dtype, clock_for, parser, show, time_in_turns, verdict

from nemo_automodel_patch import settings
from nemo_automodel_patch.model.config import NemotronHOmniConfig
from nemo_automodel_patch.model.encoder import VisionProjector, encode_images
from nemo_automodel_patch.model.tower import RadioTower

ROLLOUTS, RELEASED_LAYERS, RELEASED_PROJECTOR = 16, 32, 20480


def vision_parts(layers: int, device: str, dtype: str) -> Any:
    """The projector, which is never cached, shrinks with the tower, so that their costs keep the released ratio."""
    config = NemotronHOmniConfig(
        vision_config={"num_hidden_layers": layers},
        llm_config={"hidden_size": 4096},
        projector_hidden_size=RELEASED_PROJECTOR * layers // RELEASED_LAYERS,
    )
    tower, projector = RadioTower(config.vision_config), VisionProjector(config)
    for part in (tower, projector):
        part.to(device, getattr(torch, dtype)).requires_grad_(False)
    return SimpleNamespace(vision_model=tower, vision_projector=projector, cp_mesh=None)


def step(model: Any, size: list[int], megabytes: int, encoded: dict[int, int]) -> None:
    os.environ[settings.FEATURE_CACHE_MB] = str(megabytes)
    tower = model.vision_model
    image = torch.randn(3, *size).to(next(tower.parameters()))  # each step has a new prompt
    with mock.patch.object(RadioTower, "forward", autospec=True, side_effect=RadioTower.forward) as forward:
        for swap in (False, True, True):  # to the reference policy, and back
            if swap:
                tower.load_state_dict(tower.state_dict())
            for _ in range(ROLLOUTS):
                encode_images(model, [image])
    encoded[megabytes] = forward.call_count


if __name__ == "__main__":
    arguments = parser(__doc__, repeats=3)
    add_dtype(arguments)
    arguments.add_argument("--layers", type=int, default=1, help="the released tower has 32")
    arguments.add_argument("--size", type=int, nargs=2, default=[512, 512], metavar=("HEIGHT", "WIDTH"))
    options = arguments.parse_args()

    encoded: dict[int, int] = {}
    works = {
        name: partial(
            step, vision_parts(options.layers, options.device, options.dtype), options.size, megabytes, encoded
        )
        for name, megabytes in (("with the cache", 1024), ("without", 0))
    }
    timings = time_in_turns(works, options.repeats, warm_up=0, clock=clock_for(options.device))
    title = "Tower and projector in a GRPO step: {} layers of width 1,280, one {}x{} image, {}"
    show(title.format(options.layers, *options.size, options.dtype), timings)
    saving = timings["without"].median / timings["with the cache"].median
    figure = f"encoded {encoded[1024]} against {encoded[0]} times, in {saving:.1f} times less time"
    verdict(figure, "once, and at least 10 times less", encoded[1024] == 1 and saving >= 10)
