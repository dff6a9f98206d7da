"""Usage: served.py CHECKPOINT PICTURE IDS   Prints, as JSON, what vLLM gives as each token's log-prob in a row.

It runs in the vLLM workers' environment without the package, as a checkpoint is deployed. IDS is JSON, with one
`<image>` in the picture's place.
"""

import json
import sys

from nemo_rl.models.generation.vllm.patches import ensure_vllm_source_compat
from PIL import Image

if __name__ == "__main__":
    ensure_vllm_source_compat()
    import vllm

    checkpoint, picture, ids = sys.argv[1:]
    small = {"max_model_len": 512, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**24, "skip_mm_profiling": True}
    kernels = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    llm = vllm.LLM(checkpoint, trust_remote_code=True, enable_prefix_caching=False, **small, **kernels)
    prompt = {"prompt_token_ids": json.loads(ids), "multi_modal_data": {"image": Image.open(picture)}}
    (output,) = llm.generate(prompt, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0))
    scores = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    print("LOG-PROBS", json.dumps([0.0, *(choices[token].logprob for choices, token in scores)]))
