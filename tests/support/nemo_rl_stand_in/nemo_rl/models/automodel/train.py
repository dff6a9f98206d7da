def model_forward(model, processed_inputs):
    return model(input_ids=processed_inputs.input_ids, use_cache=False, **processed_inputs.vlm_kwargs)
