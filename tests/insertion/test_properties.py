"""For any layout, each slot holds its own image's feature in order, or the call raises."""

import numpy as np
import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.core.runs import Tokens, find_runs
from nemo_automodel_patch.families.nemotron_omni import NemotronOmni
from nemo_automodel_patch.insertion.check import GLOBAL_IDS, check
from nemo_automodel_patch.insertion.packing import document_starts, partition
from nemo_automodel_patch.insertion.scatter import insert
from tests.support.omni import CLOSE, IMAGE, OPEN, WORD, rows

TOKENS = Tokens(IMAGE, OPEN, CLOSE)
FAMILY = NemotronOmni({"image": TOKENS}, cell=1)
TEXT = (-1, -1)

sizes = st.tuples(st.integers(1, 3), st.integers(1, 3))
fillers = st.lists(st.sampled_from([(WORD,), (WORD, IMAGE, WORD)]), max_size=2).map(lambda parts: sum(parts, ()))


def label(media):
    """Encodes each entry as (its number, the feature's number)."""
    return [torch.tensor([(n, k) for n, (h, w) in enumerate(media.data.sizes) for k in range(h * w)]).float()]


def labels(ids, entries, **arguments):
    if entries:
        arguments |= {"pixel_values": torch.zeros(len(entries), 3, 3, 3), "imgs_sizes": torch.tensor(entries)}
    placements = check(FAMILY, ids, arguments)
    return insert(torch.nn.Module(), torch.full((*ids.shape, 2), -1.0), placements, label).long()


@st.composite
def layouts(draw):
    """Rows of ids, the entries, each image's tile count, and the label that every token should get."""
    ids, expected, entries, tiles = [], [], [], []
    for images in draw(st.lists(st.lists(st.tuples(sizes, st.integers(1, 3)), max_size=3), min_size=1, max_size=3)):
        row, wanted = [WORD], [TEXT]
        for (height, width), count in images:
            filler = draw(fillers)
            features = [(len(entries) + tile, k) for tile in range(count) for k in range(height * width)]
            row += [OPEN, *[IMAGE] * len(features), CLOSE, *filler]
            wanted += [TEXT, *features, TEXT, *[TEXT] * len(filler)]
            entries += [(height, width)] * count
            tiles.append(count)
        ids.append(row)
        expected.append(wanted)
    ids = rows(*ids)
    return ids, entries, tiles, torch.tensor([row + [TEXT] * (ids.shape[1] - len(row)) for row in expected])


@given(layouts(), st.booleans())
def test_a_sound_layout_is_accepted_and_filled_in_order(layout, grouped):
    ids, entries, tiles, expected = layout
    assert torch.equal(labels(ids, entries, **({"num_patches": tiles} if grouped else {})), expected)


@settings(max_examples=500)
@given(st.lists(st.lists(st.integers(1, 6), max_size=2), min_size=1, max_size=2), st.lists(sizes, max_size=3))
def test_any_layout_is_filled_with_whole_images_or_raises(lengths, entries):
    ids = rows(*([WORD, *(token for n in row for token in [OPEN, *[IMAGE] * n, CLOSE])] for row in lengths))
    try:
        found = labels(ids, entries)
    except AlignmentError as error:
        event("raised")
        assert error.misfits
        assert [n for row in lengths for n in row] != [h * w for h, w in entries]
        return
    assert (found[ids != IMAGE] == -1).all()
    assert found[ids == IMAGE].tolist() == [[n, k] for n, (h, w) in enumerate(entries) for k in range(h * w)]
    for run in found[ids == IMAGE].split([n for row in lengths for n in row]):
        assert run[0, 1] == 0, "a run starts with the first feature of an image"
        assert len({entries[n] for n in run[:, 0].tolist()}) == 1, "only equal tiles share a run"


@given(layouts(), st.data())
def test_one_placeholder_more_or_fewer_raises(layout, data):
    ids, entries, tiles, _ = layout
    ids = [*ids.flatten().tolist(), OPEN, IMAGE, CLOSE]
    at = data.draw(st.sampled_from([index for index, token in enumerate(ids) if token == OPEN])) + 1
    ids[at : at + 1] = data.draw(st.sampled_from([[], [IMAGE, IMAGE]]))
    with pytest.raises(AlignmentError):
        labels(rows(ids), [*entries, (1, 1)], num_patches=[*tiles, 1])


@given(layouts(), st.integers(2, 4))
def test_context_parallel_shards_add_up_to_the_whole(layout, ranks):
    ids, entries, _, expected = layout
    padding = -ids.shape[1] % (2 * ranks)
    ids = torch.nn.functional.pad(ids, (0, padding))
    expected = torch.nn.functional.pad(expected, (0, 0, 0, padding), value=-1).flatten(0, 1)
    starts, flat = torch.arange(len(ids) + 1) * ids.shape[1], ids.flatten()
    found = torch.zeros_like(expected)
    for rank in range(ranks):
        held = partition(starts.numpy(), len(flat), ranks, rank)
        found[held] = labels(flat[held], entries, **{GLOBAL_IDS: flat}, cp_size=ranks, cp_rank=rank, cu_seqlens=starts)
    assert torch.equal(found, expected)


@given(st.lists(st.sampled_from([WORD, IMAGE, IMAGE, OPEN, CLOSE]), min_size=1, max_size=12), st.data())
def test_a_mask_decides_and_no_run_crosses_a_border(row, data):
    ids = np.array([row, row])
    valid = np.array(data.draw(st.lists(st.booleans(), min_size=ids.size, max_size=ids.size))).reshape(ids.shape)
    starts = data.draw(st.lists(st.integers(0, ids.size - 1), max_size=3))
    covered = np.zeros(ids.shape, dtype=int)
    for run in find_runs(ids, TOKENS, has_media=False, valid=valid, document_starts=starts):
        covered[run.row, run.start : run.start + run.length] += 1
        first = run.row * len(row) + run.start
        assert run.start + run.length <= len(row)
        assert not any(first < start < first + run.length for start in starts)
    assert np.array_equal(covered, (ids == IMAGE) & valid)


@pytest.mark.parametrize(
    "description",
    [
        {"cu_seqlens": [0, 3, 6, 8, 12]},
        {"cu_seqlens": [[0, 3, 6, 8, 12, -1000]]},
        {"cu_seqlens_padded": [0, 3, 6, 8, 12], "cu_seqlens": [0, 2, 5, 7, 9]},
        {"seq_lens": [[3, 3, -1000], [2, 4, -1000]]},
        {"seq_lens_padded": [3, 3, 2, 4], "seq_lens": [1, 1, 1, 1]},
        {"seq_idx": [[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1]]},
        {"position_ids": [[0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 2, 3]]},
    ],
    ids=str,
)
def test_each_description_of_packing_gives_the_same_documents(description):
    starts = document_starts({name: np.array(value) for name, value in description.items()}, (2, 6))
    assert {0, 6, *starts.tolist()} == {0, 3, 6, 8}
