"""Finds placeholders that are only text, because they lie in the padding or the model is trained to write them."""

from collections.abc import Mapping

import numpy as np

from ..core.runs import Tokens, find_runs

IGNORE = -100
_TEXT = -1


def without_text(
    ids: np.ndarray, kinds: Mapping[Tokens, bool], attention_mask: np.ndarray | None, labels: np.ndarray | None
) -> np.ndarray:
    """A copy of `ids`, [rows, length], in which each placeholder that is only text has another id.

    Args:
        kinds: each placeholder, and whether the batch has media for it.
        labels: not shifted.
    """
    kept = ids.copy()
    if attention_mask is not None:
        kept[attention_mask == 0] = _TEXT
    if labels is None:
        return kept
    for tokens, has_media in kinds.items():
        for run in find_runs(kept, tokens, has_media=False):
            own, span = labels[run.row], slice(run.start, run.start + run.length)
            # If the labels merely copy the ids, a framed run without pixels stays an error: its image was lost.
            telling = not (run.opened and run.closed) or (own[1 : run.start] == IGNORE).any()
            idle = not has_media and (own == IGNORE).all()  # with media, its image might pass to another row
            if idle or (telling and (own[span] == tokens.placeholder).all()):
                kept[run.row, span] = _TEXT
    return kept
