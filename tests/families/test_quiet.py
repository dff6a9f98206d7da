"""What never stops a job of a checked family, and what shows in `status()` when we cannot judge."""

import copy
import inspect
import types
from unittest import mock

import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.activation import installing
from tests.support import vision_models, vision_processors
from tests.support.omni import stock
from tests.support.vision_models import TOYS, batch_of, build, media_of, run, shared, text_of
from tests.support.vision_processors import ID

pytestmark = pytest.mark.automodel

ONE_EACH = ["qwen2.5-vl", "gemma4-moe", "mistral4", "kimi-vl", "llama-nemotron-vl"]
TAKE_EXCESS = ["gemma4-moe", "mistral4", "llama-nemotron-vl"]
SMALL, LARGE = (16, 16), (24, 60)
OFF = "NEMO_AUTOMODEL_PATCH_FAMILIES_OFF"


@pytest.fixture(autouse=True)
def nothing_noted_yet():
    with stock():
        pass


def runs_as_on_stock(name, batch, **ours):
    with torch.no_grad():
        found = run(shared(name), batch | ours)
        with stock():
            return torch.equal(found, run(shared(name), batch))


def with_response(batch, ids):
    """The batch with sampled `ids` after each row."""
    tails = {"input_ids": torch.tensor(ids), "attention_mask": 1, "mm_token_type_ids": 0}
    shape = len(batch["input_ids"]), len(ids)
    longer = {key: [value, torch.as_tensor(tails[key]).expand(shape)] for key, value in text_of(batch).items()}
    return batch | {key: torch.cat(parts, dim=1) for key, parts in longer.items()}


def image_ids(name):
    """All of a small image's tokens, frame included."""
    words = {ID[word] for word in ("a", "b", "c", "d", "<unk>")}
    return [token for token in batch_of(name, [SMALL])["input_ids"][0].tolist() if token not in words]


@pytest.mark.parametrize("name", ONE_EACH)
def test_sampled_placeholders_run(name):
    text, image, placeholder = batch_of(name, []), image_ids(name), ID[TOYS[name].placeholder]
    single = [token for token in image[:1] if token != placeholder] + image[-2:]
    for sampled in ([placeholder], [placeholder] * 5, image[:2], image[-2:], single):
        assert runs_as_on_stock(name, with_response(text, [5, *sampled, 6]))


@pytest.mark.parametrize("name", ONE_EACH)
def test_a_whole_image_of_placeholders_runs_where_the_batch_shows_that_it_is_none(name):
    lost = text_of(batch_of(name, [SMALL]))
    ids = lost["input_ids"]
    answer = with_response(batch_of(name, []), image_ids(name))
    labels = answer["input_ids"].where(torch.arange(answer["input_ids"].shape[1]) >= 3, -100)
    assert runs_as_on_stock(name, answer | {"labels": labels})
    assert runs_as_on_stock(name, lost | {"labels": torch.full_like(ids, -100)})
    assert runs_as_on_stock(name, lost | {"attention_mask": (ids != ID[TOYS[name].placeholder]).long()})
    assert runs_as_on_stock(name, lost, media_token_validity_mask=torch.zeros_like(ids, dtype=torch.bool))
    with pytest.raises(AlignmentError):
        run(shared(name), lost | {"labels": ids})  # labels that copy the ids say nothing


def test_token_types_tell_a_sampled_image_from_a_real_one():
    name = "gemma4-moe"
    assert runs_as_on_stock(name, with_response(batch_of(name, [LARGE]), image_ids(name)))
    assert runs_as_on_stock(name, with_response(batch_of(name, []), image_ids(name)))


def test_token_types_that_hide_an_image_from_gemmas_moe_raise():
    model, batch = shared("gemma4-moe"), batch_of("gemma4-moe", [SMALL])
    batch["mm_token_type_ids"] *= 0
    with stock():
        assert torch.equal(run(model, batch), run(model, batch | {"pixel_values": 1 - batch["pixel_values"]}))
    with pytest.raises(AlignmentError, match="`mm_token_type_ids` is not 1 on every slot"):
        run(model, batch)
    assert runs_as_on_stock("gemma4", batch)


