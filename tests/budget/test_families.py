"""transformers' models, with their checkpoints or with their caches, under three budgets."""

import functools
import re
import warnings

import bitsandbytes
import peft
import pytest
import torch
import transformers as hf

import gradplan
from support.budgets import KEPT, LOOSE, TIGHT, compare, in_use, peak_of
from support.configs import FAMILIES
from support.ranks import on_ranks

SMALL = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LINEAR = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
LINEAR |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
DECODERS = {
    "jamba": lambda: hf.JambaConfig(
        **SMALL, attn_layer_period=2, attn_layer_offset=1, num_experts=2
    ),
    "lfm2": lambda: hf.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"]),
    "qwen3.5": lambda: hf.Qwen3_5TextConfig(
        **SMALL, **LINEAR, head_dim=8, layer_types=["linear_attention", "full_attention"]
    ),
    "mixtral with its router's loss": lambda: hf.MixtralConfig(
        **SMALL, num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0
    ),
    "gemma4 with shared keys": lambda: hf.Gemma4TextConfig(
        **SMALL | {"num_hidden_layers": 3},
        head_dim=8,
        global_head_dim=8,
        vocab_size_per_layer_input=96,
        hidden_size_per_layer_input=8,
        num_kv_shared_layers=1,
        layer_types=["full_attention"] * 3,
    ),
}
MODELS = FAMILIES | {name: (config, "CausalLM") for name, config in DECODERS.items()}


def step(model, index):
    ids = torch.randint(2, 96, (2, 7 + index))
    batch = {"input_ids": ids, "labels": ids}
    if model.config.model_type == "vit":
        batch = {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    if model.config.model_type == "whisper":
        batch = {"input_features": torch.randn(2, 80, 16), "labels": ids}
    model(**batch).loss.backward()


def compare_at_three_budgets(make):
    warnings.simplefilter("ignore")
    models = make(), make()  # As `compare` has.
    step(models[0], 0)
    between = in_use() + int(0.7 * peak_of(functools.partial(step, models[1], 2)))
    del models
    assert compare(make, step, [TIGHT], steps=2) <= {"no-room", "fits"}
    compare(make, step, [between], steps=3)
    assert compare(make, step, [LOOSE], steps=2) == KEPT


@pytest.mark.parametrize("family", MODELS)
@on_ranks(1, device="cpu")
def test_each_family(rank, family):
    make_config, task = MODELS[family]

    def make(reentrant):
        model = getattr(hf, f"AutoModelFor{task}").from_config(make_config())
        if reentrant is not None:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        return model.train()

    for reentrant in True, False, None:
        compare_at_three_budgets(functools.partial(make, reentrant))


@on_ranks(1, device="cpu")
def test_adapters_on_a_4_bit_base(rank):
    def make():
        base = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL | {"hidden_size": 64}))
        for layer in base.model.layers:
            for name, linear in layer.mlp.named_children():
                if isinstance(linear, torch.nn.Linear):
                    sizes = linear.in_features, linear.out_features
                    packed = bitsandbytes.nn.Linear4bit(*sizes, bias=False, quant_type="nf4")
                    setattr(layer.mlp, name, packed.to("cpu"))
        base.is_loaded_in_4bit = True
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(base, lora).train()

    assert make().base_model.model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    compare_at_three_budgets(make)


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("mixtral with its router's loss", "{0..1}"),
        ("gemma4 with shared keys", "1"),
        ("lfm2", None),
    ],
)
@on_ranks(device="cpu")
def test_without_a_budget_a_checkpoint_that_loses_gradients_is_named(rank, family, layers):
    model = hf.AutoModelForCausalLM.from_config(DECODERS[family]()).train()
    model.activation_checkpointing_enable({"use_reentrant": True})
    net = gradplan.PlannedDataParallel(model)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(3):
            ids = torch.randint(2, 96, (2, 8))
            net(input_ids=ids, labels=ids).loss.backward()
    leaks = [str(each.message) for each in said if "lose gradients" in str(each.message)]
    assert [set(re.findall(r"layers\.([\d{}.]+)\.", text)) for text in leaks] == (
        [{layers}] if layers else []
    )
    assert ("lose gradients" in net.explain()) == bool(layers)


@pytest.mark.parametrize("mode", ["train", "eval"])
@on_ranks(1, device="cpu")
def test_adapters_on_experts_get_their_saving(rank, mode):
    def run(budget):
        config = hf.MixtralConfig(**SMALL | {"num_hidden_layers": 8}, use_cache=False)
        lora = peft.LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj"])
        model = getattr(peft.get_peft_model(hf.MixtralForCausalLM(config), lora), mode)()
        gradplan.set_memory_budget(model, budget)
        for ids in torch.randint(96, (2, 8, 128)):
            model(input_ids=ids, labels=ids).loss.backward()

    warnings.simplefilter("ignore")
    assert peak_of(lambda: run(TIGHT)) < 0.5 * peak_of(lambda: run(LOOSE))
