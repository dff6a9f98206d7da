"""A job asks a real vLLM engine for its settings, and compares its real encoder with the learner's."""

import functools
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError, settings
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.nemo_rl.job import Job
from tests.support import nemo_rl_job as job
from tests.support import vllm_checkpoints, vllm_engine
from tests.support.omni import framed, stock
from tests.support.reference import toy_checkpoint
from tests.support.vllm_checkpoints import write_checkpoint
from tests.support.vllm_engine import chat, start, tower_input
from tests.support.vllm_images import data_url, encoded, logo, photo, url

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("local_actors")]
BLACK = {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    @functools.cache
    def started(black=False, dynamic=True, context=1024):
        folder = write_checkpoint(tmp_path_factory.mktemp("checkpoint"), dynamic=dynamic)
        return start(folder, max_model_len=context, mm_processor_cache_gb=0, **BLACK if black else {})

    return started


def begin(*llms, processor=job.NANO):
    """A job up to its first rollout."""
    policy, generation = job.gym_policy(processor=processor), job.vllm_generation(llms)
    generation.prepare_for_generation()
    return SimpleNamespace(policy=policy, generation=generation)


def rollout(engine, urls):
    """Whether the learner gets vLLM's pixels on the Gym path, and its batch."""
    llm, core = engine
    data = job.train_data([job.gym_rollout([(urls, list(chat(llm, urls).prompt_token_ids), [5])])])
    theirs = [tower_input(feature.data)[0] for feature in core.requests[-1].mm_features]
    sizes = data["imgs_sizes"].as_tensor()
    ours = [
        pixels[:, :high, :wide] for pixels, (high, wide) in zip(data["pixel_values"].as_tensor(), sizes, strict=True)
    ]
    close = functools.partial(torch.allclose, rtol=2**-7, atol=1e-4)  # the learner's are in bfloat16
    return all(a.shape == b.shape and close(a.float(), b) for a, b in zip(ours, theirs, strict=True)), data


def test_a_logo_is_laid_over_the_colour_that_vllm_uses(engine):
    black, urls = engine(black=True), [data_url(logo())]
    job.gym_policy()
    assert not rollout(black, urls)[0]  # unobserved, it is "repaired" to white
    begin(None, black[0])
    assert rollout(black, urls)[0]


def test_the_resize_and_the_colour_key_need_no_setting(engine):
    keyed = Image.new("RGB", (640, 480), "red")
    keyed.paste(photo(200, 200))
    begin(engine()[0])
    assert rollout(engine(), [data_url(encoded(keyed, transparency=(255, 0, 0)))])[0]
    assert rollout(engine(), [url(400, 900)])[0]


def test_workers_that_disagree_stop_the_job(engine):
    expected = r"worker 0, 2: background=\(255, 255, 255\)\n  worker 1: background=\(0, 0, 0\)"
    with pytest.raises(UnsupportedUpstreamError, match=expected):
        begin(engine()[0], engine(black=True)[0], engine()[0])


def test_a_learner_that_tiles_when_vllm_does_not_stops_the_job(engine):
    llm, _ = engine(context=8192)
    tiled, whole = (chat(each, [url(1664, 2048)]) for each in (engine(dynamic=False, context=8192)[0], llm))
    assert tiled.prompt_token_ids == whole.prompt_token_ids  # so no count could tell
    processor = type(job.NANO)()
    processor.image_processor = SimpleNamespace(model_input_names=["pixel_values"], use_thumbnail=True)
    with pytest.raises(UnsupportedUpstreamError, match=r"vLLM keeps each image whole.* cuts images into tiles"):
        begin(llm, processor=processor)


def test_the_resize_setting_gives_way_to_what_is_observed(engine, monkeypatch, warnings):
    begin(engine()[0])
    real = Job.current().images.resize
    monkeypatch.setenv(settings.RESIZE, "uint8" if real == "float32" else "float32")
    begin(engine()[0])
    assert f"but vLLM resizes in {real}" in warnings() and rollout(engine(), [url(400, 900)])[0]


def test_an_engine_that_cannot_be_observed_stops_the_job_unless_the_resize_is_set(engine, monkeypatch, warnings):
    llm = SimpleNamespace(model_config=engine()[0].model_config)
    with pytest.raises(UnsupportedUpstreamError, match=rf"(?s)worker 0: .*renderer.*set {settings.RESIZE}"):
        begin(llm)
    monkeypatch.setenv(settings.RESIZE, "uint8")
    begin(llm)
    assert "unconfirmed" in warnings() and Job.current().images.resize == "uint8"


class Refits:
    """A learner, and vLLM after a dummy load, with the same toy checkpoint."""

    @staticmethod
    def engine(kind):
        return start(vllm_checkpoints.toy(kind, "bfloat16"), dtype="bfloat16", load_format="dummy")[0]

    def __init__(self, kind, frozen=False, llm=None):
        self.llm = llm or self.engine(kind)
        self.weights = self.sent = vllm_checkpoints.weights(kind, torch.bfloat16)
        self.model = nemo_automodel_patch.NemotronHOmniForCausalLM.from_pretrained(toy_checkpoint(kind))
        self.model.requires_grad_(not frozen)
        workers = [job.LocalWorker(model=self.model, rank=0)]
        self.policy = job.plain_policy(workers=workers)
        self.generation = job.vllm_generation([self.llm], lambda: vllm_engine.refit(self.llm, self.sent))

    def run(self, changes=None):
        """One refit, and the step's gap."""
        self.sent = self.weights | (changes or {})
        job.rl("algorithms.grpo").refit_policy_generation(self.policy, self.generation, False)
        data = job.train_data([[job.message(framed()), job.message([6], "assistant")]])
        return job.step(self.policy, data).get("encoder_gap", 0)


@pytest.mark.parametrize("kind", ["nano", "super"])
def test_after_a_healthy_refit_the_gap_is_a_metric(kind, warnings, caplog):
    caplog.set_level("INFO", "nemo_rl.images")
    assert 0 <= Refits(kind).run() < 0.02 and "encoder" not in warnings()
    assert "vLLM's vision encoder is the learner's" in caplog.text


def test_an_encoder_that_stock_leaves_wrong_stops_the_job():
    with stock():
        llm = Refits.engine("nano")
    refits = Refits("nano", llm=llm)

    def stock_refit():
        with stock():
            vllm_engine.refit(refits.llm, refits.weights)

    refits.generation.weight_synchronizer.sync_weights = lambda **_: stock_refit()
    with pytest.raises(AlignmentError, match=r"vision encoder is not the learner's. On 1 of its 1 ranks") as caught:
        refits.run()
    assert caught.value.code == "encoder-differs"


@pytest.mark.parametrize("frozen", [False, True])
def test_later_refits_are_compared_if_the_encoder_trains(frozen):
    refits = Refits("nano", frozen)
    first, stale = refits.run(), {"mlp1.3.weight": 1.1 * refits.weights["mlp1.3.weight"]}
    if frozen:
        assert refits.run(stale) == first
    else:
        with pytest.raises(AlignmentError, match=r"differ by up to 10\.\d%"):
            refits.run(stale)


def test_the_limit_can_be_set(monkeypatch):
    refits = Refits("nano")
    stale = {"mlp1.3.weight": 1.1 * refits.weights["mlp1.3.weight"]}
    monkeypatch.setenv(settings.MAX_ENCODER_GAP, "0.2")
    assert refits.run(stale) == pytest.approx(0.1, abs=0.01)
    monkeypatch.setenv(settings.MAX_ENCODER_GAP, "0.08")
    with pytest.raises(AlignmentError, match=rf"{settings.MAX_ENCODER_GAP} allows 8\.0%"):
        refits.run(stale)


def test_report_mode_measures_the_gap_and_goes_on(report_mode):
    assert Refits("nano").run() > 0.1  # vLLM's layer scales stay random after the dummy load
    assert report_mode["refuse", "image", "encoder-differs"] == 1 and report_mode["repair", "tensor", "layer-scale"]


def test_a_job_that_refits_in_another_way_is_told_that_nothing_was_compared(caplog):
    policy = job.gym_policy()
    job.step(
        policy, job.train_data([[job.message(framed(300), images=[photo(480, 640)]), job.message([6], "assistant")]])
    )
    assert "no   encoder comparison: no refit has passed" in caplog.text
