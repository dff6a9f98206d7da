import importlib.util

import torch
from torch.nn.functional import pad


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
    ids = [torch.cat([own, own.new_tensor(response.token_ids)]) for own, response in rows]
    assert max(map(len, ids)) <= worker.cfg["vllm_cfg"]["max_model_len"], "> max_model_len"
    result = cut_at(ids, data["input_lengths"])
    if getattr(rows[0][1], "routed_experts", None) is not None:
        routes = [torch.as_tensor(response.routed_experts) for _, response in rows]
        width = result["output_ids"].shape[1]
        result["routed_experts"] = torch.stack([pad(each, (0, 0, 0, 0, 0, width - len(each))) for each in routes])
    return result


def cut_at(ids, input_lengths):
    totals = torch.tensor(list(map(len, ids)))
    lengths = {"unpadded_sequence_lengths": totals, "generation_lengths": totals - input_lengths}
    return {"output_ids": torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), **lengths}
