# What every job changes in its recipe: sizes, paths, and the kernels that a CPU lacks.
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 4
  max_num_steps: 3
  val_period: 0
  val_at_start: false
  max_val_samples: 4
  val_batch_size: 4
  overlong_filtering: false # a random policy seldom ends its answer
checkpointing: {enabled: false, checkpoint_dir: "${oc.env:JOB_FOLDER}/checkpoints", save_period: 2}
policy:
  model_name: ${oc.env:JOB_MODEL}
  train_global_batch_size: 16
  max_total_sequence_length: 512
  generation:
    max_new_tokens: 16
    vllm_cfg:
      tensor_parallel_size: 1
      max_model_len: ${policy.max_total_sequence_length}
      enforce_eager: true
      use_tqdm: false
    vllm_kwargs:
      max_num_batched_tokens: 2048
      max_num_seqs: 16
      kv_cache_memory_bytes: 16777216
      compilation_config: {custom_ops: [none]}
      kernel_config: {moe_backend: auto}
data: {shuffle: false}
logger: {log_dir: "${oc.env:JOB_FOLDER}/logs", wandb_enabled: false, tensorboard_enabled: true}
cluster: {num_nodes: 1, gpus_per_node: "${oc.decode:${oc.env:GPUS}}"}
