"""vLLM's real front end (`LLM`, `AsyncLLM`, renderer, processor, cache) without weights.

Only the engine core, which needs a GPU build, is a stand-in: it keeps each request and answers it with one token.
"""

import asyncio
import contextlib
import http.server
import importlib
import json
import os
import threading
from unittest import mock

import torch

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}

IMAGE, IMAGE_START, IMAGE_END = 18, 19, 20
MEAN, STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


def write_checkpoint(folder, *, dynamic=True, dtype="float32", **fields):
    """A config with the released checkpoints' image settings and `fields`, and a tokenizer with their tokens."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = ["<image>", "<img>", "</img>", "<video>"]
    words = ["<unk>", "</s>", *(f"w{number}" for number in range(2, IMAGE)), *special]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)

    limits = {"min_num_patches": 1024, "max_num_patches": 13312} if dynamic else {}
    config = {
        "architectures": ["NemotronH_Nano_Omni_Reasoning_V3"],
        "model_type": _register_config(),
        "dtype": dtype,
        "force_image_size": 512,
        "patch_size": 16,
        "downsample_ratio": 0.5,
        "use_thumbnail": True,
        "norm_mean": MEAN,
        "norm_std": STD,
        "vision_config": {"args": limits},
    }
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def _register_config():
    """Stands in for the checkpoint's own config class, which is remote code."""
    from transformers import AutoConfig, NemotronHConfig, PretrainedConfig

    class ToyOmniConfig(PretrainedConfig):
        model_type = "toy_omni"

        def __init__(self, vision_config=None, text_config=None, sound_config=None, **fields):
            self.vision_config = PretrainedConfig(**(vision_config or {}))
            self.text_config = NemotronHConfig(
                **{"vocab_size": 64, "max_position_embeddings": 2**18} | (text_config or {})
            )
            self.sound_config = sound_config and PretrainedConfig(**sound_config)
            super().__init__(**fields)

    AutoConfig.register(ToyOmniConfig.model_type, ToyOmniConfig, exist_ok=True)
    return ToyOmniConfig.model_type


class Core:
    """`requests` holds everything that the front end sent."""

    def __init__(self):
        self.requests, self._waiting = [], asyncio.Queue()
        self.resources = mock.Mock(engine_dead=False)
        self.engine_ranks_managed = [0]

    def add_request(self, request):
        self.requests.append(request)
        self._waiting.put_nowait(request)

    def get_output(self):
        return self._answer(self._waiting.get_nowait())

    def get_supported_tasks(self):
        return ("generate",)

    async def add_request_async(self, request):
        self.add_request(request)

    async def get_output_async(self):
        return self._answer(await self._waiting.get())

    async def get_supported_tasks_async(self):
        return ("generate",)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        return []

    async def collective_rpc_async(self, *args):
        return self.collective_rpc(*args)

    def __getattr__(self, name):
        return mock.AsyncMock() if name.endswith("_async") else mock.Mock(return_value=False)

    def _answer(self, request):
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

        return EngineCoreOutputs(outputs=[EngineCoreOutput(request.request_id, [5], finish_reason=FinishReason.LENGTH)])


def start(folder, *, asynchronous=False, core=None, **options):
    """An `LLM` or an `AsyncLLM`, and its core."""
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    class NoWorkers(CpuPlatform):
        @classmethod
        def check_and_update_config(cls, config):
            """vLLM prepares its CPU workers here, and none will start."""

    vllm.platforms.current_platform.__class__ = NoWorkers  # in place: modules imported earlier hold this object
    importlib.import_module("vllm.utils.torch_utils").PIN_MEMORY = False  # an earlier test may have imported it
    from vllm import LLM, AsyncEngineArgs
    from vllm.model_executor.models import registry
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core_client import EngineCoreClient

    _register_config()
    core = core or Core()
    defaults = {"dtype": "float32", "max_model_len": 8192, "disable_log_stats": True, "enforce_eager": True}
    options = {"model": str(folder), **defaults, **options}
    with (
        mock.patch.object(EngineCoreClient, "make_client", return_value=core),
        mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=core),
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(folder / "cache")),
    ):
        return AsyncLLM.from_engine_args(AsyncEngineArgs(**options)) if asynchronous else LLM(**options), core


@contextlib.contextmanager
def server(llm):
    """The address of a server on loopback, behind which stand vLLM's real handlers for its models and for rendering."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.models.serving import BaseModelPath, OpenAIModelRegistry
    from vllm.entrypoints.scale_out.render.serving import ServingRender
    from vllm.renderers.online_renderer import OnlineRenderer

    options = {"request_logger": None, "chat_template": None, "chat_template_content_format": "auto"}
    models = OpenAIModelRegistry(llm.model_config, [BaseModelPath(name="toy", model_path=llm.model_config.model)])
    serving = ServingRender(models, OnlineRenderer(model_config=llm.model_config, renderer=llm.renderer, **options))
    loop = asyncio.new_event_loop()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer("/v1/models", models.show_available_models)

        def do_POST(self):
            request = ChatCompletionRequest(**json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer("/v1/chat/completions/render", lambda: serving.render_chat_request(request))

        def answer(self, path, handler):
            if self.path != path or self.headers["Authorization"] not in (None, "Bearer right"):
                return self.send_error(404 if self.path != path else 401)
            body = loop.run_until_complete(handler()).model_dump_json().encode()
            self.send_response(200), self.end_headers(), self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener, contextlib.closing(loop):
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()


def chat(llm, urls):
    """The output for one message with these images."""
    from vllm import SamplingParams

    content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "w3"}]
    return llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=1), use_tqdm=False)[0]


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
