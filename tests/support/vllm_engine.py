"""Starts real vLLM engines and servers on the CPU, refits them, and shows what their front ends send."""

import contextlib
import copy
import json
import multiprocessing
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support import cpu_engine
from tests.support.reference import IMAGE
from tests.support.vllm_checkpoints import MEAN, STD, saved

REFITS = ("in place", "layerwise", "reload", "weight update")
_DEFAULTS = {"dtype": "float32", "max_model_len": 8192, "max_num_seqs": 16, "kv_cache_memory_bytes": 2**24}
_DEFAULTS |= {"trust_remote_code": True, "enforce_eager": True, "skip_mm_profiling": True, "disable_log_stats": True}
_DEFAULTS["compilation_config"] = {"custom_ops": ["none"]}  # vLLM's own PyTorch for norms, activations and rotations
_DEFAULTS["enable_prefix_caching"] = False  # it needs a Mamba layer, which only the toys with weights have
_DEFAULTS["worker_extension_cls"] = "tests.support.cpu_engine.refits.Refits"

# None is ever freed. That would end the process groups that all `LLM`s share, or wait for an `AsyncLLM`'s sockets.
_engines = []
_asynchronous = []


def _options(folder, given):
    """The engine's arguments. A folder without weights gets a dummy load."""
    cpu_engine.require_isolation()
    from vllm.model_executor.models import registry
    from vllm.renderers import BaseRenderer

    import tests.support.cpu_engine.worker  # noqa: F401 (here, so that no forked core imports it again)

    registry._run_in_subprocess = lambda inspect: inspect()  # a new process would spend ten seconds on imports
    BaseRenderer.warmup = lambda *_, **__: None  # it processes the largest media that fit, for a second or more
    options = copy.deepcopy(_DEFAULTS) | ({} if any(Path(folder).glob("*.safetensors")) else {"load_format": "dummy"})
    architectures = json.loads(Path(folder, "config.json").read_text())["architectures"]
    if architectures == ["NemotronH_Omni_Reasoning_V3"] and cpu_engine.release() < (0, 29):
        options["hf_overrides"] = {"architectures": ["NemotronH_Super_Omni_Reasoning_V3"]}
    return options | {"max_num_batched_tokens": given.get("max_model_len", options["max_model_len"])} | given


def start(folder, *, asynchronous=False, **options):
    """An `LLM` with its core in this process, or an `AsyncLLM` with its core in a fork; and that core's traffic.

    The second has `requests`: a copy of each that the front end has sent. An `AsyncLLM` is stopped after the test.
    """
    options = _options(folder, options) | {"model": str(folder)}
    from vllm import LLM, AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    if asynchronous:
        _asynchronous.append(llm := AsyncLLM.from_engine_args(AsyncEngineArgs(**options)))
        client, method = llm.engine_core, "add_request_async"
    else:
        _engines.append(llm := LLM(**options))
        client, method = llm.llm_engine.engine_core, "add_request"
    core, send = SimpleNamespace(requests=[]), getattr(client, method)

    def keep_and_send(request):
        core.requests.append(kept := copy.copy(request))  # a core in this process fills cached pixels in
        kept.mm_features = request.mm_features and list(map(copy.copy, request.mm_features))
        return send(request)

    setattr(client, method, keep_and_send)
    return llm, core


def stop_asynchronous():
    while _asynchronous:
        _engines.append(llm := _asynchronous.pop())
        llm.shutdown()


def model_of(llm):
    """vLLM's own model, in an `LLM` of `start`."""
    return llm.llm_engine.model_executor.driver_worker.get_model()


def features_of(model, modality, item):
    """The features of one item that a front end sent, by the call that vLLM's model runner makes."""
    from vllm.multimodal.inputs import MultiModalKwargsItems

    with torch.no_grad():
        return model.embed_multimodal(**MultiModalKwargsItems({modality: [item]}).get_data())[0]


def refit(llm, tensors, way="in place"):
    """Refits an `LLM` in one of `REFITS`, and drops its prefixes, as a trainer does.

    A "weight update" needs an engine that was started with `weight_transfer_config={"backend": "file"}`.
    """
    path = str(saved(tensors))
    if way == "weight update":
        llm.start_weight_update()
        llm.update_weights({"update_info": {"path": path}})
        llm.finish_weight_update()
    else:
        method = {"in place": "refit_in_place", "layerwise": "refit_layerwise", "reload": "refit_by_reload"}[way]
        llm.collective_rpc(method, args=(path,))
    llm.reset_prefix_cache()


def refit_sparsely(llm, old, new):
    """Refits an `LLM` from `old` to `new` by differences. Like NeMo-RL, it first sends every tensor as "unchanged"."""
    floats = {name: tensor for name, tensor in new.items() if tensor.is_floating_point()}
    unchanged = {name: torch.full_like(tensor, torch.nan) for name, tensor in floats.items()}
    changed = {name: tensor.where(tensor != old[name], torch.nan) for name, tensor in floats.items()}
    for tensors in (unchanged, {name: tensor for name, tensor in changed.items() if not tensor.isnan().all()}):
        llm.collective_rpc("refit_sparsely", args=(str(saved(tensors)),))
    llm.reset_prefix_cache()


@contextlib.contextmanager
def server(folder, *flags, **options):
    """The address of `vllm serve`, run in a fork. It renders, unless `flags` switch that off."""
    options = _options(folder, options)
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = ["serve", str(folder), "--served-model-name=toy", "--host=127.0.0.1", f"--port={port}"]
    words += ["--enable-scale-out"] * (cpu_engine.release() >= (0, 35))
    parser, command = FlexibleArgumentParser(), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args([*words, *flags])
    vars(arguments).update(options)
    process = multiprocessing.get_context("fork").Process(target=command.cmd, args=[arguments])
    process.start()
    try:
        while not _is_listening(port):
            assert process.is_alive(), "the server ended as it started"
            time.sleep(0.02)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.join()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def one_token(**options):
    """Sampling parameters for an answer that is the token 5."""
    from vllm import SamplingParams

    return SamplingParams(max_tokens=1, allowed_token_ids=[5], **options)


def chat(llm, urls):
    """The output for one message with these images."""
    content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "w3"}]
    return llm.chat([{"role": "user", "content": content}], one_token(), use_tqdm=False)[0]


def prompt(images):
    return {
        "prompt_token_ids": [2, *[IMAGE, 3] * len(images)],
        "multi_modal_data": {"image": images} if images else None,
    }


def tower_input(item, mean=MEAN, std=STD):
    """[tiles, 3, height, width] as vLLM's model hands an item to its tower, by vLLM's own normalisation."""
    fields = item.get_data()
    pixels = fields["pixel_values_flat"]
    if pixels.dim() == 2:
        height, width = map(int, fields["imgs_sizes"])
        pixels = torch.nn.functional.fold(pixels.T.float(), (height, width), 16, stride=16).to(pixels.dtype)
    pixels = pixels.reshape(-1, *pixels.shape[-3:])
    if pixels.dtype != torch.uint8:
        return pixels
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fusion.mm_input_norm import FusedMMInputNorm

    with set_current_vllm_config(VllmConfig()):
        return FusedMMInputNorm(mean, std, 1 / 255, layout="bchw").forward_native(pixels, torch.float32)
