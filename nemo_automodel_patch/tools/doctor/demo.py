"""The `demo` command: shows how stock and patched AutoModel treat the same mismatches, side by side."""

import argparse
import importlib.util
import shutil
import tempfile
import textwrap
from itertools import zip_longest
from pathlib import Path

from PIL import Image

from ..common import quietly


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="*", type=Path, metavar="IMAGE", help="one or two image files of your own")


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.images) > 2:
        raise ValueError(f"the demo takes one or two images, not {len(arguments.images)}")
    if missing := [name for name in ("nemo_automodel", "timm") if importlib.util.find_spec(name) is None]:
        raise ValueError(f"the demo builds AutoModel's own Omni class, and needs {' and '.join(missing)}")
    with tempfile.TemporaryDirectory() as folder, quietly():
        from .comparison import compare

        images = arguments.images or _own_images(Path(folder))
        comparisons = list(compare(images[0], images[-1]))

    width = max(36, (min(shutil.get_terminal_size((120, 0)).columns, 180) - 5) // 2)
    print(f"AutoModel's Nemotron Omni at toy size, on {' and '.join(image.name for image in images)}\n")
    print(_side_by_side("STOCK", "PATCHED", width))
    for each in comparisons:
        print(f"\n{each.name}: runs of {each.placeholders} placeholders, images of {each.features} features")
        print(_side_by_side(each.stock, each.patched, width))
    return 0


def _own_images(folder: Path) -> list[Path]:
    fractal = Image.effect_mandelbrot((640, 640), (-2.0, -1.3, 0.6, 1.3), 60)
    gradients = [Image.linear_gradient("L"), Image.radial_gradient("L"), Image.linear_gradient("L").rotate(90)]
    fractal.save(folder / "fractal.png")
    Image.merge("RGB", gradients).resize((800, 600)).save(folder / "gradient.jpg")
    return [folder / "fractal.png", folder / "gradient.jpg"]


def _side_by_side(left: str, right: str, width: int) -> str:
    columns = (
        [part for line in text.splitlines() for part in textwrap.wrap(line, width, subsequent_indent="    ")]
        for text in (left, right)
    )
    return "\n".join(f"  {a:{width}} | {b}".rstrip() for a, b in zip_longest(*columns, fillvalue=""))
