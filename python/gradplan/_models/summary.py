"""Puts the job that a Hugging Face model was traced for in words."""

from collections import Counter
from typing import Any

from gradplan._models import Recipe, Setting
from gradplan._models.stand_ins import QuantizedLinear

_NOTABLE_SHARE = 0.01


def _quantized(model: Any, recipe: Recipe) -> str:
    kind = recipe.quantize
    if not recipe.has_quantized_base:
        return f"nothing, though the config says {kind}" if kind else "nothing"
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    packed = sum(layer.in_features * layer.out_features for layer in layers)
    whole: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not weight.requires_grad:
            parts = [
                p for p in name.split(".") if p not in ("weight", "base_layer", "original_module")
            ]
            whole["experts" if "experts" in parts else parts[-1]] += weight.numel()
    total = packed + whole.total()
    notable = [name for name, size in whole.most_common() if size > _NOTABLE_SHARE * total]
    return (
        f"{packed / total:.0%} of the weights to {kind}"
        + (" with double quantization" if recipe.double_quant else "")
        + (f", but not {', '.join(notable)}" if notable else "")
    )


def _types(model: Any, trained: bool) -> str:
    weights = (
        p for p in model.parameters() if p.is_floating_point() and p.requires_grad == trained
    )
    return " and ".join(sorted({str(p.dtype).removeprefix("torch.") for p in weights}))


def _listed(names: object) -> str:
    """peft takes several names, or one pattern."""
    return ",".join(sorted(names)) if isinstance(names, list | set) else str(names)


def settings_of(model: Any, recipe: Recipe, loop: str, rows: int, loss: str) -> list[Setting]:
    def setting(name: str, value: str, *options: str) -> Setting:
        return Setting(name, value, recipe.chosen.isdisjoint(options))

    base = model.get_base_model() if recipe.lora_rank else model
    trains = "all weights"
    if recipe.lora_rank:
        targets = _listed(recipe.lora_targets or model.active_peft_config.target_modules)
        trains = f"{_types(model, True)} LoRA of rank {recipe.lora_rank} on {targets}"
        for name in "use_dora", "target_parameters", "modules_to_save":
            if value := recipe.peft_arguments.get(name):
                trains += f", {name}={_listed(value)}"
    weights = _types(model, not recipe.lora_rank) + (" after an upcast" if recipe.upcast else "")
    checkpointing = recipe.checkpointing
    if recipe.checkpoint_every > 1:
        checkpointing += f", 1 layer in {recipe.checkpoint_every}"
    attention = recipe.attention or base.config.get_text_config()._attn_implementation
    length = f"{recipe.seq_len}, packed" if recipe.arguments.get("packing") else str(recipe.seq_len)
    return [
        Setting("model", type(base).__name__),
        setting("loop", loop, "trainer", "forwards"),
        setting("batch", str(rows), "batch_size"),
        *([setting("length", length, "seq_len")] if recipe.seq_len else []),
        setting("weights", weights, "dtype", "upcast"),
        setting("autocast", recipe.autocast or "off", "autocast"),
        setting("quantized", _quantized(base, recipe), "quantize", "double_quant"),
        setting("trains", trains, "lora_rank"),
        setting("loss", loss, "loss", "keep_logits"),
        setting("checkpointing", checkpointing, "checkpointing"),
        setting("attention", attention, "attention"),
        *([Setting("not modelled", ", ".join(recipe.unmodelled))] if recipe.unmodelled else []),
    ]


def caveats_of(model: Any, drops_layers: bool) -> list[str]:
    has_experts = any("experts" in name for name, _ in model.named_parameters())
    caveats = {
        "Routing depends on data; the plan takes every expert as used.": has_experts,
        "LayerDrop skips no layer. Where it does, DDP needs find_unused_parameters.": drops_layers,
    }
    return [caveat for caveat, applies in caveats.items() if applies]
