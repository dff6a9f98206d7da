"""NeMo-RL's real data plane, with its in-memory client: the single controller's way and the synchronous actor's."""

import asyncio
import io
import math
import os
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError, settings
from nemo_automodel_patch.integrations.nemo_rl.job import Job
from nemo_automodel_patch.integrations.nemo_rl.policy import gate_of
from tests.integrations.nemo_rl.test_plain import images_in
from tests.integrations.nemo_rl.test_policy import broken, healthy, shrunk
from tests.integrations.nemo_rl.test_reports import Engine, same
from tests.support import later_trees, vllm_checkpoints
from tests.support import nemo_rl_job as job
from tests.support.later_trees import edited, needs_the_real_tree
from tests.support.nemo_rl_job import IMAGE, rl
from tests.support.omni import framed, stock
from tests.support.vllm_images import logo, phone_photo

pytestmark = [pytest.mark.vllm, needs_the_real_tree, pytest.mark.usefixtures("local_actors")]
LEARNERS = pytest.mark.parametrize("learner", [job.MEGATRON, {}], ids=["Megatron", "AutoModel"])
WAYS = pytest.mark.parametrize("way", ["single_controller", "synchronous"])
PAD = {"token_ids": 0, "input_ids": 0}


@pytest.fixture(scope="module", autouse=True)
def _imported_with_the_real_ray():
    for name in ("sync_rollout_actor", "rollout_manager", "payload"):
        rl(f"experience.{name}")
    for name in ("models.policy.tq_policy", "algorithms.async_utils", "algorithms.single_controller_utils.utils"):
        rl(name)


class Plane:
    """A `TQPolicy` whose workers keep the batches that they fetch."""

    def __init__(self, config, start=job.gym_policy):
        module, self.fetched = rl("models.policy.tq_policy"), []
        self.client = rl("data_plane.adapters.noop").NoOpDataPlaneClient()
        self.client.register_partition("train", [], 0, ["train"])
        trained = {"global_loss": 0, "grad_norm": 0, "all_mb_metrics": {}}
        with (
            mock.patch.object(module, "build_data_plane_client", lambda *_, **__: self.client),
            mock.patch.object(module, "ray", SimpleNamespace(get=list)),
            mock.patch.object(job.Group, "run_all_workers_single_data", lambda *_, **__: [trained], create=True),
        ):
            self.policy = start(config | {"train_global_batch_size": 4}, cls=module.TQPolicy, dp_cfg={})
        self.policy.worker_group.run_all_workers_single_data = lambda *_, **__: [trained]
        self.policy.worker_group.run_all_workers_sharded_data = lambda _, meta, **__: [self._fetch(meta[0]) or trained]

    def _fetch(self, meta):
        batch = self.policy.read_from_dataplane(meta, select_fields=["input_ids", "token_mask", "sample_mask"])
        rows = [self.client._partitions["train"].tags[name].get("media", {}) for name in meta.sample_ids]
        for name, like in {name: value for row in rows for name, value in row.items()}.items():
            batch[name] = like.concat([row.get(name, like.empty_like(like)) for row in rows])
        self.fetched.append(batch)

    def commit(self, record):
        buffer = rl("algorithms.async_utils.replay_buffer").TQReplayBuffer(self.client, "train", pad_value_dict=PAD)
        return asyncio.run(buffer.commit(buffer.reserve(weight_version=0), record, 0, 0))

    def single_controller(self, logs):
        """Each row is a group of its own, and they train in two parts."""
        completion, record = rl("experience.interfaces").Completion, rl("experience.interfaces").PromptGroupRecord
        metas = [self.commit(record(0, log[:1], {}, {}, [completion(log, {}, False, 1.0)], {})) for log in logs]
        return self.train_in_parts([metas[0], metas[1].concat(*metas[2:])])

    def train_in_parts(self, metas):
        for meta in metas:
            self.policy.train_microbatches_from_meta(meta)
        with mock.patch.object(rl("models.policy.tq_policy"), "ray", SimpleNamespace(get=list)):
            return self._counts(self.policy.finish_train_step())

    def synchronous(self, logs, **columns):
        """As `SyncRolloutActor` writes a step, and as its driver then writes the mask anew."""
        lengths, mask = torch.tensor([len(log[0]["token_ids"]) for log in logs]), torch.ones(len(logs))
        flatten = rl("experience.sync_rollout_actor")._flatten_rollout_message_log_for_tq
        flat, lengths, _ = flatten(logs, lengths, pad_token_id=0, make_sequence_length_divisible_by=1)
        batch = type(flat)(input_ids=flat["token_ids"], input_lengths=lengths, token_mask=flat["token_loss_mask"])
        batch.update(flat.get_multimodal_dict(), sample_mask=mask)
        names = [f"row_g{row}" for row in range(len(logs))]
        meta = rl("data_plane.column_io").kv_first_write(
            batch, sample_ids=names, dp_client=self.client, partition_id="train"
        )
        self.policy.write_to_dataplane(meta, {"sample_mask": mask} | columns)
        return self._counts(self.policy.train_from_meta(meta, None, gbs=len(logs)))

    @staticmethod
    def _counts(results):
        metrics = rl("algorithms.single_controller_utils.utils").aggregate_step_metrics(results)
        return {name.removeprefix("images/"): value for name, value in metrics.items() if value and "/" in name}


