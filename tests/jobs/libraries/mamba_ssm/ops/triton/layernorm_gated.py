"""mamba_ssm's norm, as Megatron calls it: the scan has already applied the gate."""

import torch


class RMSNorm(torch.nn.Module):
    def __init__(self, hidden_size, eps, group_size, norm_before_gate, device=None, dtype=None):
        super().__init__()
        assert not norm_before_gate
        self.eps, self.group_size, self.weight = (
            eps,
            group_size,
            torch.nn.Parameter(torch.ones(hidden_size, dtype=dtype)),
        )

    def forward(self, values):
        groups = torch.nn.functional.rms_norm(
            values.float().unflatten(-1, (-1, self.group_size)), (self.group_size,), eps=self.eps
        )
        return (groups.flatten(-2) * self.weight.float()).to(values.dtype)
