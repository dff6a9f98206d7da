"""How far an item on the learner is known to be the generator's."""

from enum import IntEnum


class Level(IntEnum):
    """How much is known about one image, video or sound on the learner. Each level includes those below it."""

    COUNT = 1
    GEOMETRY = 2
    PIXELS = 3

    def __str__(self) -> str:
        return ("count matched", "geometry reproduced", "pixels verified")[self - 1]

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    @classmethod
    def earned(cls, captured: bool, source: object, fingerprint: object, checksum: object) -> "Level":
        """From an entry of a record. Being equal to a reproduction proves no pixel."""
        if captured and fingerprint is not None and checksum is not None:
            return cls.PIXELS
        return cls.GEOMETRY if captured or source is not None else cls.COUNT
