"""What is worked out of a job before any rank starts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from multirank.bugs.marker import Bug
from multirank.launch.driver.caller import Caller
from multirank.preflight.fit import Peak
from multirank.recipe import Recipe


class CannotCheck(Exception):
    """A limit of ours or of this machine, which says nothing against the job."""


@dataclass
class Plan:
    job: str
    recipe: Recipe
    """The job's, with what its config and its sizes add."""
    has_model: bool = False
    """Whether the config gave one."""
    refusals: list[str] = field(default_factory=list)
    """Why the real config cannot work."""
    advice: list[str] = field(default_factory=list)
    cannot_check: list[str] = field(default_factory=list)
    train: Callable[[Caller, Path], None] | None = None
    """Trains the small job that stands for the real one, and raises if that goes wrong."""
    small: str = ""
    """That job, in words."""
    changed: list[str] = field(default_factory=list)
    """What differs in it, besides sizes."""
    bugs: list[Bug] = field(default_factory=list)
    """Those that it is expected to meet."""
    not_shown: list[str] = field(default_factory=list)
    estimate: Callable[[Caller], list[Peak]] | None = None
    """Takes a step of the real job on fake tensors, for each kind of rank."""
    assumed: list[str] = field(default_factory=list)
    """By that estimate."""
    may_need_less: str = ""
    """Why the real job may keep far fewer activations than that."""
