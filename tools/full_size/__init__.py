"""Trains full-size jobs under a memory budget, to see how they fill a card."""

from transformers import LlamaConfig

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {"8b": (4096, 14336, 32, 32), "3b": (3072, 8192, 28, 24)}
LORA_RANK = 16


def config_of(model: str) -> LlamaConfig:
    """That of Llama 3, with a head that is not tied."""
    sizes = dict(zip(_FIELDS, MODELS[model], strict=True))
    rest = {"num_key_value_heads": 8, "vocab_size": 128256, "use_cache": False}
    config: LlamaConfig = LlamaConfig.from_dict(sizes | rest | {"dtype": "bfloat16"})
    return config
