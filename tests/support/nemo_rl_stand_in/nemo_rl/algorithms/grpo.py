import torch


def add_grpo_token_loss_masks_and_generation_logprobs(message_logs):
    for message in (message for log in message_logs for message in log):
        message["token_loss_mask"] = torch.full_like(message["token_ids"], message["role"] == "assistant")
        message.setdefault("generation_logprobs", message["token_ids"] * 0.0)


def refit_policy_generation(policy, policy_generation, colocated_inference):
    return policy_generation.weight_synchronizer.sync_weights()
