"""Fine-tunes a language model on two ranks, in a way that stock DDP cannot.

The job teaches the model to prefer one sentence of each pair. It uses LoRA, reentrant
checkpointing, two forwards for each loss, and gradient accumulation.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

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
BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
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
Pairs = Iterator[tuple[torch.Tensor, torch.Tensor]]


def with_causal_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """To make a mask itself, transformers would wait for the device and look at the batch."""
    tokens = kwargs["input_ids"]
    length = tokens.shape[1]
    mask = tokens.new_ones((1, 1, length, length), dtype=torch.bool).tril()
    return args, kwargs | {"attention_mask": mask}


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
        model.base_model.register_forward_pre_hook(with_causal_mask, with_kwargs=True)
        encode = lambda text: list(text.encode())  # noqa: E731
    model.activation_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    transposed = any(isinstance(part, transformers.Conv1D) for part in model.modules())
    lora = peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=transposed)
    return peft.get_peft_model(model, lora).train(), encode


def pairs(encode: Encode, device: torch.device) -> Pairs:
    """A true sentence and a false one, drawn with this rank's own seed."""
    # All go to the device at the start, since a copy makes the host wait for it.
    sentences = [
        [
            torch.tensor([encode(f"The colour of {thing} is {colour}.")], device=device)
            for colour in COLOURS.values()
        ]
        for thing in COLOURS
    ]
    while True:
        right, wrong = torch.randperm(len(COLOURS), device="cpu")[:2].tolist()
        yield sentences[right][right], sentences[right][wrong]


def accumulate(net: DistributedDataParallel, data: Pairs) -> torch.Tensor:
    """Leaves one step's gradients in the model, and returns this rank's loss."""
    losses = []
    for micro_batch in range(MICRO_BATCHES):
        is_last = micro_batch == MICRO_BATCHES - 1
        with contextlib.nullcontext() if is_last else net.no_sync():
            chosen, rejected = (
                net(input_ids=x, labels=x, use_cache=False).loss for x in next(data)
            )
            loss = (chosen + nn.functional.softplus(chosen - rejected)) / MICRO_BATCHES
            loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def train(net: DistributedDataParallel, data: Pairs) -> Iterator[torch.Tensor]:
    """Takes a step for each loss that it yields. Reading one would wait for the device."""
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], lr=2e-3)
    while True:
        optimizer.zero_grad()
        loss = accumulate(net, data)
        optimizer.step()
        yield loss


def compare_ranks(loss: torch.Tensor, tensors: list[torch.Tensor]) -> torch.Tensor:
    """The ranks' mean loss, and the largest difference between their copies of the tensors."""
    mine = nn.utils.parameters_to_vector([loss, *tensors]).detach()
    first, second = copies = [torch.empty_like(mine) for _ in range(RANKS)]
    dist.all_gather(copies, mine)
    return torch.stack([(first + second)[0] / RANKS, (first - second)[1:].abs().max()])


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def show_stock_ddp(name: str | None, device: torch.device) -> None:
    say("== Stock DistributedDataParallel")
    for options in ({}, {"find_unused_parameters": True}):
        model, encode = load(name)
        label = ", ".join(f"{key}={value}" for key, value in options.items()) or "default settings"
        # Its own group, since a failed DDP leaves collectives behind.
        net = DistributedDataParallel(model.to(device), process_group=dist.new_group(), **options)  # type: ignore[arg-type]
        try:
            loss = accumulate(net, pairs(encode, device))
        except RuntimeError as error:
            say(f"{label}: RuntimeError: {str(error).split('. ')[0]}.")
        else:
            _, gap = compare_ranks(loss, [p.grad for p in net.parameters() if p.grad is not None])
            say(f"{label}: no error, and the ranks' gradients differ by up to {gap:.2g}")
        if device.type != "cpu":
            torch.accelerator.synchronize()  # Two groups' collectives at once can deadlock.


def show_gradplan(name: str | None, device: torch.device, steps: int) -> None:
    model, encode = load(name)
    net = gradplan.PlannedDataParallel(model.to(device))
    adapters: list[torch.Tensor] = [p for p in net.parameters() if p.requires_grad]
    progress = {}
    for step, loss in zip(range(1, steps + 1), train(net, pairs(encode, device)), strict=False):
        if step == 1:
            say(f"\n== gradplan's plan, from the first step\n{net.explain()}")
            say(f"== Training on {device.type}")
        if step in (1, steps) or step % 5 == 0:
            progress[step] = compare_ranks(loss, adapters)
    for step, (loss, gap) in progress.items():
        say(f"step {step:3}   loss {loss:.3f}   largest difference between ranks {gap:g}")
    counts = net.counts()
    say(
        f"\n{counts.rounds} rounds, {counts.repairs} repairs; {counts.buckets_overlapped} of "
        f"{counts.buckets_launched} buckets were launched before backward ended."
    )


def take_device(kind: str, rank: int) -> torch.device:
    """Call it before the process group is made, which is when NCCL reads its settings."""
    if kind == "cpu":
        return torch.device(kind)
    if torch.cuda.device_count() < RANKS:
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    device = torch.device(kind, rank % torch.accelerator.device_count())
    torch.accelerator.set_device_index(device.index)
    return device


def run_rank(rank: int, store: str, kind: str, name: str | None, steps: int) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    device = take_device(kind, rank)
    dist.init_process_group(BACKENDS[kind], f"file://{store}", rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    show_stock_ddp(name, device)
    show_gradplan(name, device, steps)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a causal language model on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument(
        "--device",
        choices=BACKENDS,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="default: cuda if there is one, else cpu",
    )
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.model:
        try:
            load(arguments.model)  # Once here, so that the ranks neither download nor fail twice.
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot load '{arguments.model}': {str(error).splitlines()[0]}")
    with tempfile.TemporaryDirectory() as folder:
        shared = (f"{folder}/store", arguments.device, arguments.model, arguments.steps)
        torch.multiprocessing.spawn(run_rank, shared, nprocs=RANKS)


if __name__ == "__main__":
    main()
