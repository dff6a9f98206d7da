"""Renders the report of `parity` as one self-contained HTML page, with a plot of the gap by layer."""

from collections.abc import Iterator

from .. import pages
from . import verdict
from .gaps import FLOOR
from .verdict import Report


def render(report: Report) -> str:
    found = report["verdict"]
    return pages.document(
        f"Parity: {found['code']}",
        found | {"reason": " ".join(verdict.closing(report))},
        [verdict.overview(report), verdict.gain(report), *verdict.notes(report)],
        _plots(report),
        verdict.tables(report, every_layer=True),
    )


def _plots(report: Report) -> Iterator[str]:
    layers = [each for each in report["stages"] if each["code"] == "layer"]
    for title, of_routers in (("Gap by layer", False), ("Gap of the routers' scores by layer", True)):
        if stages := [each for each in layers if (each["part"] == verdict.ROUTING) == of_routers]:
            colours = {"gap": pages.ORANGE, "noise": pages.BLUE, "limit": pages.GREEN}
            series = {name: (colour, [each[name] for each in stages]) for name, colour in colours.items()}
            yield pages.plot(title, [str(each["layer"]) for each in stages], series, lowest=FLOOR / 250)
