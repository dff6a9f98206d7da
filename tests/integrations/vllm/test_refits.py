"""A real engine through good, partial, refused and sparse refits, and sleeps. It must never do worse than stock."""

import contextlib
import itertools
import random
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from nemo_automodel_patch.errors import CheckpointError
from nemo_automodel_patch.integrations.vllm import captured_record
from tests.integrations.vllm.test_encoder import BLOCK, PICTURE, refused, without
from tests.support import rollouts, vllm_checkpoints, vllm_engine
from tests.support.cpu_engine import release
from tests.support.omni import stock
from tests.support.rollouts import EXACT, Learner, sample, trained
from tests.support.vllm_checkpoints import saved, weights
from tests.support.vllm_engine import REFITS, model_of, refit, refit_sparsely

pytestmark = pytest.mark.vllm
NORM = "vision_projector.vision_final_layernorm."
NOT_LANGUAGE = "^(?!language_model)"


@pytest.fixture(scope="module", autouse=True)
def _observed_with_the_patch():
    for kind in ("nano", "super"):
        rollouts.settings(kind)


def start(kind, **options):
    llm = rollouts.start(kind, enable_sleep_mode=True, **options)
    llm.collective_rpc("wrap_for_cuda_graphs")
    return llm


def answer(llm):
    return sample(llm, PICTURE, max_tokens=1, temperature=0)[0]


def bits(output):
    return {token: each.logprob for token, each in output.outputs[0].logprobs[0].items()}


def is_right(llm, kind, tensors):
    return Learner(kind, tensors).worst(llm, PICTURE, max_tokens=1) < EXACT


@contextlib.contextmanager
def edited_vllm(owner, **methods):
    """Replaces methods of one of vLLM's classes beneath our patches, as NeMo-RL does by editing vLLM's files."""
    with contextlib.ExitStack() as edits:
        with stock():
            for name, edit in methods.items():
                edits.enter_context(mock.patch.object(owner, name, edit(getattr(owner, name))))
        try:
            yield
        finally:
            with stock():
                edits.close()


def with_a_final_norm():
    """A vLLM with a final norm in float32, which it applies only once its own loader has seen both tensors."""
    from vllm.model_executor.models.nano_nemotron_vl import NemotronH_Nano_VL_V2

    def build(original):
        def __init__(self, *, vllm_config, prefix=""):
            original(self, vllm_config=vllm_config, prefix=prefix)
            self.vision_final_layernorm, self.seen = torch.nn.LayerNorm(self.config.vit_hidden_size, 1e-6), set()

            def normalise(tower, arguments, output):
                return (output[0], self.vision_final_layernorm(output[1])) if len(self.seen) == 2 else None

            self.vision_model.register_forward_hook(normalise)

        return __init__

    def load(original):
        def load_weights(self, weights):
            original(self, weights := list(weights))
            for name, tensor in weights:
                if name.startswith(NORM):
                    self.vision_final_layernorm.get_parameter(name.removeprefix(NORM)).data.copy_(tensor)
                    self.seen.add(name)

        return load_weights

    if release() >= (0, 35):
        return contextlib.nullcontext()
    return edited_vllm(NemotronH_Nano_VL_V2, __init__=build, load_weights=load)


def test_a_vllm_that_has_the_final_norm_gets_its_tensors():
    first, second = trained("super", 0), trained("super", 1)

    def refitted():
        refit(llm := start("super"), first)
        return llm

    with with_a_final_norm():
        with stock():
            expected = answer(refitted())
        llm = refitted()
        assert bits(answer(llm)) == bits(expected) and is_right(llm, "super", first)
        refit(llm, second, "layerwise")  # here its loader writes to the meta device
        assert is_right(llm, "super", second)


def test_a_loader_that_resets_the_layer_scales_in_each_bucket_keeps_those_that_were_sent():
    """NeMo-RL edits the tower's loader in that way."""
    from vllm.model_executor.models.radio import RadioModel

    def load(original):
        def load_weights(self, weights):
            scales = {name: tensor for name, tensor in self.named_parameters() if "ls" in name or "scale" in name}
            for tensor in scales.values():
                tensor.data.fill_(1)
            return original(self, weights) | scales.keys()

        return load_weights

    scale = torch.linspace(-2, 2, 32)
    with edited_vllm(RadioModel, load_weights=load):
        refit(llm := start("nano", load_format="dummy"), weights("nano") | {f"{BLOCK}ls2": scale})
        refit_sparsely(llm, weights("nano"), trained("nano", 0, "language_model"))
    assert sum(torch.equal(tensor, scale) for tensor in model_of(llm).vision_model.parameters()) == 1


