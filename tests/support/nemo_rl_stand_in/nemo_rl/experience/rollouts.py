from nemo_rl.data.multimodal_utils import PackedTensor


def attach_static_multimodal_payload(target_message_log, source_message_log):
    target_message_log[0] |= {k: v for k, v in source_message_log[0].items() if isinstance(v, PackedTensor)}


def generate_responses(policy_generation, generation_input_data, batch, tokenizer, input_lengths):
    _append(batch, policy_generation.generate(generation_input_data, greedy=False), input_lengths)


async def generate_responses_async(policy_generation, generation_input_data, batch, tokenizer, input_lengths):
    async for _, outputs in policy_generation.generate_async(generation_input_data, greedy=False):
        _append(batch, outputs, input_lengths)


def _append(batch, outputs, input_lengths):
    for row, (log, length) in enumerate(zip(batch["message_log"], input_lengths, strict=True)):
        total = outputs["unpadded_sequence_lengths"][row]
        ids = outputs["output_ids"][row, length:total]
        log.append({"role": "assistant", "token_ids": ids, "generation_logprobs": ids * 0.0})
        if "routed_experts" in outputs:
            parts = outputs["routed_experts"][row, :total].split([len(message["token_ids"]) for message in log])
            for message, part in zip(log, parts, strict=True):
                message["routed_experts"] = part
