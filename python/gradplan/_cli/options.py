"""The options that say what to plan, and for what."""

import argparse
import math

from gradplan import _planner
from gradplan._models import TRL_TRAINERS, USUAL_BATCH_SIZE, USUAL_SEQ_LEN, Recipe

_HALF_TYPES = ["bfloat16", "float16"]


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def _rank(text: str) -> int | str:
    return text if text == "off" else count(text)


def _chance(text: str) -> float:
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0 to below 1")


def _amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 1e-6 <= value <= 1e9:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0.000001 to 1000000000")
    return value


def _budget(text: str) -> str:
    try:
        _planner.check_typed_budget(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add_memory_budget(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--memory-budget",
        type=_budget,
        metavar="SIZE",
        help="make a rank fit in it, at the least cost in time: 72GiB, 80%%, or auto",
    )


def add_remedies(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--gradient-views",
        action="store_const",
        const=True,
        help="as with gradient_as_bucket_view=True",
    )
    group.add_argument(
        "--shard-optimizer",
        action=argparse.BooleanOptionalAction,
        help="keep a share of the optimizer's state on each rank (default: if a budget needs it)",
    )


def _add_cluster(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the cluster (a trace keeps what it measured)").add_argument
    add(
        "--device",
        help=f"{', '.join(_planner.DEVICES)}, or figures such as 80GiB,2TB/s,250TFLOPS "
        f"(default: {_planner.USUAL_DEVICE})",
    )
    add("--tflops", type=_amount, help="what the device sustains; alone, a GPU of unknown size")
    add("--ranks", type=count, metavar="N", help="default: 8")
    add(
        "--link",
        help="nvlink, pcie, infiniband (default), ethernet, or a NIC's figures such as 25GB/s,5us",
    )
    add("--gpus-per-node", type=count, metavar="N", help="default: 8 on infiniband, else 1")
    add("--nics-per-node", type=count, metavar="N", help="default: one a GPU on infiniband, else 1")
    add("--bucket-cap-mb", type=_amount, metavar="MIB", help="bound the size of an all-reduce")


def _add_step(parser: argparse.ArgumentParser, searches: bool) -> None:
    group = parser.add_argument_group("the step")
    add = group.add_argument
    if not searches:
        add_memory_budget(group)
        add("--batch-size", type=count, metavar="N", help=f"a rank's (default: {USUAL_BATCH_SIZE})")
    add("--seq-len", type=count, metavar="N", help=f"default: {USUAL_SEQ_LEN}, if the model can")
    add("--forwards", type=count, metavar="N", help="before one backward (default: 1)")
    add("--grad-accum", type=count, metavar="N", help="batches in an optimizer step (default: 1)")
    add("--optimizer", choices=_planner.OPTIMIZERS, help="default: adamw")
    add(
        "--autocast",
        nargs="?",
        const="bfloat16",
        choices=[*_HALF_TYPES, "off"],
        help="alone: bfloat16",
    )
    add_remedies(group)


def _add_model(parser: argparse.ArgumentParser, searches: bool) -> None:
    add = parser.add_argument_group("a Hugging Face model").add_argument
    switch = argparse.BooleanOptionalAction
    add("--config", metavar="FILE", help="a trainer's arguments, as YAML or JSON. Options win")
    add("--trainer", choices=["hf", *TRL_TRAINERS], help="transformers' Trainer, or one of TRL's")
    add("--lora-rank", type=_rank, metavar="R", help="train only adapters of this rank, or off")
    add("--lora-targets", metavar="NAME,...", help=f"default: {Recipe.lora_targets}")
    add("--lora-dropout", type=_chance, metavar="P", help="default: 0")
    add("--quantize", choices=["nf4", "int8", "off"], help="the base, as in QLoRA")
    add("--double-quant", action=switch, help="quantize nf4's scales too")
    add("--upcast", action=switch, help="as prepare_model_for_kbit_training does, to float32")
    add(
        "--checkpointing",
        choices=["reentrant", "non-reentrant", "off"],
        help=f"default: {'non-reentrant' if searches else 'off'}",
    )
    if not searches:
        add("--checkpoint-every", type=count, metavar="N", help="checkpoint one layer in N")
    add("--attention", choices=["sdpa", "eager", "flash"], help="default: transformers' choice")
    add("--loss", choices=["whole", "fused"], help="fused: with the head, as Liger computes it")
    add("--keep-logits", action=switch, help="the script holds the model's output in backward")
    add("--dtype", choices=["float32", *_HALF_TYPES], help="default: the config's")
    add("--model-class", metavar="CLASS", help="of transformers (default: the config's)")

    add = parser.add_argument_group("a TorchScript archive").add_argument
    add("--input", action="append", metavar="TYPE", help="such as f32[4,16] (default: a guess)")
    add(
        "--checkpoint",
        action="append",
        metavar="PATTERN",
        help="submodules that the C++ trainer will checkpoint, such as 'blocks.*'",
    )


def add_all(parser: argparse.ArgumentParser, searches: bool = False) -> None:
    """A command that searches chooses the batch and the checkpointed layers itself."""
    _add_cluster(parser)
    _add_step(parser, searches)
    _add_model(parser, searches)
