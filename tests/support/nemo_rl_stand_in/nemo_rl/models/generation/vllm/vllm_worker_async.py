import uuid

from .utils import cut_at, laid_out, prompt_of, remote
from .vllm_worker import BaseVllmGenerationWorker


class VllmAsyncGenerationWorkerImpl(BaseVllmGenerationWorker):
    async def generate_async(self, data, greedy=False):
        if data["input_lengths"][0] >= self.cfg["vllm_cfg"]["max_model_len"]:
            yield 0, cut_at([data["input_ids"][0, : data["input_lengths"][0]]], data["input_lengths"])
            return
        request = {"sampling_params": self._build_sampling_params(), "request_id": str(uuid.uuid4())}
        outputs = [output async for output in self.llm.generate(prompt=prompt_of(data, 0), **request)]
        yield 0, laid_out(self, data, outputs[-1:])


@remote
class VllmAsyncGenerationWorker(VllmAsyncGenerationWorkerImpl):
    pass
