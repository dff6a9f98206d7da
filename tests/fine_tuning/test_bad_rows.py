"""The check of rows around AutoModel's real collator."""

import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.activation.edits import Edits
from nemo_automodel_patch.families.registry import family_of_model
from nemo_automodel_patch.integrations.automodel import bad_rows
from nemo_automodel_patch.integrations.automodel.bad_rows import CheckedCollator, NumberedDataset
from nemo_automodel_patch.tools.doctor import toy
from tests.support.checkpoints import bits
from tests.support.fine_tuning import Processor
from tests.support.omni import count_calls, stock

pytestmark = pytest.mark.each_release


def row(*sides, words=1):
    turns = []
    for side in sides:
        image = [{"type": "image", "image": Image.new("RGB", (side, side), "teal")}] if side else []
        turns.append({"role": "user", "content": [{"type": "text", "text": "w5 " * words}, *image]})
        turns.append({"role": "assistant", "content": [{"type": "text", "text": "w8 w9"}]})
    return {"conversation": turns}


@pytest.fixture(scope="module")
def model():
    return toy.build(sound=True)


@pytest.fixture(scope="module")
def collate():
    from nemo_automodel.components.datasets.vlm.collate_fns import nemotron_omni_collate_fn

    return partial(nemotron_omni_collate_fn, processor=Processor(), max_length=48)


def checked(model, collate, rows, **options):
    """Through a real loader, behind three other rows, and pickled as for a spawned worker."""
    parts = NumberedDataset([None] * 3 + rows), CheckedCollator(collate, family_of_model(model), "dataset")
    dataset, collator = pickle.loads(pickle.dumps(parts))
    order = [list(range(3, len(dataset)))]
    return next(iter(torch.utils.data.DataLoader(dataset, batch_sampler=order, collate_fn=collator, **options)))


def logits(model, batch):
    return model(**{name: value for name, value in batch.items() if name != "labels"}).logits


def test_a_healthy_batch_is_the_collators_own(model, collate):
    rows = [row(64), row(None), row(64, 64)]
    assert bits(checked(model, collate, rows)) == bits(collate(rows))


def test_the_error_names_the_row_from_a_worker_too(model, collate):
    rows = [row(64), row(64, 256)]
    with pytest.raises(AlignmentError, match="Row 4 of the dataset: 1 of 2 images"):
        checked(model, collate, rows, num_workers=1)


@pytest.mark.parametrize("bad", [row(160, words=30), row(160, 160)], ids=["no labels left", "masked"])
def test_a_bad_row_trains_nothing_and_leaves_the_others_and_the_towers_calls(
    model, collate, monkeypatch, warnings, bad
):
    monkeypatch.setenv("NEMO_AUTOMODEL_PATCH_MAX_MASKED", "0.5" if len(bad["conversation"]) > 2 else "0")
    rows = [bad, row(160)]
    rows[1]["conversation"][0]["content"][1]["image"].paste("red", (0, 0, 160, 160))
    batch, healthy = checked(model, collate, rows), collate([row(None), rows[1]])
    assert "Row 3 of the dataset" in warnings()
    assert (batch["labels"][0] == -100).all() and torch.equal(batch["labels"][1], healthy["labels"][1])
    calls = count_calls(model.vision_model)
    found = logits(model, batch)
    ours, calls[:] = list(calls), []
    with stock():
        wrong = logits(model, collate(rows))
    assert ours and ours == calls
    assert torch.equal(found[1], logits(model, healthy)[1])
    assert not torch.equal(wrong[1], found[1])  # stock gives the next row the cut image's features


def test_an_answer_that_spells_out_a_placeholder_trains_as_text(model):
    ids = torch.tensor([[2, 5, 3, 19, 18, 7]])
    made = {"input_ids": ids[:, :-1], "labels": ids.where(torch.arange(6) >= 3, -100)[:, 1:]}
    batch = CheckedCollator(lambda rows: dict(made), family_of_model(model), "dataset")(
        NumberedDataset([0]).__getitems__([0])
    )
    with stock():
        expected = logits(model, made)
    assert torch.equal(logits(model, batch), expected) and torch.equal(batch["labels"], made["labels"])


def test_videos_that_the_collator_joins_are_told_apart(model, collate):
    def video(*colours):
        frames = [Image.new("RGB", (64, 64), colour) for colour in colours]
        user = {"role": "user", "content": [{"type": "video", "video": frames}]}
        return {"conversation": [user, {"role": "assistant", "content": [{"type": "text", "text": "w8 w9"}]}]}

    rows = [video("red", "green", "blue"), video("white", "black", "teal", "pink")]
    with stock():
        expected = torch.cat([logits(model, collate([each])) for each in rows])
        assert not torch.equal(logits(model, collate(rows)), expected)  # a tubelet holds a frame of each
    assert torch.equal(logits(model, checked(model, collate, rows)), expected)


def test_report_mode_names_the_rows_and_trains_as_on_stock(model, collate, report_mode, warnings):
    rows, steps = [row(160), row(160, 160)], []

    class Recipe:
        model_parts, processor, _dp_allreduce = [model], None, staticmethod(lambda counts: 2 * counts)
        dataloader = torch.utils.data.DataLoader(rows, batch_size=2, collate_fn=collate)

        def load_checkpoint(self):
            pass

        def _run_train_optim_step(self, batches):
            steps.append(logits(model, *batches))
            return SimpleNamespace(metrics={})

    bad_rows.install(SimpleNamespace(BaseRecipe=Recipe), Edits())
    (recipe := Recipe()).load_checkpoint()
    (batch,) = recipe.dataloader
    metrics = recipe._run_train_optim_step([batch]).metrics
    with stock():
        torch.testing.assert_close(batch, collate(rows), rtol=0, atol=0)
        assert torch.equal(steps[0], logits(model, collate(rows)))
    assert "Rows 0, 1 of the dataset" in warnings() and report_mode == {("refuse", "image", "truncated"): 1}
    assert {name: value for name, value in metrics.items() if value} == {"images/would_refuse": 2}  # on two ranks
