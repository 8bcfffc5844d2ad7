"""Run lm-eval's own code without its side effects."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import datasets
import numpy as np
import torch
from lm_eval.utils import env

from redteam.errors import RedteamError
from redteam.third_party import quiet_libraries, replaced

# lm-eval's defaults, so that seed 0 gives the prompts of a plain `lm_eval` run.
PYTHON_SEED = 0
OTHER_SEED = 1234

# lm-eval compiles a template again at every use, which is most of the time that building prompts takes.
_compile = lru_cache(maxsize=512)(env.from_string)


@contextmanager
def lm_eval_context() -> Iterator[None]:
    """No output, and fixed random draws (some tasks shuffle their choices) that leave the caller's alone."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    random.seed(PYTHON_SEED)
    np.random.seed(OTHER_SEED)
    try:
        with quiet_libraries(), torch.random.fork_rng(devices=[]), replaced(env, "from_string", _compile):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if had_bars:
            datasets.enable_progress_bars()


@contextmanager
def task_errors(task: str) -> Iterator[None]:
    """A task's templates and Python can fail in any way. Say which task it was."""
    try:
        yield
    except RedteamError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        raise RedteamError(
            f"The task {task} can't be used: {type(cause).__name__}: {cause}. "
            "Check its definition, and that its rows have the columns that it expects."
        ) from error