class TestASparseRefit:
    def test_it_leaves_what_is_unchanged(self):
        tensors = trained("super", 0, "language_model")
        refit_sparsely(llm := start("super"), weights("super"), tensors)
        assert is_right(llm, "super", tensors)

    def test_it_changes_a_final_norm_that_vllm_has_as_on_stock(self):
        tensors = trained("super", 0, NORM)

        def refitted():
            refit_sparsely(llm := start("super"), weights("super"), tensors)
            return llm

        with with_a_final_norm():
            with stock():
                expected = answer(refitted())
            llm = refitted()
            assert bits(answer(llm)) == bits(expected) and is_right(llm, "super", tensors)

    @pytest.mark.skipif("release() >= (0, 35)", reason="vLLM has the norm")
    def test_a_change_to_a_final_norm_that_vllm_lacks_is_refused(self):
        refit_sparsely(llm := start("super"), weights("super"), trained("super", 0, NORM))
        with refused("holds other values: vision_final_layernorm.weight"):
            answer(llm)

    def test_it_does_not_fill_an_encoder_that_was_never_loaded(self):
        refit_sparsely(llm := start("nano", load_format="dummy"), weights("nano"), trained("nano", 0))
        with refused("image encoder was never given"):
            answer(llm)


FAULTS = {
    "an unknown name": lambda tensors: tensors | {"vision_projector.linear1.weight": torch.ones(3)},
    "a name that vLLM fails on": lambda tensors: tensors | {"mlp1.7.weight": torch.ones(3)},
    "a missing block": lambda tensors: without(tensors, BLOCK),
    "a layer scale of another shape": lambda tensors: tensors | {f"{BLOCK}ls1": torch.ones(3)},
    "half of a final norm": lambda tensors: tensors | {"vision_final_layernorm.weight": torch.full((32,), 2.0)},
}


@pytest.mark.parametrize(
    "fault, way",
    [
        ("an unknown name", "layerwise"),
        ("a name that vLLM fails on", "layerwise"),
        ("a name that vLLM fails on", "weight update"),
        ("a missing block", "in place"),
        ("a missing block", "weight update"),
        ("a layer scale of another shape", "in place"),
        ("a layer scale of another shape", "layerwise"),
        ("half of a final norm", "in place"),
    ],
)
def test_a_refit_that_is_refused_does_not_spoil_the_next(fault, way):
    llm = start("nano", load_format="dummy")
    is_vllms_error = "shape" in fault and release() >= (0, 35)
    with pytest.raises(AssertionError if is_vllms_error else CheckpointError):
        refit(llm, FAULTS[fault](trained("nano", 0)), way)
    refit(llm, tensors := trained("nano", 1), way)
    assert is_right(llm, "nano", tensors)


def test_report_mode_counts_a_refit_of_the_wrapped_model(report_mode):
    refit(start("nano", load_format="dummy"), without(weights("nano"), BLOCK))
    assert report_mode["refuse", "refit", "weights"] == 1


def test_an_incomplete_checkpoint_stops_the_engine_as_it_starts():
    folder = saved(without(weights("nano"), BLOCK)).parent
    for path in vllm_checkpoints.toy("nano").glob("*.[jp]*"):
        (folder / path.name).write_bytes(path.read_bytes())
    with pytest.raises(CheckpointError, match="image encoder was never given 16 of"):
        vllm_engine.start(folder, max_model_len=256)


def test_a_name_that_only_this_vllm_knows_is_no_error():
    """Forks of vLLM load the projector under other names too."""
    from vllm.model_executor.models.nano_nemotron_vl import NemotronH_Nano_VL_V2

    def load(original):
        return lambda self, weights: original(self, ((n.replace("projector.", "mlp1."), t) for n, t in weights))

    tensors = trained("nano", 0)
    with edited_vllm(NemotronH_Nano_VL_V2, load_weights=load):
        llm = start("nano", load_format="dummy")
        refit(llm, {name.replace("mlp1.", "projector."): tensor for name, tensor in tensors.items()})
        assert is_right(llm, "nano", tensors)


