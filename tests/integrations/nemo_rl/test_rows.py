"""From a message to `forward`: what is a slot, what stops a run, and what stays as it was."""

import http.server
import threading

import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError, settings
from tests.support import nemo_rl_job as job
from tests.support.nemo_rl_job import CLOSE, IMAGE, OPEN, message
from tests.support.omni import SOUND, SOUND_OPEN, assert_same_bits, framed, stock
from tests.support.reference import toy_checkpoint
from tests.support.vllm_images import data_url, encoded, logo, photo

pytestmark = pytest.mark.automodel


@pytest.fixture(autouse=True)
def policy(_each_test_is_a_job):
    sent.policy = job.gym_policy()


def sent(logs, masked=()):
    """The batch that the driver sends its workers."""
    return job.sent(sent.policy, job.train_data(logs, masked))


def pixels_of(message):
    return job.train_data([[message, job.message([6], "assistant")]])["pixel_values"].as_tensor()


def log(response=(6, 7), prompt=None, seed=0):
    """A 480x640 image takes 300 placeholders."""
    return [message(prompt or framed(300), images=[photo(480, 640, seed)]), message(list(response), "assistant")]


def text(prompt, response=(6, 7)):
    return [message(prompt), message(list(response), "assistant")]


def lose_pixels(rows):
    return [{key: rows[0][key] for key in ("role", "content", "token_ids")}, *rows[1:]]


def trained(model, data):
    """Logits, and the gradients of a loss that is masked as NeMo-RL masks it."""
    model.zero_grad(set_to_none=True)
    seen = job.forward(model, data)
    weights = data["token_mask"] * data["sample_mask"][:, None]
    (seen.logits.float().logsumexp(-1) * weights).sum().backward()
    seen.bits = {"logits": seen.logits.detach()} | {
        n: p.grad for n, p in model.named_parameters() if p.grad is not None
    }
    return seen


def is_text(model, seen, data, token):
    """Which of these tokens reached the language model as their own embedding."""
    found = seen.lm["inputs_embeds"][data["input_ids"] == token]
    return (found == model.get_input_embeddings().weight[token]).all(dim=-1).tolist()


def test_healthy_data_changes_no_bit_and_no_argument(model):
    def run():
        return trained(model, sent([log(), text([5, 6]), log(seed=1)], masked=[2]))

    with stock():
        expected = run()
    found = run()
    assert_same_bits(found.bits, expected.bits)
    assert found.lm.keys() == expected.lm.keys() - {"num_frames"} and len(found.images) == 2


def test_a_loose_placeholder_in_prose_is_text(model):
    def data():
        return sent([log(prompt=[5, IMAGE, *framed(300)])])

    with stock(), pytest.raises(RuntimeError):
        job.forward(model, data())
    seen = job.forward(model, data())
    assert is_text(model, seen, data(), IMAGE) == [True] + [False] * 300
    assert not {"media_slots", "media_token_validity_mask", "image_record"} & seen.lm.keys()


@pytest.mark.parametrize("sampled", [[IMAGE], [OPEN, IMAGE], [OPEN, IMAGE, IMAGE, CLOSE]], ids=len)
def test_sampled_placeholders_are_text(model, sampled):
    def data():
        return sent([log(response=sampled), text([5], response=[*sampled, SOUND_OPEN, SOUND])])

    with stock(), pytest.raises(RuntimeError):
        job.forward(model, data())
    seen = job.forward(model, data())
    assert is_text(model, seen, data(), IMAGE) == [False] * 300 + [True] * 2 * sampled.count(IMAGE)


def test_a_text_only_job_may_sample_placeholders_and_changes_no_bit(model):
    def run():
        return trained(model, sent([text([5], response=[OPEN, IMAGE, CLOSE, SOUND_OPEN, SOUND])])).bits

    settings.set_job("")
    sent.policy = job.policy(None)

    with stock():
        expected = run()
    assert_same_bits(run(), expected)


def test_a_masked_row_that_lost_its_media_runs_and_trains_nothing(model):
    def data(second):
        return sent([second, log()], masked=[0])

    with stock(), pytest.raises(RuntimeError):
        job.forward(model, data(lose_pixels(log())))
    found, expected = trained(model, data(lose_pixels(log()))), trained(model, data(text([5] * 304)))
    assert_same_bits(found.bits | {"logits": found.logits[1]}, expected.bits | {"logits": expected.logits[1]})


