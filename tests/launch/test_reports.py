"""The summary at the end of a job, and the files of `--report`."""

import contextlib
import gc
import io
import json
import re
import time
import warnings

import pytest
import torch.distributed as dist

from gradplan import PlannedDataParallel
from gradplan._planner import Schedule
from support.launches import act_as_if_launched_with
from support.models import Chain, cost, data, in_backward, plain_step
from support.ranks import on_ranks


def said_by(job):
    warnings.simplefilter("ignore")
    with contextlib.redirect_stderr(io.StringIO()) as said:
        job()
        gc.collect()
    return said.getvalue()


@on_ranks()
def test_the_summary_and_the_files(rank, tmp_path):
    act_as_if_launched_with(tmp_path, check=2, report=tmp_path / "report")

    def job():
        net = PlannedDataParallel(Chain(reentrant=True), find_unused_parameters=True)
        for index in range(12):
            cost(net(data(), [*[4] * (index == 11), *range(5)])).backward()
        net.module.layers[
            0
        ].bias.grad.cpu()  # The summary leaves out rounds that are still running.

    said = said_by(job)
    if rank != 0:
        assert said == ""
        return
    expected = [
        r"gradplan: checked 2 rounds\. .*",
        r"gradplan: Chain ran 12 rounds on 2 ranks, with 1 repair\.",
        r"  Exposed communication: [\d.]+ ms of a step of [\d.]+ ms \([\d.]+%\), as .* 9 rounds\.",
        r"  Peak memory: [\d.]+ .iB .*",
        r"  2 trainable parameters never had a gradient: layers\.5\.\{weight,bias\}\.",
        r"  Stock DDP with find_unused_parameters=True would have raised an error at 'layers\..*",
        r"  The report is in .*report\.",
    ]
    assert re.fullmatch("\n".join(expected) + "\n", said), said

    files = {path.name: path.read_text() for path in (tmp_path / "report").iterdir()}
    assert sorted(files) == ["Chain.html", "Chain.json", "Chain.plan", "Chain.timeline.json"]
    report = json.loads(files["Chain.json"])
    assert report["plan"] == json.loads(Schedule.open(files["Chain.plan"].encode()).json())
    run = report["run"]
    assert (run["rounds"], run["repairs"], run["stock_ddp"]["outcome"]) == (12, 1, "raises")
    assert run["never_trained"] == ["layers.5.weight", "layers.5.bias"]
    assert 0 < run["exposed_us"] < run["step_us"]
    spans = [event["name"] for event in json.loads(files["Chain.timeline.json"])["traceEvents"]]
    assert spans.count("forward") == spans.count("backward") == 10


@on_ranks(device="cpu")
def test_a_wait_for_a_slow_rank_counts_as_exposed(rank, tmp_path):
    act_as_if_launched_with(tmp_path, report=tmp_path)

    def job():
        net = PlannedDataParallel(Chain())
        for _ in range(4):
            dist.barrier()
            cost(net(data(), after_layer=in_backward(lambda: time.sleep(rank / 2), [1]))).backward()

    said = said_by(job)
    if rank == 0:
        assert "Stock DDP would have run" in said and "Every trainable parameter had" in said
        assert json.loads((tmp_path / "Chain.json").read_text())["run"]["exposed_us"] > 100_000


@on_ranks(1, device="cpu")
def test_each_wrapper_has_its_own_files_and_the_scripts_timeline_still_works(rank, tmp_path):
    act_as_if_launched_with(tmp_path, report=tmp_path / "report")

    def job():
        odd = type("../\x1b[2J", (Chain,), {})
        first, _idle = PlannedDataParallel(odd()), PlannedDataParallel(odd())
        with first.record_timeline(tmp_path / "own.json"):
            plain_step(first, rank, 0)

    said = said_by(job)
    assert "no backward pass averaged the gradients" in said and "\x1b" not in said
    assert "backward" in (tmp_path / "own.json").read_text()
    names = {path.name for path in (tmp_path / "report").iterdir()}
    assert {"_____2J.plan", "_____2J-2.json"} <= names


@on_ranks(1, device="cpu")
def test_a_report_that_cannot_be_written_does_not_stop_the_job(rank, tmp_path):
    (tmp_path / "file").touch()
    act_as_if_launched_with(tmp_path, report=tmp_path / "file" / "report")

    def job():
        net = PlannedDataParallel(Chain())
        for index in range(12):
            plain_step(net, rank, index)

    said = said_by(job)
    assert said.count("cannot write the report") == 1 and "ran 12 rounds" in said


@on_ranks(1, device="cpu")
def test_the_options_reach_a_wrapper_that_the_script_builds(rank, tmp_path):
    act_as_if_launched_with(tmp_path, strict=True)
    net = PlannedDataParallel(Chain(reentrant=True))
    cost(net(data())).backward()
    with pytest.raises(RuntimeError, match="left the plan"):
        cost(net(data(), [4, *range(6)])).backward()
