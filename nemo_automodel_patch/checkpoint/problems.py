"""One error for a list of faults."""

from collections.abc import Sequence

from ..errors import MAX_LISTED, CheckpointError, count, printable


def refuse(faults: Sequence[str], noun: str, verdict: str, remedy: str = "") -> None:
    """Raises, say, "2 tensors missing:" over the first few faults. Does nothing when there are none."""
    if not faults:
        return
    lines = [f"{count(len(faults), noun)} {verdict}:", *(f"  {printable(fault)}" for fault in faults[:MAX_LISTED])]
    if len(faults) > MAX_LISTED:
        lines.append(f"  ... and {len(faults) - MAX_LISTED} more")
    raise CheckpointError("\n".join([*lines, f"Fix: {remedy}"] if remedy else lines))
