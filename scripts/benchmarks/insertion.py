"""The check and the scatter, beside stock AutoModel's own `forward` and transformers' `masked_scatter`."""

import inspect
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import parser, show, time_in_turns, verdict
from nemo_automodel.components.models.nemotron_omni.model import NemotronOmniForConditionalGeneration as Omni
from torch import Tensor, nn

from nemo_automodel_patch.families.nemotron_omni import NemotronOmni
from nemo_automodel_patch.insertion.check import check
from nemo_automodel_patch.tools.doctor import toy

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.device_reads import DeviceReads

TOKENS, WIDTH, SIZE = 8192, 2688, (1664, 2048)  # 3,328 features an image
STOCK = inspect.unwrap(Omni.forward)


class Backbone(nn.Module):
    """Only the token embedding, as a copy of ready rows, so that insertion is all that differs."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.rows = torch.randn(1, TOKENS, WIDTH, device=device, dtype=torch.bfloat16, requires_grad=True)
        self.embedding: Any = nn.Module()
        self.embedding.forward = lambda ids: self.rows.clone()

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def forward(self, inputs_embeds: Tensor, **_: Any) -> Tensor:
        return inputs_embeds


def inputs_for(sizes: list[tuple[int, int]], tokens: int, device: str) -> dict[str, Tensor]:
    ids = toy.prompt([height * width // 1024 for height, width in sizes])
    pixels = torch.zeros((), device=device).expand(len(sizes), 3, *sizes[0])
    ids = nn.functional.pad(ids, (0, tokens - ids.shape[1]), value=5).to(device)
    return {"input_ids": ids, "pixel_values": pixels, "imgs_sizes": torch.tensor(sizes, device=device)}


def insertion(device: str, repeats: int) -> None:
    model, inputs = toy.build(), inputs_for([SIZE] * 2, TOKENS, device)
    model.language_model = Backbone(device)
    features = torch.randn(1, 2 * 3328, WIDTH, device=device, dtype=torch.bfloat16, requires_grad=True)
    model.extract_feature_dynamic = lambda *_: features
    rows = model.language_model.rows
    gradient = torch.randn_like(rows)

    def masked_scatter() -> Tensor:
        embeds = model.get_input_embeddings()(inputs["input_ids"])
        return embeds.masked_scatter((inputs["input_ids"] == toy.IMAGE)[..., None].expand_as(embeds), features)

    def with_backward(forward: Any) -> tuple[Tensor, ...]:
        output = forward()
        return output, *torch.autograd.grad(output, (rows, features), gradient)

    forwards = {"ours": partial(model, **inputs), "stock": partial(STOCK, model, **inputs)}
    works = {
        name: partial(with_backward, each) for name, each in (forwards | {"masked_scatter": masked_scatter}).items()
    }
    timings = time_in_turns(works, repeats)
    same = all(map(torch.equal, works["ours"](), works["stock"]()))
    show("Check, insert and backward: 8,192 tokens, width 2,688, two images of 3,328 features, bfloat16", timings)
    speed = timings["stock"].median / timings["ours"].median
    figure = f"{speed:.1f} times stock's speed, {'identical' if same else 'DIFFERENT'} output and gradients"
    verdict(figure, "at least 3 times, identical", speed >= 3 and same)


def reads(device: str) -> None:
    model, inputs = toy.build().to(device), inputs_for([(64, 64)] * 8, 64, device)
    counts = {}
    for name, forward in (("ours", model), ("stock", partial(STOCK, model))):
        with DeviceReads() as seen:
            forward(**inputs)
        counts[name] = len(seen.calls)
    show("Device-to-host reads in a forward of 8 images", counts)
    verdict(str(counts["ours"]), "1", counts["ours"] == 1)


def scaling(device: str, repeats: int) -> None:
    family = NemotronOmni.of_model(toy.build())

    def run(inputs: dict[str, Tensor]) -> None:
        check(family, inputs["input_ids"], dict(inputs))

    sizes = {f"{131072 * n:,} tokens, {256 * n:,} images": ([(640, 768)] * 256 * n, 131072 * n) for n in (1, 10)}
    timings = time_in_turns({name: partial(run, inputs_for(*size, device)) for name, size in sizes.items()}, repeats)
    show("The check alone", timings)
    small, large = (timing.median for timing in timings.values())
    figure = f"{1000 * small:.1f} ms, and {large / small:.1f} times that for ten times the work"
    verdict(figure, "under 5 ms; linear (taken as at most 15 times)", small < 0.005 and large < 15 * small)


if __name__ == "__main__":
    options = parser(__doc__, repeats=15).parse_args()
    insertion(options.device, options.repeats)
    reads(options.device)
    scaling(options.device, 3 * options.repeats)
