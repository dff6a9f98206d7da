"""Ways to go wrong, so that the mismatch KL is seen to fail. Each changes a packed microbatch, or the model."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import task
import torch
import torch.nn.functional as F
from messages import Sample
from nemo_automodel.components.models.nemotron_omni.model import NemotronOmniForConditionalGeneration
from packing import ARGUMENTS
from PIL import Image
from torch.distributed.fsdp import FSDPModule

from nemo_automodel_patch import rollout
from nemo_automodel_patch.core.fit import Media
from nemo_automodel_patch.core.images import Images
from nemo_automodel_patch.model.encoder import encode, encode_images

STOCK_FORWARD = inspect.unwrap(NemotronOmniForConditionalGeneration.forward)


def unshrunk_counts(paths: list[str], settings: rollout.ImageSettings) -> list[int]:
    """The tokens that each image would get if it were alone, which is how the learner's own processor sizes it."""
    return [rollout.plan([Image.open(path).size[::-1]], settings)[0].tokens for path in paths]


def truncated(model: Any, samples: list[Sample], inputs: dict[str, Any], settings: Any) -> dict[str, Any]:
    """Stock AutoModel's own `forward` inserts the media, with our model's encoders and embedding.

    It is given the images unshrunk. It takes each frame of a video for an image, and a clip's padding for sound.
    """
    kind, paths = samples[0].kind, [path for each in samples for path in each.problem.files]
    media = {name: inputs[name] for name in ARGUMENTS[kind][:2] if paths}
    if paths and kind == "images":
        batch = rollout.reproduce(paths, unshrunk_counts(paths, settings), settings)
        media = {"pixel_values": batch.pixel_values, "imgs_sizes": batch.imgs_sizes}

    def language_model(inputs_embeds: torch.Tensor, **_: Any) -> torch.Tensor:
        return inputs_embeds

    vars(language_model)["get_input_embeddings"] = model.get_input_embeddings
    stock = SimpleNamespace(
        language_model=language_model,
        extract_feature_dynamic=lambda pixels, sizes: encode_images(model, Images.read(pixels, sizes.numpy()).crops()),
        img_context_token_id=task.IMAGE,
        sound_encoder=model.sound_encoder,
        extract_sound_feature=lambda *clips: encode(model, Media("clip", [], [], clips))[0],
        sound_context_token_id=task.SOUND,
        cp_mesh=None,
    )
    prompts_only = inputs["input_ids"].where(inputs["media_token_validity_mask"], task.END)
    model.unshard()
    embeds = STOCK_FORWARD(stock, input_ids=prompts_only, **media)
    text = model.get_input_embeddings()(inputs["input_ids"])
    return inputs | {"inputs_embeds": embeds.where(inputs["media_token_validity_mask"][..., None], text)}


def swapped(inputs: dict[str, Any]) -> dict[str, Any]:
    """Each image, frame or clip gives way to a later one, stretched to its size. Only the record would tell."""
    if "sound_features" in inputs:
        features, lengths = inputs["sound_features"], inputs["sound_attention_mask"].sum(dim=1).tolist()
        clips = [clip[:length].T[None] for clip, length in zip(features, lengths, strict=True)]
        others = zip(clips[1:] + clips[:1], lengths, strict=True)
        stretched = [F.pad(F.interpolate(other, own), (0, features.shape[1] - own)) for other, own in others]
        return inputs | {"sound_features": torch.cat(stretched).transpose(1, 2), "image_record": None}
    if "pixel_values" not in inputs:
        return inputs
    step = 2 if "num_frames" in inputs else 1  # two frames show one colour
    crops = Images.read(inputs["pixel_values"], inputs["imgs_sizes"].numpy()).crops()
    others = zip(crops[step:] + crops[:step], crops, strict=True)
    pixels = [F.interpolate(other[None], own.shape[1:]) for other, own in others]
    return inputs | {"pixel_values": pixels, "image_record": None}


def other_encoder(model: Any) -> Any:
    """A context in which the sound encoder's input is scaled as in stock AutoModel, if the model has one.

    Otherwise the final vision norm is left out, as vLLM 0.25.1 leaves it out of Super.
    """
    if model.sound_encoder is not None:
        scale = model.sound_encoder.config.hidden_size**0.5
        return model.sound_encoder.subsampling.register_forward_hook(lambda _, __, output: output * scale)
    return model.vision_projector.vision_final_layernorm.register_forward_hook(lambda _, inputs, __: inputs[0])


def reshard(model: Any) -> None:
    """With no backward pass to follow, FSDP keeps gathered copies, which would outlive a change of the weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def weights_of(model: Any) -> list[torch.Tensor]:
    reshard(model)
    return [parameter.detach().clone() for parameter in model.parameters()]


@contextmanager
def other_weights(model: Any, weights: list[torch.Tensor]) -> Iterator[None]:
    def load(values: list[torch.Tensor]) -> None:
        reshard(model)
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.detach().copy_(value)

    own = weights_of(model)
    load(weights)
    yield
    load(own)