@pytest.fixture
def with_pixels():
    with edited(later_trees.pixels_on_the_data_plane):
        yield


@LEARNERS
@WAYS
def test_a_misfit_stops_the_job_before_it_trains(learner, way, with_pixels):
    plane = Plane(learner)
    with pytest.raises(AlignmentError, match=r"(?s)1 of [34] samples .* sample 2, turn 1, image 1: 7 placeholders"):
        getattr(plane, way)([healthy(), shrunk(), broken()])
    assert sum(len(batch["input_ids"]) for batch in plane.fetched) < 2


@LEARNERS
@WAYS
def test_rows_are_repaired_masked_and_counted(learner, way, with_pixels, model, monkeypatch):
    monkeypatch.setenv(settings.MAX_MASKED, "0.25")
    plane = Plane(learner)
    metrics = getattr(plane, way)([healthy(), shrunk(), broken(), healthy()])
    assert metrics.items() >= {"geometry_reproduced": 3, "repaired": 1, "masked": 3, "masked_samples": 1}.items()
    assert torch.cat([batch["sample_mask"] for batch in plane.fetched]).tolist() == [1, 1, 0, 1]
    last = plane.fetched[-1]
    if learner:
        assert not {"image_record", "image_notes", "media_seals", "sampled_tokens"} & last.keys()
        assert (last["input_ids"] == IMAGE).sum() == last["imgs_sizes"].as_tensor().prod(1).sum() // 1024
    else:
        assert job.forward(model, last).images[-1].shape == (3, 480, 640)


def test_the_log_probs_are_watched(with_pixels):
    scores = {"generation_logprobs": torch.full((2, 500), -2.0), "prev_logprobs": torch.full((2, 500), -2.1)}
    scores["prev_logprobs"][1] = -2.3
    plane = Plane(job.MEGATRON)
    metrics = plane.synchronous([healthy(), shrunk()], **scores)
    assert metrics["logprob_error/repaired"] == pytest.approx(math.exp(0.3))
    assert metrics["logprob_error/media"] == pytest.approx((math.exp(0.1) + math.exp(0.3)) / 2)


@WAYS
def test_report_mode_sends_stocks_rows_and_counts(way, with_pixels, report_mode):
    def run():
        plane = Plane(job.MEGATRON)
        return getattr(plane, way)([healthy(), shrunk(), broken()]), list(map(job.as_tensors, plane.fetched))

    with stock():
        _, expected = run()
    metrics, found = run()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert metrics == {"geometry_reproduced": 1, "would_repair": 1, "would_refuse": 3}


def test_augusts_data_plane_drops_the_pixels_and_is_stopped():
    with pytest.raises(AlignmentError, match=r"set `data_plane\.enabled=false`") as caught:
        Plane(job.MEGATRON).single_controller([healthy(), healthy()])
    assert caught.value.code == "not-sent"


