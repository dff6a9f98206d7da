"""What a real vLLM engine sampled, against what the learner computes for the same tokens. Both run in float32."""

import math
import random
import re

import pytest

from nemo_automodel_patch.integrations.vllm import captured_record
from tests.support import cpu_engine, vllm_engine
from tests.support.media_files import decoded, waveform
from tests.support.omni import stock
from tests.support.rollouts import EXACT, Learner, Request, sample, sampling, settings, start, trained
from tests.support.vllm_images import photo

pytestmark = pytest.mark.vllm

KINDS = ("nano", "super")
WRONG = 1e-3
STEPS = 14  # of a random history
A, B, C = (photo(180, 280, seed) for seed in range(3))
ALONE, SHRUNK = Request(image=(A,)), Request(image=(A, B, C))
VIDEO, SOUND = decoded(2), (waveform(9000), 16000)


def every_modality(kind):
    return Request(image=(A,), video=(VIDEO,), audio=(SOUND,) * (kind == "nano"))


@pytest.fixture(scope="module", autouse=True)
def _observed_with_the_patch():
    for kind in KINDS:
        settings(kind)


@pytest.mark.parametrize("caches", [False, True], ids=["no caches", "all caches"])
@pytest.mark.parametrize("kind", KINDS)
def test_images_video_and_sound_in_chunks_and_groups(kind, caches):
    llm, learner = start(kind, caches=caches, max_num_batched_tokens=64), Learner(kind)
    requests = [SHRUNK, Request(video=(decoded(3, 80, 48, seed=1),)), every_modality(kind), Request()]
    requests += [Request(audio=((waveform(700, seed=1), 8000), SOUND))] * (kind == "nano")
    assert learner.worst(llm, *requests) < EXACT

    (again,) = sample(llm, SHRUNK, n=3, max_tokens=4)
    assert len({tuple(each.token_ids) for each in again.outputs}) > 1
    assert len(again.prompt_token_ids) > 128 and bool(again.num_cached_tokens) == caches
    assert learner.gap(SHRUNK, again) < EXACT
    assert Learner(kind, trained(kind, 0, "mlp1")).gap(SHRUNK, again) > WRONG  # so a fault of the images would show


