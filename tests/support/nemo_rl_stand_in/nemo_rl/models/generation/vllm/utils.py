import importlib.util

import torch


def remote(cls):
    return importlib.import_module("ray").remote(cls) if importlib.util.find_spec("ray") else cls


def prompt_of(data, row):
    prompt = {"prompt_token_ids": data["input_ids"][row, : data["input_lengths"][row]].tolist()}
    if not data["vllm_images"][row]:
        return prompt
    text = data["vllm_content"][row]
    return (prompt if text is None else {"prompt": text}) | {"multi_modal_data": {"image": data["vllm_images"][row]}}


def own_ids_and_response(data, row, output):
    own = data["input_ids"][row, : data["input_lengths"][row]]
    return torch.cat([own, torch.tensor(output.outputs[0].token_ids)])
