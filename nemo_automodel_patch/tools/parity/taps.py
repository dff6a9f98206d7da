"""In vLLM's worker: keeps what one prefill's tokens become inside Nemotron Omni, for `parity`."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

LOGIT_ROWS = 64  # the logits of this many tokens are kept, and made at a time


class WorkerExtension:
    """A `worker_extension_cls`: vLLM adds these methods to its worker."""

    def divide_logits(self: Any, temperature: float) -> None:
        """Applies the temperature to all log-probs from now on. vLLM's sampler would leave out those of a prefill."""
        model = self.get_model()
        compute = model.compute_logits

        def divided(*args: Any, **kwargs: Any) -> Tensor | None:
            logits = compute(*args, **kwargs)
            return None if logits is None else logits.float() / temperature

        model.compute_logits = divided

    def start_taps(self: Any, allowance: int) -> None:
        """Starts to keep the next request's values. Its layers' outputs may take `allowance` bytes."""
        self._taps = _Taps(self.get_model(), allowance)

    def finish_taps(self: Any, path: str, ids: list[int], positions: list[int]) -> int:
        """Writes the values to `path`, with the log-probs of `ids` at `positions`. Returns the number of tokens."""
        tensors = vars(self).pop("_taps").tensors(ids, positions)  # on every rank, because the head is sharded
        if tensors and self.rank == 0:
            save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
        return len(tensors.get("layer.0", ()))


class _Taps:
    """Hooks on the language model. Only the first tokens' layers are kept, since no token depends on a later one."""

    def __init__(self, model: Any, allowance: int) -> None:
        self._model, self._backbone = model, model.language_model.model
        layers, weight = self._backbone.layers, self._backbone.norm_f.weight
        self._most = max(allowance // (len(layers) * weight.nbytes), 1)
        self._chunks: dict[str, list[Tensor]] = defaultdict(list)
        self._hooks = [
            layers[0].register_forward_pre_hook(self._first, with_kwargs=True),
            self._backbone.norm_f.register_forward_pre_hook(self._last),
            self._backbone.norm_f.register_forward_hook(lambda _, __, output: self._keep("normed", output[0])),
        ]
        for number, layer in enumerate(layers):
            self._hooks.append(layer.register_forward_hook(partial(self._layer, f"layer.{number}")))
            if gate := getattr(layer.mixer, "gate", None):
                self._hooks.append(gate.register_forward_hook(partial(self._router, f"layer.{number}")))

    def _keep(self, name: str, values: Tensor, most: int | None = None) -> None:
        room = len(values) if most is None else most - sum(map(len, self._chunks[name]))
        self._chunks[name].append(values[:room].to("cpu", copy=True))  # the next norm overwrites its input

    def _first(self, layer: Any, args: Any, kwargs: dict[str, Tensor]) -> None:
        self._keep("embeddings", kwargs["hidden_states"])

    def _last(self, norm: Any, args: tuple[Tensor, Tensor]) -> None:
        self._keep("hidden", args[0].float() + args[1])

    def _layer(self, name: str, layer: Any, args: Any, output: tuple[Tensor, Tensor]) -> None:
        self._keep(name, output[0], self._most)  # what the layer adds; the second is its input

    def _router(self, name: str, gate: Any, args: Any, output: tuple[Tensor, Any]) -> None:
        """Works the choice out from the router's scores and bias, because a fused kernel does not show it."""
        config, scores = self._backbone.config, output[0].float().sigmoid()
        ranked = (scores + gate.e_score_correction_bias).unflatten(1, (config.n_group, -1))
        groups = ranked.topk(2).values.sum(2).topk(config.n_group - config.topk_group, largest=False).indices
        ranked[torch.arange(len(ranked), device=ranked.device)[:, None], groups] = -torch.inf
        experts = ranked.flatten(1).topk(config.num_experts_per_tok).indices
        self._keep(f"{name}.experts", experts.short(), self._most)
        self._keep(f"{name}.scores", scores.gather(1, experts), self._most)

    @torch.inference_mode()
    def tensors(self, ids: list[int], positions: list[int]) -> dict[str, Tensor]:
        """Removes the hooks, and returns what they saw. That is nothing if the model ran compiled."""
        for hook in self._hooks:
            hook.remove()
        found = {name: torch.cat(self._chunks.pop(name))[: len(ids)] for name in list(self._chunks)}
        if len(found.get("normed", ())) < len(ids):
            return {}
        before, logprobs = torch.tensor(positions) - 1, []
        for rows in before.split(LOGIT_ROWS):
            logits = self._model.compute_logits(found["normed"][rows].to(self._backbone.norm_f.weight.device))
            if logits is not None:  # some platforms gather them on the first rank alone
                found.setdefault("logits", logits.cpu())
                logprobs.append(logits.float().log_softmax(-1).cpu().gather(1, torch.tensor(ids)[rows + 1, None])[:, 0])
        found |= {name: found[name][before[:LOGIT_ROWS]] for name in ("hidden", "normed")}
        return found | ({"prefill": torch.cat(logprobs)} if logprobs else {})
