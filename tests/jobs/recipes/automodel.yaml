policy:
  optimizer: {kwargs: {lr: 1.0e-2}} # large, so that a refit that went missing would show
  dtensor_cfg:
    expert_parallel_size: 1
    automodel_kwargs: {backend: {dispatcher: torch}}
