"""Measures the peak of a real training step with torch's profiler."""

import gc

import peft
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from gradplan import PlannedDataParallel

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=1e-4),
}


def live_model(folder, task, options):
    """What a trainer builds for these options of `gradplan plan`."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    dtype = getattr(torch, options.get("dtype", "float32"))
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=dtype)
    if "checkpointing" in options:
        reentrant = options["checkpointing"] == "reentrant"
        every = options.get("checkpoint_every", 1)
        some = {"every_n_layers": every} if every > 1 else {}
        model.activation_checkpointing_enable({"use_reentrant": reentrant}, **some)
    if "lora_rank" in options:
        settings = {"target_modules": "all-linear", "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(r=options["lora_rank"], **settings))
    return model.train()


def measure_peak(model, batch, options, optimizer="adamw", micro_batches=1, views=False):
    """The most bytes of tensors at any moment of a steady step."""
    held = [*model.parameters(), *model.buffers(), *batch.values()]
    before = sum({t.data_ptr(): t.untyped_storage().nbytes() for t in held}.values())
    autocast = getattr(torch, options.get("autocast", "bfloat16"))

    def train():
        net = PlannedDataParallel(
            model, gradient_as_bucket_view=views, memory_budget=options.get("memory_budget")
        )
        stepper = OPTIMIZERS[optimizer]([p for p in model.parameters() if p.requires_grad])

        def backward():
            with torch.autocast("cpu", autocast, enabled="autocast" in options):
                loss = sum(net(**batch).loss for _ in range(options.get("forwards", 1)))
            loss.backward()

        for name in "first", "second", "steady":
            with torch.profiler.record_function(name):
                with net.no_sync():
                    for _ in range(micro_batches - 1):
                        backward()
                backward()
                stepper.step()
                stepper.zero_grad()

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train()
        gc.collect()

    events = profiler.profiler.kineto_results.events()
    steady = next(event.start_ns() for event in events if event.name() == "steady")
    changes = [(event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"]
    total = peak = 0
    for time, change in sorted(changes, key=lambda entry: entry[0]):
        total += change
        peak = max(peak, total) if time >= steady else 0
    # What seems left are the first step's buffers that Gloo's threads freed, out of its sight.
    return before + peak - total
