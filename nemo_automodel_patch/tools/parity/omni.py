"""Compares Nemotron Omni with the trace at every stage, with one layer's weights in memory at a time.

Each layer runs on the engine's input, so that errors do not add up, and on the learner's own, for the log-probs.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...families.nemotron_omni import NemotronOmni
from ...insertion.check import MASK
from ...rollout import probe
from . import media
from .gaps import FLOOR, UNLIKE, Gap, between, between_routes
from .hollow import Hollow
from .samples import Sample, Scoring
from .verdict import ROUTING

_KINDS = {"mamba": ("M", "Mamba"), "attention": ("*", "attention"), "moe": ("E", "experts"), "mlp": ("-", "MLP")}
_LOGIT_ROWS = 64  # made at a time
_REHEARSED_TOKENS = 16
_ITEM_TOKENS = 256  # of an item that is judged alone. Rounding can change a few tokens entirely.


class _Run(NamedTuple):
    """One pass of one sample through the learner."""

    sample: Sample
    dtype: torch.dtype
    stock: bool = False


def compare(scoring: Scoring, engine: Mapping[str, Any]) -> str:
    """Adds the gaps to `scoring` and the log-probs to its samples. Returns the name of the learner's class."""
    learner = _Learner(scoring)
    pattern = "".join(_KINDS[layer.block_type][0] for layer in learner.layers)
    if pattern != engine["layers"]:
        raise ValueError(f"the generator's layers are {engine['layers']}, and the learner's {pattern}")
    steps = len(learner.layers) + 2
    scoring.progress(0, steps)
    learner.embed()
    for number in range(len(learner.layers)):
        scoring.progress(number + 1, steps)
        learner.layer(number)
    scoring.progress(steps - 1, steps)
    learner.head()
    return type(learner.model).__name__


def rehearse(scoring: Scoring) -> None:
    """Builds the learner, and runs a few tokens through one layer of each kind. Raises `ValueError` if that fails."""
    hollow = Hollow(scoring.folder, scoring.weights, scoring.dtypes[0], scoring.device, scoring.trust)
    layers = {layer.block_type: layer for layer in hollow.model.language_model.model.layers.values()}
    hidden = torch.randn(1, _REHEARSED_TOKENS, hollow.model.config.llm_config.hidden_size)
    for (kind, layer), dtype in itertools.product(layers.items(), scoring.dtypes):
        try:
            with hollow.holding(dtype, layer):
                layer(hidden.to(scoring.device, dtype))
        except Exception as error:  # a kernel or a device that is missing may raise anything
            raise ValueError(
                f"the learner's {_KINDS[kind][1]} layers cannot run on {scoring.device} in {dtype} "
                f"({type(error).__name__}: {error}).\nFix: run this where the job would, or give another --device."
            ) from error


class _Embedded(Exception):
    """Ends a forward pass at the first layer, and carries its input."""


