"""Makes the meta device act like an accelerator where it would not."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

_plain_attention = nn.functional.scaled_dot_product_attention
_plain_autocast = torch.autocast.__init__


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """torch would spell it out, and keep scores that a fused kernel never does."""
    if not query.is_meta or query.dim() != 4 or value.size(-1) > query.size(-1):
        return _plain_attention(query, key, value, attn_mask, *args, **kwargs)
    narrower_by = query.size(-1) - value.size(-1)
    padded = nn.functional.pad(value, (0, narrower_by)) if narrower_by else value
    output = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, padded)[0]
    output = output[..., : value.size(-1)] if narrower_by else output
    # The fused kernel gives a learned bias no gradient.
    return output + attn_mask.sum() if attn_mask is not None and attn_mask.requires_grad else output


def _autocast(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    """It has no autocast, and models ask for that of their tensors' device."""
    _plain_autocast(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)


@contextlib.contextmanager
def like_an_accelerator() -> Iterator[None]:
    with (
        mock.patch.object(nn.functional, "scaled_dot_product_attention", _attention),
        mock.patch.object(torch.autocast, "__init__", _autocast),
    ):
        yield
