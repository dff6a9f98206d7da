"""Changes that NeMo-RL made after August 2026, as small edits of the real August tree in this process."""

import contextlib
import inspect
import sys
import textwrap

import pytest

from tests.support import nemo_rl_job as job
from tests.support.nemo_rl_job import rl
from tests.support.omni import stock

needs_the_real_tree = pytest.mark.skipif(not job.REAL, reason="needs NeMo-RL's checkout")


@contextlib.contextmanager
def edited(*editors):
    """Runs each `editor(tree)` on stock, so that the patches then meet the edited code as they would at import."""
    with pytest.MonkeyPatch.context() as changes:
        tree = Tree(changes)
        for name in ("algorithms.grpo", "environments.nemo_gym", "models.generation.vllm.vllm_worker_async"):
            rl(name)
        with stock():
            for editor in editors:
                editor(tree)
        try:
            yield
        finally:
            with stock():
                changes.undo()


class Tree:
    def __init__(self, changes):
        self.changes = changes

    def add(self, owner, **names):
        for name, value in names.items():
            self.changes.setattr(owner, name, value, raising=False)

    def edit(self, owner, name, *replacements):
        """Makes each (old, new) replacement in a function's source, wherever that function is bound."""
        function = inspect.unwrap(getattr(owner, name))
        source = textwrap.dedent(inspect.getsource(function))
        for old, new in replacements:
            assert source.count(old) == 1, f"{name} has {source.count(old)} of {old!r}"
            source = source.replace(old, new)
        exec(source, function.__globals__, made := {})
        self.changes.setattr(function, "__code__", made[name].__code__)
        self.changes.setattr(function, "__kwdefaults__", made[name].__kwdefaults__)


def engine_behind_a_helper(tree):
    cls = rl("models.generation.vllm.vllm_worker_async").VllmAsyncGenerationWorkerImpl
    tree.add(cls, _serve_rollout=lambda self, **request: self.llm.generate(**request))
    tree.edit(cls, "generate_async", ("self.llm.generate(", "self._serve_rollout("))


class RolloutGeometryUnderdetermined(ValueError):
    pass


def repair_that_gives_up(tree):
    """Upstream's own repair misses every count that the processor does not give, and its Gym actor masks the sample."""
    utils, gym = rl("data.multimodal_utils"), rl("environments.nemo_gym")

    def hold_to(processed, expected):
        if expected is not None and list(map(int, processed["num_tokens"])) != expected:
            raise RolloutGeometryUnderdetermined(expected)

    def attach_or_mask(message, **arguments):
        ids, arguments["pad_dynamic_image_shapes"] = message["token_ids"].tolist(), True
        counts = [ids.index(job.CLOSE, at) - at - 1 for at, token in enumerate(ids) if token == job.OPEN]
        try:
            utils.attach_image_model_inputs_to_message(message, **arguments, expected_num_tokens_per_image=counts)
        except RolloutGeometryUnderdetermined:
            message["mask_sample"] = True

    tree.add(utils, hold_to=hold_to)
    tree.add(gym, _attach_multimodal_data_to_user_message=attach_or_mask)
    tree.edit(
        utils,
        "attach_image_model_inputs_to_message",
        ("bool = False,", "bool = False, expected_num_tokens_per_image=None,"),
        (
            "processed = dict(processed)",
            "processed = dict(processed); hold_to(processed, expected_num_tokens_per_image)",
        ),
    )


def video_module_renamed(tree):
    old, name = rl("environments.nemo_gym_video"), "nemo_rl.environments.nemo_gym_multimodal"
    tree.changes.setitem(sys.modules, name, new := type(old)(name))
    exec(inspect.getsource(old), vars(new))
    tree.add(old, nemo_gym_example_to_video_datum_spec=new.nemo_gym_example_to_video_datum_spec)
    for function in ("process_nemotron_video_frames", "extract_multimodal_model_inputs"):
        tree.changes.delattr(old, function)


def mixed_sizes_kept_apart(tree):
    """`PackedTensor` has `preprocess_mode`, and the plain processor refuses pixels that are padded."""
    packed, processors = rl("data.multimodal_utils").PackedTensor, rl("data.processors")

    def count_patches(made):
        pixels = made["pixel_values"] if isinstance(made["pixel_values"], list) else [made["pixel_values"]]
        if sum(each.numel() for each in pixels) != 3 * made["imgs_sizes"].prod(1).sum():
            raise ValueError("pixel_values and imgs_sizes have different patch counts")

    tree.add(packed, preprocess_mode="pad_to_max_shape", preprocess_kwargs=None)
    tree.edit(
        packed,
        "__init__",
        ("pad_to_max_shape: bool = False,", "pad_to_max_shape=False, preprocess_mode=None, preprocess_kwargs=None,"),
        (
            "self.pad_to_max_shape = pad_to_max_shape",
            "self.pad_to_max_shape = bool(pad_to_max_shape or preprocess_mode)",
        ),
    )
    tree.add(processors, count_patches=count_patches)
    tree.edit(
        processors,
        "vlm_hf_data_processor",
        ("    multimodal_keys = list(", "    count_patches(message); multimodal_keys = list("),
    )


def single_controller_sends_images(tree):
    """Its rollouts flatten their messages and hand vLLM the images, with no help from experience/rollouts.py."""
    manager = rl("experience.rollout_manager")
    tree.add(manager, flatten=lambda log: job.flatten([log]))
    tree.edit(
        manager.AsyncRolloutImpl,
        "_run_single_rollout",
        (
            "    current_message_log,\n                current_stop_strings,",
            "current_message_log, (input_sample, current_stop_strings),",
        ),
    )
    tree.edit(
        manager.AsyncRolloutImpl,
        "_generate_response",
        (
            "input_lengths = torch.tensor([input_ids.shape[1]], dtype=torch.int32)",
            "sample, stop_strings = stop_strings; _, input_lengths = flatten(message_log)",
        ),
        (
            '"stop_strings": [stop_strings],',
            '"stop_strings": [stop_strings], **{k: [sample[k]] for k in ("vllm_content", "vllm_images")},',
        ),
    )


def pixels_on_the_data_plane(tree):
    """Packed fields reach both entrances of the data plane. Its client holds tensors only, so they go in tags."""
    payload, column_io = rl("experience.payload"), rl("data_plane.column_io")

    def with_media(tags, batch):
        media = {name: value for name, value in batch.items() if hasattr(value, "iter_logical_segments")}
        tags = tags or [{}] * len(batch["input_ids"])
        return [own | {"media": {k: v.slice([row]) for k, v in media.items()}} for row, own in enumerate(tags)]

    for module in (payload, column_io):
        tree.add(module, with_media=with_media)
    tree.edit(payload, "record_to_train_batch", ("[Any](train_data)", "[Any](train_data | flat.get_multimodal_dict())"))
    tree.edit(payload, "pack_payload", ("fields_td, tags\n", "fields_td, with_media(tags, train_batch)\n"))
    tree.edit(
        column_io,
        "kv_first_write",
        ("    lengths = final", "    tags = with_media(tags, final_batch_cpu); lengths = final"),
    )
