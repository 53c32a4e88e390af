"""The parts of `make gpu-stage` and `make gpu-check` that need no GPU and no second build."""

import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch

from support.devices import NO_WORKSPACE
from support.ranks import on_ranks
from tools.gpu import ROOT, build, check, plan_times, race, stage, wheels
from tools.gpu.llvm_kit import stage_llvm
from tools.gpu.shell import Failed, OutOfTime, Shell
from tools.gpu.stages import Skipped, Stage, run_stages
from tools.gpu.suite import run_tests

PYTHON = Path(sys.executable)


def shell_in(folder, seconds=120):
    return Shell(folder / "log", time.monotonic() + seconds)


def python(code):
    def run(shell):
        shell.run(PYTHON, "-c", code)
        return shell.output()

    return run


def report_of(stages, folder):
    passed = run_stages(stages, "", folder, folder / "report.md")
    return passed, (folder / "report.md").read_text()


def test_the_plans_times_are_those_of_the_events(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    text = check.measure(PYTHON, "times", "emu", shell_in(tmp_path))
    assert re.findall(r"\| (\w+) \|.*\| close \|", text) == ["Forward", "Backward"]


@pytest.mark.parametrize(
    ("planned", "is_judged", "passes"),
    [(11, True, True), (13, True, False), (7, True, False), (30, False, True)],
)
def test_a_time_that_is_far_from_the_events_fails(planned, is_judged, passes):
    passed, text = plan_times.judge([plan_times.Comparison("Forward", planned, 10, is_judged)])
    assert (passed, "too far" in text) == (passes, not passes)


@on_ranks(device="cuda", environment=NO_WORKSPACE)
def test_the_race_times_and_weighs_all_and_notices_wrong_gradients(rank):
    torch.set_default_device(None)
    contenders = race.CONTENDERS | {"Unaveraged": lambda model: model}
    passed, text = race.run(torch.device("cuda", torch.cuda.current_device()), contenders)
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if "| tied-lm" in line]
    ratios, peaks = ({row[1]: float(row[column]) for row in rows} for column in (3, 4))
    assert not passed and [row[1] for row in rows if row[-1] == "DIFFER"] == ["Unaveraged"]
    assert min(ratios.values()) > 0 and ratios[race.DDP] == 1
    assert 0 < peaks[race.ALONE] < peaks["gradplan"] and peaks["DDP, views"] < peaks[race.DDP], text


def test_a_failed_stage_is_reported_and_the_rest_run_unless_they_need_it(tmp_path):
    stages = [
        Stage("fails", 60, python("raise SystemExit('the ' + 'cause')")),
        Stage("crashes", 60, lambda shell: 1 / 0),
        Stage("works", 60, python("print(6 * 7)")),
        Stage("needed", 60, python("raise SystemExit(3)"), is_needed=True),
        Stage("last", 60, python("")),
    ]
    passed, report = report_of(stages, tmp_path)
    assert not passed and report.startswith("# GPU check: FAILED")
    results = re.findall(r"^\| [a-z]+ \| ([a-z ]+) \|", report, re.MULTILINE)
    assert results == ["failed", "failed", "passed", "failed", "not run"]
    for part in ("the cause", "ZeroDivisionError", "## works\n\n42", "status 3"):
        assert part in report


def test_a_skipped_stage_passes_and_until_the_end_the_report_says_failed(tmp_path):
    seen = []

    def skip(shell):
        seen.append((tmp_path / "report.md").read_text())
        raise Skipped("No peft.")

    passed, report = report_of([Stage("demo", 60, skip)], tmp_path)
    assert passed and report.startswith("# GPU check: passed") and "No peft." in report
    assert "FAILED" in seen[0] and "| demo | did not finish |" in seen[0]


