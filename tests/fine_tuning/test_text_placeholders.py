"""Placeholders that the labels or the attention mask show to be no slots."""

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.tools.doctor import toy
from tests.support.composite import load
from tests.support.omni import CLOSE, IMAGE, OPEN, WORD, framed, padded, stock

pytestmark = pytest.mark.each_release
NO = -100
TEXT = {
    "padded after an opening token": ([WORD, OPEN, IMAGE, IMAGE], {"attention_mask": [1, 1, 0, 0]}),
    "an answer spells it out": ([WORD, WORD, OPEN, IMAGE, WORD], {"labels": [NO, NO, OPEN, IMAGE, WORD]}),
    "and closes it": ([WORD, WORD, OPEN, IMAGE, CLOSE], {"labels": [NO, NO, OPEN, IMAGE, CLOSE]}),
    "plain text, all labelled": ([WORD, OPEN, IMAGE, WORD], {"labels": [WORD, OPEN, IMAGE, WORD]}),
}
LOST = {
    "in the prompt": ([*framed(4), WORD], {"labels": [*[NO] * len(framed(4)), WORD]}),
    "under labels that copy the ids": (framed(4), {"labels": framed(4)}),
    "beside padding": ([*framed(4), IMAGE], {"attention_mask": [*[1] * len(framed(4)), 0]}),
}


@pytest.fixture(scope="module")
def own():
    return toy.build()


def batch(ids, others):
    return {name: torch.tensor([values]) for name, values in {"input_ids": ids, **others}.items()}


@pytest.mark.parametrize("case", TEXT)
def test_text_runs_as_on_stock(own, case):
    inputs = batch(*TEXT[case])
    with stock():
        expected = own(**inputs).logits
    assert torch.equal(own(**inputs).logits, expected)
    composite, no_slots = load(), torch.zeros_like(inputs["input_ids"], dtype=torch.bool)
    assert torch.equal(composite(**inputs).logits, composite(**inputs, media_token_validity_mask=no_slots).logits)
    with pytest.raises(AlignmentError):
        own(input_ids=inputs["input_ids"])


@pytest.mark.parametrize("case", LOST)
def test_an_image_that_was_lost_is_not_excused(own, case):
    with pytest.raises(AlignmentError, match="media were lost"):
        own(**batch(*LOST[case]))


def test_a_row_without_labels_does_not_hand_its_image_to_the_next(own):
    ids = torch.tensor([[*framed(4), WORD]] * 2)
    labels = torch.full_like(ids, NO)
    own(input_ids=ids, labels=labels)
    labels[1, -1] = WORD
    with pytest.raises(AlignmentError, match="1 image for 2 runs"):
        own(input_ids=ids, labels=labels, **padded((64, 64)))


def test_a_dummy_image_in_the_padding_keeps_stocks_bits(own):
    inputs = batch([WORD, *framed(4)], {"attention_mask": [1, *[0] * len(framed(4))]}) | padded((64, 64))
    with stock():
        expected = own(**inputs).logits
    assert torch.equal(own(**inputs).logits, expected)
