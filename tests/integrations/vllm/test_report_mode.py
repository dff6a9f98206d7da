"""In report mode a real engine gives stock's answers, right or wrong, and each fault is counted."""

import pytest
import torch

from tests.integrations.vllm import test_offsets as offsets
from tests.integrations.vllm.test_encoder import BLOCK, features, weights
from tests.integrations.vllm.test_logprobs import ALONE, SHRUNK, VIDEO, evict_features, evict_pixels, run
from tests.support import vllm_engine
from tests.support.cpu_engine import release
from tests.support.media_files import decoded
from tests.support.omni import stock
from tests.support.rollouts import Request, sample, start, trained
from tests.support.vllm_checkpoints import write_checkpoint

pytestmark = pytest.mark.vllm


def logprobs(output):
    return [{token: each.logprob for token, each in step.items()} for step in output.outputs[0].logprobs]


def assert_as_on_stock(action):
    with stock():
        expected = action()
    torch.testing.assert_close(action(), expected, rtol=0, atol=0)


def test_an_image_at_another_size(report_mode):
    def answer():
        return logprobs(run([ALONE, evict_pixels, evict_features, SHRUNK], seed=0))

    assert_as_on_stock(answer)
    assert report_mode == {("repair", "image", "stale-size"): 1}


def test_videos_of_two_shapes(report_mode):
    def answers():
        requests = Request(video=(VIDEO,)), Request(video=(decoded(2, 80, 48),))
        llm = start("nano", max_num_batched_tokens=256)
        return list(map(logprobs, sample(llm, *requests, max_tokens=1, temperature=0)))

    assert_as_on_stock(answers)
    assert report_mode == ({("repair", "video", "padded-batch"): 2} if release() < (0, 35) else {})


def test_a_layerwise_reload(report_mode):
    def answer():
        vllm_engine.refit(llm := start("nano"), trained("nano", 0), "layerwise")
        return logprobs(sample(llm, ALONE, max_tokens=1, temperature=0)[0])

    assert_as_on_stock(answer)
    assert report_mode == ({("repair", "tensor", "layerwise-reload"): 3} if release() < (0, 36) else {})


def test_a_dummy_load_and_a_tensor_without_a_place(report_mode):
    stray = {f"{BLOCK}attn.new.weight": torch.ones(2)} if release() < (0, 35) else {}  # later ones refuse it themselves
    assert_as_on_stock(lambda: features("super", weights("super") | stray))
    causes = {cause for _, _, cause in report_mode}
    assert causes - {"final-norm"} == {"layer-scale", *["weights"] * len(stray)}
    assert "final-norm" in causes or release() >= (0, 35)


def test_a_prompt_that_was_edited(report_mode, tmp_path):
    engine = vllm_engine.start(write_checkpoint(tmp_path))
    with stock():
        expected = offsets.send(engine, offsets.edited(engine[0], lambda ids: [5, 6, 7, *ids]))
    assert offsets.send(engine, offsets.edited(engine[0], lambda ids: [5, 6, 7, *ids], seeds=(2, 3))) == expected
    offsets.send(engine, offsets.edited(engine[0], lambda ids: [*ids[:9], 5, *ids[9:]], seeds=(4, 5)))
    assert report_mode == {("repair", "image", "stale-offset"): 2, ("refuse", "image", "other"): 1}
