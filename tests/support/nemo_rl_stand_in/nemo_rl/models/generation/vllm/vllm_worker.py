from .utils import laid_out, prompt_of, remote


class BaseVllmGenerationWorker:
    pass


class VllmGenerationWorkerImpl(BaseVllmGenerationWorker):
    def generate(self, data, greedy=False):
        prompts = [prompt_of(data, row) for row in range(len(data["input_ids"]))]
        outputs = self.llm.generate(prompts, self._build_sampling_params(), use_tqdm=False)
        return laid_out(self, data, outputs)


@remote
class VllmGenerationWorker(VllmGenerationWorkerImpl):
    pass
