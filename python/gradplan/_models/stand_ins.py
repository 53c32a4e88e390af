"""Stands in for flash-attn, Liger and bitsandbytes, with operators that allocate as theirs do."""

from typing import Any

import torch
from torch import Tensor, nn

from gradplan._models import BadInput, limits

_FLASH = "gradplan_unmasked"
_MOST_PIECES = 2**12
_NF4_BLOCK = 64
_SCALES_BLOCK = 256


def _flash_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: object, **options: Any
) -> tuple[Tensor, None]:
    """flash-attn needs no mask, and takes only half precision."""
    dtype = torch.float16 if query.itemsize > 2 else query.dtype
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
    output = nn.functional.scaled_dot_product_attention(
        query.to(dtype),
        key.to(dtype),
        value.to(dtype),
        dropout_p=options.get("dropout", 0.0),
        is_causal=getattr(module, "is_causal", False) and query.size(2) == key.size(2),
        enable_gqa=True,
    )
    return output.transpose(1, 2).contiguous(), None


def attention_named(name: str | None) -> str | None:
    """As transformers takes it."""
    from transformers import AttentionInterface

    AttentionInterface.register(_FLASH, _flash_attention)
    return _FLASH if name == "flash" else name


class _HeadAndLoss(torch.autograd.Function):
    """Liger's finds the gradients in forward, from logits of about the size of the input."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        (tokens, width), words = x.shape, weight.size(0)
        pieces = -(-words // width)
        of_x = torch.zeros_like(x)
        of_weight = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        rows = 1 << (-(-tokens // pieces) - 1).bit_length()
        limits.require_at_most("the fused loss's number of chunks", tokens // rows, _MOST_PIECES)
        for part, gradient in zip(x.split(rows), of_x.split(rows), strict=True):
            logits = part @ weight.t()
            gradient.copy_(logits @ weight)
            if of_weight is not None:
                of_weight += (logits.t() @ part).float()
        context.save_for_backward(of_x, of_weight)
        return x.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        return context.saved_tensors


def fuse_loss(model: Any) -> None:
    if not type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        raise BadInput(f"--loss fused needs a causal language model, not {type(model).__name__}")

    def forward(input_ids: Tensor, **_: object) -> Any:
        hidden = model.base_model(input_ids=input_ids).last_hidden_state
        return _HeadAndLoss.apply(hidden.flatten(0, 1), model.get_output_embeddings().weight)

    model.forward = forward


class _Product(torch.autograd.Function):
    """It keeps neither its input nor the unpacked weight, and unpacks again in backward."""

    @staticmethod
    def forward(context: Any, x: Tensor, packed: Tensor, layer: Any) -> Tensor:
        context.layer = layer
        weight = packed.new_zeros(layer.out_features, layer.in_features, dtype=x.dtype)
        return nn.functional.linear(x, weight, None if layer.bias is None else layer.bias.to(x))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,), layer = gradients, context.layer
        weight = gradient.new_zeros(layer.out_features, layer.in_features, dtype=layer.loaded_as)
        return gradient @ weight.to(gradient.dtype), None, None


class QuantizedLinear(nn.Linear):
    """Its parameters have the names, types and shapes of bitsandbytes', so the plan loads."""

    def __init__(self, plain: Any, inputs: int, outputs: int, is_nf4: bool, twice: bool) -> None:
        super().__init__(inputs, outputs, bias=False)
        if is_nf4:
            packed = torch.empty((inputs * outputs + 1) // 2, 1, dtype=torch.uint8)
            scales = -(-inputs * outputs // _NF4_BLOCK)
        else:
            packed, scales = torch.empty(outputs, inputs, dtype=torch.int8), outputs
        if twice:  # The scales take a byte each, and have scales of their own.
            self.register_buffer("packed_scales", torch.empty(scales, dtype=torch.uint8))
            scales = -(-scales // _SCALES_BLOCK)
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.register_parameter("bias", plain.bias)
        self.register_buffer("scales", torch.empty(scales, dtype=torch.float32))
        self.is_nf4, self.loaded_as = is_nf4, plain.weight.dtype

    def forward(self, input: Tensor) -> Tensor:
        """nf4 computes in the type that the model was loaded in, whatever its input has."""
        cast = input.to(self.loaded_as) if self.is_nf4 else input
        output: Tensor = _Product.apply(cast, self.weight, self)
        return output.to(input.dtype)


def adapt_as_peft_would(model: nn.Module) -> None:
    """Under autocast, peft's adapters on bitsandbytes' layers take their input as it is."""
    for module in model.modules():
        if isinstance(getattr(module, "base_layer", None), QuantizedLinear):
            vars(module)["cast_input_dtype_enabled"] = False


def quantize(model: Any, is_nf4: bool, twice: bool) -> None:
    """Replaces the layers that `from_pretrained` would, under a `BitsAndBytesConfig`."""
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = [*get_keys_to_not_convert(model), *(model._keep_in_fp32_modules or ())]
    for name, module in list(model.named_modules()):
        if type(module) in (nn.Linear, Conv1D) and should_convert_module(name, kept):
            outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
            model.set_submodule(name, QuantizedLinear(module, inputs, outputs, is_nf4, twice))
    setattr(model, "is_loaded_in_4bit" if is_nf4 else "is_loaded_in_8bit", True)
