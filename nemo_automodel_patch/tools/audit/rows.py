"""Extracts a row's media, text and id from any common layout of requests, conversations or rollouts."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...errors import redacted
from .columns import KINDS, Columns, Source, has_source, parsed, source_of
from .unread import is_embedded, unread

PROMPT_START = 60  # characters of a prompt that a finding quotes

_ENVELOPES = ("responses_create_params", "body", "request")
_PROMPTS = (
    *("messages", "input", "prompt", "conversations", "conversation"),
    *("problem", "question", "query", "instruction", "text"),
)
_NOT_MEDIA = frozenset([*_ENVELOPES, *_PROMPTS, "response", "prompt_token_ids", "answer", "solution"])
_IDS = ("id", "uid", "uuid", "custom_id", "sample_id", "question_id", "problem_id", "task_id", "pid", "idx", "index")
_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "sound"),
}
_ITEMS = ("message", "function_call", "function_call_output", "reasoning", "text", "input_text", *_PARTS)
TAGS = {"image": ("<image>",), "video": ("<video>",), "sound": ("<audio>", "<sound>", "<so_embedding>")}
_ANSWERERS = ("assistant", "gpt", "model")


class RawRow(NamedTuple):
    """A row as its dataset stores it, before its media are looked for."""

    row: int  # counts from 0, as `datasets` does
    line: int  # counts from 1. Outside of JSON Lines, each row counts as one line.
    content: Any  # the row's values, or the `ValueError` that says why it could not be read


@dataclass
class DatasetRow:
    """The media and text of one request or rollout.

    Attributes:
        frames: images that stand for the frames of one video, as NeMo Gym caches them.
        texts: what the generator is given to read. An answer that ends the conversation is left out.
        places: for each kind, how many tags and parts without a source wait for a file.
        unplaced: for each kind whose number of places is wrong, how many files there are for them.
        prompt_ids: the last ids that a dump holds. They cover its first `prompt_images` images.
        columns, passed_over: the columns that gave media, and others that look as if they could have.
        unread: values that look like media in other places, each with its place.
        tokens: about how long the generator's prompt is, once that has been worked out.
    """

    row: int
    line: int
    id: str | int | None = None
    prompt: str = ""
    media: dict[str, list[Source]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    frames: list[Source] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    places: Counter[str] = field(default_factory=Counter)
    unplaced: dict[str, int] = field(default_factory=dict)
    prompt_ids: list[int] | None = None
    prompt_images: int = 0
    columns: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    unread: list[tuple[str, Source]] = field(default_factory=list)
    tokens: int | None = None
    keys: tuple[str, ...] = ()
    problem: str | None = None
    skipped: bool = False  # whether the recipe's loader leaves it out

    @property
    def has_media(self) -> bool:
        return bool(self.frames) or any(self.media.values())

    @property
    def images(self) -> list[Source]:
        return self.media["image"]


def read(raw: RawRow, columns: Columns) -> DatasetRow:
    """Parses `raw`. A row that cannot be parsed is returned with its `problem` set, and without media."""
    row = DatasetRow(raw.row, raw.line)
    try:
        if isinstance(raw.content, ValueError):
            raise raw.content
        _fill(row, raw.content, columns)
    except (RecursionError, ValueError) as error:
        problem = str(error) if isinstance(error, ValueError) else "it is nested too deeply"
        return DatasetRow(row.row, row.line, row.id, row.prompt, keys=row.keys, problem=problem)
    return row


def is_message(value: Any) -> bool:
    """True if `value` is one turn of a conversation, and not a whole row."""
    if not isinstance(value, dict) or not value.keys().isdisjoint(_PROMPTS[:-1]):
        return False
    return "role" in value or {"from", "value"} <= value.keys() or value.get("type") in _ITEMS


def _fill(row: DatasetRow, content: Any, columns: Columns) -> None:
    if isinstance(content, list):
        if not all(isinstance(message, dict) and {"role", "type", "from"} & message.keys() for message in content):
            raise ValueError("a row that is a list must hold messages")
        content = {"messages": content}
    if not isinstance(content, dict):
        raise ValueError("a row must be a JSON object")
    row.keys, content = tuple(content), {columns.aliases.get(key, key): value for key, value in content.items()}
    plain = {key.strip().lower(): key for key in content}  # a spreadsheet's header may say "Question "
    row.id = next((content[plain[key]] for key in _IDS if isinstance(content.get(plain.get(key)), str | int)), None)

    request = next((content[key] for key in _ENVELOPES if isinstance(content.get(key), dict)), content)
    given = [parsed(request[key]) for key in _PROMPTS if request.get(key) is not None]
    others = content if columns.named else {key: content[key] for key in content if key not in _NOT_MEDIA}
    # Gym sends the model only the request. The rest is the grader's, whose files may be in a sandbox or yet to be made.
    graders = list(others) if _ENVELOPES[0] in content and not columns.named else []
    others = {} if graders else others
    if request is not content and "metadata" in request:  # where NeMo Gym names a row's sound
        others = {"metadata": request["metadata"]} | others
    found = columns.find(others)
    taken = {name for each in found.values() for name in each.read}
    given = given or [
        content[plain[key]]
        for key in _PROMPTS
        if isinstance(content.get(plain.get(key)), str) and plain[key] not in taken
    ]
    if not given and not found:
        raise ValueError(f"it has neither a prompt nor media; its keys are {list(content)[:8]}")

    # Hugging Face's layout keeps the files in a column, and marks their places with tags or parts that have none.
    walker = _Walker(row, {kind: list(each.sources) for kind, each in found.items()})
    walker.conversation(next((value for value in given if isinstance(value, list | dict)), given[:1]))
    for kind in KINDS:
        if walker.place_files(kind, named=bool(columns.named.get(kind))):
            row.columns += found[kind].read
            row.passed_over += found[kind].passed_over
    walker.note_ids(content)
    if isinstance(content.get("response"), dict):
        walker.walk(content["response"].get("output"), "response")
    if not columns.named:  # otherwise the user has said where the media are
        read = [*row.frames, *(source for sources in row.media.values() for source in sources)]
        known = {
            *_IDS,
            "answer",
            "solution",
            *(name for each in found.values() for name in each.read + each.passed_over),
        }
        # A file's name or URL beside its content is a copy.
        known |= {key for key in others if isinstance(content.get(key), str) and any(map(is_embedded, read))}
        row.unread = unread(content, read, row.texts, {*known, *graders})
        row.passed_over += [key for key in graders if unread(content[key], read, row.texts, ())]


class _Walker:
    """Collects a conversation's media and text in `row`. Parts without a source take theirs from `spare`."""

    def __init__(self, row: DatasetRow, spare: dict[str, list[Source]]) -> None:
        self._row, self._spare = row, spare
        self._taken: Counter[str] = Counter()

    def conversation(self, turns: Any) -> None:
        turns = turns if isinstance(turns, list) else [turns]
        for index, turn in enumerate(turns):
            is_answer = index == len(turns) - 1 and _role(turn) in _ANSWERERS
            self.walk(turn, "response" if is_answer else "user")

    def walk(self, value: Any, role: str) -> None:
        if isinstance(value, str):
            self._text(value, role)
        elif isinstance(value, list):
            for item in value:
                self.walk(item, role)
        elif isinstance(value, dict):
            self.note_ids(value)
            kind = _part_kind(value)
            if kind:
                self._part(kind, value)
            if not kind or value.get("type") is None:
                role = role if role == "response" else _role(value) or role
                self.walk([value.get(key) for key in ("content", "output", "text", "value")], role)

    def place_files(self, kind: str, named: bool) -> bool:
        """Adds the columns' files that no part took, and checks them against the tags. True if any was used."""
        row, left, taken = self._row, self._spare.get(kind, []), self._taken[kind]
        in_parts = len(row.media[kind]) - taken
        if in_parts and not taken and not (named and left):  # the column repeats what the parts say
            if row.places[kind] > in_parts:
                row.unplaced[kind] = in_parts
            return False
        row.media[kind] = left if not taken else row.media[kind] + left
        files, places = taken + len(left), max(taken, row.places[kind])
        # Web pages hold <video> and <audio> as text, so those count only in a row that has such a file.
        if places not in (0, files) and (files or kind == "image"):
            row.places[kind], row.unplaced[kind] = places, files
        return files > 0

    def note_ids(self, holder: Mapping[str, Any]) -> None:
        ids = holder.get("prompt_token_ids")
        if not ids:
            return
        if not isinstance(ids, list) or not all(type(token) is int for token in ids):
            raise ValueError("`prompt_token_ids` must be a list of whole numbers")
        self._row.prompt_ids, self._row.prompt_images = ids, len(self._row.images)

    def _part(self, kind: str, part: dict[str, Any]) -> None:
        row = self._row
        if part.get("_is_video_frame"):
            row.frames.append(source_of(part))
        elif kind == "video" and isinstance(part.get("video"), list):
            row.frames += map(source_of, part["video"])
        elif not has_source(part) and self._spare.get(kind):
            row.media[kind].append(self._spare[kind].pop(0))
            self._taken[kind] += 1
        else:
            row.media[kind].append(source_of(part, kind))

    def _text(self, text: str, role: str) -> None:
        row = self._row
        if role == "response":
            return
        row.texts.append(text)
        if role in _ANSWERERS or role in ("system", "developer"):
            return
        if "<" in text:
            row.places.update({kind: sum(map(text.count, tags)) for kind, tags in TAGS.items()})
        if len(row.prompt) < PROMPT_START:
            row.prompt = " ".join(f"{row.prompt} {redacted(text)[: 4 * PROMPT_START]}".split())[:PROMPT_START]


def _role(turn: Any) -> Any:
    return turn.get("role") or turn.get("from") if isinstance(turn, dict) else None


def _part_kind(part: Mapping[str, Any]) -> str | None:
    declared = part.get("type")
    if declared is None:
        return next((kind for key, kind in _PARTS.items() if part.get(key)), None)
    return _PARTS.get(declared) if isinstance(declared, str) else None
