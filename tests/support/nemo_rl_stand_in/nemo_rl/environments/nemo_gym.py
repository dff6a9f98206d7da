def setup_nemo_gym_config(config, tokenizer):
    config.policy["generation"]["vllm_cfg"]["async_engine"] = True


def spinup_nemo_gym_actor(env_configs, base_urls, model_name, **options):
    return NemoGym.options().remote(env_configs)


NemoGym = None  # the tests bring an actor