@pytest.mark.parametrize("way", vllm_engine.REFITS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_way_of_refitting(kind, way):
    """First after a dummy load, as NeMo-RL starts vLLM, and then with features of the old weights in the cache."""
    llm, request = start(kind, load_format="dummy"), every_modality(kind)
    for seed in range(2):
        vllm_engine.refit(llm, tensors := trained(kind, seed), way)
        assert Learner(kind, tensors).worst(llm, request, max_tokens=1) < EXACT


def test_stock_leaves_the_projector_behind_in_a_layerwise_refit():
    tensors = trained("nano", 0, "mlp1")
    with stock():
        vllm_engine.refit(llm := start("nano"), tensors, "layerwise")
        (output,) = sample(llm, ALONE)
    assert (Learner("nano", tensors).gap(ALONE, output) > WRONG) == (cpu_engine.release() < (0, 36))


def test_a_reload_that_leaves_the_encoder_as_it_was_does_not_end_the_engine():
    tensors = trained("nano", 0, "language_model")

    def after_a_reload():
        sample(llm := start("nano"), ALONE)
        vllm_engine.refit(llm, tensors, "reload")
        return sample(llm, ALONE)[0]

    with stock(), pytest.raises((AssertionError, RuntimeError), match="Encoder cache miss"):
        after_a_reload()
    assert Learner("nano", tensors).gap(ALONE, after_a_reload()) < EXACT


def test_two_tensor_parallel_ranks_are_refitted():
    llm = start("super", load_format="dummy", tensor_parallel_size=2)
    try:
        vllm_engine.refit(llm, tensors := trained("super", 0), "layerwise")
        assert Learner("super", tensors).worst(llm, every_modality("super"), max_tokens=1) < EXACT
    finally:
        llm.llm_engine.model_executor.shutdown()


def run(history, **options):
    """Sends requests to a new engine, and calls the methods that stand among them. Returns the last output."""
    llm = start("nano", **options)
    return [sample(llm, each)[0] if isinstance(each, Request) else each(llm) for each in history][-1]


def has_failed(output):
    """From 0.35 on, vLLM fails a request whose image has another length than the one in its encoder's cache."""
    return cpu_engine.release() >= (0, 35) and output.outputs[0].finish_reason == "error"


def evict_pixels(llm):
    llm.reset_mm_cache()


def evict_features(llm):
    llm.llm_engine.reset_encoder_cache()


NO_PIXEL_CACHE = {"mm_processor_cache_gb": 0}


@pytest.mark.parametrize(
    ("history", "options"),
    [
        ([ALONE, SHRUNK], NO_PIXEL_CACHE),
        ([ALONE, evict_pixels, SHRUNK], {}),
        ([ALONE, evict_pixels, evict_features, SHRUNK], {}),
    ],
    ids=["in the encoder's cache", "evicted from the processor's", "only in the prefix cache"],
)
def test_an_image_that_comes_at_another_size_gets_new_features(history, options):
    learner = Learner("nano")
    with stock():
        wrong = run(history, **options)
    right = run(history, **options)
    assert learner.gap(SHRUNK, right) < EXACT
    assert has_failed(wrong) or learner.gap(SHRUNK, wrong, captured_record(right)) > WRONG


TWINS = [Request(image=(photo(240, 240), photo(300, width))) for width in (290, 330)]  # for stock's first image


def first_logprob(output):
    return max(each.logprob for each in output.outputs[0].logprobs[0].values())


def test_an_image_that_stock_puts_on_two_grids_of_one_length_has_one():
    def second_answer(history):
        llm = start("nano", **NO_PIXEL_CACHE)
        return [sample(llm, each, temperature=0)[0] for each in history][-1]

    with stock():
        assert abs(first_logprob(second_answer(TWINS)) - first_logprob(second_answer(TWINS[1:]))) > 10 * EXACT
    right = second_answer(TWINS)
    assert captured_record(right)[0].grid == captured_record(second_answer(TWINS[:1]))[0].grid
    assert Learner("nano").gap(TWINS[1], right) < EXACT


def test_two_grids_from_a_renderer_without_the_package_get_their_own_features():
    def last_logprob(history):
        llm = start("nano", **NO_PIXEL_CACHE)
        for number, request in enumerate(history):
            with stock():
                (rendered,) = llm.renderer.render_cmpl([request.prompt()])
            llm.llm_engine.add_request(str(number), rendered, sampling(max_tokens=1, temperature=0))
            while llm.llm_engine.has_unfinished_requests():
                outputs = llm.llm_engine.step()
        return first_logprob(outputs[0])

    assert abs(last_logprob(TWINS) - last_logprob(TWINS[1:])) < EXACT


def test_a_request_that_is_too_long_leaves_its_images_usable():
    def too_long(llm):
        with pytest.raises(Exception, match="maximum model length"):
            sample(llm, Request(image=(A,), text="q" * 120))

    assert Learner("nano").gap(ALONE, run([too_long, ALONE])) < EXACT


def test_an_image_that_grows_does_not_end_the_engine():
    if cpu_engine.release() >= (0, 35):
        with stock():
            assert has_failed(run([SHRUNK, ALONE], **NO_PIXEL_CACHE))
    else:
        with stock(), pytest.raises(ValueError, match=r"Attempted to assign .* multimodal tokens"):
            run([SHRUNK, ALONE], **NO_PIXEL_CACHE)
    assert Learner("nano").gap(ALONE, run([SHRUNK, ALONE], **NO_PIXEL_CACHE)) < EXACT


def test_videos_of_two_shapes_that_arrive_together_are_not_padded():
    requests = [Request(video=(VIDEO,)), Request(video=(decoded(2, 80, 48),))]
    with stock():
        outputs = sample(start("nano", max_num_batched_tokens=256), *requests, max_tokens=1)
    assert (max(map(Learner("nano").gap, requests, outputs)) > WRONG) == (cpu_engine.release() < (0, 35))
    assert Learner("nano").worst(start("nano", max_num_batched_tokens=256), *requests, max_tokens=1) < EXACT


def random_history(seed):
    """Batches of requests that share a few items, evictions, and refits of some parts in some way."""
    draw = random.Random(seed)
    images = [A, B, C, photo(200, 220, 3), photo(60, 90, 4)]
    videos, sounds = [VIDEO, decoded(2, 80, 48, seed=1)], [SOUND, (waveform(4000, seed=1), 8000)]

    def request():
        if draw.random() < 0.7:
            return Request(image=tuple(draw.sample(images, draw.choice([1, 1, 3, 3, 2]))), text=draw.choice("qr"))
        return Request(video=(draw.choice(videos),), audio=tuple(draw.sample(sounds, draw.randint(0, 2))))

    for step in range(STEPS):
        yield [request() for _ in range(draw.randint(1, 2))]
        if draw.random() < 0.6:
            yield draw.choice([evict_pixels, evict_pixels, evict_features])
        if draw.random() < 0.3:
            parts = draw.choice(["", "mlp1", "sound", "vision", "language_model"])
            yield {"tensors": trained("nano", step, parts), "way": draw.choice(vllm_engine.REFITS)}


def answers(seed):
    """Yields each request of a random history with its output, and a learner that has the engine's weights."""
    llm, learner = start("nano", max_num_batched_tokens=96, max_model_len=192), Learner("nano")
    for event in random_history(seed):
        if callable(event):
            event(llm)
        elif isinstance(event, dict):
            vllm_engine.refit(llm, **event)
            learner = Learner("nano", event["tensors"])
        else:
            yield from ((*pair, learner) for pair in zip(event, sample(llm, *event, max_tokens=1), strict=True))


@pytest.mark.parametrize("seed", [0, 1])
def test_every_answer_in_a_random_history_is_right_and_not_so_on_stock(seed):
    records = []
    for request, output, learner in answers(seed):
        records.append(captured_record(output))
        assert learner.gap(request, output) < EXACT, f"answer {len(records)}"

    def worst_on_stock():
        with stock():
            found = list(answers(seed))
        if any(has_failed(output) for _, output, _ in found):
            return math.inf
        return max(learner.gap(*pair, record) for (*pair, learner), record in zip(found, records, strict=True))

    try:
        worst = worst_on_stock()
    except (AssertionError, RuntimeError, ValueError) as error:  # the engine has ended
        assert re.search("Encoder cache miss|Attempted to assign", str(error))
    else:
        assert worst > WRONG
