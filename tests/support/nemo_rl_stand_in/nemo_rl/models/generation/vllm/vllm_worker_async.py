import uuid

from .utils import own_ids_and_response, prompt_of, remote


class VllmAsyncGenerationWorkerImpl:
    async def generate_async(self, data, greedy=False):
        request = {"sampling_params": self._build_sampling_params(), "request_id": str(uuid.uuid4())}
        outputs = [output async for output in self.llm.generate(prompt=prompt_of(data, 0), **request)]
        yield 0, {"output_ids": [own_ids_and_response(data, 0, outputs[-1])]}


@remote
class VllmAsyncGenerationWorker(VllmAsyncGenerationWorkerImpl):
    pass
