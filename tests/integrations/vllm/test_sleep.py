"""A real engine that sleeps between its refits. Level 1 offloads its weights, and level 2 discards them."""

import asyncio

import pytest

from nemo_automodel_patch.errors import CheckpointError
from tests.integrations.vllm import test_encoder
from tests.integrations.vllm.test_encoder import PICTURE, refused, without
from tests.integrations.vllm.test_refits import NOT_LANGUAGE, answer, is_right, start
from tests.support import rollouts
from tests.support.omni import stock
from tests.support.rollouts import EXACT, Learner, Request, sample, trained
from tests.support.vllm_checkpoints import saved, weights
from tests.support.vllm_engine import model_of, refit

pytestmark = pytest.mark.vllm


def refit_after_level_2(llm, tensors):
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    refit(llm, tensors)
    llm.wake_up(tags=["kv_cache"])


def test_level_1_keeps_the_encoder_and_nothing_reads_it_meanwhile():
    llm, tensors = start("super"), trained("super", 0)
    model_of(llm).load_weights(tensors.items())  # a refit that nothing has judged yet
    llm.sleep(level=1)
    llm.collective_rpc("check_health")
    llm.wake_up()
    assert is_right(llm, "super", tensors)


def test_after_level_2_pictures_are_refused_until_the_frozen_encoder_is_sent():
    language, learner = without(weights("super"), NOT_LANGUAGE), Learner("super")
    with stock():
        refit_after_level_2(llm := start("super"), language)
        assert answer(llm).finished and not model_of(llm).mlp1[1].weight.any()
    refit_after_level_2(llm := start("super"), language)
    with refused("image encoder was never given .* or has lost them"):
        answer(llm)
    assert learner.worst(llm, Request(), max_tokens=1) < EXACT
    refit_after_level_2(llm, without(weights("super"), "final_layernorm"))  # we keep that, and the layer scales
    assert learner.worst(llm, PICTURE, max_tokens=1) < EXACT


def test_after_level_2_the_parameters_may_be_written_directly():
    llm = start("nano")
    path = saved({name: tensor.detach().clone() for name, tensor in model_of(llm).named_parameters()})
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("write_parameters", args=(str(path),))
    assert is_right(llm, "nano", None)


def test_a_refit_without_the_encoder_is_an_error_if_a_picture_has_waited_through_the_sleep():
    llm = start("nano")
    llm.sleep(level=2)
    llm.llm_engine.add_request("100", llm.renderer.render_cmpl([PICTURE.prompt()])[0], rollouts.sampling())
    llm.wake_up(tags=["weights"])
    with pytest.raises(CheckpointError, match="image encoder was never given"):
        refit(llm, without(weights("nano"), NOT_LANGUAGE))
    refit(llm, weights("nano"))
    llm.wake_up(tags=["kv_cache"])
    (output,) = sample(llm)
    assert Learner("nano").gap(PICTURE, output) < EXACT


def test_an_engine_in_another_process_refuses_too():
    async def main():
        llm = rollouts.start("nano", asynchronous=True, enable_sleep_mode=True)
        await test_encoder.answer(llm, PICTURE, "before", max_tokens=1)
        await llm.sleep(level=2)
        await llm.wake_up()
        with refused("has lost them"):
            await test_encoder.answer(llm, PICTURE, "refused")
        with pytest.raises(CheckpointError, match="never given 3 of"):
            await llm.collective_rpc("refit_in_place", args=(str(saved(without(weights("nano"), "^mlp1"))),))
        await llm.collective_rpc("refit_in_place", args=(str(saved(weights("nano"))),))
        return await test_encoder.answer(llm, PICTURE, "after", max_tokens=1)

    assert Learner("nano").gap(PICTURE, asyncio.run(main())) < EXACT
