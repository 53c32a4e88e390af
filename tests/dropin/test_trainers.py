"""Unchanged trainers, with gradplan patched in.

The reference is the same job under stock DDP with non-reentrant checkpoints, which it can run.
"""

import tempfile
from functools import partial

import accelerate
import pytest
import safetensors.torch
import torch
import transformers

import gradplan
from support import trainers
from support.ranks import (
    act_as_if_launched,
    assert_same_on_all_ranks,
    from_all_ranks,
    on_ranks,
    preload,
)
from support.trainers import STEPS, trainable

# Not GRPO, which imports bitsandbytes. That starts CUDA, and no forked rank could then use a GPU.
preload(*(f"trl.trainer.{kind}_trainer" for kind in ("dpo", "reward", "sft")))


def train(make, folder, reentrant, **options):
    """Returns the wrapper and the final weights."""
    act_as_if_launched()
    trainer = make(folder, reentrant)
    start = trainable(trainer.model)
    trainer.train(**options)
    weights = trainable(trainer.model)
    assert max((a - b).abs().max() for a, b in zip(start, weights, strict=True)) > 1e-4
    return trainer.model_wrapped, weights


def check_trainer(make, folder, make_reference=None):
    _, expected = train(make_reference or make, folder, reentrant=False)
    with gradplan.patch():
        wrapper, weights = train(make, folder, reentrant=True)
    torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-6)
    assert_same_on_all_ranks(weights)
    return wrapper.counts()


@pytest.mark.parametrize("job", ["plain", "sft", "dpo", "reward", "grpo"])
@on_ranks(device="cpu")
def test_it_trains_where_stock_ddp_raises(rank, job, tmp_path):
    make = getattr(trainers, job)
    counts = check_trainer(make, tmp_path)
    assert (counts.rounds, counts.repairs) == (STEPS, 0)
    assert counts.buckets_overlapped == counts.buckets_launched > 0
    with pytest.raises(RuntimeError, match="mark a variable ready only once"):
        train(make, tmp_path, reentrant=True)


@pytest.mark.parametrize("job", ["plain", "dpo"])
@on_ranks(device="cpu")
def test_a_memory_budget_leaves_the_weights_as_they_were(rank, job, tmp_path):
    make = getattr(trainers, job)
    for reentrant in True, False:
        with gradplan.patch():
            _, expected = train(make, tmp_path, reentrant)
        for budget, outcome in (1, "do not fit"), ("64GiB", "which fit"):
            with gradplan.patch(memory_budget=budget):
                wrapper, weights = train(make, tmp_path, reentrant)
            torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-6)
            assert outcome in wrapper.explain() and wrapper.counts().repairs == 0


class TwoForwards(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        flipped = {name: rows.flip(1) for name, rows in inputs.items()}
        return torch.nn.functional.softplus(model(**inputs).loss - model(**flipped).loss)


class Wrapped(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


class Unwrapped(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return self.accelerator.unwrap_model(model)(**inputs).loss


@pytest.mark.parametrize(("kind", "reference"), [(TwoForwards, TwoForwards), (Unwrapped, Wrapped)])
@on_ranks(device="cpu")
def test_it_keeps_ranks_together_where_stock_ddp_lets_them_drift(rank, kind, reference, tmp_path):
    job = partial(trainers.plain, ddp_find_unused_parameters=False)
    check_trainer(partial(job, kind=kind), tmp_path, partial(job, kind=reference))
    _, weights = train(partial(job, kind=kind), tmp_path, reentrant=True)
    first, second = from_all_ranks(torch.cat([w.flatten() for w in weights]).tolist())
    assert first != second


@on_ranks(device="cpu")
def test_resuming_from_a_checkpoint(rank, tmp_path):
    make = partial(trainers.plain, save_strategy="steps", save_steps=1)
    _, expected = train(make, tmp_path, reentrant=False)
    torch.distributed.barrier()
    checkpoint = str(tmp_path / "checkpoint-1")
    with gradplan.patch():
        wrapper, weights = train(trainers.plain, tmp_path, True, resume_from_checkpoint=checkpoint)
    assert wrapper.counts().rounds == STEPS - 1
    torch.testing.assert_close(weights, expected)


@on_ranks(device="cpu")
def test_evaluation_and_generation_between_steps(rank, tmp_path):
    class Generate(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, model, **_):
            if rank == 0:
                prompt = torch.tensor([[5, 6]])
                generated.append(model.generate(input_ids=prompt, max_new_tokens=3).tolist())

    def make(folder, reentrant):
        trainer = trainers.plain(folder, reentrant, eval_strategy="steps", eval_steps=1)
        trainer.add_callback(Generate())
        return trainer

    generated = []
    assert check_trainer(make, tmp_path).rounds == STEPS
    assert len(generated) == (0 if rank else 2 * STEPS)
    assert generated[:STEPS] == generated[STEPS:]


@on_ranks(device="cpu")
def test_finding_a_batch_size_after_running_out_of_memory_in_backward(rank, tmp_path):
    def run_out_of_memory(gradient):
        raise RuntimeError("CUDA out of memory.")

    def limit_batch(module, inputs, output):
        if len(output) > 2 and output.requires_grad:
            output.register_hook(run_out_of_memory)

    def make(folder, reentrant):
        changes = {"auto_find_batch_size": True, "per_device_train_batch_size": 3}
        trainer = trainers.plain(folder, reentrant, gradient_accumulation_steps=1, **changes)
        trainer.model.get_input_embeddings().register_forward_hook(limit_batch)
        return trainer

    check_trainer(make, tmp_path, partial(trainers.plain, gradient_accumulation_steps=1))


@on_ranks(device="cpu")
def test_qlora(rank, tmp_path):
    def make(folder, reentrant):
        four_bit = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
        )
        with tempfile.TemporaryDirectory() as saved:
            model = trainers.qwen2()
            model.config.save_pretrained(saved)
            safetensors.torch.save_file(model.state_dict(), f"{saved}/model.safetensors")
            base = type(model).from_pretrained(
                saved, quantization_config=four_bit, device_map="cpu"
            )
        assert any(parameter.dtype == torch.uint8 for parameter in base.parameters())
        return trainers.plain(folder, reentrant, base=base)

    assert check_trainer(make, tmp_path).repairs == 0


@on_ranks(timeout=240, device="cpu")
def test_dpo_on_a_pretrained_model(rank, tmp_path):
    name = "distilbert/distilgpt2"

    def make(folder, reentrant):
        torch.manual_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        adapters = trainers.lora(target_modules=["c_attn"], fan_in_fan_out=True)
        trainer = trainers.dpo(
            folder, reentrant, model, processing_class=tokenizer, peft_config=adapters
        )
        trainer.args.max_steps = 2
        return trainer

    assert check_trainer(make, tmp_path).rounds == 2


@on_ranks(device="cpu")
def test_accelerate(rank):
    def run(reentrant):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = trainers.lora_model().train()
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = torch.utils.data.DataLoader(trainers.token_rows()[:24], batch_size=2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss * model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        return model, trainable(accelerator.unwrap_model(model))

    act_as_if_launched()
    _, expected = run(reentrant=False)
    with gradplan.patch():
        wrapper, weights = run(reentrant=True)
    torch.testing.assert_close(weights, expected)
    assert (wrapper.counts().rounds, wrapper.counts().repairs) == (3, 0)
