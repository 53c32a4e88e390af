"""A model with an embedding table, and a plan that splits the table."""

import re

import torch
import torch.distributed as dist
from torch import nn

from gradplan import PlannedDataParallel
from support.models import WIDTH, Chain, Parts, cost
from support.programs import gradplan_opt
from support.reference import wrap_with_twin

ROWS = 2000


def language_model(m, ids, project, after_layer=None):
    hidden = m.table(ids) if ids is not None else torch.randn(3, WIDTH, requires_grad=True)
    hidden = m.chain(hidden, after_layer=after_layer)
    return hidden @ m.table.weight.T / ROWS if project else hidden


def plan_to_split(model, step, folder):
    """Writes a plan that splits the table, so that no test depends on the link's speed."""
    tracer = PlannedDataParallel(model)
    step(tracer, dist.get_rank(), 0)
    if dist.get_rank() == 0:
        tracer.save_trace(folder / "trace")
        plan = gradplan_opt(folder / "trace", "--passes=completion,tables")
        reason = "tied" if "dense-uses" in plan else "untied"
        tables = re.findall(r"^table .* (@.+)", plan, re.MULTILINE)
        program = "".join(f"send-rows {reason} {table}\n" for table in tables)
        plan = plan.partition("\nprogram")[0] + f"\nprogram {{\n{program}}}\nend\n"
        slow = ["--link-latency=0", "--link-bandwidth=1"]
        gradplan_opt("-", "--passes=buckets", *slow, "-o", folder / "plan", input=plan)
    dist.barrier()
    return folder / "plan"


def wrap_split(folder, tied, by_columns=False, **options):
    model = Parts(language_model, table=nn.Embedding(ROWS, WIDTH), chain=Chain(2, reentrant=True))
    if by_columns:
        model.table.weight.data = model.table.weight.data.T.contiguous().T
    plan = plan_to_split(model, lambda net, *_: cost(net(torch.arange(4), tied)).backward(), folder)
    return wrap_with_twin(model, plan=plan, **{"bucket_cap_mb": None} | options)
