"""Stands in for bitsandbytes' layers, which need real weights to quantize.

The parameters have the names, types and shapes of the real ones, so the plan loads into the job.
"""

from typing import Any

import torch
from torch import nn

_NF4_BLOCK = 64


class _Product(torch.autograd.Function):
    """It keeps neither its input nor the unpacked weight, and unpacks again in backward."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, packed: torch.Tensor, layer: Any) -> torch.Tensor:
        context.layer = layer
        weight = packed.new_zeros(layer.out_features, layer.in_features, dtype=x.dtype)
        return nn.functional.linear(x, weight, layer.bias)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (gradient,), layer = gradients, context.layer
        return gradient @ gradient.new_zeros(layer.out_features, layer.in_features), None, None


class _QuantizedLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: nn.Parameter | None, kind: str) -> None:
        super().__init__(inputs, outputs, bias=False)
        if kind == "nf4":
            packed = torch.empty((inputs * outputs + 1) // 2, 1, dtype=torch.uint8)
            scales = -(-inputs * outputs // _NF4_BLOCK)
        else:
            packed, scales = torch.empty(outputs, inputs, dtype=torch.int8), outputs
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.register_parameter("bias", bias)
        self.register_buffer("scales", torch.empty(scales, dtype=torch.float32))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = _Product.apply(input, self.weight, self)
        return output


def quantize(model: Any, kind: str) -> None:
    """Replaces the layers that `from_pretrained` would, under a `BitsAndBytesConfig`."""
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = [*get_keys_to_not_convert(model), *(model._keep_in_fp32_modules or ())]
    for name, module in list(model.named_modules()):
        if type(module) in (nn.Linear, Conv1D) and should_convert_module(name, kept):
            outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
            model.set_submodule(name, _QuantizedLinear(inputs, outputs, module.bias, kind))
