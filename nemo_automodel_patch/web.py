"""The package's own HTTP requests, and the switch behind `--offline`.

Requests go through `requests`, as a trainer's do. It sends a URL's `user:password@` as basic authentication, and
drops that on a redirect to another host. It is imported on use, because most processes ask for nothing.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from . import __version__
from .errors import redacted

if TYPE_CHECKING:
    import requests

# What keeps the hub's client, vLLM and Ray off the network, also in the processes that we start.
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_MODELSCOPE": "False",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextlib.contextmanager
def request(
    url: str, timeout: float, body: dict[str, Any] | None = None, api_key: str | None = None
) -> Iterator["requests.Response"]:
    """Gets `url`, or posts `body` to it as JSON. Yields the response, whatever its status, with its content unread.

    Args:
        timeout: how many seconds the server may stay silent.
        api_key: a bearer token. It takes the place of any credentials in the URL.

    Raises:
        OSError: the request or the reading failed. Its message and traceback hold none of the URL's secrets.
    """
    import requests
    import urllib3

    def with_key(prepared: requests.PreparedRequest) -> requests.PreparedRequest:
        prepared.prepare_headers({**prepared.headers, "Authorization": f"Bearer {api_key}"})
        return prepared

    try:
        response = requests.request(
            "GET" if body is None else "POST",
            url,
            json=body,
            headers={"User-Agent": f"nemo-automodel-patch/{__version__}"},
            auth=with_key if api_key else None,
            timeout=timeout,
            stream=True,
        )
    except ValueError as error:  # a parser's message quotes the part that it could not read, which may be the password
        raise OSError(f"the address or its credentials are malformed ({type(error).__name__})") from None
    except (OSError, urllib3.exceptions.HTTPError) as error:
        raise OSError(redacted(str(error))) from None
    with response:
        try:
            yield response
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise OSError(redacted(str(error))) from None


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Within the block, this process opens no connection, and the libraries in its children are told not to."""
    from unittest import mock

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise PermissionError("--offline makes no request")

    # The variables are not enough: `datasets` follows a URL in a dataset's card or in a cell whatever they say.
    with (
        mock.patch.dict(os.environ, _OFFLINE),
        mock.patch.object(socket, "getaddrinfo", refuse),
        mock.patch.object(socket.socket, "connect", refuse),
    ):
        yield
