from .utils import own_ids_and_response, prompt_of, remote


class VllmGenerationWorkerImpl:
    def generate(self, data, greedy=False):
        prompts = [prompt_of(data, row) for row in range(len(data["input_ids"]))]
        outputs = self.llm.generate(prompts, self._build_sampling_params(), use_tqdm=False)
        return {"output_ids": [own_ids_and_response(data, row, output) for row, output in enumerate(outputs)]}


@remote
class VllmGenerationWorker(VllmGenerationWorkerImpl):
    pass
