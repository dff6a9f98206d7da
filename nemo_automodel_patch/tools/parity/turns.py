"""Reads a dataset row's conversation as turns. `audit`'s reader finds its files and texts, but keeps no roles."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import redacted
from ..audit import rows
from ..audit.columns import parsed
from .trace import TAGS

ANY_TAG = re.compile("|".join(tag for tags in rows.TAGS.values() for tag in tags))
_OURS = {tag: TAGS[kind] for kind, tags in rows.TAGS.items() for tag in tags}
_MEDIA = {"image": "image", "screenshot": "image", "video": "video", "audio": "sound"}  # by a word of a part's type
_ITEMS = {"function_call_output": "tool", "reasoning": "assistant"}  # OpenAI's, which have no role
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system", "observation": "tool"}


def of(content: object, texts: Sequence[str], template: str) -> list[tuple[str, str]]:
    """Returns each turn's role and text, up to the answer.

    Args:
        content, texts: the row as it is stored, and the texts that `audit` found in it.
        template: the recipe's `prompt_file`, which goes around the user's first turn.
    """
    turns, holders = [("user", "\n".join(texts))], _row_holders(content)
    for messages in (parsed(value) for holder in holders for value in holder.values()):
        if isinstance(messages, list) and messages and all(map(rows.is_message, messages)):
            found = [(_role(message), _text(message)) for message in messages if _text(message) or "role" in message]
            if found and all(any(text in whole for _, whole in found) for text in texts):  # a row may hold several
                turns = found[:-1] if len(found) > 1 and found[-1][0] == "assistant" else found
                break
    systems = [holder.get(key) for holder in holders[:2] for key in ("system", "instructions")]
    turns = [("system", text) for text in systems if text and isinstance(text, str)][:1] + turns
    if template and (first := next((turn for turn in turns if turn[0] == "user"), None)):
        tags = [f"{tag}\n" for tag in ANY_TAG.findall(first[1])]
        turns[turns.index(first)] = "user", "".join(tags) + template.format(ANY_TAG.sub("", first[1]).strip())
    return [(role, ANY_TAG.sub(lambda tag: _OURS[tag[0]], redacted(text))) for role, text in turns]


def has_tools(content: object) -> bool:
    """True if the row defines or calls tools, which only the job's own front end can spell."""
    holders = _row_holders(content)
    return any(held.get("tools") or held.get("tool_calls") or held.get("type") == "function_call" for held in holders)


def _row_holders(row: object) -> list[dict[str, Any]]:
    """Returns every JSON object in a row, the outer ones first."""
    return list(_holders({"messages": row} if isinstance(row, list) else row))


def _holders(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _holders(parsed(inner))


def _role(message: dict[str, Any]) -> str:
    role = str(message.get("role") or message.get("from") or _ITEMS.get(message.get("type", ""), "user"))
    return _ROLES.get(role, role)


def _text(value: object) -> str:
    """A message's text, with a line for each part, as NeMo-RL spells it, and a tag for each file."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text, value)))
    if isinstance(value, dict):
        declared = str(value.get("type") or [key for key in value if value[key]])
        tag = next((TAGS[kind] for word, kind in _MEDIA.items() if word in declared), "")
        return _text([value.get(key) for key in ("content", "output", "text", "value")]) or tag
    return value if isinstance(value, str) else ""
