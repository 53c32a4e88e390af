"""`gradplan plan` predicts the remedies that a live run takes, and its peak."""

import pytest
import torch
import transformers

from gradplan import PlannedDataParallel
from support.budgets import peak_of
from support.devices import IS_MOCK
from support.ranks import on_ranks

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6, "vocab_size": 2048}
CONFIG = transformers.LlamaConfig(**SIZES, num_attention_heads=4, use_cache=False)
MIB = 2**20


@on_ranks(device="cuda")
def train(rank, budget, views, peak, savings):
    model = transformers.LlamaForCausalLM(CONFIG)
    options = {"bucket_cap_mb": 2, "gradient_as_bucket_view": views}
    net = PlannedDataParallel(model, memory_budget=budget, **options)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(2048, (1, 32))

    def steps(count):
        for _ in range(count):
            with net.no_sync():
                net(input_ids=ids, labels=ids).loss.backward()
            net(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    steps(3)
    measured = torch.tensor(peak_of(lambda: steps(1)))
    torch.distributed.all_reduce(measured, torch.distributed.ReduceOp.MAX)
    print(f"budget {budget}: planned {peak}, measured {measured.item()}")
    assert measured.item() == pytest.approx(peak, rel=0.03)
    assert ("state is sharded" in net.explain()) == ("sharded-optimizer" in savings)


@pytest.mark.skipif(not IS_MOCK, reason="the plan is for the card that the mock stands for")
@pytest.mark.on_ranks("cuda")
@pytest.mark.parametrize(
    ("mib", "views", "savings"),
    [
        (300, False, []),
        (160, False, ["one-copy"]),
        (1, False, ["one-copy", "sharded-optimizer"]),
        (1, True, ["one-copy", "sharded-optimizer"]),
    ],
)
def test_the_peak_of_each_remedy(mib, views, savings, tmp_path, answer):
    CONFIG.to_json_file(tmp_path / "config.json")
    job = "--ranks=2", "--batch-size=1", "--seq-len=32", "--grad-accum=2", "--dtype=float32"
    options = ["--optimizer=adamw-fused", f"--memory-budget={mib}MiB"]
    options += ["--device=h100", "--bucket-cap-mb=2", *["--gradient-views"] * views]
    plan = answer("plan", tmp_path, *job, *options)
    assert [saving["kind"] for saving in plan["savings"]] == savings
    train(budget=mib * MIB, views=views, peak=plan["memory"]["peak_bytes"], savings=savings)