def test_the_composite_model_is_fed_like_automodels_own():
    model = nemo_automodel_patch.NemotronHOmniForCausalLM.from_pretrained(toy_checkpoint("super"))
    sent.policy = job.gym_policy(processor=job.SUPER)
    prompt = message(framed(494, 300), images=[photo(768, 1024), photo(640, 480)], processor=job.SUPER)
    data = sent([[prompt, message([OPEN, IMAGE], "assistant")]])
    images = []
    with model.vision_model.register_forward_pre_hook(lambda _, args: images.extend(args[0])):
        assert job.model_forward(model, data).logits.isfinite().all()
    assert [image[0].numel() // 1024 for image in images] == [494, 300]


def test_a_model_without_strict_insertion_gets_no_field_of_ours_and_a_warning(warnings):
    class OwnCode(torch.nn.Module):
        def forward(self, **arguments):
            return arguments

    assert not {"image_record", "media_seals"} & job.model_forward(OwnCode(), sent([log()])).keys()
    assert "OwnCode has no strict insertion" in warnings()


def test_a_small_clear_patch_is_repaired():
    image = photo(512, 512).convert("RGBA")
    image.putpixel((9, 9), (0, 0, 0, 0))
    made = message(framed(256), images=[data_url(encoded(image))])
    assert pixels_of(made)[0, :, 9, 9].min() > 1.9


def test_a_downloaded_logo_keeps_its_transparency(tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(logo())

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            made = message(framed(256), images=[f"http://127.0.0.1:{server.server_port}/logo.png"])
        finally:
            server.shutdown()
    assert pixels_of(made)[0, :, 0, 0].min() > 1.9


def test_another_model_gets_stock_messages_and_arguments():
    class Other(torch.nn.Module):
        def forward(self, **arguments):
            self.names = arguments.keys()

    job.declare_for_gym({})

    def run():
        made = message(framed(494), images=[photo(768, 1024)], processor=job.OTHER)
        job.model_forward(model := Other(), job.train_data([[made, message([OPEN, IMAGE], "assistant")]]))
        return made.keys(), made["imgs_sizes"].as_tensor().tolist(), model.names

    with stock():
        expected = run()
    assert run() == expected


def test_pixels_lost_in_transport_stop_the_run(model):
    with stock():
        assert not job.forward(model, sent([lose_pixels(log())])).images
    with pytest.raises(AlignmentError, match=r"sample 1, turn 0, image 0: 300 placeholders at 2\.\.301, but no image"):
        sent([log(), lose_pixels(log())])


@pytest.mark.parametrize("prompt", [framed(7), framed(300)[:4], [5]], ids=["misfit", "cut", "no placeholders"])
def test_a_masked_row_whose_image_does_not_fit_still_visits_the_tower(model, prompt):
    data = job.train_data([log(prompt=prompt), log(seed=1)], masked=[0])
    ids, batch = data["input_ids"].clone(), job.sent(sent.policy, data)
    seen = job.forward(model, batch)
    assert len(seen.images) == 2 and batch["sample_mask"].tolist() == [0, 1] and torch.equal(data["input_ids"], ids)
    assert torch.equal(seen.logits[1], job.forward(model, sent([text([5]), log(seed=1)])).logits[1])


def test_rows_that_trade_images_of_one_size_are_caught_by_their_records(model):
    def data():
        made = sent([log(seed=0), log(seed=1)])
        made["pixel_values"] = made["pixel_values"].slice([1, 0])
        return made

    with stock():
        job.forward(model, data())
    with pytest.raises(
        AlignmentError, match="row 0, image 0: these are the pixels of the generator's image 1"
    ) as caught:
        job.forward(model, data())
    assert caught.value.code == "swapped"


def test_forward_itself_catches_one_pixel_that_changed_on_the_way(model):
    def data():
        made = sent([text([5]), log(), log(seed=1)])
        next(made["pixel_values"].slice([2]).iter_logical_segments())[0, 0, 100, 100] += 0.05
        return made

    with stock():
        job.forward(model, data())
    with pytest.raises(AlignmentError, match=r"row 2, image 1: .* changed since they were sealed") as caught:
        job.forward(model, data())
    assert "insertion/check.py" in "".join(str(entry.path) for entry in caught.traceback)


def test_an_image_cannot_fill_the_slots_of_another_row(model):
    with stock():
        logs = [log(prompt=[5]), text(framed(300))]
        job.forward(model, sent(logs))
    with pytest.raises(AlignmentError, match="sample 0, turn 0, image 0: no placeholders"):
        sent(logs)


def test_a_twin_grid_is_refused_unless_the_engines_were_seen_to_give_one():
    with pytest.raises(AlignmentError, match=r"sample 0, turn 0, image 0: .*62x64") as caught:
        sent([[message(framed(992), images=[photo(1024, 1024)]), message([6], "assistant")]])
    assert caught.value.code == "ambiguous-grid"


@pytest.mark.parametrize("file", [b"<html>", logo()[:300], b""], ids=["no image", "cut", "empty"])
def test_an_unreadable_image_has_a_code_and_a_fix_and_can_be_masked(file, monkeypatch):
    def logs():
        return [log(), [message(framed(256), images=[data_url(file)]), message([6], "assistant")]]

    with stock(), pytest.raises(OSError, match=r"cannot identify|truncated"):
        logs()
    with pytest.raises(AlignmentError, match=r"(?s)sample 1, turn 0, image 0: .*Fix: mend or drop the row") as caught:
        sent(logs())
    assert caught.value.code == "unreadable"
    monkeypatch.setenv(settings.MAX_MASKED, "0.5")
    assert sent(logs())["sample_mask"].tolist() == [1, 0]


def test_messages_that_reach_the_model_unflattened_cannot_train(model):
    logs = [log()]
    with stock():
        data = job.train_data(logs)
    with pytest.raises(AlignmentError, match="Pixels must be shaped"):
        job.forward(model, data)
    with stock(), pytest.raises((RuntimeError, ValueError, IndexError, AssertionError)):
        job.forward(model, data)


def test_supers_processor_is_recognised():
    with stock():
        assert not job.rl("data.multimodal_utils").uses_image_placeholder(job.SUPER)
    assert job.rl("data.multimodal_utils").uses_image_placeholder(job.SUPER)
    job.gym_policy(processor=job.SUPER)
    assert pixels_of(message(framed(494), images=[photo(768, 1024)], processor=job.SUPER))[0, 0].numel() == 494 * 1024
