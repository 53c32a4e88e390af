"""Small LoRA jobs for Hugging Face's trainers, with reentrant checkpoints and accumulation."""

import random

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

from support.jobs import DECODER, VOCABULARY

WORDS = ["<pad>", "<eos>", *(f"w{i}" for i in range(VOCABULARY - 2))]
STEPS = 3


def tokenizer():
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def texts(*columns):
    choose = random.Random(0)

    def text():
        return " " + " ".join(choose.choices(WORDS[2:], k=choose.randint(3, 7)))

    return datasets.Dataset.from_dict({name: [text() for _ in range(64)] for name in columns})


def token_rows():
    rows = torch.randint(2, VOCABULARY, (64, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def qwen2(kind=transformers.Qwen2ForCausalLM, **config):
    torch.manual_seed(0)
    return kind(transformers.Qwen2Config(**DECODER, pad_token_id=0, eos_token_id=1, **config))


def lora(**options):
    """The adapters start non-zero, so that the first step gives all of them a real gradient."""
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    return peft.LoraConfig(r=4, **options)


def lora_model(base=None):
    base = base or qwen2()
    base.enable_input_require_grads()
    return peft.get_peft_model(base, lora())


def settings(folder, reentrant, **changes):
    """SGD without clipping, because Adam would hide a wrongly scaled gradient."""
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0.0,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | changes


def plain(folder, reentrant, kind=transformers.Trainer, base=None, **changes):
    arguments = transformers.TrainingArguments(**settings(folder, reentrant, **changes))
    rows = token_rows()
    return kind(lora_model(base), arguments, train_dataset=rows, eval_dataset=rows[:8])


def _trl(kind, model, arguments, columns, **options):
    options = {"processing_class": tokenizer(), "peft_config": lora()} | options
    return kind(model=model, args=arguments, train_dataset=texts(*columns), **options)


def sft(folder, reentrant):
    return _trl(trl.SFTTrainer, qwen2(), trl.SFTConfig(**settings(folder, reentrant)), ["text"])


def dpo(folder, reentrant, model=None, **options):
    arguments = trl.DPOConfig(**settings(folder, reentrant))
    columns = ["prompt", "chosen", "rejected"]
    return _trl(trl.DPOTrainer, model or qwen2(), arguments, columns, **options)


def reward(folder, reentrant):
    model = qwen2(transformers.Qwen2ForSequenceClassification, num_labels=1)
    arguments = trl.RewardConfig(**settings(folder, reentrant))
    adapters = lora(task_type="SEQ_CLS")
    return _trl(trl.RewardTrainer, model, arguments, ["chosen", "rejected"], peft_config=adapters)


def grpo(folder, reentrant):
    def ones(completions, **_):
        return [float(text.count("1")) for text in completions]

    changes = {"num_generations": 2, "max_completion_length": 6}
    arguments = trl.GRPOConfig(**settings(folder, reentrant, **changes))
    return _trl(trl.GRPOTrainer, qwen2(), arguments, ["prompt"], reward_funcs=ones)


def trainable(model):
    return [p.detach().clone() for p in model.parameters() if p.requires_grad]