@pytest.mark.parametrize("name", TAKE_EXCESS)
@pytest.mark.parametrize("row", [0, 1])
def test_a_masked_row_may_not_fit_unless_it_moves_the_image_of_one_that_trains(name, row):
    batch = batch_of(name, [SMALL], [SMALL])
    last = int((batch["input_ids"][row] == ID[TOYS[name].placeholder]).nonzero()[-1])
    for value in text_of(batch).values():
        value[row, last:] = 0
    labels = batch["input_ids"].clone()
    labels[row] = -100
    if row == 1:
        assert runs_as_on_stock(name, batch | {"labels": labels})
    with pytest.raises(AlignmentError):
        run(shared(name), batch if row == 1 else batch | {"labels": labels})


@pytest.mark.parametrize("name", ["qwen3.5-moe", *ONE_EACH[1:4]])
def test_automodels_dummy_image_runs_without_a_word(name, warnings):
    from nemo_automodel.components.datasets.vlm.fake_image import mask_fake_vision_tokens_batch

    batch = batch_of(name, [(56, 56)], [LARGE])
    mask_fake_vision_tokens_batch(batch, vision_processors.tokenizer(), [0])
    assert not batch["attention_mask"][0][batch["input_ids"][0] == ID[TOYS[name].placeholder]].any()
    assert run(shared(name), batch).isfinite().all() and warnings() == ""
    if name == "qwen3.5-moe":  # we mend its positions, which test_positions.py covers
        batch["position_ids"] = torch.zeros(3, *batch["input_ids"].shape, dtype=torch.long)
    with stock():
        expected = run(shared(name), batch)
    assert torch.equal(run(shared(name), batch), expected)


@pytest.mark.parametrize("name", ["qwen3.5", *TAKE_EXCESS])
def test_a_dummy_image_without_placeholders_runs(name, warnings):
    assert runs_as_on_stock(name, batch_of(name, []) | media_of(batch_of(name, [SMALL])))
    assert "taken for a dummy image" in warnings()


def test_padding_tiles_are_no_excess():
    name = "llama-nemotron-vl"
    batch = batch_of(name, [SMALL])
    batch["pixel_values"] = batch["pixel_values"].repeat(2, 1, 1, 1)
    assert runs_as_on_stock(name, batch | {"image_flags": torch.tensor([[0], [1]])})
    with pytest.raises(AlignmentError):
        run(shared(name), batch | {"image_flags": [0, 1]})  # the model ignores a list


@pytest.mark.parametrize("name", ["gemma4", "mistral3", "kimi-vl"])
def test_images_without_frames_may_share_a_run(name):
    batch = batch_of(name, [SMALL, LARGE])
    kept = batch["input_ids"][0] == ID[TOYS[name].placeholder]
    kept[0] = True
    assert runs_as_on_stock(name, batch | {key: value[:, kept] for key, value in text_of(batch).items()})


def test_kimi_k25_expands_single_placeholders_itself():
    batch = batch_of("kimi-k2.5", [SMALL, LARGE])
    slots = batch["input_ids"][0] == ID["<|media_pad|>"]
    kept = ~(slots & slots.roll(1))
    assert runs_as_on_stock("kimi-k2.5", batch | {key: value[:, kept] for key, value in text_of(batch).items()})


@pytest.mark.parametrize(
    ("ids", "pixels", "cause"),
    [([(16, 24)], [(24, 16)], "transposed"), ([(16, 24), (24, 16)], [(24, 16), (16, 24)], "reordered"),
     ([(16, 16), (32, 16)], [(32, 16), (16, 16)], "reordered"), ([(16, 32)], [(8, 64)], "resized")],
)  # fmt: skip
def test_mistrals_lines_show_shapes_that_the_counts_do_not(ids, pixels, cause):
    batch = text_of(batch_of("mistral4", ids)) | media_of(batch_of("mistral4", pixels))
    with stock():
        run(shared("mistral4"), batch)
    with pytest.raises(AlignmentError) as raised:
        run(shared("mistral4"), batch)
    assert raised.value.code == cause


