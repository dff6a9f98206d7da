"""What each of NeMo-RL's dataset loaders does to a row before the generator or the learner sees it."""

from dataclasses import dataclass
from typing import Literal

from PIL import Image

from ...core.images import Size
from ...media.files import is_inline, is_remote
from ...media.image.sources import upright
from .columns import Source
from .rows import DatasetRow


@dataclass(frozen=True)
class Loader:
    """Describes how a dataset loader changes rows and images. The default changes nothing.

    Attributes:
        exif: whether the EXIF block is "kept", "applied" for both sides, or "dropped" unread.
        opaque: whether images are converted to RGB, which drops their transparency for both sides.
        size: the size that every image is given.
        files_only: whether the three above spare URLs and data URLs, which go to the generator as they are.
        several: what becomes of a row with several images: "all" are used, the "first" is, or the row is "skipped".
        mends_tags: whether it places the images itself, whatever the text's tags say.
        rename: a part of each path, and what replaces it.
        one_video: whether it fails on any row but one with a single video and nothing else.
    """

    exif: Literal["kept", "applied", "dropped"] = "kept"
    opaque: bool = False
    size: Size | None = None
    files_only: bool = False
    several: Literal["all", "first", "skipped"] = "all"
    mends_tags: bool = False
    rename: tuple[str, str] | None = None
    one_video: bool = False

    def of(self, source: Source) -> "Loader":
        """Returns the loader that applies to one image, which changes nothing if `files_only` spares it."""
        spared = self.files_only and isinstance(source, str) and (is_inline(source) or is_remote(source))
        return Loader() if spared else self

    def hand_on(self, image: Image.Image) -> Image.Image:
        """Returns `image` as the loader passes it to both sides, but not resized."""
        image = upright(image) if self.exif == "applied" else image
        if self.opaque:
            image = image.convert("RGB")
            image.info = {} if self.exif != "kept" else {k: v for k, v in image.info.items() if k != "transparency"}
        return image

    def refusal(self, row: DatasetRow) -> str | None:
        """Returns why the loader would stop the job at this row, or None."""
        videos = len(row.media["video"]) + bool(row.frames)
        if self.one_video and (videos != 1 or row.images or row.media["sound"]):
            return "NeMo-RL's video recipes stop at a row that has anything but exactly one video"
        return None

    def adapt(self, row: DatasetRow) -> bool:
        """Changes `row` in place as the loader does. Returns False if the loader leaves it out."""
        if self.several == "skipped" and len(row.images) > 1:
            return False
        if self.several == "first":
            del row.images[1:]
        if self.mends_tags and row.images:
            row.unplaced.clear()
        if self.rename:
            row.images[:] = [each.replace(*self.rename) if isinstance(each, str) else each for each in row.images]
        return True


# NeMo-RL opens every path and URL with `convert("RGB")`, which keeps the EXIF block for vLLM to find.
PLAIN = Loader(opaque=True)
# Gym sends a local file as a new RGB PNG, which has no EXIF block.
GYM = Loader(exif="dropped", opaque=True, files_only=True)
# By `dataset_name`. `datasets` turns an `Image` column upright as it decodes it.
BUILT_IN = {
    "clevr-cogent": Loader(exif="applied", opaque=True),
    "geometry3k": Loader(exif="applied", opaque=True, several="first", mends_tags=True),
    "refcoco": Loader(exif="dropped", opaque=True, size=(256, 256)),
    "mmpr-tiny": Loader(opaque=True, several="skipped", mends_tags=True),
    "NemoGymDataset": GYM,
}
