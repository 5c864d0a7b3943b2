"""One optimizer step on flat vectors: clip, decay, momentum, update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.exchange.flat import FlatNetwork


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optimizer: str = "sgd"
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 0.0
    grad_clip: float = 0.0


@dataclass(frozen=True)
class Rates:
    rate: float
    head_only: bool = False  # All but the classifier is frozen.


def _torch_optimizer(
    groups: list[dict[str, Any]], settings: OptimizerSettings, fused: bool
) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(
            groups,
            lr=0,
            momentum=settings.momentum,
            nesterov=settings.nesterov,
            fused=fused or None,
        )
    kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, lr=0, betas=(settings.momentum, 0.999), fused=fused or None)


class FlatOptimizer:
    """Updates `weights` from `gradient`; both are laid out as `flat`'s own."""

    def __init__(
        self, flat: FlatNetwork, settings: OptimizerSettings, weights: Tensor, gradient: Tensor
    ) -> None:
        self.flat, self.settings, self.gradient = flat, settings, gradient
        self.buffers = {group: nn.Parameter(weights[span]) for group, span in flat.spans.items()}
        for group, buffer in self.buffers.items():
            buffer.grad = gradient[flat.spans[group]]
        groups = [
            {"params": [buffer], "weight_decay": settings.weight_decay * group.decayed}
            for group, buffer in self.buffers.items()
        ]
        fused = not weights.is_meta
        self.inner: Any = _torch_optimizer(groups, settings, fused)
        self.update: Callable[[], object] = self.inner.step

    @property
    def velocity(self) -> Tensor | None:
        """SGD's flat momentum, where there is one group; None before the first step."""
        (buffer,) = self.buffers.values()
        return self.inner.state.get(buffer, {}).get("momentum_buffer")

    def norm(self, rates: Rates) -> Tensor:
        """The gradient's norm, once its frozen part is cleared."""
        if rates.head_only:
            for group, span in self.flat.spans.items():
                if not group.head:
                    self.gradient[span].zero_()
        # On a CPU, one float32 sum over millions of entries is off in the fourth digit.
        whole = len(self.gradient) // 1024 * 1024
        rows = self.gradient[:whole].view(-1, 1024).norm(dim=1)
        return torch.cat([rows, self.gradient[whole:]]).norm()

    def step(self, rates: Rates, norm: Tensor) -> None:
        if self.settings.grad_clip:
            self.gradient.mul_((self.settings.grad_clip / (norm + 1e-6)).clamp(max=1))
        for group, settings in zip(self.buffers, self.inner.param_groups, strict=True):
            settings["lr"] = 0.0 if rates.head_only and not group.head else rates.rate
        self.update()
        if rates.head_only and self.settings.optimizer != "sgd":
            # Adam's bias correction must count from the step at which the body thaws.
            for group, buffer in self.buffers.items():
                for value in () if group.head else self.inner.state[buffer].values():
                    value.zero_()

    def state_dict(self) -> dict[str, Any]:
        """A copy on the host, as an optimizer over the network's own parameters would write it."""
        flat, states = self.flat, [self.inner.state.get(b, {}) for b in self.buffers.values()]
        count = len(flat.parameters)
        state: dict[int, dict[str, Tensor]] = {}
        for key in (key for key, value in states[0].items() if value is not None):
            if key == "step":
                of_group = dict(zip(self.buffers, states, strict=True))
                values = [of_group[group][key].cpu() for group in flat.group_of]
            else:
                values = flat.views(torch.cat([own[key] for own in states]).cpu())
            for i, value in enumerate(values):
                state.setdefault(i, {})[key] = value.clone(memory_format=torch.contiguous_format)
        settings = self.inner.param_groups[-1] | {"params": list(range(count)), "fused": None}
        return {"state": state, "param_groups": [settings]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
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
                own = states[self.flat.group_of.index(group)]
                self.inner.state[buffer][name] = (
                    torch.tensor(float(own.get(name, sample)), device=buffer.device)
                    if name == "step"
                    else vector[self.flat.spans[group]]
                )