def test_mistral_in_a_vocabulary_of_another_order_runs():
    batch = batch_of("mistral4", [SMALL, LARGE])
    batch["input_ids"][batch["input_ids"] == ID["[IMG_END]"]] = 11
    assert runs_as_on_stock("mistral4", batch)


@pytest.mark.each_release
@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma4", "mistral3"])
def test_cached_generation_gives_stocks_tokens_even_when_they_are_placeholders(name):
    model, batch, script = shared(name), batch_of(name, [SMALL]), image_ids(name)[-4:]
    prompt = batch["input_ids"].shape[1]

    def generate():
        return model.generate(
            **batch, max_new_tokens=4, output_logits=True, return_dict_in_generate=True,
            prefix_allowed_tokens_fn=lambda _, ids: [script[len(ids) - prompt]],
        )  # fmt: skip

    found = generate()
    with stock():
        assert all(map(torch.equal, found.logits, generate().logits))
    assert found.sequences[0, prompt:].tolist() == script


def test_a_video_beside_an_image_runs(warnings):
    processor, frames = vision_processors.qwen_processor("Qwen3VLProcessor"), torch.rand(4, 3, 16, 24)
    text = f"a {vision_processors.QWEN_IMAGE} b <|vision_start|><|video_pad|><|vision_end|> c"
    options = {"do_sample_frames": False, "do_rescale": False, "return_tensors": "pt"}
    batch = dict(processor(text=[text], images=[torch.rand(3, 16, 16)], videos=[frames], **options))
    assert runs_as_on_stock("qwen3-vl", batch) and warnings() == ""


def test_embeddings_hold_their_images_already(warnings):
    model, batch = shared("qwen2.5-vl"), batch_of("qwen2.5-vl", [SMALL])
    embeds = model.get_input_embeddings()(batch["input_ids"])
    assert runs_as_on_stock("qwen2.5-vl", {"inputs_embeds": embeds}) and warnings() == ""
    assert runs_as_on_stock("qwen2.5-vl", {"inputs_embeds": embeds, **media_of(batch)})
    assert "NOT checked: its pixels came without a plain tensor of `input_ids`" in warnings()


def test_an_unknown_form_warns_once_and_shows_in_status(warnings):
    batch = text_of(batch_of("gemma4", [SMALL])) | {"image_embeds": torch.zeros(64, 32)}
    for _ in range(2):
        run(shared("gemma4"), batch)
    status = nemo_automodel_patch.status()["gemma4"]
    assert warnings().count("its images may have come in `image_embeds`") == 1
    assert status.state == "live" and status.detail.count("`image_embeds`") == 1
    assert runs_as_on_stock("gemma4", batch)


def test_the_first_batch_says_once_that_the_check_is_live(caplog, monkeypatch):
    model, batch = shared("gemma4"), batch_of("gemma4", [])
    monkeypatch.setattr(installing.PROGRESS["gemma4"], "logged", False)
    with caplog.at_level("INFO", "nemo_automodel_patch"):
        for _ in range(2):
            run(model, batch)
    assert caplog.text.count("gemma4 is live in process") == 1


def test_a_config_that_we_cannot_read_warns(warnings, monkeypatch):
    monkeypatch.setattr(shared("gemma4").config, "boi_token_id", None)
    assert runs_as_on_stock("gemma4", text_of(batch_of("gemma4", [SMALL])))
    assert "its config has no `boi_token_id`" in warnings()


