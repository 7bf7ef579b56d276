"""What `multirank preflight` and the suite's side of it tell each other, through two files."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

QUESTION, PLAN = "question.json", "plan.json"


@dataclass
class Question:
    config: dict[str, Any] | str
    """What a config.json holds, or a model's name."""
    recipe: str
    world_size: int
    tp: int | None
    replicas: int | None


@dataclass
class Plan:
    """What was worked out before any rank started."""

    bad_input: str = ""
    job: str = ""
    words: list[str] = field(default_factory=list)
    """The job's ingredients and traits, as for `multirank bugs --recipe`."""
    refusals: list[str] = field(default_factory=list)
    """Why the real sizes cannot work."""
    advice: list[str] = field(default_factory=list)
    small: str = ""
    """The run that stands for the job."""
    unmatched: list[str] = field(default_factory=list)
    """What the job has and that run lacks, so that its passing would say too little."""
    not_shown: list[str] = field(default_factory=list)
