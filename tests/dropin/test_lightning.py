"""The strategies for Lightning and Fabric, against stock DDP on non-reentrant checkpoints."""

import lightning
import pytest
import torch

import gradplan
import gradplan.fabric
import gradplan.lightning
from support.ranks import act_as_if_launched, assert_same_on_all_ranks, on_ranks, preload
from support.trainers import lora_model, token_rows, trainable

preload("lightning", "trl")

TWO_CPUS = {"accelerator": "cpu", "devices": 2}


def checkpointed(reentrant):
    model = lora_model().train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


def loader():
    return torch.utils.data.DataLoader(token_rows()[:24], batch_size=2)


def pair_loss(model, batch):
    flipped = {name: rows.flip(1) for name, rows in batch.items()}
    return torch.nn.functional.softplus(model(**batch).loss - model(**flipped).loss)


class Tuner(lightning.LightningModule):
    def __init__(self, reentrant, manual):
        super().__init__()
        self.model = checkpointed(reentrant)
        self.automatic_optimization = not manual

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch, index):
        if self.automatic_optimization:
            return pair_loss(self.model, batch)
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=False):
            self.manual_backward(self.model(**batch).loss)
        for _ in range(2):
            self.manual_backward(pair_loss(self.model, batch))
            optimizer.step()
            optimizer.zero_grad()
        return None

    def on_train_end(self):
        self.wrappers = [self.trainer.strategy.model]


@pytest.mark.parametrize("route", ["strategy", "manual optimization", "patch"])
@on_ranks(device="cpu")
def test_lightning(rank, route):
    manual = route == "manual optimization"

    def fit(strategy, reentrant):
        module = Tuner(reentrant, manual)
        quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        lightning.Trainer(
            strategy=strategy,
            max_epochs=1,
            accumulate_grad_batches=1 if manual else 2,
            **TWO_CPUS,
            **dict.fromkeys(quiet, False),
        ).fit(module, loader())
        return module

    act_as_if_launched()
    expected = trainable(fit("ddp", reentrant=False))
    if route == "patch":
        gradplan.patch()
    strategy = (
        "ddp" if route == "patch" else gradplan.lightning.PlannedStrategy(bucket_cap_mb=0.002)
    )
    module = fit(strategy, reentrant=True)
    torch.testing.assert_close(trainable(module), expected)
    assert_same_on_all_ranks(trainable(module))
    counts = module.wrappers[0].counts()
    assert (counts.rounds, counts.repairs) == (12 if manual else 3, 0)
    assert counts.buckets_overlapped == counts.buckets_launched > 0


@on_ranks(device="cpu")
def test_fabric(rank):
    def fit(strategy, reentrant):
        fabric = lightning.Fabric(strategy=strategy, **TWO_CPUS)
        fabric.launch()
        model = checkpointed(reentrant)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for index, batch in enumerate(fabric.setup_dataloaders(loader())):
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                fabric.backward(pair_loss(model, batch))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return model

    act_as_if_launched()
    expected = trainable(fit("ddp", reentrant=False))
    model = fit(gradplan.fabric.PlannedStrategy(strict=True), reentrant=True)
    torch.testing.assert_close(trainable(model), expected)
    assert model._forward_module.counts().rounds == 3