def test_rows_that_come_by_another_way_stop_the_job(with_pixels):
    plane = Plane(job.MEGATRON)
    with (
        mock.patch.dict(os.environ, _NEMO_AUTOMODEL_PATCH_JOB=""),  # an actor that knows of no job
        pytest.raises(AlignmentError, match="entered the data plane by a way that this package does not wrap"),
    ):
        plane.synchronous([healthy(), healthy()])


def test_the_single_controllers_actor_learns_of_the_job_with_its_policy():
    sent, before = pickle.dumps(gate_of(Plane(job.MEGATRON).policy)), Job.current()
    settings.set_job("")
    pickle.loads(sent)
    assert Job.current() == before and before.route.data_plane


def test_the_single_controller_trains_on_vllms_pixels(tmp_path):
    config = job.MEGATRON | {"generation": {"backend": "vllm", "vllm_cfg": {"max_model_len": 1024}}}
    scores = [{"role": "environment", "content": ""}], [{}], None, torch.zeros(1), torch.ones(1), None
    tasks = {"avqa": SimpleNamespace(step=SimpleNamespace(remote=lambda *_: object()))}

    async def rollouts():
        engine = Engine(vllm_checkpoints.write_checkpoint(tmp_path), asynchronous=True, max_model_len=1024)
        manager = rl("experience.rollout_manager").AsyncRolloutImpl(
            job.NANO.tokenizer, tasks, 2, 1024, 1, engine.generation
        )
        records = []
        for images in ([Image.open(io.BytesIO(phone_photo()))], [Image.open(io.BytesIO(logo())) for _ in range(2)]):
            batch = job.plain_prompts([(images, "w3")], max_length=1024)
            sample = {key: values[0] for key, values in batch.items()} | {"idx": 0, "extra_env_info": {}}
            with mock.patch.object(rl("experience.rollouts"), "ray", SimpleNamespace(get=lambda _: [scores])):
                records.append(await manager.run_rollout(sample | {"task_name": "avqa"}))
        return engine, records

    with edited(later_trees.single_controller_sends_images, later_trees.pixels_on_the_data_plane):
        plane = Plane(config, job.plain_policy)
        engine, records = asyncio.run(rollouts())
        metrics = plane.train_in_parts(list(map(plane.commit, records)))
    assert metrics == {"pixels_verified": 6, "repaired": 6, "protected": 1}
    for batch, request in zip(plane.fetched, (0, 2), strict=True):
        ids = engine.core.requests[request].prompt_token_ids
        assert same(images_in(batch), 2 * engine.saw(request)) and batch["input_ids"][0].tolist() == [*ids, 5]


@pytest.mark.parametrize("slots", [300, 299])
def test_vllms_own_pixels_are_checked_and_left_alone(slots, with_pixels, caplog):
    """With `token_capture`, rows are put together from vLLM's patches, without any message."""
    config = job.MEGATRON | {"is_vlm": True, "generation": {"backend": "vllm", "vllm_cfg": {}}}
    master = SimpleNamespace(policy=job.CONFIG | config, env={}, token_capture={"enabled": True})
    rl("environments.nemo_gym").setup_nemo_gym_config(master, None)
    plane, packed, patches = (
        Plane(config, job.plain_policy),
        rl("data.multimodal_utils").PackedTensor,
        torch.randn(1200, 768),
    )
    job.vllm_generation([None]).prepare_for_generation()
    ids = torch.tensor([[*framed(slots), 6]])
    batch = {"input_ids": ids, "input_lengths": torch.tensor([ids.shape[1]]), "token_mask": (ids == 6).long()}
    batch |= {"pixel_values": packed(patches, 0), "imgs_sizes": packed(torch.tensor([[480, 640]]), 0)}
    batch = rl("distributed.batched_data_dict").BatchedDataDict(batch, sample_mask=torch.ones(1))
    names, fields, tags = rl("experience.payload").pack_payload(batch, weight_version=0, group_id="a")
    meta = plane.client.put_samples(names, "train", fields, tags)
    meta.sequence_lengths = [ids.shape[1]]
    if slots == 299:
        with pytest.raises(AlignmentError, match="299 placeholders"):
            plane.train_in_parts([meta])
    else:
        assert plane.train_in_parts([meta]) == {"count_matched": 1, "protected": 1}
        assert torch.equal(plane.fetched[0]["pixel_values"].as_tensor(), patches)
