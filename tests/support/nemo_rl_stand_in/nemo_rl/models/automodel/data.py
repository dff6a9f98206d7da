from types import SimpleNamespace


def process_microbatch(mb, tokenizer, enable_seq_packing, cfg, cp_size):
    return SimpleNamespace(input_ids=mb["input_ids"], vlm_kwargs=mb.get_multimodal_dict(as_tensors=True))
