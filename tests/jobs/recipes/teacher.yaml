# NeMo-RL gives a teacher a node of its own. Here both nodes' GPUs are on one.
cluster: {num_nodes: 2, gpus_per_node: 2}
on_policy_distillation:
  non_colocated_teachers:
    default_teacher_cfg: {tensor_model_parallel_size: 1, expert_model_parallel_size: 1, gpus_per_node: 1}
