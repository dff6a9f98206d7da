import importlib.util

import torch


def remote(cls):
    return importlib.import_module("ray").remote(cls) if importlib.util.find_spec("ray") else cls


def prompt_of(data, row):
    prompt = {"prompt_token_ids": data["input_ids"][row, : data["input_lengths"][row]].tolist()}
    given = {"image": data["vllm_images"][row], "audio": "vllm_audios" in data and data["vllm_audios"][row]}
    media = {modality: items for modality, items in given.items() if items}
    if not media:
        return prompt
    text = data["vllm_content"][row]
    return (prompt if text is None else {"prompt": text}) | {"multi_modal_data": media}


def laid_out(worker, data, outputs):
    """By the batch's own ids, whatever the engine's were."""
    rows = [(data["input_ids"][row, : data["input_lengths"][row]], each.outputs[0]) for row, each in enumerate(outputs)]
    result = {"output_ids": [torch.cat([own, torch.tensor(response.token_ids)]) for own, response in rows]}
    assert max(map(len, result["output_ids"])) <= worker.cfg["vllm_cfg"]["max_model_len"], "> max_model_len"
    if getattr(rows[0][1], "routed_experts", None) is not None:
        routes = (torch.as_tensor(response.routed_experts) for _, response in rows)
        pairs = zip(routes, result["output_ids"], strict=True)
        result["routed_experts"] = [torch.nn.functional.pad(r, (0, 0, 0, 0, 0, len(i) - len(r))) for r, i in pairs]
    return result
