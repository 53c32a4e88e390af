"""A text graph in, the expected schedule out. `make goldens` rewrites the expected files.

A graph's first line gives the arguments: `# run: --passes=segments other-rank.graph`. A graph with
no such line is only an input of another.
"""

import shlex
from pathlib import Path

import pytest

from support.programs import gradplan_opt, run_opt

GOLDEN = Path(__file__).parents[1] / "golden"
RUN = "# run:"
GRAPHS = [path for path in sorted(GOLDEN.rglob("*.graph")) if path.read_text().startswith(RUN)]
SAMPLE = GOLDEN / "passes" / "completion.graph"


def case_name(graph):
    return f"{graph.parent.name}/{graph.stem}"


def run_graph(graph, *extra):
    arguments = shlex.split(graph.read_text().splitlines()[0].removeprefix(RUN))
    return gradplan_opt(graph.name, *arguments, *extra, cwd=graph.parent)


@pytest.mark.parametrize("graph", GRAPHS, ids=case_name)
def test_schedule(graph, assert_golden):
    schedule = run_graph(graph)
    assert_golden(schedule, graph.with_suffix(".schedule"))
    assert gradplan_opt("--reprint", "-", input=schedule) == schedule


@pytest.mark.parametrize("graph", [g for g in GRAPHS if g.parent.name == "jobs"], ids=case_name)
def test_explanation(graph, assert_golden):
    assert_golden(run_graph(graph, "--explain"), graph.with_suffix(".txt"))


def test_every_pass_has_a_golden():
    names = {line.split()[0] for line in gradplan_opt("--list-passes").splitlines()}
    assert names and names <= {graph.stem for graph in GRAPHS}


def test_a_schedule_can_be_bucketed_again():
    cap = "--bucket-cap-bytes=64"
    assert gradplan_opt("-", cap, input=gradplan_opt(SAMPLE)) == gradplan_opt(SAMPLE, cap)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no input"),
        (["absent.graph"], "absent.graph: No such file"),
        ([__file__], "not a gradplan file"),
        ([SAMPLE, "--passes=fuse"], "there is no pass 'fuse'; the passes are segments, "),
        ([SAMPLE, "--bucket-cap-bytes=0"], "must be positive"),
        ([SAMPLE, GOLDEN / "passes" / "unused.graph"], "the traces are of different models"),
    ],
)
def test_bad_input_gets_one_line_and_keeps_the_output_file(arguments, message, tmp_path):
    output = tmp_path / "plan"
    output.write_text("kept")
    result = run_opt(*arguments, "-o", output)
    assert (result.returncode, result.stdout, output.read_text()) == (1, "", "kept")
    assert message in result.stderr and result.stderr.count("\n") == 1
