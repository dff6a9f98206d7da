def setup_nemo_gym_config(config, tokenizer):
    config.policy["generation"]["vllm_cfg"]["async_engine"] = True
