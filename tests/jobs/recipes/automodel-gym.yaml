# NeMo-RL ships Gym recipes only for Megatron. This makes one of its AutoModel recipes asynchronous, as Super's are.
grpo: {deduplicate_multimodal_data: false, async_grpo: {enabled: true, in_flight_weight_updates: true}}
loss_fn: {use_importance_sampling_correction: true}
policy:
  optimizer: {kwargs: {lr: 3.0e-6}} # an asynchronous job samples from older weights, so they must move little
  dtensor_cfg: {expert_parallel_size: 2}
  generation:
    bad_words: []
    vllm_cfg: {http_server_serving_chat_kwargs: {chat_template_content_format: string}}
    colocated: {enabled: false}
data: {max_input_seq_length: null}
