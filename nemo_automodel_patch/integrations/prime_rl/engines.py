"""In the orchestrator: observes vLLM when the first image comes, and stamps each image with what was found."""

import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...errors import UnsupportedUpstreamError, log, refusal, warn_once
from ...families.nemotron_omni import NemotronOmni
from ...media.image.settings import ImageSettings, config_settings
from ..vllm import observe, server
from .stamps import stamped

_ENGINES = "_nemo_automodel_patch_engines"  # our attribute of a packer


class Engines:
    """The vLLM servers of an orchestrator's `model` config."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @functools.cached_property
    def settings(self) -> ImageSettings | None:
        """How they process images. For another family than Omni only the transparency is known, or else nothing."""
        with reporting.guard("observing vLLM"):
            return self._observe()
        return None

    def _observe(self) -> ImageSettings | None:
        from transformers import PretrainedConfig

        client = self._model.client
        addresses = client.admin_base_url or [client.base_url]  # the first list passes any router by
        api_key = os.environ.get(client.api_key_var)
        config, _ = PretrainedConfig.get_config_dict(self._model.name)  # runs none of the checkpoint's code
        if NemotronOmni.is_named("", config):
            found = _common([_of_omni(address, api_key, config_settings(config)) for address in addresses])
            log(f"nemo-automodel-patch: vLLM resizes in {found.resize}; colour key: {found.color_key}", logging.INFO)
            return found
        try:
            return _common([ImageSettings(color_key=server.honours_color_key(each, api_key)) for each in addresses])
        except (OSError, ValueError, LookupError, TypeError) as error:  # the last two: a reply of another form
            warn_once(f"vLLM could not be observed ({error}), so an image with transparent pixels will stop the job.")
            return None


def _of_omni(address: str, api_key: str | None, expected: ImageSettings) -> ImageSettings:
    try:
        found: ImageSettings = observe(address, expected=expected, api_key=api_key)
    except (OSError, ValueError) as error:
        raise UnsupportedUpstreamError(
            f"nemo-automodel-patch could not observe vLLM at {address}: {error}\n"
            "`orchestrator.model.client.admin_base_url` must list the servers themselves, and not a router."
        ) from None
    if settings.reporting():  # vLLM then keeps its own grids, and the counts are of what enforcing would do
        return replace(found, one_grid=True)
    if found.dynamic and not found.one_grid:
        raise UnsupportedUpstreamError(
            f"The vLLM at {address} runs without nemo-automodel-patch, or in report mode. It would reuse stale image "
            "features after a weight update.\nFix: install the package in its environment, and start it again."
        )
    return found


def _common(found: Sequence[ImageSettings]) -> ImageSettings:
    if len(set(found)) > 1:
        raise refusal("these vLLM servers", "they process images differently, and a rollout does not name its server")
    return found[0]


def install(module: ModuleType, edits: Edits) -> None:
    def start(call: Call) -> None:
        call()
        setattr(call["self"], _ENGINES, Engines(call["config"].model))

    def pack(call: Call) -> Any:
        engines: Engines = getattr(call["self"], _ENGINES)
        ranks = call()
        for micro_batches in ranks:
            for micro_batch in micro_batches:
                refs = getattr(micro_batch, "mm_refs", None)  # a tree that sends no sources has none
                for image in refs.images if refs else []:
                    image.url = stamped(image.url, engines.settings)
        return ranks

    packer = required(module, "BatchPacker")
    wrap(edits, packer, "__init__", start, "self config", report=start)
    wrap(edits, packer, "pack", pack, "self", report=pack)
