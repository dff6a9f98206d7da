"""Finds out how a vLLM processes images, video or sound, by showing it a little of them."""

from typing import Any

from ...media.registry import modality_of
from . import front_ends, images, server, sound, video

READERS = {"image": images.READER, "video": video.READER, "sound": sound.READER}


def observe(llm: Any, *, expected: Any = None, api_key: str | None = None, modality: str = "image") -> Any:
    """Returns the settings with which this vLLM processes files and URLs of one modality. Nothing is generated.

    Args:
        llm: an `LLM`, an `AsyncLLM`, or the address of a server that has `/v1/chat/completions/render`.
        expected: settings that supply what no probe can find out, and the first guess at the rest. The default is an
            engine's own config, or for a server the released checkpoints' settings.
        api_key: the server's, if it asks for one. Without it, an address's `user:password@` is basic authentication.
        modality: "image", "video" or "sound", for `ImageSettings`, `VideoSettings` or `SoundSettings`.

    Raises:
        UnsupportedUpstreamError: `reproduce` cannot make what this vLLM made of a probe, or it prunes video.
        OSError, ValueError: the server cannot be reached, or vLLM refuses a probe.
    """
    if modality not in READERS:
        raise ValueError(f"modality must be 'image', 'video' or 'sound', not {modality!r}")
    reader, wanted = READERS[modality], modality_of(modality).settings_type
    if not isinstance(expected, wanted | None):
        raise ValueError(f"for {modality}, `expected` must be {wanted.__name__}, not {type(expected).__name__}")
    if isinstance(llm, str):
        return reader.observe(server.front_end(llm, api_key), expected or wanted())
    return reader.observe(front_ends.of_engine(llm), expected or reader.configured(llm.model_config))
