"""SGD, Adam, AdamW and Muon with gradient clipping, for weights in one 1-D tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.exchange import muon
from hvdarts.exchange.flat import FlatNetwork, ParameterGroup


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optimizer: str = "sgd"
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 0.0
    grad_clip: float = 0.0
    # The peak learning rates. Muon's and the biases' rates follow the schedule of `peak_lr`.
    peak_lr: float = 1.0
    muon_lr: float = 0.0
    bias_lr: float | None = None

    @property
    def is_adam(self) -> bool:
        return self.optimizer in ("adam", "adamw")


@dataclass(frozen=True)
class LrSetting:
    """The learning rate of one step, and whether only the classifier is trained in that step."""

    lr: float
    head_only: bool = False


def _torch_optimizer(
    groups: list[dict[str, Any]], settings: OptimizerSettings, fused: bool
) -> torch.optim.Optimizer:
    if not settings.is_adam:
        return torch.optim.SGD(
            groups,
            lr=0,
            momentum=settings.momentum,
            nesterov=settings.nesterov,
            fused=fused or None,
        )
    optimizer_class = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(groups, lr=0, betas=(settings.momentum, 0.999), fused=fused or None)


class FlatOptimizer:
    """A torch optimizer for a network whose parameters are concatenated into one 1-D tensor.

    It updates the 1-D tensor `weights` from the 1-D tensor `gradient`. Both must have the same
    length and element order as `flat.weights`.
    """

    def __init__(
        self, flat: FlatNetwork, settings: OptimizerSettings, weights: Tensor, gradient: Tensor
    ) -> None:
        self.flat, self.settings, self.gradient = flat, settings, gradient
        self.buffers = {group: nn.Parameter(weights[span]) for group, span in flat.spans.items()}
        for group, buffer in self.buffers.items():
            buffer.grad = gradient[flat.spans[group]]
        groups: list[dict[str, Any]] = [
            {"params": [buffer], "weight_decay": settings.weight_decay if group.has_decay else 0.0}
            for group, buffer in self.buffers.items()
        ]
        for group, torch_group in zip(self.buffers, groups, strict=True):
            if group.is_matrix:  # torch's SGD only keeps Muon's momentum, at a learning rate of 0.
                torch_group |= {"momentum": muon.MOMENTUM, "nesterov": False}
        fused = not weights.is_meta
        self.inner: Any = _torch_optimizer(groups, settings, fused)
        self.update: Callable[[], object] = self.inner.step

    @property
    def momentum_buffer(self) -> Tensor | None:
        """Return SGD's momentum for all parameters as one vector, or None before the first step.

        The optimizer must have exactly one parameter group.
        """
        (buffer,) = self.buffers.values()
        return self.inner.state.get(buffer, {}).get("momentum_buffer")

    def compute_gradient_norm(self, lr_setting: LrSetting) -> Tensor:
        """Zero the gradient of any frozen parameters, and return the gradient's L2 norm."""
        if lr_setting.head_only:
            for group, span in self.flat.spans.items():
                if not group.is_head:
                    self.gradient[span].zero_()
        # On a CPU, one float32 sum over millions of entries is off in the fourth digit.
        row_end = len(self.gradient) // 1024 * 1024
        rows = self.gradient[:row_end].view(-1, 1024).norm(dim=1)
        return torch.cat([rows, self.gradient[row_end:]]).norm()

    def _lr_of(self, group: ParameterGroup, lr_setting: LrSetting) -> float:
        """Return the learning rate of a parameter group in this step."""
        settings = self.settings
        if lr_setting.head_only and not group.is_head:
            return 0.0
        if group.is_matrix:
            return settings.muon_lr * lr_setting.lr / settings.peak_lr
        if group.is_bias and settings.bias_lr:
            return settings.bias_lr * lr_setting.lr / settings.peak_lr
        return lr_setting.lr

    def step(self, lr_setting: LrSetting, norm: Tensor) -> None:
        """Clip the gradient, whose current L2 norm is `norm`, and update the weights."""
        if self.settings.grad_clip:
            self.gradient.mul_((self.settings.grad_clip / (norm + 1e-6)).clamp(max=1))
        for group, torch_group in zip(self.buffers, self.inner.param_groups, strict=True):
            torch_group["lr"] = 0.0 if group.is_matrix else self._lr_of(group, lr_setting)
        self.update()
        for group, buffer in self.buffers.items():
            if group.is_matrix and not lr_setting.head_only:
                momentum = self.inner.state[buffer]["momentum_buffer"]
                lr = self._lr_of(group, lr_setting)
                gradient = self.gradient[self.flat.spans[group]]
                muon.muon_step(self.flat, buffer.detach(), gradient, momentum, lr)
        if lr_setting.head_only and self.settings.is_adam:
            # Adam's bias correction must count from the step at which the backbone is unfrozen.
            for group, buffer in self.buffers.items():
                if not group.is_head:
                    for value in self.inner.state[buffer].values():
                        value.zero_()

    def state_dict(self) -> dict[str, Any]:
        """Return a CPU copy of the optimizer's state, in torch's usual per-parameter format."""
        flat, states = self.flat, [self.inner.state.get(b, {}) for b in self.buffers.values()]
        count = len(flat.parameters)
        state: dict[int, dict[str, Tensor]] = {}
        for key in (key for key, value in states[0].items() if value is not None):
            if key == "step":
                state_by_group = dict(zip(self.buffers, states, strict=True))
                values = [state_by_group[group][key].cpu() for group in flat.group_of]
            else:
                values = flat.views(torch.cat([group_state[key] for group_state in states]).cpu())
            for i, value in enumerate(values):
                state.setdefault(i, {})[key] = value.clone(memory_format=torch.contiguous_format)
        settings = self.inner.param_groups[-1] | {"params": list(range(count)), "fused": None}
        return {"state": state, "param_groups": [settings]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load an ordinary torch optimizer's state dict, which has one entry for each parameter."""
        # Before torch 1.6, the keys of the state were arbitrary; the groups give their order.
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        states = [saved["state"].get(key, {}) for key in keys]
        for name, sample in next(filter(None, states), {}).items():
            vector = torch.zeros_like(self.gradient)
            if name != "step":
                for view, state in zip(self.flat.views(vector), states, strict=True):
                    if state.get(name) is not None:
                        view.copy_(state[name])
            for group, buffer in self.buffers.items():
                group_state = states[self.flat.group_of.index(group)]
                self.inner.state[buffer][name] = (
                    torch.tensor(float(group_state.get(name, sample)), device=buffer.device)
                    if name == "step"
                    else vector[self.flat.spans[group]]
                )
