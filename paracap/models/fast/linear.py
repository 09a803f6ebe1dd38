"""Faster linear layers on x86, for inference."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from paracap.models.fast import cpu

MIN_WEIGHT_COUNT = 1 << 16  # In a smaller layer, dispatch overhead dominates.


class PlainLinear(nn.Module):
    """A linear layer for devices without a prepacked layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None):
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


class PackedLinear(nn.Module):
    """Stores its weight in oneDNN's layout, which the kernel would otherwise compute at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None):
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias
        self.post_op: tuple[str, list[float], str] = ("none", [], "")
        """The activation that is fused into the kernel."""
        # A single row would use another kernel, whose different rounding can change a caption in bf16.
        self.single_row_numel = weight.shape[1] if weight.dtype == torch.bfloat16 else None

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == self.single_row_numel and x.ndim > 1:
            return self.forward(torch.cat([x, x]))[:1]
        return torch.ops.mkldnn._linear_pointwise.default(x, self.packed, self.bias, *self.post_op)

    @property
    def weight(self) -> Tensor:
        """For the few models that read a layer's weights instead of calling it."""
        return self.packed.to_dense()


class AutocastPackedLinear(PackedLinear):
    """Computes in bf16, as `nn.Linear` does under autocast on a CPU."""

    def __init__(self, weight: Tensor, bias: Tensor | None):
        super().__init__(weight.bfloat16(), None if bias is None else bias.bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.bfloat16())


class Int8Linear(nn.Module):
    """Int8 matmul with per-channel and per-token scales, so that a row does not depend on its batch."""

    def __init__(self, weight: Tensor, bias: Tensor | None):
        super().__init__()
        scales = (weight.abs().amax(1) / 127).clamp(min=1e-12).double()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Deprecated, with no successor.
            quantized = torch.quantize_per_channel(weight, scales, scales.long() * 0, 0, torch.qint8)
        self.packed, self.bias = torch.ops.quantized.linear_prepack(quantized, None), bias
        # Without VNNI the kernel accumulates in 16 bits, which full-range inputs would overflow.
        self.levels = 127 if cpu.has_vnni() else 63

    def forward(self, x: Tensor) -> Tensor:
        absmax = x.abs().amax(-1, keepdim=True).clamp_(min=1e-12)
        product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(
            x / absmax, 1 / self.levels, self.levels, self.packed
        )
        return product.mul_(absmax) if self.bias is None else torch.addcmul(self.bias, product, absmax)

    @property
    def weight(self) -> Tensor:
        return torch.ops.quantized.linear_unpack(self.packed)[0].dequantize()


class HalfLinear(nn.Module):
    """fp16 weights with fp32 arithmetic: half the memory traffic, and inputs of any range."""

    def __init__(self, weight: Tensor, bias: Tensor | None):
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)

    @property
    def weight(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self.packed)[0]


@contextmanager
def use_packed_layers(model: nn.Module) -> Iterator[None]:
    """Replace the large linear layers with packed copies in this context, for inference between updates.

    Under autocast the copies are in its dtype. In inference mode, autocast would cast each weight per call.
    """
    is_autocast = torch.is_autocast_enabled("cpu")
    can_pack = cpu.is_x86(next(model.parameters()).device) and (not is_autocast or cpu.has_bf16())
    layers = list(find_large_layers(model)) if can_pack else []
    try:
        for parent, name, layer in layers:
            setattr(parent, name, fuse_linears(AutocastPackedLinear if is_autocast else PackedLinear, layer))
        yield
    finally:
        for parent, name, layer in layers:
            setattr(parent, name, layer)


def find_large_layers(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Yield (parent, name, layer). Subclasses are skipped, since they may override `forward`."""
    layer: Any
    for parent in [module for module in model.modules() if list(module.children())]:
        for name, layer in parent.named_children():
            if type(layer) in (nn.Linear, Conv1D) and layer.weight.numel() >= MIN_WEIGHT_COUNT:
                yield parent, name, layer


def fuse_linears(layer_class: Callable[[Tensor, Tensor | None], nn.Module], *layers: Any) -> nn.Module:
    """Return one `layer_class` whose output is the concatenation of the outputs of `layers`."""
    weights = [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in layers]
    with torch.no_grad():
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        return layer_class(torch.cat(weights) if layers[1:] else weights[0].detach().contiguous(), bias)
