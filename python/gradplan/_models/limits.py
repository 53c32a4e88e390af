"""Refuses a job that is far beyond any real one, before it takes minutes or all of the memory."""

import re
from typing import Any

from gradplan._models import USUAL_BATCH_SIZE, BadInput, Recipe, flag

_OPTIONS = {"batch_size": 2**20, "seq_len": 2**22, "forwards": 64}
_MOST_TOKENS = 2**26
# In one stack of a config. All forwards of a step may run four times as many.
_COUNTS = {r"(^|_)(layers?|depths?|blocks|stages)($|_)": 1024, r"(^|_)experts$": 2**14}
# Some configs name each label, and TRL's head loops over the vocabulary.
_SIZES = {"num_labels": 2**18, "vocab_size": 2**22}
_NO_COUNT = re.compile(r"size|dim|width|chan|vocab|_ids?$|ind(ex|ices)|idx|theta|filters|window")


def require_at_most(what: str, value: float, most: int) -> None:
    if value > most:
        raise BadInput(f"{what} is {value:,}, and gradplan plans at most {most:,}")


def check_recipe(recipe: Recipe) -> None:
    for name, most in _OPTIONS.items():
        require_at_most(flag(name), getattr(recipe, name) or 1, most)
    tokens = (recipe.batch_size or USUAL_BATCH_SIZE) * (recipe.seq_len or 1)
    require_at_most("the number of tokens in a batch", tokens, _MOST_TOKENS)


def check_config(config: dict[str, Any], forwards: int) -> None:
    """Takes the plain JSON, as some of transformers' configs make a list for each layer."""
    for name, value in config.items():
        if isinstance(value, dict):
            check_config(value, forwards)
        if name in _SIZES and isinstance(value, int):
            require_at_most(f"the config's {name}", value, _SIZES[name])
        for pattern, most in _COUNTS.items():
            if not re.search(pattern, name) or _NO_COUNT.search(name):
                continue
            for count in value if isinstance(value, list) else [value]:
                if isinstance(count, int):
                    require_at_most(f"the config's {name}", count, most)
                    require_at_most(f"{name} times --forwards", count * forwards, 4 * most)