def test_a_pipelines_first_stage_checks_the_images_that_were_left_on_it():
    from nemo_automodel.components.datasets.vlm.pp_media import prepare_vlm_media_for_pp, stage_vlm_media_for_pp

    model, pipeline = build("kimi-vl"), types.SimpleNamespace(info=mock.Mock(has_first_stage=True, stages=[]))

    def step(*sizes):
        batch = text_of(batch_of("kimi-vl", [SMALL], [LARGE])) | media_of(batch_of("kimi-vl", *sizes))
        batch = prepare_vlm_media_for_pp(batch, batch_size=2, n_microbatches=2)
        with stage_vlm_media_for_pp(pipeline, [model], batch):
            return [model(ids[None]) for ids in batch["input_ids"]]

    assert len(step([SMALL], [LARGE])) == 2
    with pytest.raises(AlignmentError, match="The image does not fit"):
        step([SMALL], [SMALL])


def test_the_setting_turns_single_families_off(monkeypatch):
    monkeypatch.setenv(OFF, "Gemma4, qwen-vl")
    for name in ("gemma4", "qwen2.5-vl"):
        assert runs_as_on_stock(name, text_of(batch_of(name, [SMALL])))
    assert runs_as_on_stock("qwen3.5-moe", batch_of("qwen3.5-moe", [LARGE]))
    with pytest.raises(AlignmentError):
        run(shared("mistral3"), text_of(batch_of("mistral3", [SMALL])))
    status = nemo_automodel_patch.status()
    assert (status["qwen3.5"].state, status["qwen3.5"].detail) == ("off", f"{OFF} has qwen-vl")
    assert status["mistral3"].state == "live"


def test_transformers_class_is_checked_only_where_automodel_loaded_it():
    loaded, lost = shared("qwen2.5-vl"), text_of(batch_of("qwen2.5-vl", [SMALL]))
    own = next(cls for cls in type(loaded).__mro__ if "forward" in vars(cls))
    direct = own(loaded.config).eval()
    with stock():
        expected = run(direct, lost)
    assert own.__module__.startswith("transformers.") and torch.equal(run(direct, lost), expected)


@pytest.mark.each_release
@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma4"])
def test_a_loaded_model_stays_checked_when_it_is_copied_and_its_forward_replaced(name):
    """Liger and pipelines do so."""
    config = TOYS[name].config()
    config.architectures = ["Gemma4ForConditionalGeneration"] * (name == "gemma4") or None
    model = copy.deepcopy(vision_models.load(config, use_sdpa_patching=False))
    model.forward = types.MethodType(lambda self, input_ids, **others: "ran", model)
    assert model(**batch_of(name, [SMALL])) == "ran"
    with pytest.raises(AlignmentError):
        model(batch_of(name, [SMALL])["input_ids"])


def test_a_compiled_model_is_checked(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")
    monkeypatch.setattr(torch._dynamo.config, "disable", False)
    for name in ("mistral3", "mistral3-hf"):
        with pytest.raises(AlignmentError):
            torch.compile(shared(name), backend="eager")(**text_of(batch_of(name, [SMALL])))


def test_automodels_retrieval_encoder_still_finds_the_arguments_of_forward():
    model = shared("llama-nemotron-vl")
    with stock():
        expected = inspect.getfullargspec(model.forward).args
    assert "run_dummy_vision" in expected and inspect.getfullargspec(model.forward).args == expected


def test_a_whole_run_that_a_policy_may_have_sampled_gets_a_warning(warnings, fresh_job):
    from tests.support import nemo_rl_job as job

    model, ids = shared("qwen2.5-vl"), batch_of("qwen2.5-vl", [SMALL])["input_ids"]
    job.model_forward(model, job.train_data([[job.message([2]), job.message(ids[0].tolist(), "assistant")]]))
    assert "the policy may have sampled them" in warnings()
    with pytest.raises(AlignmentError, match="0 images for 1 run"):  # the same process, outside of NeMo-RL
        run(model, {"input_ids": ids})


def test_the_remedy_names_nothing_that_only_omni_has():
    with pytest.raises(AlignmentError, match="one processor call") as raised:
        run(shared("qwen2.5-vl"), text_of(batch_of("qwen2.5-vl", [SMALL])) | media_of(batch_of("qwen2.5-vl", [LARGE])))
    assert raised.value.code == "resized" and "reproduce" not in str(raised.value)
