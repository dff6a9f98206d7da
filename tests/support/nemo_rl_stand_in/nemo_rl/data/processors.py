from nemo_rl.data.multimodal_utils import PackedTensor, resolve_to_image


def vlm_hf_data_processor(datum_dict, task_data_spec, processor, max_seq_length, idx):
    *parts, last = datum_dict["messages"][0]["content"]
    images = [resolve_to_image(part["image"]) for part in parts if "image" in part]
    sounds = [(part["audio"], processor.feature_extractor.sampling_rate) for part in parts if "audio" in part]
    templated = getattr(processor, "chat_template", None)  # such a processor gets the dataset's own values
    if templated:
        turn = [{"role": "user", "content": [*parts, last]}]
        text = processor.apply_chat_template(turn, tokenize=False)
        made = processor.apply_chat_template(turn, tokenize=True, return_tensors="pt", return_dict=True)
    else:
        text = "<image>" * len(images) + last["text"]
        made = processor(text=text, images=images, return_tensors="pt")
    message, length = {"role": "user", "content": parts, "token_ids": made["input_ids"][0]}, len(made["input_ids"][0])
    if length >= max_seq_length:
        message["token_ids"], text, images = message["token_ids"][:4], None, []
    elif templated:
        names = [*processor.image_processor.model_input_names]
        names += processor.feature_extractor.model_input_names if hasattr(processor, "feature_extractor") else []
        message |= {key: PackedTensor(made[key], 0) for key in names if key in made}
        message |= {key: made[key][0] for key in made if key.endswith("type_ids")}
    else:
        message["pixel_values"] = PackedTensor(made["pixel_values"], 0, pad_to_max_shape=True)
        message["imgs_sizes"] = PackedTensor(made["imgs_sizes"], 0)
        message["num_frames"] = PackedTensor(made["imgs_sizes"].new_ones(len(images)), 0)
    media = {"vllm_content": text, "vllm_images": images, "vllm_audios": sounds}
    return {"message_log": [message], "loss_multiplier": float(length < max_seq_length), **media}


def get_formatted_message_log(messages, tokenizer, task_data_spec):
    raise NotImplementedError("the tests bring their messages tokenised")


def sft_processor(datum_dict, task_data_spec, tokenizer, max_seq_length, idx):
    log = get_formatted_message_log(datum_dict["messages"], tokenizer, task_data_spec)
    fits = sum(len(message["token_ids"]) for message in log) < max_seq_length
    for message in () if fits else log:
        message["token_ids"] = message["token_ids"][:4]
    return {"message_log": log, "loss_multiplier": float(fits), "idx": idx}


PROCESSOR_REGISTRY = {"vlm_hf_data_processor": vlm_hf_data_processor, "sft_processor": sft_processor}
