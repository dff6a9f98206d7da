# Every Gym recipe gets the task `circle_count`, one GPU for vLLM, and no parser, since the toy writes no markup.
grpo: {max_val_samples: null, val_batch_size: null}
policy:
  is_vlm: true
  generation:
    vllm_cfg:
      async_engine: true
      expose_http_server: true
      logprobs_mode: raw_logprobs # or the banned words below would shift every log-prob
      reasoning_parser_plugin: null
      http_server_serving_chat_kwargs: {enable_auto_tools: false, tool_parser: null, reasoning_parser: null}
    vllm_kwargs: {limit_mm_per_prompt: {image: 4}, moe_backend: auto, attention_backend: null}
    colocated: {resources: {gpus_per_node: 1, num_nodes: 1}}
data:
  num_workers: 0
  train: {dataset_name: NemoGymDataset, data_path: "${oc.env:JOB_DATASET}/gym.jsonl"}
  validation: {dataset_name: NemoGymDataset, data_path: "${oc.env:JOB_DATASET}/gym.jsonl"}
  default: {dataset_name: NemoGymDataset, env_name: nemo_gym, prompt_file: null, processor: nemo_gym_data_processor}
env:
  _override_: true
  should_use_nemo_gym: true
  should_log_nemo_gym_responses: false # with it, NeMo-RL writes no dump
  nemo_gym:
    skip_venv_if_present: true
    config_paths:
      - responses_api_models/vllm_model/configs/vllm_model_for_training.yaml
      - resources_servers/circle_count/configs/circle_count.yaml
    policy_model:
      responses_api_models:
        vllm_model:
          uses_reasoning_parser: false
          # A random policy would sample these all the time.
          extra_body: {bad_words: [<image>, <img>, </img>, <so_embedding>, <so_start>, <so_end>]}