def test_the_towers_loader_is_never_called_for_nothing(caplog):
    """From 0.36 on, it then warns that the tower stays random."""
    from vllm.model_executor.models.radio import RadioModel

    with mock.patch.object(RadioModel, "load_weights", autospec=True, side_effect=RadioModel.load_weights) as load:
        refit(start("nano"), weights("nano") | {"vision_model.radio_model.summary_idxs": torch.ones(3)})
    assert "random initialization" not in caplog.text
    assert load.called and all(call.args[1] for call in load.call_args_list)


class Step(NamedTuple):
    """One event of a history, and the weights that the trainer then takes the engine to have."""

    name: str
    act: object
    tensors: dict
    must_answer: bool  # whether every tensor has arrived
    must_refuse: bool = False


def history(kind, seed, *, dummy):
    draw, now, is_whole = random.Random(seed), weights(kind), not dummy
    # Stock never recovers from a sleep that discards the layer scales, so those come late.
    first = ["whole", "whole", "language", "tower", "sparse", "sleep", "renamed"]
    second = ["discard", "no block", "language", "failed", "discard", "sparse", "whole"]
    events = [*["language"] * dummy, *draw.sample(first, len(first)), *draw.sample(second, len(second)), "whole"]
    for number, event in enumerate(events):
        way, new = draw.choice(REFITS), trained(kind, 100 * seed + number)
        sent = {
            "language": without(new, NOT_LANGUAGE),
            "sparse": without(new, NOT_LANGUAGE),
            "discard": without(new, NOT_LANGUAGE),
            "tower": without(new, "^(?!vision_model)"),
            "no block": without(new, BLOCK),
            "renamed": without(new, "mlp1.1"),
            "sleep": {},
        }.get(event, new)

        def act(llm, event=event, way=way, old=now, new=new, sent=sent):
            if event in ("sleep", "discard"):
                llm.sleep(level=1 + (event == "discard"))
                llm.wake_up()
            if event == "failed":
                with pytest.raises((KeyError, CheckpointError)):
                    refit(llm, FAULTS["a name that vLLM fails on"](old), way)
            if event == "sparse":
                refit_sparsely(llm, old, old | sent)
            elif event == "renamed":
                refit(llm, sent | {"vision_projector.linear1.weight": new["mlp1.1.weight"]}, way)
            elif sent:
                refit(llm, sent, way)

        now = now | (new if event == "renamed" else sent)
        is_whole = event in ("whole", "failed") or (is_whole and event not in ("discard", "renamed"))
        yield Step(f"{number}: {event}, {way}", act, now, is_whole, event in ("discard", "renamed"))
        if event == "renamed":  # the trainer has been told, and mends its names
            is_whole = True
            yield Step(f"{number}: mended", lambda llm, new=new: refit(llm, new), now, True)


@pytest.mark.parametrize("kind, dummy, seed", [("nano", False, 0), ("super", True, 1)])
def test_any_history_gives_the_right_answer_or_none_and_stocks_bits_where_those_are_right(kind, dummy, seed):
    from vllm.exceptions import VLLMValidationError

    steps, on_stock = list(history(kind, seed, dummy=dummy)), {}
    if not dummy:  # after a dummy load, stock is never right
        with stock():
            llm = start(kind)
            for step in itertools.takewhile(lambda step: "discard" not in step.name, steps):
                step.act(llm)
                llm.llm_engine.reset_encoder_cache()
                on_stock[step.name] = answer(llm)

    llm, compared = start(kind, **{"load_format": "dummy"} if dummy else {}), 0
    for step in steps:
        try:
            step.act(llm)
            output = answer(llm)
        except (CheckpointError, VLLMValidationError) as error:
            assert not step.must_answer, f"{step.name}: {error}"
            with refused(""):
                answer(llm)
            continue
        learner = Learner(kind, step.tensors)
        assert not step.must_refuse and learner.gap(PICTURE, output) < EXACT, step.name
        if step.name in on_stock and learner.gap(PICTURE, on_stock[step.name], captured_record(output)) < EXACT:
            assert bits(output) == bits(on_stock[step.name]), step.name
            compared += 1
    assert compared >= 2 or dummy
