"""Makes FSDP safe when ranks hold different numbers of images, videos or sounds.

An opted-in encoder is never an FSDP unit, so calling it or not issues no collective. A frozen one is replicated, and a
trainable one belongs to the root unit. `opt_in` marks the model, `wrapping` shards it, and `forward` trains it.
"""
