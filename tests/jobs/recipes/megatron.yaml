policy:
  megatron_cfg:
    tensor_model_parallel_size: 1
    expert_model_parallel_size: 1
    context_parallel_size: 1
    sequence_parallel: false
    checkpoint: {async_save: false} # it needs nvidia-resiliency-ext
    optimizer:
      lr: 1.0e-2 # large, so that a refit that went missing would show
      min_lr: ${.lr}
      use_precision_aware_optimizer: false
      optimizer_cpu_offload: false
      optimizer_offload_fraction: 0.0
    scheduler: {lr_warmup_iters: 0, lr_warmup_init: "${..optimizer.lr}"}
