"""A prompt whose ids are edited between vLLM's real renderer and its engine, as NeMo-RL's server does."""

import asyncio
import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_automodel_patch.integrations.vllm import captured_record
from nemo_automodel_patch.integrations.vllm.offsets import Placement, locate
from tests.support.omni import stock
from tests.support.vllm_checkpoints import write_checkpoint
from tests.support.vllm_engine import IMAGE, one_token, prompt, start
from tests.support.vllm_images import photo

needs_vllm = pytest.mark.vllm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine(folder):
    return start(folder)


def edited(llm, edit, seeds=(0, 1)):
    (rendered,) = llm.renderer.render_cmpl([prompt([photo(512, 512, seed) for seed in seeds])])
    rendered["prompt_token_ids"] = edit(list(rendered["prompt_token_ids"]))
    return rendered


def send(engine, rendered):
    """The ids on which the engine would put each image's features."""
    engine[0].llm_engine.add_request(f"request-{len(engine[1].requests)}", rendered, one_token())
    while engine[0].llm_engine.has_unfinished_requests():
        engine[1].outputs = engine[0].llm_engine.step()
    request = engine[1].requests[-1]
    ranges = [feature.mm_position.extract_embeds_range() for feature in request.mm_features]
    return [(first, set(request.prompt_token_ids[first : last + 1])) for ((first, last),) in ranges]


@needs_vllm
@pytest.mark.parametrize(
    ("edit", "starts"),
    [
        (lambda ids: [5, 6, 7, *ids], [5, 264]),
        (lambda ids: ids[1:], [1, 260]),
        (lambda ids: [*ids[:260], 5, 6, *ids[260:]], [2, 263]),
        (lambda ids: [5] * 259 + ids, [261, 520]),  # the first image now stands just where the second did
    ],
)
def test_offsets_follow_a_prefix_that_grew_or_shrank(engine, edit, starts):
    right = [(first, {IMAGE}) for first in starts]
    with stock():
        assert send(engine, edited(engine[0], edit, seeds=starts)) != right
    assert send(engine, edited(engine[0], edit)) == right
    assert captured_record(engine[1].outputs[0]).token_counts == [256, 256]


@needs_vllm
@pytest.mark.parametrize("framed", [True, False])
def test_ranges_that_the_caller_made_are_checked_too(engine, framed):
    for prefix in ([], [5, 6, 7]):
        rendered = edited(engine[0], lambda ids, prefix=prefix: prefix + ids)
        rendered["mm_placeholders"]["image"] = [
            dataclasses.replace(place) if framed else type(place)(place.offset + 1, 256)
            for place in rendered["mm_placeholders"]["image"]
        ]
        assert send(engine, rendered) == [(len(prefix) + first, {IMAGE}) for first in (2, 261)]


@needs_vllm
@pytest.mark.parametrize(
    "edit", [lambda ids: ids[:100] + ids[101:], lambda ids: [5, *ids[:260], *ids]], ids=["cut", "3"]
)
def test_a_request_that_cannot_be_mended_is_refused_and_its_images_still_work(folder, edit):
    from vllm.exceptions import VLLMValidationError

    async def main():
        llm, core = start(folder, asynchronous=True)
        with pytest.raises(VLLMValidationError, match="no longer hold the 258 tokens of its image at 1"):
            await anext(llm.generate(edited(llm, edit), one_token(), "bad"))
        assert core.requests == [] and not llm.errored
        await anext(llm.generate(edited(llm, list), one_token(), "good"))
        return core.requests

    (request,) = asyncio.run(main())
    assert all(feature.data is not None for feature in request.mm_features)  # the engine has never had these pixels


@given(st.lists(st.tuples(st.integers(1, 3), st.text("ab", max_size=4), st.integers(-5, 30)), max_size=4))
def test_runs_are_found_wherever_they_are_said_to_be(runs):
    text, starts, spans = "", [], []
    for length, words, said in runs:
        starts.append(len(text := text + words))
        spans.append(Placement(f"<{'i' * length}>", max(said, spans[-1].start + len(spans[-1].ids)) if spans else said))
        text += spans[-1].ids
    assert locate(text, spans) == starts
    assert not runs or locate(text[:-1], spans) is None
