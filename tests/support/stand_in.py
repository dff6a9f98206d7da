"""Source for a small package with AutoModel's layout, where a test must change its shape or import it quickly."""

from pathlib import Path

MODULE = "nemo_automodel.components.models.nemotron_omni.model"

SOURCE = """
import torch


class NemotronOmniForConditionalGeneration(torch.nn.Module):
    img_context_token_id, patch_size, downsample_ratio = 18, 16, 0.5

    def __init__(self):
        super().__init__()
        self.language_model = torch.nn.Embedding(32, 4)
        self.language_model.get_input_embeddings = lambda: self.language_model

    def extract_feature(self, pixel_values): ...
    def extract_feature_dynamic(self, pixel_values, imgs_sizes): ...
    def extract_video_feature(self, pixel_values_videos): ...
    def extract_sound_feature(self, input_features, attention_mask=None): ...

    def forward(self, pixel_values=None, input_ids=None, image_flags=None, imgs_sizes=None, sound_features=None,
                sound_attention_mask=None, pixel_values_videos=None, inputs_embeds=None, **kwargs):
        return self.language_model(input_ids)


ModelClass = NemotronOmniForConditionalGeneration
"""


def write(root, source=SOURCE):
    path = Path(root, *MODULE.split(".")).with_suffix(".py")
    path.parent.mkdir(parents=True)
    for folder in list(path.relative_to(root).parents)[:-1]:
        Path(root, folder, "__init__.py").touch()
    path.write_text(source)
    return root
