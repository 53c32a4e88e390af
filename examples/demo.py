"""Fine-tunes a language model on two ranks, in a way that stock DDP cannot.

The job teaches the model to prefer one sentence of each pair. It uses LoRA, reentrant
checkpointing, two forwards for each loss, and gradient accumulation.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator

import peft
import torch
import torch.distributed as dist
import torch.multiprocessing
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradplan

RANKS = 2
MICRO_BATCHES = 2
COLOURS = {
    "grass": "green",
    "snow": "white",
    "coal": "black",
    "blood": "red",
    "butter": "yellow",
    "the sky": "blue",
    "a carrot": "orange",
    "a plum": "purple",
}

Encode = Callable[[str], list[int]]


def load(name: str | None) -> tuple[nn.Module, Encode]:
    """A pretrained model by name, or a small one over bytes, with adapters and checkpoints."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: transformers.PreTrainedModel
    encode: Encode
    if name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        encode = transformers.AutoTokenizer.from_pretrained(name).encode
    else:
        config = transformers.Qwen2Config(
            vocab_size=256,
            hidden_size=128,
            intermediate_size=512,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=4,
        )
        model = transformers.Qwen2ForCausalLM(config)
        encode = lambda text: list(text.encode())  # noqa: E731
    model.activation_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    transposed = any(isinstance(part, transformers.Conv1D) for part in model.modules())
    lora = peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=transposed)
    return peft.get_peft_model(model, lora).train(), encode


def pairs(encode: Encode) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """A true sentence and a false one, drawn with this rank's own seed."""
    things, colours = list(COLOURS), list(COLOURS.values())
    while True:
        right, wrong = torch.randperm(len(things))[:2].tolist()
        chosen, rejected = (
            f"The colour of {things[right]} is {colours[i]}." for i in (right, wrong)
        )
        yield torch.tensor([encode(chosen)]), torch.tensor([encode(rejected)])


def accumulate(net: DistributedDataParallel, data: Iterator[tuple[torch.Tensor, ...]]) -> float:
    """Leaves one step's gradients in the model, and returns the mean loss over ranks."""
    total = torch.zeros(())
    for micro_batch in range(MICRO_BATCHES):
        is_last = micro_batch == MICRO_BATCHES - 1
        with contextlib.nullcontext() if is_last else net.no_sync():
            chosen, rejected = (
                net(input_ids=x, labels=x, use_cache=False).loss for x in next(data)
            )
            loss = (chosen + nn.functional.softplus(chosen - rejected)) / MICRO_BATCHES
            loss.backward()
        total += loss.detach()
    dist.all_reduce(total)
    return total.item() / RANKS


def spread(tensors: list[torch.Tensor]) -> float:
    """The largest difference between the ranks' copies."""
    mine = nn.utils.parameters_to_vector(tensors).detach()
    copies = [torch.empty_like(mine) for _ in range(RANKS)]
    dist.all_gather(copies, mine)
    return (copies[0] - copies[1]).abs().max().item()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def show_stock_ddp(name: str | None) -> None:
    say("== Stock DistributedDataParallel")
    for options in ({}, {"find_unused_parameters": True}):
        model, encode = load(name)
        label = ", ".join(f"{key}={value}" for key, value in options.items()) or "default settings"
        # Its own group, since a failed DDP leaves collectives behind.
        net = DistributedDataParallel(model, process_group=dist.new_group(), **options)  # type: ignore[arg-type]
        try:
            accumulate(net, pairs(encode))
        except RuntimeError as error:
            say(f"{label}: RuntimeError: {str(error).split('. ')[0]}.")
        else:
            gap = spread([p.grad for p in net.parameters() if p.grad is not None])
            say(f"{label}: no error, and the ranks' gradients differ by up to {gap:.2g}")


def show_gradplan(name: str | None, steps: int) -> None:
    model, encode = load(name)
    net = gradplan.PlannedDataParallel(model)
    adapters: list[torch.Tensor] = [p for p in net.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=2e-3)
    data = pairs(encode)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = accumulate(net, data)
        optimizer.step()
        if step == 1:
            say(f"\n== gradplan's plan, from the first step\n{net.explain()}\n== Training")
        if step in (1, steps) or step % 5 == 0:
            gap = spread(adapters)
            say(f"step {step:3}   loss {loss:.3f}   largest difference between ranks {gap:g}")
    counts = net.counts()
    say(
        f"\n{counts.rounds} rounds, {counts.repairs} repairs; {counts.buckets_overlapped} of "
        f"{counts.buckets_launched} buckets were launched before backward ended."
    )


def run_rank(rank: int, store: str, name: str | None, steps: int) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    show_stock_ddp(name)
    show_gradplan(name, steps)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a causal language model on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.model:
        try:
            load(arguments.model)  # Once here, so that the ranks neither download nor fail twice.
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot load '{arguments.model}': {str(error).splitlines()[0]}")
    with tempfile.TemporaryDirectory() as folder:
        shared = (f"{folder}/store", arguments.model, arguments.steps)
        torch.multiprocessing.spawn(run_rank, shared, nprocs=RANKS)


if __name__ == "__main__":
    main()
