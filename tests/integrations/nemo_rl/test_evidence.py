"""A job says PROTECTED only once its own steps have shown that, and takes it back when they show otherwise."""

import contextlib
import functools
import inspect
import logging
import sys
from collections import defaultdict

import pytest
import torch

from nemo_automodel_patch import AlignmentError, reporting, settings
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.vllm.engine import vllm_class
from tests.integrations.nemo_rl.test_plain import images_in
from tests.integrations.nemo_rl.test_reports import Engine, same
from tests.support import nemo_rl_job as job
from tests.support import vllm_checkpoints
from tests.support.omni import framed
from tests.support.vllm_images import data_url, encoded, photo

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("local_actors")]
CONTEXT = 200


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Its background is black, which no checkpoint states, so a job that has not observed it makes other pixels."""
    folder = vllm_checkpoints.write_checkpoint(tmp_path_factory.mktemp("checkpoint"), min_num_patches=16)
    background = {"image": {"rgba_background_color": [0, 0, 0]}}
    return Engine(folder, max_model_len=CONTEXT, mm_processor_cache_gb=0, media_io_kwargs=background)


@pytest.fixture(autouse=True)
def _small_images_and_every_line(monkeypatch, caplog):
    monkeypatch.setattr(job.Processor.image_processor, "min_num_patches", 16)
    caplog.set_level(logging.INFO, "nemo_rl.images")


def clear(seed):
    image = photo(320, 384, seed).convert("RGBA")
    image.paste((255, 0, 0, 0), (0, 0, 90, 90))
    return image


@functools.cache
def clear_url(seed):
    return data_url(encoded(clear(seed)))


class Job:
    """A job on one route, whose rollouts hold two transparent pictures that vLLM must shrink, or one."""

    def __init__(self, engine, learner, route, model):
        self.engine, self.route, self.model = engine, route, None if learner else model
        settings.set_job("")
        reporting.performed.clear()
        config = learner | {"generation": {"backend": "vllm", "vllm_cfg": {"max_model_len": CONTEXT}}}
        if route != "plain":
            job.declare_for_gym(config)
        self.policy = job.policy(config=config)
        job.vllm_generation([engine.llm]).prepare_for_generation()

    def rollout(self, pictures):
        if self.route == "plain":
            images = [clear(0)]  # two would be masked for their length
            job.respond(self.engine.generation, batch := job.plain_prompts([(images, "w3")], max_length=CONTEXT))
            return batch["message_log"][0]
        urls = list(map(clear_url, range(pictures)))
        prompt = job.gym_prompts(urls, 1)[0] if self.route == "deduplicated" else None
        return job.gym_rollout([self.engine.chat(urls)], prompt=prompt)

    def step(self, pictures=1, spoil=False):
        """Whether the learner trained on what vLLM saw. `spoil` changes a pixel on its way to AutoModel."""
        data, group = job.train_data([self.rollout(pictures)]), self.policy.worker_group

        def send(method, data, **options):
            if spoil and self.model:
                next(data[0]["pixel_values"].iter_logical_segments())[0, 0, 9, 9] += 1
            for shard in data if self.model else ():
                job.model_forward(self.model, shard)
            return job.Group.run_all_workers_sharded_data(group, method, data)

        group.run_all_workers_sharded_data = send
        with torch.no_grad():
            job.step(self.policy, data)
        return "pixel_values" in group.received[-1] and same(images_in(group.received[-1]), self.engine.saw())


def verdict(caplog):
    return next((each for each in caplog.messages[::-1] if "learner: " in each), "").rpartition("\n")[2]


LEARNERS = pytest.mark.parametrize("learner", [job.MEGATRON, {}], ids=["Megatron", "AutoModel"])
ROUTES = pytest.mark.parametrize("route", ["plain", "gym", "deduplicated"])


@LEARNERS
@ROUTES
def test_it_is_predicted_at_the_start_and_confirmed_by_the_first_step_with_media(engine, learner, route, model, caplog):
    running = Job(engine, learner, route, model)
    job.step(running.policy, job.train_data([[job.message([5]), job.message([6], "assistant")]]))
    assert verdict(caplog).startswith("PREDICTED") and "yes" not in caplog.text and not running.policy.protected
    assert running.step(2) and verdict(caplog) == "PROTECTED" and running.policy.protected
    assert "yes  the generator's pixels" in caplog.text and ("yes  the seal" in caplog.text) == (not learner)
    assert running.step(1) and caplog.text.count("\nPROTECTED") == 1


def test_a_kind_that_the_config_did_not_show_withdraws_it_too(engine, model, caplog):
    from tests.integrations.nemo_rl.test_video_and_sound import unrecorded

    running = Job(engine, job.MEGATRON, "plain", model)
    running.step()
    job.step(running.policy, job.train_data([unrecorded(framed(6, 6, 6))]))
    assert verdict(caplog) == "NOT FULLY PROTECTED: it lacks the generator's video."


def hooks(model):
    """Yields the name of each of our wrappers in NeMo-RL, in `forward` and in vLLM's capture, while it is taken out.

    It is then as if upstream had stopped calling that function: the patch still reads as live.
    """
    modules = [module for name, module in sys.modules.items() if name.startswith("nemo_rl.")]
    classes = {job.actor_class(each) for module in modules for each in vars(module).values() if _is_class(each)}
    classes |= {type(model), vllm_class("v1.engine.input_processor", "InputProcessor")}
    spaces = [*modules, *classes, job.rl("data.processors").PROCESSOR_REGISTRY]
    places = defaultdict(list)
    for space in spaces:
        for name, value in (space if isinstance(space, dict) else vars(space)).items():
            if inspect.isfunction(value) and "nemo_automodel_patch" in value.__code__.co_filename:
                places[value].append((space, name))
    for wrapper in (each for each in places if hasattr(each, "__wrapped__")):
        with pytest.MonkeyPatch.context() as changes:
            for space, name in places[wrapper]:
                (changes.setitem if isinstance(space, dict) else changes.setattr)(space, name, wrapper.__wrapped__)
            yield wrapper.__qualname__


def _is_class(value):
    is_actor = type(value).__name__.startswith("ActorClass(")
    return is_actor or (isinstance(value, type) and value.__module__.startswith("nemo_rl."))


@pytest.mark.one_vllm
@LEARNERS
@ROUTES
def test_without_any_one_hook_no_job_that_trains_on_a_wrong_item_ends_protected(engine, learner, route, model, caplog):
    Job(engine, learner, route, model).step()  # imports all that the job needs
    wrong, right, taken_out = set(), set(), []
    for hook in hooks(model):
        taken_out.append(hook)
        for options in ({"pictures": 1}, {"pictures": 2}, {"spoil": True}):
            caplog.clear()
            with contextlib.suppress(
                AlignmentError, UnsupportedUpstreamError, AssertionError, RuntimeError, ValueError
            ):
                running = Job(engine, learner, route, model)
                if not running.step(**options):
                    wrong.add((hook, verdict(caplog), running.policy.protected))
                else:
                    right.add(hook)
    assert {each for each in wrong if each[1] == "PROTECTED" or each[2]} == set()
    assert len(set(taken_out) - right) >= 2, "some hooks must be missed when they are out, or this proves nothing"
