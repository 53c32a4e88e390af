"""Each line of a plan's advice is followed, and the job must then fit as that line says."""

from unittest import mock

import pytest

from gradplan._models import configs
from support.configs import LLAMA_7B

QLORA = "--lora-rank=16 --quantize=nf4 --checkpointing=non-reentrant"
GRID = {
    "--device=12GiB --lora-rank=8 --batch-size=8 --seq-len=2048 --trainer=hf": (
        "budget-to-fit checkpoints smaller-batch"
    ),
    "--device=8GiB --batch-size=4 --seq-len=2048": "budget-to-fit",
    "--device=6GiB --ranks=1 --batch-size=2 --seq-len=1024": "shard-optimizer adamw-8bit adapters",
    "--device=5GiB --ranks=2 --dtype=float32 --batch-size=6 --grad-accum=2": "half-weights",
    f"--device=2.2GiB --ranks=1 {QLORA} --upcast --batch-size=1 --seq-len=4096": "shorter-samples",
    f"--device=6GiB --ranks=1 {QLORA} --attention=eager --batch-size=1 --seq-len=4096": (
        "fused-attention"
    ),
    "--device=h100 --lora-rank=8 --checkpointing=reentrant --grad-accum=4": (
        "memory-budget larger-batch"
    ),
}


def kinds(advice):
    return [line["kind"] for line in advice]


def follow(answer, job, line):
    memory = answer("plan", *job, *line["options"])["memory"]
    assert memory["fits"] and memory["peak_bytes"] == line["peak_bytes"], line


@pytest.mark.parametrize("options", GRID)
def test_every_line_fits(options, answer, llama):
    job = llama, *options.split()
    advice = answer("plan", *job)["advice"]
    assert kinds(advice) == GRID[options].split(), advice
    for line in advice:
        follow(answer, job, line)


def test_a_smaller_batch_allows_for_the_gradients_that_accumulation_holds(answer, llama):
    job = llama, "--ranks=1", "--optimizer=sgd", "--seq-len=2048"
    half = answer("plan", *job, "--batch-size=4")["memory"]
    size = f"--device={(half['peak_bytes'] + half['margin_bytes']) / 2**20 + 50}MiB"
    advice = answer("plan", *job, "--batch-size=8", size)["advice"]
    (line,) = (line for line in advice if line["kind"] == "smaller-batch")
    assert line["options"] == ["--batch-size", "2", "--grad-accum", "4"]


def test_a_combination_has_small_remedies_and_nothing_to_spare(answer, saved):
    deep = saved(LLAMA_7B | {"num_hidden_layers": 4, "vocab_size": 1000})
    job = deep, "--ranks=1", *QLORA.split(), "--batch-size=1", "--seq-len=256"
    least = answer("plan", *job, "--double-quant", "--memory-budget=1B")["memory"]
    size = f"--device={(least['peak_bytes'] + least['margin_bytes']) / 2**20 + 1}MiB"
    advice = answer("plan", *job, size)["advice"]
    cheapest = next(line for line in advice if "--ranks" not in line["options"])
    assert "--double-quant" in cheapest["options"] and "--optimizer" not in cheapest["options"]
    follow(answer, (*job, size), cheapest)


def test_adapters_free_the_reference_model_and_suit_fused_experts(answer, saved):
    experts = {"model_type": "mixtral", "architectures": None, "num_local_experts": 2}
    job = saved(LLAMA_7B | experts | {"num_hidden_layers": 1}), "--trainer=dpo", "--ranks=1"
    report = answer("plan", *job, "--dtype=bfloat16", "--seq-len=16", "--device=3GiB")
    assert report["memory"]["weights_bytes"] > 2 * 2**30 and kinds(report["advice"]) == ["adapters"]


def test_all_variants_share_one_reading_of_the_config(answer, llama, monkeypatch):
    monkeypatch.setattr(configs, "load_config", load := mock.Mock(wraps=configs.load_config))
    report = answer("plan", llama, "--trainer=sft", "--seq-len=16", "--ranks=1", "--device=6GiB")
    assert "adapters" in kinds(report["advice"]) and load.call_count == 1


def test_an_old_card_is_told_of_float16(gradplan, llama):
    job = llama, "--lora-rank=8", "--dtype=bfloat16", "--seq-len=4096", "--batch-size=1"
    words = gradplan("plan", *job, "--checkpointing=reentrant", "--device=t4,6GiB")[1]
    assert "tensor cores only for float16" in words and "\n    --autocast float16\n" in words


@pytest.mark.parametrize(
    ("trainer", "size"), [("sft", "9GiB"), ("sft", "t4,4GiB"), ("dpo", "16GiB"), ("kto", "14GiB")]
)
def test_the_trainers_arguments_fit_in_its_file(trainer, size, answer, llama, tmp_path):
    file = tmp_path / f"{trainer}.yaml"
    keys = f"model_name_or_path: {llama}\nmax_length: 2048\nper_device_train_batch_size: 4\n"
    file.write_text(keys)
    job = "--config", file, f"--device={size}", "--ranks=1"
    advice = answer("plan", *job)["advice"]
    assert any(line["trainer_arguments"] for line in advice)
    for line in advice:
        file.write_text(keys + "\n".join(line["trainer_arguments"]).replace("=", ": "))
        launch = " ".join(line["options"]).split("--")
        theirs = [
            f"--{o.strip()}".replace(" ", "=") for o in launch if o.startswith(("memory", "ranks"))
        ]
        follow(answer, job, line | {"options": theirs})


def test_a_saved_plan_keeps_its_advice_and_draws_the_margin(gradplan, llama, tmp_path):
    job = llama, "--device=8GiB", "--seq-len=2048", "-o", tmp_path / "plan"
    advice = gradplan("plan", *job)[1].partition("To make it fit")[2].partition("\n\n")[0]
    assert "--memory-budget auto" in advice and advice in gradplan("explain", tmp_path / "plan")[1]
    page = gradplan("explain", tmp_path / "plan", "--html")[1]
    assert "<code>--memory-budget auto</code>" in page and '<rect class="margin"' in page
    assert "8.0 GiB, of which the top 1.3 GiB is the margin" in page
