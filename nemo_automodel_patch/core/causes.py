"""Every cause that an `AlignmentError` can name. Each remedy must work for someone who has only the wheel."""

from collections.abc import Sequence
from typing import NoReturn

from ..errors import AlignmentError, Cause, Misfit

_REPRODUCE = "make the learner's pixels with `nemo_automodel_patch.rollout.reproduce`"
_PIN = "resize the images before generation with `nemo_automodel_patch.rollout.pin`"

# fmt: off
# Counts that do not fit.
RESIZED = Cause("resized",
    "the generator and the learner resized these differently; vLLM shrinks images to fit its context.",
    f"{_REPRODUCE}, or find a long enough context with `nemo-automodel-patch audit`.")
TRUNCATED = Cause("truncated",
    "truncation: the token ids were cut inside a run of placeholders, and the media were kept whole.",
    "raise the maximum length, or drop the samples that exceed it.")
REORDERED = Cause("reordered",
    "the counts are right but their order is not: the media and the rows were ordered differently.",
    "keep the media in the order of their placeholders, row by row.")
MEDIA_MISSING = Cause("media-missing",
    "media were lost on the way to the model, or text spells out a framed placeholder.",
    "pass the media, or a `media_token_validity_mask` that is false on those tokens.")
PLACEHOLDERS_MISSING = Cause("placeholders-missing",
    "the prompt lacks some placeholders, through truncation or its template, or there are too many tiles.",
    "make the ids and the media in one processor call, and do not cut the ids afterwards.")
NOT_EXPANDED = Cause("not-expanded",
    "the prompt went through the tokenizer alone, so each item has a single placeholder.",
    "tokenize with the model's processor, together with the media.")
EXPANDED_TWICE = Cause("expanded-twice",
    "ids whose placeholders were already expanded went to the generator, which expanded them again.",
    "send the generator the prompt with one placeholder for each image.")
TILING = Cause("tiling",
    "the ids and the pixels were made with different tilings, or `num_patches` does not describe these tiles.",
    "use the same tile size and tile limit on both sides.")
MISCOUNTED = Cause("miscounted",
    "`num_tokens` gives the images other counts than their runs have: two images share a run, or it is out of date.",
    "frame each image on its own, and make the ids, the pixels and `num_tokens` in one processor call.")
VIDEO = Cause("video",
    "the generator sampled other frames or sizes, or pruned the video (EVS).",
    "use the same frames on both sides, with vLLM's `video_pruning_rate` at 0.")
SOUND = Cause("sound",
    "the clips were cut or resampled differently, or were padded and came without `sound_attention_mask`.",
    "make the ids and the features from the same waveforms, and pass the mask.")
UNCUT_SOUND = Cause("uncut-sound",
    "the checkpoint's processor leaves a long sound whole. vLLM cuts it into clips, which changes nearly every value.",
    "make the features and the count with `nemo_automodel_patch.rollout.plan` and `reproduce`, or shorten the sound.")
JOINED_VIDEOS = Cause("joined-videos",
    "several videos were joined without their lengths, or with wrong ones, so a tubelet may hold frames of two.",
    "give each video's length in `num_frames`, or pass `pixel_values_videos` as a list with a tensor for each.")
AMBIGUOUS_ORDER = Cause("ambiguous-order",
    "images and video share one placeholder, and here an image and a tubelet have the same number of them.",
    "pass the frames among the images in `pixel_values`, in the prompt's order, with `num_frames`.")
NO_SOUND_ENCODER = Cause("no-sound-encoder",
    "the prompt holds sound, and this model was built without a sound encoder.",
    "load a checkpoint with a `sound_config`, or leave these samples out.")
TOO_MANY_MASKED = Cause("too-many-masked",
    "a fault that many rows share. Each is named, with its cause, in a warning from the rank that read it.",
    "mend or drop those rows, or raise NEMO_AUTOMODEL_PATCH_MAX_MASKED.")
TEXT_POSITIONS = Cause("text-positions",
    "`position_ids` are missing or have one axis, where the model and vLLM give media a time, a height and a width.",
    "pass the three axes from the model's `get_rope_index`, as AutoModel's recipe does from 0.6 on; "
    "to `generate`, pass the processor's `mm_token_type_ids`.")
CAUSAL_IMAGES = Cause("causal-images",
    "AutoModel's pipeline builds causal masks, where the unsplit model and vLLM attend both ways within an image.",
    "set `distributed.pp_size` to 1, and shard the model with FSDP and `tp_size` instead.")
NOT_DOWNLOADED = Cause("not-downloaded",
    "the server failed or refused. If the trainer's own download succeeded, the picture might train unlike vLLM's.",
    "download the pictures beforehand and name their files in the dataset, or drop the row.")
UNREADABLE = Cause("unreadable",
    "the file is damaged, is in no known format, or was changed or removed after the generator read it.",
    "mend or drop the row; `nemo-automodel-patch audit` finds such files in a dataset.")
UNPAIRED_FILES = Cause("unpaired-files",
    "a tag or a file was lost when the dataset was made, so a turn would get another's file, or none.",
    "give the row one file for each tag in the user's turns, or one for each tag in all turns, or drop the row.")
