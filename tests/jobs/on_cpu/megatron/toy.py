"""Megatron-Bridge takes the encoders' sizes from no config: they are the released model's. These are the toy's."""

import functools

TOWER = {
    "num_layers": 2,
    "hidden_size": 32,
    "ffn_hidden_size": 128,
    "kv_channels": 8,
    "num_attention_heads": 4,
    "num_query_groups": 4,
}
LARGEST_SIDE, SOUND_CHANNELS = 128, 8


def shrink_encoders(provider):
    from megatron.bridge.models.nemotron_omni import modeling_nemotron_omni as model
    from megatron.bridge.models.nemotron_omni import nemotron_omni_sound as sound

    full_config, full_tower = provider.NemotronVLModelProvider._build_vision_config, model.RADIOViTModel

    def small_config(*args):
        config = full_config(*args)
        vars(config).update(TOWER)
        return config

    def small_tower(*args, **options):
        return full_tower(*args, **options | {"max_img_h": LARGEST_SIDE, "max_img_w": LARGEST_SIDE})

    provider.NemotronVLModelProvider._build_vision_config, model.RADIOViTModel = small_config, small_tower
    sound.ParakeetEncoderConfig = functools.partial(
        sound.ParakeetEncoderConfig, subsampling_conv_channels=SOUND_CHANNELS
    )