class _Learner:
    def __init__(self, scoring: Scoring) -> None:
        hollow = Hollow(scoring.folder, scoring.weights, scoring.dtypes[0], scoring.device, scoring.trust)
        self._scoring, self._holding, self.model = scoring, hollow.holding, hollow.model
        self._backbone = self.model.language_model.model
        self.layers = list(self._backbone.layers.values())
        self._family = scoring.prompter.family = NemotronOmni.of_model(self.model)
        self._hidden: dict[_Run, Tensor] = {}  # the learner's own, [tokens, width]
        self._theirs: dict[Sample, Tensor] = {}  # the engine's input to the next layer, for the traced tokens
        self._as_with_package: set[Sample] = set()  # those whose media stock makes alike

        prompter, cut = scoring.prompter, sum(each.traced < len(each.ids) for each in scoring.samples)
        scoring.notes += [hollow.note] if hollow.note else []
        if prompter.tokenizer is None:
            scoring.not_compared.append(f"The prompt, since the learner has no tokenizer ({prompter.lacking}).")
        elif prompter.processor is None:
            scoring.notes.append(
                f"The checkpoint's processor was not run: {prompter.lacking}. The prompt is its tokenizer's, and the "
                "error without the package rests on the released processor's rules."
            )
        if cut:
            scoring.notes.append(f"In {cut} of the rows, layers were compared on the first tokens. See --trace-gb.")

    def embed(self) -> None:
        """Compares the prompts, the media, their features and the token embeddings, and starts every run."""
        scoring, model, arguments = self._scoring, self.model, {}
        for sample in scoring.samples:
            made = media.processed(scoring, sample)
            media.compare_prompt(scoring, sample, made)
            self._theirs[sample] = sample.in_engine("embeddings")[: sample.traced]
            if (own := media.reproduced(scoring, sample)) is not None:
                arguments[sample] = own, media.stock_pixels(scoring, sample, made) if sample.record.images else None

        encoders = model.vision_model, model.vision_projector, model.sound_encoder, model.sound_projection
        for dtype in scoring.dtypes:
            with self._holding(dtype, *encoders, model.get_input_embeddings()):
                for sample, (own, stock) in arguments.items():
                    given = torch.ones_like(sample.ids, dtype=torch.bool).index_fill(0, sample.positions, False)
                    self._hidden[_Run(sample, dtype)] = self._embeddings(sample.ids, own | {MASK: given[None]}, dtype)
                    if dtype == scoring.dtypes[0]:
                        self._start_stock(_Run(sample, dtype), own, stock)

        small: dict[str, list[Tensor]] = {}
        for sample in arguments:
            theirs, is_text = sample.in_engine("embeddings"), torch.ones_like(sample.ids, dtype=torch.bool)
            ours = [self._hidden[_Run(sample, dtype)] for dtype in scoring.dtypes]
            if theirs.shape != ours[0].shape:
                raise ValueError(f"the generator's width is {theirs.shape[1]}, and the learner's {ours[0].shape[1]}")
            for kind, number, slots in self._items(sample):
                features, is_text[slots] = torch.stack([side[slots].float() for side in (theirs, *ours)]), False
                if len(slots) < _ITEM_TOKENS:
                    small.setdefault(kind, []).append(features)
                else:
                    gap = _encoder_gap(kind, features, scoring.dtypes[0])
                    scoring.gaps.append(gap._replace(row=sample.number, detail=f"It is {kind} {number}."))
            figures = between(theirs[is_text], [each[is_text] for each in ours])
            scoring.gaps.append(Gap("embedding", "", *figures, sample.number))
        scoring.gaps += [_encoder_gap(kind, torch.cat(items, 1), scoring.dtypes[0]) for kind, items in small.items()]

    def _items(self, sample: Sample) -> Iterator[media.Item]:
        return media.items(sample, [tokens.placeholder for tokens in self._family.tokens.values()])

    def _embeddings(self, ids: Tensor, arguments: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
        """The first layer's input, from the model's own `forward`. Pixels come in `dtype`, as a trainer sends them."""

        def moved(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(moved, value))
            return value.to(self._scoring.device, dtype if value.is_floating_point() else None)

        def stop(layer: Any, args: tuple[Tensor, ...]) -> None:
            raise _Embedded(args[0][0].cpu())

        try:
            with self.layers[0].register_forward_pre_hook(stop):
                self.model(input_ids=moved(ids[None]), **{name: moved(value) for name, value in arguments.items()})
        except _Embedded as reached:
            return reached.args[0]
        raise ValueError("the learner's `forward` did not reach its first layer")

    def _start_stock(self, run: _Run, own: Mapping[str, Any], stock: Mapping[str, Tensor] | None) -> None:
        """Starts the run without the package: the processor's features fill the slots in turn, and the rest is cut."""
        if stock is None or all(torch.equal(value, own[name]) for name, value in stock.items()):
            self._as_with_package.add(run.sample)
            return
        slot, opening, closing = self._family.tokens["image"]
        counts = stock["imgs_sizes"].prod(1) // (self._family.cell or 1) ** 2
        ids = torch.tensor([token for each in counts.tolist() for token in (opening, *[slot] * each, closing)])
        features = self._embeddings(ids, stock, run.dtype)[ids == slot]
        slots = torch.cat([item.slots for item in self._items(run.sample) if item.kind == "image"])
        if len(features) >= len(slots):  # with fewer, stock stops
            self._hidden[run._replace(stock=True)] = self._hidden[run].index_copy(0, slots, features[: len(slots)])

    def layer(self, number: int) -> None:
        """Compares what one layer adds to the engine's input, and takes every run through it."""
        scoring, layer, name = self._scoring, self.layers[number], f"layer.{number}"
        added, routes = ({sample: list[Any]() for sample in self._theirs} for _ in range(2))
        for dtype in scoring.dtypes:
            with self._holding(dtype, layer):
                for run in (run for run in self._hidden if run.dtype == dtype):
                    self._hidden[run] = layer(self._hidden[run][None].to(scoring.device))[0].cpu()
                for sample, theirs in self._theirs.items():
                    keep = added[sample].append
                    with (
                        layer.mixer.register_forward_hook(lambda _, __, output, keep=keep: keep(output[0].cpu())),
                        self._routed_as_engine(sample, number, routes[sample]),
                    ):
                        layer(theirs[None].to(scoring.device, dtype))

        for sample in self._theirs:
            theirs, part = sample.in_engine(name), _KINDS[layer.block_type][1]
            scoring.gaps.append(Gap("layer", part, *between(theirs, added[sample]), sample.number, number))
            if routes[sample]:
                experts, scores = sample.in_engine(f"{name}.experts").long(), sample.in_engine(f"{name}.scores")
                scoring.gaps.append(
                    _routing_gap(experts, scores, routes[sample])._replace(row=sample.number, layer=number)
                )
            # vLLM normalises this sum before it rounds it, and so does the float32 run.
            self._theirs[sample] = self._theirs[sample].to(theirs.dtype).float() + theirs

    def _routed_as_engine(self, sample: Sample, number: int, seen: list[Any]) -> contextlib.AbstractContextManager[Any]:
        """Within the block, a layer's experts get the engine's routes. The router's own go to `seen`."""
        if self.layers[number].block_type != "moe":
            return contextlib.nullcontext()

        def replace(gate: Any, args: tuple[Tensor, ...], output: tuple[Tensor, Tensor, Any]) -> Any:
            weights, chosen, *others = output
            own = F.linear(args[0].float(), gate.weight.float()).sigmoid()
            seen.append((chosen.long().cpu(), own.cpu(), gate.e_score_correction_bias.float().cpu()))
            experts, scores = (sample.in_engine(f"layer.{number}.{name}") for name in ("experts", "scores"))
            if experts.shape != chosen.shape or experts.max() >= own.shape[1]:
                return output
            scores = scores / scores.sum(1, keepdim=True) if gate.norm_topk_prob and gate.topk > 1 else scores
            return (scores * gate.route_scale).to(weights), experts.to(chosen), *others

        return self.layers[number].mixer.gate.register_forward_hook(replace)

    def head(self) -> None:
        """Compares the final norm and the head, each on the engine's input, and ends every run with its log-probs."""
        scoring, norm, head = self._scoring, self._backbone.norm, self.model.language_model.lm_head
        stages = {"final norm": ("hidden", norm, "normed"), "head": ("normed", head, "logits")}
        found = {(sample, part): list[Tensor]() for sample in self._theirs for part in stages}
        for dtype in scoring.dtypes:
            with self._holding(dtype, norm, head):
                for (sample, part), outputs in found.items():
                    given, module, _ = stages[part]
                    outputs.append(module(sample.in_engine(given).to(scoring.device, dtype)).cpu())
                for run, hidden in ((run, hidden) for run, hidden in self._hidden.items() if run.dtype == dtype):
                    normed = norm(hidden[run.sample.positions - 1].to(scoring.device)).to(dtype)
                    blocks = (slice(first, first + _LOGIT_ROWS) for first in range(0, len(normed), _LOGIT_ROWS))
                    logprobs = torch.cat([run.sample.logprobs(head(normed[rows]), rows) for rows in blocks])
                    if run.stock:
                        run.sample.stock = logprobs
                    else:
                        run.sample.own.append(logprobs)
                        run.sample.try_temperatures(head(normed[:_LOGIT_ROWS]))
        for (sample, part), outputs in found.items():
            theirs = sample.in_engine(stages[part][2]) * (sample.asked.generator_temperature if part == "head" else 1)
            scoring.gaps.append(Gap("head", part, *between(theirs, outputs), sample.number))
        for sample in self._as_with_package:
            sample.stock = sample.own[0]


def _encoder_gap(kind: str, features: Tensor, dtype: torch.dtype) -> Gap:
    """Judges [runs, tokens, width] features as a job's probe does. The runs are the engine's, then the learner's."""
    theirs, *ours = features
    noise = probe.gap(ours[0], ours[-1])
    least = max(torch.finfo(dtype).eps, FLOOR)  # a tower that happens to round well must not narrow the limit
    noise = max(noise, least) if noise < UNLIKE else least
    return Gap("encoder", kind, min(probe.gap(theirs, ours[0]), UNLIKE), noise, times=probe.MARGIN)


def _routing_gap(experts: Tensor, scores: Tensor, ours: list[Any]) -> Gap:
    chosen, own, _ = ours[0]
    if experts.shape != chosen.shape or experts.max() >= own.shape[1]:
        return Gap("layer", ROUTING, UNLIKE, detail="They choose different numbers of experts, or among other numbers.")
    share = (experts.sort().values != chosen.sort().values).any(1).float().mean()
    return Gap(
        "layer", ROUTING, *between_routes(experts, scores, ours), detail=f"{share:.1%} of tokens take other experts."
    )