def test_a_stage_that_runs_out_of_time_is_stopped_with_its_children(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    script = f"(echo started; exec sleep 600) > {tmp_path}/pipe & wait"
    stages = [
        Stage("hangs", 1, lambda shell: shell.run("sh", "-c", script)),
        Stage("next", 60, python("")),
    ]
    passed, report = report_of(stages, tmp_path)
    assert not passed and "| hangs | out of time |" in report and "| next | passed |" in report
    os.set_blocking(reader, True)
    with os.fdopen(reader) as pipe:
        assert pipe.read() == "started\n"  # It ends only when the last writer has.


def test_the_budgets_stay_under_ten_minutes():
    def total(*words):
        return sum(stage.budget for stage in check.stages_for(check.parse(list(words))))

    assert total() < 600
    assert total("--only", "tests") == pytest.approx(total())
    assert total("--time-scale=8") == pytest.approx(8 * total())


@pytest.mark.parametrize("option", ["--shards=0", "--time-scale=0", "--time-scale=nan"])
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        check.parse([option])
    assert f"error: {option.partition('=')[0]} must be" in capsys.readouterr().err


def test_a_host_without_a_compiler_still_gets_a_report(tmp_path):
    command = [PYTHON, "-m", "tools.gpu.check", f"--folder={tmp_path}/work"]
    settings = os.environ | {"OUT": str(tmp_path / "out"), "CXX": "no-such-compiler"}
    assert subprocess.run(command, cwd=ROOT, env=settings).returncode == 1
    (report,) = (tmp_path / "out").iterdir()
    for part in ("# GPU check: FAILED", "There is no no-such-compiler", "| build | not run |"):
        assert part in report.read_text()


def test_a_missing_kit_is_named(tmp_path):
    with pytest.raises(Failed, match="make gpu-stage"):
        build.build(tmp_path, tmp_path, shell_in(tmp_path))


def suite_of(folder, **modules):
    for name, code in modules.items():
        (folder / f"test_{name}.py").write_text(code)
    return partial(run_tests, PYTHON, [f"--rootdir={folder}", str(folder)])


def test_shards_run_each_test_once_and_list_what_lacks_a_package(tmp_path):
    many = f"""
import pytest
@pytest.mark.parametrize("number", range(9))
def test_many(number):
    print(number, file=open("{tmp_path}/ran", "a"), flush=True)
def test_late():
    import absent_late
def test_asked_for():
    raise ImportError("Quantization requires it: `pip install -U absent_extra>=1`")
"""
    text = suite_of(tmp_path, many=many, early="import absent_early")(2, shell_in(tmp_path))
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(9))
    assert text.startswith("9 passed, 3 skipped.")
    assert "| `test_early.py` | needs absent_early |" in text
    assert "| `test_many.py::test_late` | needs absent_late |" in text
    assert "| `test_many.py::test_asked_for` | needs absent_extra |" in text


@pytest.mark.parametrize(
    ("code", "reported"),
    [
        ("def test_it(): assert 1 + 1 == 3", "1 passed, 1 failed"),
        ("import json.absent", "1 passed, 1 failed"),
        ("raise ModuleNotFoundError(\"No module named 'gradplan'\")", "1 passed, 1 failed"),
        ("import os\ndef test_it(): os._exit(0)", "1 not run, 1 unfinished"),
    ],
)
def test_any_other_trouble_fails_the_tests(code, reported, tmp_path):
    suite = suite_of(tmp_path, bad=code, good="def test_it(): assert True")
    with pytest.raises(Failed, match=reported):
        suite(1, shell_in(tmp_path))


def test_failures_that_end_alike_share_a_traceback(tmp_path):
    code = "def fail(): assert 1 + 1 == 3\ndef test_a(): fail()\ndef test_b(): fail()"
    with pytest.raises(Failed, match=r"(?s)2 failed.*### `test_it.py::test_a`.*::test_b") as caught:
        suite_of(tmp_path, it=code)(1, shell_in(tmp_path))
    assert str(caught.value).count("###") == 1


