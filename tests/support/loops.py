"""Draws a training loop from the idioms."""

import random
from dataclasses import dataclass
from typing import NamedTuple

from support.idioms import BUCKET_VIEW, BUFFERS, FIND_UNUSED, IDIOMS, STATIC_GRAPH

FEATURES = (
    BUCKET_VIEW,
    FIND_UNUSED,
    STATIC_GRAPH,
    BUFFERS,
    "tiny_buckets",
    "tied_weights",
    "frozen_layer",
    "hook_answers_last",
)
CLEARINGS = ("to_none", "zero_", "data_zero_")
EVERYTHING = {*IDIOMS, *FEATURES, *CLEARINGS, "reentrant", "non_reentrant"}


class Step(NamedTuple):
    idiom: str
    checkpoint: str | None
    clearing: str


@dataclass(frozen=True)
class Loop:
    seed: int
    ranks: int
    width: int
    depth: int
    features: tuple[str, ...]
    steps: tuple[Step, ...]

    def ingredients(self):
        return {*self.features, *(name for step in self.steps for name in step if name)}

    def may_warn(self):
        return any(IDIOMS[step.idiom].may_warn for step in self.steps)

    def __str__(self):
        lines = [f"seed {self.seed}: {self.ranks} ranks, {self.depth} layers of {self.width}"]
        lines += [f"features: {', '.join(self.features) or 'none'}"]
        lines += [
            f"  step {index}: {idiom}, checkpoint {checkpoint}, then {clearing}"
            for index, (idiom, checkpoint, clearing) in enumerate(self.steps)
        ]
        return "\n".join(lines)


def draw_loop(seed):
    chance = random.Random(seed)
    # Idioms take turns at being certain, so that a short run of seeds has them all.
    certain = list(IDIOMS)[seed % len(IDIOMS)]
    features = {feature for feature in FEATURES if chance.random() < 0.35}
    features = features.union(IDIOMS[certain].needs).difference(IDIOMS[certain].not_with)
    possible = [
        name
        for name, idiom in IDIOMS.items()
        if features.issuperset(idiom.needs) and features.isdisjoint(idiom.not_with)
    ]
    # With few kinds, steps repeat, so that a plan is both followed and left.
    kinds = [certain, "ordinary", *chance.sample(possible, chance.randint(1, 4))]
    names = [certain, *chance.choices(kinds, k=chance.randint(7, 10))]
    chance.shuffle(names)
    if STATIC_GRAPH in features:  # DDP then learns the graph from the first step.
        names.insert(0, "ordinary")

    usual_checkpoint = chance.choice([None, "non_reentrant", "reentrant"])
    usual_clearing = chance.choice(CLEARINGS)

    def mostly(usual, choices):
        return usual if usual in choices and chance.random() < 0.8 else chance.choice(choices)

    def step(name):
        # DDP's search for unused parameters cannot see into a reentrant checkpoint.
        barred = ["reentrant"] if FIND_UNUSED in features else []
        checkpoints = [kind for kind in IDIOMS[name].checkpoints if kind not in barred]
        return Step(name, mostly(usual_checkpoint, checkpoints), mostly(usual_clearing, CLEARINGS))

    return Loop(
        seed,
        ranks=chance.choice([2, 3]),
        width=chance.choice([5, 8, 12]),
        depth=chance.randint(2, 4),
        features=tuple(sorted(features)),
        steps=tuple(map(step, names)),
    )
