"""Tensors that were saved in blocks, against numpy's own slicing."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from nemo_automodel_patch.checkpoint import CheckpointError
from nemo_automodel_patch.checkpoint.blocks import Block, assemble
from nemo_automodel_patch.checkpoint.shard import Stored


@st.composite
def grids(draw):
    """For each axis, where it is cut. Equal cuts make empty blocks, as uneven shards do."""
    shape = draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    return [[0, *sorted(draw(st.lists(st.integers(0, size), max_size=2))), size] for size in shape]


def saved(folder, cuts, transposed=False):
    shape = [edges[-1] for edges in cuts]
    whole, blocks = np.arange(np.prod(shape), dtype=np.int16).reshape(shape), []
    for number, box in enumerate(itertools.product(*map(itertools.pairwise, cuts))):
        part = whole[tuple(slice(*ends) for ends in box)]
        part, axes = (part.T, tuple(range(part.ndim))[::-1]) if transposed else (part, None)
        (folder / f"rank-{number}").write_bytes(b"abc" + part.tobytes())
        blocks.append(Block(tuple(a for a, _ in box), Stored(folder / f"rank-{number}", 3, "I16", part.shape), axes))
    return whole, blocks


@given(grids(), st.booleans(), st.data())
def test_any_range_of_bytes_is_the_whole_tensors(tmp_path_factory, cuts, transposed, data):
    whole, blocks = saved(tmp_path_factory.mktemp("blocks"), cuts, transposed)
    tensor = assemble({"weight": data.draw(st.permutations(blocks))}, {})["weight"]
    start = data.draw(st.integers(0, whole.nbytes - 1))
    size = data.draw(st.integers(1, whole.nbytes - start))
    assert tensor.shape == whole.shape
    assert tensor.read_into(np.empty(size, np.uint8), start).tobytes() == whole.tobytes()[start : start + size]


@given(grids(), st.data())
def test_any_lost_or_repeated_block_is_refused(tmp_path_factory, cuts, data):
    whole, blocks = saved(tmp_path_factory.mktemp("blocks"), cuts)
    chosen = data.draw(st.sampled_from([block for block in blocks if block.stored.nbytes]))
    with pytest.raises(CheckpointError, match=f"{chosen.stored.path.name} overlap"):
        assemble({"weight": [*blocks, chosen]}, {"weight": whole.shape})
    assume(len(blocks) > 1)
    with pytest.raises(CheckpointError, match="no shard holds"):
        assemble({"weight": [block for block in blocks if block is not chosen]}, {"weight": whole.shape})