def test_results_outlast_the_time_limit(tmp_path, monkeypatch):
    def run_until_hung(shell, commands):
        with subprocess.Popen(commands[0], cwd=ROOT) as process:
            while process.poll() is None and not (tmp_path / "hung").exists():
                time.sleep(0.05)
            process.kill()
        raise OutOfTime

    code = f"""
import time
def test_quick(): assert True
def test_hangs(): open("{tmp_path}/hung", "w"); time.sleep(600)
def test_never(): assert True
"""
    monkeypatch.setattr(Shell, "run_together", run_until_hung)
    with pytest.raises(OutOfTime, match=r"(?s)1 not run, 1 unfinished, 1 passed.*::test_hangs"):
        suite_of(tmp_path, it=code)(1, shell_in(tmp_path))


def test_the_kits_llvm_is_small_and_complete_wherever_it_is_put(tmp_path):
    stage_llvm(tmp_path / "staged")
    kit = Path(shutil.move(tmp_path / "staged", tmp_path / "moved"))
    assert stage.megabytes(kit) < stage.LIMIT_MB / 3
    assert not any(path.is_symlink() for path in kit.rglob("*"))

    search = ["git", "grep", "-h", "^#include <llvm/", "--", "*.h", "*.cpp", ":!tests"]
    includes = set(subprocess.check_output(search, cwd=ROOT, text=True).splitlines())
    main = 'int main() { llvm::WithColor::note(llvm::outs()) << llvm::formatv("{0}", 42); }'
    (tmp_path / "main.cpp").write_text("\n".join([*sorted(includes), main]))
    (tmp_path / "CMakeLists.txt").write_text("""
cmake_minimum_required(VERSION 3.24)
project(probe CXX)
set(CMAKE_CXX_STANDARD 20)
find_package(LLVM CONFIG REQUIRED)
add_executable(probe main.cpp)
target_include_directories(probe SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_compile_options(probe PRIVATE -H)
target_link_libraries(probe LLVMSupport)
""")
    tree = tmp_path / "build"
    subprocess.run(["cmake", "-S", tmp_path, "-B", tree, f"-DLLVM_DIR={kit}"], check=True)
    output = subprocess.check_output(
        ["cmake", "--build", tree], stderr=subprocess.STDOUT, text=True
    )
    # The compiler would find a header that the kit lacks in this machine's own LLVM.
    headers = re.findall(r"^\.+ (\S*/llvm(?:-c)?/\S+)$", output, re.MULTILINE)
    assert len(headers) > len(includes) and all(Path(h).is_relative_to(kit) for h in headers)
    assert subprocess.check_output(tree / "probe") == b"note: 42"


def test_the_kit_pins_what_the_demo_imports_but_not_torch():
    pinned = set(wheels.pins(wheels.NEEDED, "3.12"))
    names = {pin.partition("==")[0] for pin in pinned}
    assert {"accelerate", "tokenizers", "safetensors", "huggingface-hub"} <= names
    assert not names & {"torch", "numpy", "triton"}
    development = (ROOT / "requirements-dev.txt").read_text().splitlines()
    assert {pin for pin in development if pin.partition("==")[0] in wheels.NEEDED} <= pinned


def test_a_wheel_for_another_python_is_left_out(tmp_path):
    for name in ("pure-1-py3-none-any.whl", "old-1-cp27-cp27m-linux_x86_64.whl"):
        with zipfile.ZipFile(tmp_path / name, "w") as wheel:
            wheel.writestr(f"{name.partition('-')[0]}.py", "")
    assert wheels.unpack(tmp_path, tmp_path / "site") == ["old-1-cp27-cp27m-linux_x86_64.whl"]
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["pure.py"]


def test_a_kit_over_the_limit_fails(tmp_path, capsys):
    (tmp_path / "wheels").mkdir()
    with (tmp_path / "wheels" / "large.whl").open("wb") as file:
        file.truncate(49_000_000)
        stage.check_size(tmp_path)
        assert "49.0 MB" in capsys.readouterr().out
        file.truncate(51_000_000)
        with pytest.raises(SystemExit, match="over the limit of 50 MB"):
            stage.check_size(tmp_path)
