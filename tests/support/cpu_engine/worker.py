"""vLLM's CPU worker with our kernels. Importing this changes torch and vLLM for the whole process."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

from . import kernels, release

vars(torch.ops._C).update(kernels.BY_VLLMS_NAME)  # first, since vLLM looks for some of them as it is imported

# By name: the width, the depth, the heads and the MLP's width. "shallow" suits tests that look only at pixels.
TOWERS = {"toy": (32, 2, 4, 128), "shallow": (8, 0, 1, 8)}


def _vllm(name):
    return importlib.import_module(f"vllm.{name}")


def _allow_ungated_experts():
    """vLLM refuses Nemotron's experts on a CPU, for want of the kernel that we have."""
    config = _vllm("model_executor.layers.fused_moe.config").FusedMoEConfig
    validate = config.__post_init__

    def validate_the_rest(self):
        try:
            validate(self)
        except NotImplementedError as error:
            if "is_act_and_mul" not in str(error):
                raise

    config.__post_init__ = validate_the_rest
    if release() < (0, 29):
        module = _vllm("model_executor.layers.fused_moe.cpu_fused_moe")
        module._CPU_MOE_ACT_FN[module.MoEActivation.RELU2_NO_MUL] = lambda x: x.relu().square()
        return
    experts = _vllm("model_executor.layers.fused_moe.experts.cpu_moe").CPUUnquantizedExperts
    experts._supports_no_act_and_mul = staticmethod(lambda: True)
    experts._supports_activation = staticmethod(lambda activation: activation.value in ("relu2_no_mul", "silu"))
    experts._supports_grouped_gemm = classmethod(lambda cls, config: (True, None))
    experts._pad_moe_intermediate = lambda self, layer: None


def _replace_triton_mamba():
    """vLLM 0.25.1 has no Mamba for a CPU, so its mixer's calls of the GPU's kernels are sent to ours."""
    mixer = _vllm("model_executor.layers.mamba.mamba_mixer2")
    convolve = _vllm("model_executor.layers.mamba.ops.cpu.causal_conv1d").causal_conv1d_torch

    def convolve_prompts(x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, **_):
        return convolve(x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state)

    def convolve_one_token(*arguments, conv_state_indices, **_):
        return kernels.convolve_one_token(*arguments, conv_state_indices)

    def scan_prompts(x, dt, A, B, C, D, dt_bias, cu_seqlens, initial_states, out, state_dtype, **_):
        states = torch.zeros(len(cu_seqlens) - 1, *x.shape[1:], B.shape[-1])
        states += 0 if initial_states is None else initial_states
        kernels.scan_prompts(out, states, x, F.softplus(dt.float() + dt_bias), A, B, C, D.float(), None, cu_seqlens)
        return states.to(state_dtype)

    def scan_one_token(*arguments, state_batch_indices, dst_state_batch_indices, out, **_):
        slots = state_batch_indices, dst_state_batch_indices
        kernels.scan_one_token(*arguments[:7], None, arguments[7], True, *slots, 0, out)

    mixer.causal_conv1d_fn, mixer.causal_conv1d_update = convolve_prompts, convolve_one_token
    mixer.mamba_chunk_scan_combined_varlen, mixer.selective_state_update = scan_prompts, scan_one_token


def _return_chunk_states():
    """vLLM 0.35.0's Mamba for a CPU does not return the state after each chunk, which its prefix cache needs."""
    module = _vllm("model_executor.layers.mamba.ops.ssd_combined")
    scan = module._mamba_chunk_scan_combined_fwd

    def scan_by_chunks(x, dt, A, B, *arguments, **options):
        if not options["return_intermediate_states"]:
            return scan(x, dt, A, B, *arguments, **options)
        starts = options["cu_chunk_seqlens"]
        states = torch.zeros(len(starts) - 1, *x.shape[1:], B.shape[-1])
        kernel = functools.partial(kernels.scan_prompts, chunk_states=states, chunk_starts=starts)
        with mock.patch.object(torch.ops._C, "mamba_chunk_scan_fwd_cpu", kernel):
            return states.to(scan(x, dt, A, B, *arguments, **options).dtype)

    module._mamba_chunk_scan_combined_fwd = scan_by_chunks


def _lend_log1p():
    """vLLM 0.29.0's newer sampler calls a function of the GPU's library, which Triton's interpreter lacks."""
    gumbel = _vllm("v1.worker.gpu.sample.gumbel")
    gumbel.tldevice = SimpleNamespace(log1p=lambda x: gumbel.tl.log(1 + x))


