"""Unchanged Trainer and Lightning scripts fit 3.5 times their weights, and save DDP's files."""

import copy
import gc
import os
import warnings

import lightning
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

import gradplan
from support.devices import NO_WORKSPACE
from support.ranks import act_as_if_launched, on_ranks, preload

preload("lightning", "trl")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 128}


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def rows():
    ids = torch.randint(128, (48, 8), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in ids]


def with_trainer(folder, resume, steps):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=2,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_grad_norm=0.1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(llama(), arguments, train_dataset=rows())
    trainer.train(resume and str(resume / "checkpoint-2"))
    dist.barrier()
    saved = folder / f"checkpoint-{steps}"
    state = torch.load(saved / "optimizer.pt", map_location="cpu")
    return safetensors.torch.load_file(saved / "model.safetensors"), state["state"]


class Tuner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), foreach=False)

    def training_step(self, batch, index):
        return self.model(**batch).loss


def with_lightning(folder, resume, steps):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=2, save_top_k=-1
    )
    trainer = lightning.Trainer(
        strategy="ddp",
        accelerator="cuda",
        devices=dist.get_world_size(),
        max_steps=steps,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        callbacks=saver,
        **quiet,
    )
    loader = torch.utils.data.DataLoader(rows())
    trainer.fit(Tuner(), loader, ckpt_path=resume and resume / "step=2.ckpt")
    dist.barrier()
    saved = torch.load(folder / f"step={steps}.ckpt", map_location="cpu")
    return saved["state_dict"], saved["optimizer_states"][0]["state"]


def train(trainer, folder, times=None, resume=None, steps=4):
    """Returns what the last checkpoint holds, and the peak over the weights."""
    torch.set_default_device(None)
    act_as_if_launched()
    del os.environ["ACCELERATE_USE_CPU"]
    warnings.filterwarnings("error", ".*cannot be met")
    weights = sum(p.nbytes for p in llama().parameters())
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    if times:
        gradplan.patch(memory_budget=int(times * weights))
    saved = copy.deepcopy(TRAINERS[trainer](folder, resume, steps))
    gradplan.unpatch()
    return saved, torch.cuda.max_memory_allocated() / weights


TRAINERS = {"trainer": with_trainer, "lightning": with_lightning}


@on_ranks(device="cuda", environment=NO_WORKSPACE)
def on_two_ranks(rank, trainer, folder):
    stock, stock_peak = train(trainer, folder / "stock")
    ours, peak = train(trainer, folder / "ours", 3.5)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    ours_resumed, resumed_peak = train(trainer, folder / "again", 3.5, resume=folder / "stock")
    stock_resumed, _ = train(trainer, folder / "back", resume=folder / "ours")
    torch.testing.assert_close(ours_resumed, stock_resumed, rtol=0, atol=0)
    print(f"{trainer}: DDP {stock_peak:.2f}, ours {peak:.2f}, resumed {resumed_peak:.2f}")
    assert stock_peak > 5 and max(peak, resumed_peak) <= 3.5


@on_ranks(3, device="cuda", environment=NO_WORKSPACE)
def on_three_ranks(rank, trainer, folder):
    ours, peak = train(trainer, folder / "ours on 3", 3.5, resume=folder / "ours")
    stock, _ = train(trainer, folder / "stock on 3", resume=folder / "stock")
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-5)
    assert peak <= 3.5


@pytest.mark.on_ranks("cuda")
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_full_fine_tune_fits_and_resumes(trainer, tmp_path):
    if torch.cuda.device_count() < 3:
        pytest.skip("needs three GPUs")
    on_two_ranks(trainer=trainer, folder=tmp_path)
    on_three_ranks(trainer=trainer, folder=tmp_path)
