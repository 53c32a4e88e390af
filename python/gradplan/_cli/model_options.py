"""The options that say what to plan, and for what."""

import argparse
import math
from dataclasses import fields

from gradplan import _planner
from gradplan._models import Recipe


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def _amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 1e-6 <= value <= 1e9:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0.000001 to 1000000000")
    return value


def _link(text: str) -> str:
    try:
        _planner.check_link(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add_target(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the cluster (a trace keeps what it measured)").add_argument
    add("--ranks", type=_count, metavar="N", help="default: 8")
    add(
        "--link",
        type=_link,
        help="nvlink, infiniband (default), ethernet, or a rate and latency such as 25GB/s,5us",
    )
    add("--bucket-cap-mb", type=_amount, metavar="MIB", help="bound the size of an all-reduce")


def add_model(parser: argparse.ArgumentParser) -> None:
    usual = Recipe()
    add = parser.add_argument_group("the step").add_argument
    add("--tflops", type=_amount, help=f"what a device sustains (default: {usual.tflops:g})")
    add("--batch-size", type=_count, metavar="N", help=f"on a rank (default: {usual.batch_size})")
    add("--seq-len", type=_count, metavar="N", help=f"default: {usual.seq_len}, if the model can")
    add("--forwards", type=_count, metavar="N", help="before one backward (default: 1)")

    add = parser.add_argument_group("a Hugging Face model").add_argument
    add("--lora-rank", type=_count, metavar="R", help="train only adapters of this rank")
    add("--lora-targets", metavar="NAME,...", help=f"default: {usual.lora_targets}")
    add("--checkpointing", choices=["reentrant", "non-reentrant", "off"], help="default: off")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the config's")
    add("--model-class", metavar="CLASS", help="of transformers (default: the config's)")

    add = parser.add_argument_group("a TorchScript archive").add_argument
    add("--input", action="append", metavar="TYPE", help="such as f32[4,16] (default: a guess)")
    add(
        "--checkpoint",
        action="append",
        metavar="PATTERN",
        help="submodules that the C++ trainer will checkpoint, such as 'blocks.*'",
    )


def given(arguments: argparse.Namespace) -> dict[str, object]:
    """Those of a `Recipe` that the user set."""
    values = {field.name: getattr(arguments, field.name) for field in fields(Recipe)}
    return {name: value for name, value in values.items() if value is not None}
