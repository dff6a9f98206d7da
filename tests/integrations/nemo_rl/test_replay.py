"""Router replay from NeMo-RL's batch to the routers of AutoModel's own class, against AutoModel's own replay."""

import importlib.util
import logging

import pytest
import torch

from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.nemo_rl import job as jobs
from nemo_automodel_patch.tools.doctor import toy
from tests.integrations.nemo_rl.test_policy import healthy
from tests.support import nemo_rl_job as job
from tests.support.nemo_rl_checked import Checkpoint
from tests.support.omni import stock

pytestmark = pytest.mark.each_release
REPLAY = {"router_replay": {"enabled": True}}


@pytest.fixture
def experts():
    return toy.build(layers="*E-E")


@pytest.fixture
def router_replay():
    return pytest.importorskip("nemo_automodel.components.moe.router_replay", reason="it came with 0.6").RouterReplay


def routed_rows():
    """Two rows of unlike length, whose tokens each name two of four experts in each of the model's four layers."""
    data = job.train_data([healthy(), [job.message([5, 7]), job.message([6], "assistant")]])
    draws = torch.rand(*data["input_ids"].shape, 4, 4, generator=torch.Generator().manual_seed(0))
    data["routed_experts"] = draws.argsort()[..., :2].to(torch.int8)
    data["routed_experts"][1, 3:] = 0  # NeMo-RL's padding
    return data


def chosen(model, data):
    """The experts that each token took, as [rows, length, layers with experts, 2], and the logits."""
    seen, gates = [], [model.language_model.model.layers[index].mixer.gate for index in "13"]
    hooks = [gate.register_forward_hook(lambda gate, args, output: seen.append(output[1])) for gate in gates]
    logits = job.model_forward(model, data).logits
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, 1).unflatten(0, data["input_ids"].shape), logits


def replaying(model, config=None):
    with job.local_ray():
        return job.gym_policy(REPLAY | (config or {}), workers=[job.LocalWorker(model=model)])


def sent(policy, method):
    getattr(policy, method)(routed_rows())
    return policy.worker_group.received[-1]


def test_each_token_takes_vllms_experts_as_in_automodels_own_replay(experts, router_replay, caplog):
    wanted = routed_rows()["routed_experts"][:, :, [1, 3]].long()
    with stock():
        ignored, _ = chosen(experts, routed_rows())
    assert not torch.equal(ignored[0], wanted[0])

    policy = replaying(experts)
    found, logits = chosen(experts, sent(policy, "get_logprobs"))
    assert torch.equal(found[0], wanted[0]) and torch.equal(found[1, :3], wanted[1, :3])
    assert (found[..., 0] != found[..., 1]).all()
    with caplog.at_level(logging.INFO, "nemo_rl.images"):
        job.step(policy, routed_rows())
    assert "yes  router replay" in caplog.text

    router_replay.clear_registry()
    for index in "13":
        experts.language_model.model.layers[index].mixer.gate.router_replay = router_replay()
    with stock(), router_replay.replay(list(found.flatten(end_dim=1).unbind(1))):
        assert torch.equal(job.model_forward(experts, routed_rows()).logits, logits)
    router_replay.clear_registry()


def test_the_reference_policy_and_a_job_that_did_not_ask_choose_their_own(experts, router_replay):
    with stock():
        _, expected = chosen(experts, routed_rows())
    assert torch.equal(chosen(experts, sent(job.gym_policy(), "get_logprobs"))[1], expected)
    policy = replaying(experts)
    policy.worker_group.get_all_worker_results = lambda results: [
        {"reference_logprobs": each["logprobs"]} for each in results
    ]
    assert torch.equal(chosen(experts, sent(policy, "get_reference_policy_logprobs"))[1], expected)


def test_a_nemo_rl_that_replays_itself_is_left_to_it(experts, router_replay, monkeypatch):
    with stock():
        _, expected = chosen(experts, routed_rows())
    is_gone = jobs.is_gone
    monkeypatch.setattr(
        jobs, "is_gone", lambda name: name != "nemo_rl.models.automodel.router_replay" and is_gone(name)
    )
    batch = sent(job.gym_policy(REPLAY), "get_logprobs")
    assert "routed_experts" in batch and torch.equal(chosen(experts, batch)[1], expected)


def test_an_automodel_without_replay_stops_the_job_at_its_start(experts):
    if importlib.util.find_spec("nemo_automodel.components.moe.router_replay"):
        pytest.skip("this release has it")
    with pytest.raises(UnsupportedUpstreamError, match=r"(?s)routers cannot replay.*router_replay\.enabled=false"):
        replaying(experts)


@pytest.mark.parametrize("config", [{"sequence_packing": {"enabled": True}}, job.FORCE_HF], ids=["packing", "force_hf"])
def test_so_does_a_route_on_which_they_cannot_be_replayed(experts, config):
    with pytest.raises(UnsupportedUpstreamError, match="NeMo-RL would ignore that, and they can"):
        replaying(experts, config)


def test_so_does_qwen_except_on_megatron(tmp_path):
    checkpoint = Checkpoint("qwen3.5", tmp_path)
    with pytest.raises(UnsupportedUpstreamError, match="NeMo-RL would ignore that"):
        checkpoint.policy(REPLAY)
    assert checkpoint.policy(REPLAY | job.MEGATRON).cfg


def test_report_mode_counts_that_and_goes_on(experts, report_mode):
    replaying(experts, job.FORCE_HF)
    assert report_mode == {("refuse", "job", "unsupported"): 1}