MALFORMED = Cause("malformed",
    "the media arguments contradict each other, or were made for another model.",
    "check how the batch is collated.")

# Pixels that are not the recorded ones.
IMAGE_COUNT = Cause("image-count",
    "images were dropped or added after generation.",
    "pass one image for each run of placeholders.")
TRANSPOSED = Cause("transposed", "an EXIF rotation was ignored, or height and width changed places.", f"{_REPRODUCE}.")
GROUPING = Cause("grouping", "the generator and the learner cut the image into different tiles.", f"{_REPRODUCE}.")
SWAPPED = Cause("swapped",
    "the images are the generator's, in another order.",
    "keep images in the order of their placeholders.")
NORMALISATION = Cause("normalisation",
    "the picture is the generator's, but it was scaled with another mean or standard deviation.",
    "use the checkpoint's `norm_mean` and `norm_std` on both sides, once.")
SUBSTITUTED = Cause("substituted",
    "another picture took the image's place, or it was edited, turned or flattened on the way.",
    "give the learner the very image that the generator received, and change no pixel once it has its record.")
PROCESSED_DIFFERENTLY = Cause("processed-differently",
    "the source is the generator's, but the pixels are of another picture, transparency, rotation or resize.",
    f"{_REPRODUCE}.")
OTHER_FRAMES = Cause("other-frames",
    "the two sides took other frames: from another file, at another rate, or through another decoder.",
    "use one file and one `num_frames` and `fps` on both sides, or pass the frames that the generator decoded.")
OTHER_SOUND = Cause("other-sound",
    "another sound took its place, or it was cut, mixed down or resampled in another way.",
    "make the features from the generator's very sound with `nemo_automodel_patch.rollout.reproduce`.")

# Token counts from which the generator's pixels cannot be rebuilt.
AMBIGUOUS_GRID = Cause("ambiguous-grid",
    "the generator shrank the image, and several of its possible grids have this many tokens.",
    "install this package beside vLLM, which then gives one grid, and use the settings that `observe` reports. "
    f"Or pass vLLM's captured record, or {_PIN}.")
IMPOSSIBLE_COUNT = Cause("impossible-count",
    "these tokens were made for another image, with other settings, or were cut or expanded twice.",
    "check the order of the images, and that the settings are the generator's.")

# A trainer's prompt or encoder that is not the engine's.
PROMPT_DIFFERS = Cause("prompt-differs",
    "the engine tokenised the prompt differently from the learner, or expanded another placeholder.",
    "use one tokenizer and chat template on both sides, and keep the placeholder out of the text before an image.")
SIZED_DIFFERENTLY = Cause("sized-differently",
    "vLLM and the learner run the checkpoint's processor with other limits on an image's size.",
    "put any limits into the checkpoint's preprocessor_config.json, and none into vLLM's `mm_processor_kwargs`. "
    "If vLLM shrank the image, raise its `max_model_len`, or set `mm_processor_cache_gb` to 0.")
UNOBSERVED = Cause("unobserved",
    "what shows through a transparent pixel depends on vLLM's release and options, and no probe has reached it.",
    "save the images without transparency, or see in the orchestrator's log why vLLM could not be observed.")
RESIZED_BETWEEN_TURNS = Cause("resized-between-turns",
    "the engine gave an image another size than in an earlier turn, so no one sequence holds every turn.",
    f"set vLLM's `mm_processor_cache_gb` to 0, or {_PIN}.")
NOT_REPORTED = Cause("not-reported",
    "the process that made this rollout lacked this package, or took its media in a way that it does not know.",
    "install the package for every actor, check it there with `nemo-automodel-patch doctor`, and do not resume from "
    "a replay buffer that was filled without it.")
OTHER_DATA_PROCESSOR = Cause("other-data-processor",
    "vLLM applies an image's EXIF rotation and puts it over white, and the job's own data processor does neither.",
    "use NeMo-RL's `vlm_hf_data_processor`, or give both sides upright RGB images.")
STRAY_PLACEHOLDER = Cause("stray-placeholder",
    "the policy sampled a placeholder, or the prompt's text spells it out.",
    "list the placeholder in `policy.generation.bad_words`, and take it out of the dataset's text.")
ENCODER_DIFFERS = Cause("encoder-differs",
    "the refit left out or changed some of the encoder's weights, or the two sides build it from different configs.",
    "give both sides the same checkpoint, and look in the generation workers' logs for weights that were not sent. "
    "If the log-prob error is normal, allow the gap with NEMO_AUTOMODEL_PATCH_MAX_ENCODER_GAP.")
NOT_SENT = Cause("not-sent",
    "this NeMo-RL sends no pixels over the data plane, so the learner would train without the images.",
    "set `data_plane.enabled=false`, or use a later NeMo-RL.")
# fmt: on


def malformed(summary: str, misfits: Sequence[Misfit] = ()) -> NoReturn:
    """Raises the `AlignmentError` for arguments that contradict each other."""
    raise AlignmentError(summary, misfits, MALFORMED)
