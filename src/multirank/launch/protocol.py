"""Every message between the driver and the workers, and the names of the files that hold them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from multirank.base.failure import Failure

STREAMS = ("stdout", "stderr")
SET_BY_TORCHRUN = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|PET_.*"
)
"""The variables that ranks get from their own torchrun, and never from the caller."""
OF_ONE_RANK = ("RANK", "LOCAL_RANK", "ROLE_RANK")


class Message(msgspec.Struct, tag=True):
    pass


# What a job and a call are. The driver writes each to a file, before anything reads it.


class JobSpec(Message):
    driver_pid: int
    command: list[str]
    """What the guard runs: torchrun, or a cluster's launcher that runs it on each node."""
    torchrun: list[str]
    sys_path: list[str]
    on_nodes: bool
    preload: Preload | None
    """None in a cold job."""


class Preload(Message):
    modules: list[str]
    """Besides torch's own."""
    on_cuda: bool
    gpus_are_alike: bool
    quick_compiles: bool = False


class Script(Message):
    path: str
    """Or the name of a module, as for `python -m`."""
    argv: list[str]
    is_module: bool = False
    variables: dict[str, str] = {}  # msgspec copies it
    """Those that its own launcher would set."""

    LOCAL_RANK: ClassVar[str] = "${local_rank}"
    """In an argument, as for torchrun."""


class Simulated(Message):
    rank: int
    world_size: int


class Watch(Message):
    """What follows the task as it runs: `function(body, folder, end)`, with the call's folder."""

    function: str
    """As `module:name`."""
    scratch: Scratch | None = None


class Scratch(Message):
    """Where all that the ranks write goes, but for what they write into the `shared` folders."""

    path: str
    shared: list[str]

    FILES: ClassVar[str] = "files"
    WORK: ClassVar[str] = "work"
    CONFINED: ClassVar[str] = "confined"
    """A file that is there if the ranks could write only in a copy of their folder."""


class Task(Message):
    """What the ranks run: a script, or else the function in the call's payload."""

    script: Script | None = None
    watch: Watch | None = None
    simulated: Simulated | None = None
    modules: dict[str, str] = {}  # msgspec copies it
    """The name and file of each test module."""

    @property
    def is_plain_script(self) -> bool:
        """Such a task returns what it printed, and may end by exiting."""
        return self.script is not None and not self.watch


class Coverage(Message):
    folder: str
    """What the paths in its options are relative to."""
    config_file: str | None
    options: dict[str, Any]


class Forwarding(Message):
    """What pytest does around a test, for the ranks to take part in."""

    log_levels: dict[str, int]
    coverage: Coverage | None = None
    post_mortem: bool = False


class CallSpec(Message):
    task: Task
    forwarding: Forwarding | None
    nproc: int
    variables: dict[str, str]
    cwd: str
    sys_path: list[str]
    device: str
    backend: str
    gpus: int
    """How many the ranks of one machine have between them."""
    exact: bool
    on_nodes: bool
    port: int = 0


# Orders, from the driver to the first `nproc` parents.


class Start(Message):
    nproc: int
    call: int
    keep_output: bool


class Dump(Message):
    nproc: int


class Stop(Message):
    nproc: int


class Quit(Message):
    nproc: int


Order = Start | Dump | Stop | Quit


# From the driver to one rank.


class Examine(Message):
    """Opens the debugger on the exception that the rank failed with."""


class Typed(Message):
    line: str


Reply = Examine | Typed


# Events, to the driver. First those of the guard and the parents.


class Ended(Message):
    """The guard's command has."""

    status: int


class Ready(Message):
    read: list[str]
    """The variables that the preloaded modules looked at."""
    unsafe: str
    """Why this parent must not be forked, if so."""
    left_out: list[str]


class Alive(Message):
    pass


class Dumped(Message):
    was_stopped: bool


class Exited(Message):
    status: int
    time: float
    left_processes: bool


class Died(Message):
    """The parent has, as its importer saw."""

    status: int


class Gone(Message):
    """The parent has tidied up."""


# Then those of a rank: how far it has come.


class Started(Message):
    pass


class Returned(Message):
    pass


class Finished(Message):
    """Its exit handlers have run too."""


class GaveUp(Message):
    how: str
    """skip or xfail."""
    reason: str
    time: float


class Failing(Message):
    """Describing an exception can be slow, and a later one on another rank must not overtake it."""

    time: float


class Kind(Message):
    """An exception or a warning, as far as another process can make one like it."""

    classes: list[tuple[str, bytes]]
    """The module and the pickle of its class, and of each base."""
    attributes: dict[str, Any]


class Failed(Message):
    failure: Failure
    stage: str
    headline: str
    traceback: str
    kind: Kind | None
    """None if the test's own code did not raise it."""


class Examined(Message):
    quit: bool


# And what it meets on the way, any number of times.


class StandIn(Message):
    name: str


class Warned(Message):
    kind: Kind
    text: str
    file: str
    line: int
    module: str


class ThreadFailed(Message):
    text: str


class Logged(Message):
    fields: dict[str, Any]
    """Those of a `logging.LogRecord`."""


class Prompt(Message):
    """What the debugger has printed, and whether it now waits for a line."""

    text: str
    waits: bool


Event = (
    (Ended | Ready | Alive | Dumped | Exited | Died | Gone)
    | (Started | Returned | Finished | GaveUp | Failing | Failed | Examined)
    | (StandIn | Warned | ThreadFailed | Logged | Prompt)
)


class Envelope(Message):
    call: int
    event: Event


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def spec(self) -> Path:
        return self.path / "job.json"

    @property
    def log(self) -> Path:
        return self.path / "torchrun.log"

    @property
    def orders(self) -> Path:
        return self.path / "orders"

    def events(self, source: int | str) -> Path:
        return self.path / f"events-{source}"

    def wakeup_pipe(self, listener: int | str) -> Path:
        return self.path / f"wakeup-{listener}"

    def call(self, number: int) -> CallFolder:
        return CallFolder(self.path / f"call-{number}")


@dataclass(frozen=True)
class CallFolder:
    path: Path

    @property
    def spec(self) -> Path:
        return self.path / "call.json"

    @property
    def payload(self) -> Path:
        return self.path / "payload"

    @property
    def store(self) -> Path:
        return self.path / "store"

    def of(self, rank: int, kind: str) -> Path:
        """`kind` is stdout, stderr, stack, result or replies."""
        return self.path / f"rank{rank}.{kind}"
