"""Trains a checkpointed LoRA model under three memory budgets, and times its steps."""

import statistics
import time

import peft
import torch
import transformers
from torch import nn

import gradplan

STEPS = 6
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# A GPU needs more work than a CPU before its kernels, and not Python, set the pace.
WIDTH, ROWS, SOME_ROOM = (2048, 16, "5GiB") if DEVICE.type == "cuda" else (256, 2, "75MiB")


def load() -> nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 8}
    config = transformers.AutoConfig.for_model("llama", vocab_size=256, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.activation_checkpointing_enable()
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(model, lora).to(DEVICE).train()


def train(size: str | None) -> tuple[float, float, str]:
    """The time of a steady step, the last loss, and what the budget did."""
    model = load()
    budget = gradplan.set_memory_budget(model, size) if size else None
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        tokens = torch.randint(256, (ROWS, 192), device=DEVICE)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()
        times.append(time.perf_counter() - start)
    reasons = [reason for _, reason in budget.choices()] if budget else ["no-room"] * 8
    whole, part = reasons.count("no-room"), reasons.count("partly")
    return statistics.median(times[2:]), value, f"{whole} layers whole and {part} in part"


def main() -> None:
    print(f"\n== Spare memory becomes speed, on {DEVICE.type}")
    base = None
    for size in None, SOME_ROOM, "auto":
        seconds, loss, recomputed = train(size)
        base = base or seconds
        print(
            f"memory budget {size or 'none':6}  recomputes {recomputed}  loss {loss:.5f}  "
            f"step {seconds * 1e3:.0f} ms ({seconds / base:.2f})"
        )


if __name__ == "__main__":
    main()
