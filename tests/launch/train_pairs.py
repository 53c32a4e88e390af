"""Trainer with LoRA and two forwards, on GPUs. It saves each rank's adapters in a folder."""

import os
import sys
from pathlib import Path

import peft
import torch
import transformers


class PairTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        ids = inputs["input_ids"]
        chosen, rejected = (model(input_ids=x, labels=x).loss for x in (ids, ids.flip(1)))
        return torch.nn.functional.softplus(chosen - rejected)


def main(folder, reentrant):
    rank = os.environ["RANK"]
    if torch.cuda.device_count() == 1:  # NCCL lets ranks share a GPU only if they seem two hosts.
        os.environ.update(NCCL_HOSTID=rank, NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, use_cache=False)
    base = transformers.LlamaForCausalLM(config)
    base.enable_input_require_grads()
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, adapters)
    start = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    # SGD without clipping, because Adam would hide a wrongly scaled gradient.
    arguments = transformers.TrainingArguments(
        folder,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        max_steps=5,
        per_device_train_batch_size=2,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row} for row in torch.randint(64, (64, 8))]
    trainer = PairTrainer(model, arguments, train_dataset=rows)
    trainer.train()
    result = {
        "start": start,
        "end": {name: model.get_parameter(name).detach().cpu() for name in start},
        "backend": str(torch.distributed.get_backend()),
        "explanation": getattr(trainer.model_wrapped, "explain", str)(),
    }
    torch.save(result, Path(folder, f"{rank}.pt"))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "reentrant")
