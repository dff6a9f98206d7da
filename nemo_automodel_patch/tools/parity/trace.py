"""The trace: a folder in which the engine's half of `parity` leaves all that the learner's half needs."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ...errors import redacted

VERSION = 2  # the first has one text for a row's turns, no `asked` and no checksums
_ROWS, _FILES, _ENGINE = "rows.json", "files.safetensors", "engine.json"
TAGS = {"image": "<image>", "video": "<video>", "sound": "<so_embedding>"}  # Nemotron Omni's


@dataclass(frozen=True)
class Rollout:
    """One row of a training dump: its ids, the positions of its sampled tokens, and each side's log-probs of those."""

    ids: list[int]
    positions: list[int]
    generator: list[float]
    learner: list[float]


@dataclass(frozen=True)
class Row:
    """One prompt.

    Attributes:
        turns: each one's role and text. Nemotron Omni's tags mark where files belong, if the dataset says so.
        files: each one's kind and content. The kind "frame" is a picture of the row's last video.
    """

    name: str
    turns: Sequence[tuple[str, str]]
    files: Sequence[tuple[str, bytes]] = ()
    rollout: Rollout | None = None

    def of_kind(self, kind: str) -> list[bytes]:
        return [content for each, content in self.files if each == kind]


class Trace:
    """Reads and writes one trace. Its reading methods raise `ValueError` for a damaged one."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).absolute()

    def write_rows(self, rows: Sequence[Row]) -> None:
        files, described = dict[str, np.ndarray](), []
        for number, row in enumerate(rows):
            files |= {f"{number}.{n}": np.frombuffer(content, np.uint8) for n, (_, content) in enumerate(row.files)}
            kinds, rollout = [kind for kind, _ in row.files], row.rollout and asdict(row.rollout)
            described.append({"name": redacted(row.name), "turns": row.turns, "files": kinds, "rollout": rollout})
        safetensors.numpy.save_file(files, self.folder / _FILES)
        self._write(_ROWS, {"rows": described})

    def rows(self) -> list[Row]:
        def row(number: int, fields: Mapping[str, Any]) -> Row:
            kinds = enumerate(fields["files"])
            files = [(kind, self._tensor(self.folder / _FILES, f"{number}.{n}", "np").tobytes()) for n, kind in kinds]
            turns = fields["turns"] if "turns" in fields else [("user", fields["text"])]
            return Row(fields["name"], turns, files, fields["rollout"] and Rollout(**fields["rollout"]))

        return [row(number, fields) for number, fields in enumerate(self._read(_ROWS)["rows"])]

    def sample_file(self, row: int) -> Path:
        """Where the engine's front end keeps a row's ids, log-probs and processed media."""
        return self.folder / f"sample-{row}.safetensors"

    def model_file(self, row: int) -> Path:
        """Where the engine's worker keeps what a row's tokens became inside the model."""
        return self.folder / f"model-{row}.safetensors"

    def of_sample(self, row: int, name: str) -> Any:
        return self._tensor(self.sample_file(row), name, "pt")

    def of_model(self, row: int, name: str) -> Any:
        return self._tensor(self.model_file(row), name, "pt")

    def finish(self, engine: Mapping[str, Any]) -> None:
        """Writes the engine's summary, which marks the trace as whole."""
        self._write(_ENGINE, {**engine, "checksums": self._checksums()})
        for file in self.folder.iterdir():
            file.chmod(0o600)  # so that it stays private when it is copied to the learner's machine

    def engine(self) -> dict[str, Any]:
        return self._read(_ENGINE)

    def verify(self) -> None:
        """Raises if a file has changed since `finish`. A copy that was cut short may end in zeros, and still open."""
        written, found = self.engine().get("checksums", {}), self._checksums()
        for name, checksum in written.items():
            if found.get(name) != checksum:
                raise ValueError(f"{self.folder} holds no whole trace: {name} is missing or damaged. Copy it again.")

    def _checksums(self) -> dict[str, str]:
        found = {}
        for path in [self.folder / _ROWS, *sorted(self.folder.glob("*.safetensors"))]:
            with path.open("rb") as file:
                found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
        return found

    def _write(self, name: str, fields: Mapping[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps({"version": VERSION, **fields}, indent=1))

    def _read(self, name: str) -> dict[str, Any]:
        try:
            fields = json.loads((self.folder / name).read_bytes())
            version = fields["version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self.folder} holds no whole trace: {name} cannot be read ({error})") from None
        if version not in (1, VERSION):
            raise ValueError(f"{self.folder} holds a trace of version {version!r}; this release reads 1 and {VERSION}")
        return fields

    def _tensor(self, file: Path, name: str, framework: str) -> Any:
        try:  # opened anew each time, so that the file's pages do not stay mapped
            with safetensors.safe_open(file, framework) as tensors:
                return tensors.get_tensor(name)
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"{self.folder} holds no whole trace: {file.name} cannot be read ({error})") from None