def _keep_weights_unpacked(layer, *_, **__):
    """As on a GPU. On some CPUs vLLM would repack each weight and free it, which no refit survives."""
    layer.cpu_linear = F.linear


def _hasten_triton():
    """Halves the time of an interpreted kernel. Neither of the steps that are left out changes a result."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it asserts only when debugging
    patch_language = interpreter._patch_lang

    def call_from_a_kernel(self, *args, **kwargs):
        if self.fn.__module__.startswith("triton"):  # for any other, the kernel's launch has done this
            patch_language(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_from_a_kernel


def _leave_the_parents_groups():
    """A forked core or rank builds process groups of its own, and not those of an engine in its parent."""
    state, c10d = _vllm("distributed.parallel_state"), torch.distributed.distributed_c10d
    groups = {name: each for name, each in vars(state).items() if isinstance(each, state.GroupCoordinator)}
    _inherited.append((groups, dict(c10d._world.pg_map)))  # freeing one would wait for threads that a fork lacks
    vars(state).update(dict.fromkeys(groups))
    c10d._update_default_pg(None)
    c10d._unregister_all_process_groups()
    for known in (c10d._world.pg_map, c10d._world.pg_names, c10d._world.pg_group_ranks, c10d._world.pg_backend_config):
        known.clear()
    c10d._world.group_count = 0


class _TorchForEncoders:
    """`torch` for vLLM's encoders. They cast to bfloat16 whatever the model's dtype, and so cannot run in float32."""

    bfloat16 = torch.bfloat16

    def __getattr__(self, name):
        return getattr(torch, name)


_inherited = []
os.register_at_fork(after_in_child=_leave_the_parents_groups)
os.register_at_fork(after_in_child=gc.freeze)  # freeing a resampler of PyAV would wait for the parent's threads
_allow_ungated_experts()
if release() < (0, 29):
    _replace_triton_mamba()
if release() == (0, 35):
    _return_chunk_states()
if os.environ.get("TRITON_INTERPRET"):
    _hasten_triton()
    if release() == (0, 29):
        _lend_log1p()
_vllm("v1.attention.backends.cpu_attn").CPUAttentionBackend.supports_head_size = classmethod(lambda cls, size: True)
_vllm("model_executor.layers.utils").dispatch_cpu_unquantized_gemm = _keep_weights_unpacked
_radio = "model_executor.models.radio" if release() >= (0, 35) else "transformers_utils.configs.radio"
RADIO_SIZES = _vllm(_radio).VIT_TIMM_DIM_BY_NAME
RADIO_SIZES.update(TOWERS)
_encoders_torch = _TorchForEncoders()
_vllm("model_executor.models.nano_nemotron_vl").torch = _vllm("model_executor.models.parakeet").torch = _encoders_torch


class Worker(_vllm("v1.worker.cpu_worker").CPUWorker):
    _after_waking = ()  # each sleeping parameter, with the values that it wakes up with

    def init_device(self):
        set_num_threads = torch.set_num_threads  # vLLM disables it for good
        with contextlib.redirect_stdout(sys.__stdout__):  # it needs a file descriptor, which `capsys` lacks
            super().init_device()
        torch.set_num_threads = set_num_threads
        self.model_runner.warming_up_model = lambda: None  # nothing is compiled
        state = _vllm("distributed.parallel_state")
        state._EP = state._EP or state._TP  # the first engine makes the groups for all, and may have had no experts

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        if hasattr(self.get_model(), "mlp1"):  # one process may hold engines of both dtypes

            def round_as_this_engine(*_):
                _encoders_torch.bfloat16 = self.model_config.dtype

            round_as_this_engine()  # a video is cast before the tower is called
            for encoder in filter(None, (self.get_model().vision_model, self.get_model().sound_encoder)):
                encoder.register_forward_pre_hook(round_as_this_engine)

    def sleep(self, level=1):
        """As on a GPU, level 1 offloads the parameters and level 2 discards them. Both keep the buffers.

        A GPU's memory cannot be read meanwhile. Here it holds NaN.
        """
        self._after_waking = []
        for parameter in self.get_model().parameters():
            values = parameter.detach().clone() if level == 1 else torch.zeros_like(parameter)
            self._after_waking.append((parameter, values))
            parameter.data.fill_(torch.nan if parameter.is_floating_point() else 0)

    def wake_up(self, tags=None):
        if tags is None or "weights" in tags:
            for parameter, values in self._after_waking:
                parameter.data.copy_(values)
            self._after_waking = ()
