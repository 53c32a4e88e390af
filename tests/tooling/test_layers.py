"""Each layer of the C++ source includes only those below it, and there is no cycle."""

import graphlib
import re
from collections import Counter, defaultdict
from pathlib import Path

from support.programs import ROOT

# What a layer may include, besides whatever those may.
MAY_INCLUDE = {
    "planner/ir": [],
    "planner/cost": ["planner/ir"],
    "planner/report": ["planner/ir"],
    "passes": ["planner/cost"],
    "runtime/protocol": ["passes", "planner/report"],
    "runtime/recompute": ["passes", "planner/report"],
    "planner/trace": ["planner/ir", "torch"],
    "runtime/device": ["runtime/protocol", "planner/trace"],
    "runtime/c10d": ["runtime/device"],
    "runtime/buffers": ["runtime/c10d"],
    "runtime/autograd": ["runtime/device"],
    "runtime/memory": ["runtime/c10d", "runtime/recompute"],
    "runtime/api": ["runtime/buffers", "runtime/autograd", "runtime/memory"],
}
SOURCES = [
    path.relative_to(ROOT)
    for folder in ("planner", "passes", "runtime")
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in (".h", ".cpp")
]


def includes_of(source):
    for name in re.findall(r'^#include [<"](.+)[>"]', (ROOT / source).read_text(), re.MULTILINE):
        if name.startswith(("ATen/", "c10/", "torch/")):
            yield Path("torch")
        elif name.startswith("gradplan/"):
            yield Path("runtime/api/include", name)
        elif (ROOT / name).is_file():
            yield Path(name)


def layer_of(path):
    (layer,) = (name for name in [*MAY_INCLUDE, "torch"] if path.is_relative_to(name))
    return layer


def below(layer):
    return {layer}.union(*map(below, MAY_INCLUDE.get(layer, [])))


def test_each_layer_includes_only_those_below_it():
    includes = [(source, name) for source in SOURCES for name in includes_of(source)]
    assert {layer_of(source) for source, _ in includes} == set(MAY_INCLUDE)
    assert [f"{a} includes {b}" for a, b in includes if layer_of(b) not in below(layer_of(a))] == []


def test_no_modules_include_each_other():
    uses = defaultdict(set)
    for source in SOURCES:
        module = source.with_suffix("")
        uses[module] |= {name.with_suffix("") for name in includes_of(source)} - {module}
    assert Path("runtime/protocol/session") in graphlib.TopologicalSorter(uses).static_order()


def test_no_folder_is_crowded():
    scripts = (path.relative_to(ROOT) for path in (ROOT / "python").rglob("*.py*"))
    files = Counter(path.parent for path in [*SOURCES, *scripts] if path.suffix != ".pyc")
    assert {folder: count for folder, count in files.items() if count > 25} == {}
