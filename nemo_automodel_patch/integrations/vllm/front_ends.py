"""Sends one image through vLLM's front end, in this process or over HTTP, and generates nothing."""

import base64
import json
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ...record.image_settings import ImageSettings, config_settings
from .render import decode_item

_SECONDS = 120
_BARE_TEMPLATE = "{{ messages[0].content }}"  # vLLM puts the model's placeholder there itself


class FrontEnd(NamedTuple):
    """`render` takes a PNG file. It returns the fields that would go to the engine, and their number of tokens."""

    render: Callable[[bytes], tuple[Mapping[str, Any], int]]
    stated: ImageSettings  # what its configuration says, or the caller expects


def of_engine(llm: Any, expected: ImageSettings | None) -> FrontEnd:
    from vllm.renderers import ChatParams

    config = llm.model_config
    params = ChatParams(
        chat_template=_BARE_TEMPLATE,
        chat_template_content_format="string",
        media_io_kwargs=config.get_multimodal_config().media_io_kwargs,
    )

    def render(file: bytes) -> tuple[Mapping[str, Any], int]:
        # The engine mirrors the front end's cache, so an image that it never receives must stay out of that cache.
        _, (prompt,) = llm.renderer.render_chat([_messages(file)], params, skip_mm_cache=True)
        (item,), (place,) = prompt["mm_kwargs"]["image"], prompt["mm_placeholders"]["image"]
        return item.get_data(), place.get_num_embeds()

    stated = expected or config_settings(config.hf_config.to_dict())
    return FrontEnd(render, replace(stated, max_model_len=config.max_model_len))


def of_server(url: str, expected: ImageSettings | None, api_key: str | None) -> FrontEnd:
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError(f"a server's address starts with http:// or https://, and {url!r} does not")
    root = url.rstrip("/").removesuffix("/chat/completions/render").removesuffix("/v1")

    def ask(path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{root}/v1/{path}", data, {"Content-Type": "application/json"})
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        try:
            with urllib.request.urlopen(request, timeout=_SECONDS) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise ValueError(f"{request.full_url} answered {error.code}: {error.read(300)!r}") from None

    model = ask("models")["data"][0]

    def render(file: bytes) -> tuple[Mapping[str, Any], int]:
        reply = ask("chat/completions/render", {"model": model["id"], "messages": _messages(file)})["features"]
        (item,), (place,) = reply["kwargs_data"]["image"], reply["mm_placeholders"]["image"]
        return decode_item(0, item), place["length"] - 2  # the range includes the two tokens of the frame

    return FrontEnd(render, replace(expected or ImageSettings(), max_model_len=model["max_model_len"]))


def _messages(file: bytes) -> list[dict[str, Any]]:
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
