"""Records what vLLM used for each request's media, in the process that holds the `LLM` or the server.

The processor sees the pixels but not the request's id, and the input processor sees the id but, on a cache hit,
no pixels. The object that marks an image's place in the prompt passes from one to the other, and links them.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from types import ModuleType
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...errors import log
from ...recent import Recent
from ...record.record import Record
from .engine import PROCESSOR, input_processor_class
from .front_ends import Reader
from .observation import READERS

MAX_IMAGES = 32_768  # for each processor; vLLM's default cache of 4 GiB holds fewer than 5,500
MAX_ENTRIES = 100_000  # a request takes one, and one more for each of its items


class _Seen(NamedTuple):
    entry: Any  # for the record
    pixels: Callable[[], object]  # a weak reference: one kind of cache returns the same tensor on every hit


_requests: Recent[Record | None] = Recent(MAX_ENTRIES)
_images: "weakref.WeakKeyDictionary[Any, Recent[_Seen]]" = weakref.WeakKeyDictionary()  # by processor
_places = WeakIdKeyDictionary()  # each live placeholder range's entry for the record
_thread = threading.local()  # `fresh`: the items that the running `apply` has just made, by name
_reported: set[type] = set()


def captured_record(output: Any) -> Record | None:
    """What vLLM did with the media of a `RequestOutput` from an `LLM` or `AsyncLLM` in this process.

    Returns an empty record for a request without media, and None for one that was not captured or is long past.
    """
    return _requests.get(_key(output.request_id, output.prompt_token_ids))


def moved(place: Any, new_place: Any) -> None:
    """Carries an item's entry over to the placeholder range that replaces its old one."""
    if place in _places:
        _places[new_place] = _places[place]


def install(module: ModuleType, edits: Edits) -> None:
    processor = required(module, PROCESSOR)
    wrap(edits, processor, "apply", _apply, "self inputs", report=_apply)
    wrap(edits, input_processor_class(), "assign_request_id", _assign_request_id, "request", report=_assign_request_id)
    if hasattr(processor, "_merge_mm_kwargs"):
        wrap(edits, processor, "_merge_mm_kwargs", _merge, report=_merge)


def _apply(call: Call) -> Any:
    _thread.fresh = fresh = dict[str, Any]()
    try:
        result = call()
    finally:
        _thread.fresh = None
    for reader in READERS.values():
        with _harmless():
            _note_items(reader, call["self"], call["inputs"], result, fresh)
    return result


def _merge(call: Call) -> Any:
    """Keeps newly processed items as they enter vLLM's cache, since the shared-memory one returns only addresses."""
    if getattr(_thread, "fresh", None) is not None:
        with _harmless():
            for modality in (reader.name for reader in READERS.values()):
                items = zip(*(call[name].get(modality, ()) for name in ("mm_hashes", "mm_is_cached")), strict=True)
                missed = [name for name, cached in items if not cached]
                _thread.fresh.update(zip(missed, call["mm_missing_kwargs"].get(modality, ()), strict=True))
    return call()


def _assign_request_id(call: Call) -> Any:
    with _harmless():
        _note_request(call["request"])  # before its id gets a random suffix, which outputs do not show
    return call()


def _note_items(reader: Reader, processor: Any, inputs: Any, result: Any, fresh: dict[str, Any]) -> None:
    known = _images.setdefault(processor, Recent(MAX_IMAGES))
    columns = (result[name].get(reader.name, ()) for name in ("mm_hashes", "mm_kwargs", "mm_placeholders"))
    for index, (name, item, place) in enumerate(zip(*columns, strict=True)):
        item = fresh.get(name, item)
        fields = {} if item is None else item.get_data()
        # An image that left vLLM's cache may come back at another size, under the same name.
        key = name, place.get_num_embeds()
        seen, values = known.get(key), next((fields[each] for each in reader.values if each in fields), None)
        if values is not None and (seen is None or seen.pixels() is not values):
            entry = reader.capture(index, fields, inputs, processor.info)
            known.put(key, seen := _Seen(entry, weakref.ref(values)))
        if seen is not None:
            _places[place] = seen.entry


def _note_request(request: Any) -> None:
    features, record = request.mm_features or (), None  # in the prompt's order
    unseen = {feature.modality for feature in features if feature.mm_position not in _places}
    if "image" not in unseen:  # a record may leave out all of its videos or sounds, but never its images
        entries, numbers = [_places[each.mm_position] for each in features if each.modality not in unseen], count()
        record = Record.of(replace(each, index=next(numbers)) if each.kind == "image" else each for each in entries)
    _requests.put(_key(request.request_id, request.prompt_token_ids), record, 1 + len(features))


def _key(request_id: str, prompt_token_ids: Sequence[int] | None) -> Hashable:
    """Identifies a request by its id and its prompt, because every `LLM` counts its requests from 0."""
    return request_id, hash(tuple(prompt_token_ids or ()))


@contextmanager
def _harmless() -> Iterator[None]:
    """Logs any error once and goes on. Recording must never fail a request; the learner then finds no record."""
    try:
        yield
    except Exception as error:
        if type(error) not in _reported:
            _reported.add(type(error))
            log("nemo-automodel-patch could not record a request's media", logging.ERROR, error)
