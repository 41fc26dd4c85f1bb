"""Runs seeded random programs of `torch.distributed` calls on Gloo and on this backend.

For each call it compares the bytes of every tensor, which version counters have moved, the value of
the future, and whether the call raised. Under torchrun: `differential.py [FIRST_SEED [PROGRAMS]]`.
"""

import argparse
import random
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import comm_torch  # noqa: F401

STEPS = 40
TIMEOUT = timedelta(seconds=20)

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES += [torch.int8, torch.uint8, torch.int32, torch.int64]
OPS = ["SUM", "PRODUCT", "MIN", "MAX", "AVG", "BAND", "BOR", "BXOR"]
LAYOUTS = ["plain", "slice", "transposed", "strided"]
ENDINGS = ["blocking", "wait", "poll", "future", "callback", "barrier"]
MISTAKES = ["root", "list", "dtype", "size"]
# The last is past the length at which a list is no longer packed.
ROWS = [0, 1, 3, 3, 17, 17, 1000, 40_000]


@dataclass(frozen=True)
class Team:
    """The ranks of a group, and what is done on it."""

    members: tuple[int, ...]
    # Gloo's barrier may raise an earlier call's error, and only on some ranks. So a group has
    # either calls that fail, or barriers.
    makes_mistakes: bool


@dataclass(frozen=True)
class Step:
    """One call. It is the same on every rank."""

    operation: str
    team: Team
    dtype: torch.dtype
    op: str
    rows: int
    root: int
    layout: str
    ending: str
    # An error in the arguments, which every rank makes.
    mistake: str | None
    # How many more calls are started before the program ends this one.
    delay: int
    salt: int


@dataclass
class Run:
    """A step on one rank and one backend."""

    step: Step
    group: dist.ProcessGroup
    # The tensors that the arguments are views of, and their versions before the call.
    bases: list[Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    # The works, or the future of a coalesced call.
    handles: list[Any] = field(default_factory=list)
    has_raised: bool = False
    senders: list[int] = field(default_factory=list)
    future_values: list[Tensor] | None = None

    def __post_init__(self) -> None:
        self.rank: int = self.group.rank()
        self.size: int = self.group.size()
        self.root = self.size if self.step.mistake == "root" else self.step.root
        self.op = getattr(dist.ReduceOp, self.step.op)
        self.how = {"group": self.group, "async_op": self.step.ending != "blocking"}

    def tensor(self, rows: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """A view in the step's layout. Its values are so small that no reduction rounds."""
        rows = self.step.rows if rows is None else rows
        seed = self.step.salt + 1000 * self.rank + len(self.bases)
        generator = torch.Generator().manual_seed(seed)
        base = torch.randint(0, 4, [4 * rows + 2], generator=generator)
        if self.step.op == "AVG":
            base *= self.size
        base = base.to(dtype or self.step.dtype)
        self.bases.append(base)
        self.versions.append(base._version)
        match self.step.layout:
            case "plain":
                return base[: 2 * rows].view(rows, 2)
            case "slice":
                return base[1 : 2 * rows + 1].view(rows, 2)
            case "transposed":
                return base[: 2 * rows].view(2, rows).t()
            case _:
                return base[: 4 * rows : 2].view(rows, 2)

    def faulty(self, rows: int) -> Tensor:
        """A tensor that shows the step's mistake, if that is of dtype or size."""
        dtype = torch.int16 if self.step.mistake == "dtype" else None
        return self.tensor(rows + (self.step.mistake == "size"), dtype)

    def parts(self) -> list[Tensor]:
        """A list with a tensor for each rank."""
        length = self.size + (self.step.mistake == "list")
        return [self.faulty(self.step.rows) for _ in range(length)]

    def whole(self) -> Tensor:
        """A tensor with a part for each rank."""
        return self.faulty(self.step.rows * self.size)


def all_reduce(run: Run) -> Any:
    return dist.all_reduce(run.tensor(), run.op, **run.how)


def all_reduce_coalesced(run: Run) -> Any:
    return dist.all_reduce_coalesced([run.tensor(), run.faulty(2)], run.op, **run.how)


def reduce(run: Run) -> Any:
    data = run.tensor()
    if run.rank != run.root:
        # Gloo leaves partial sums here.
        run.bases.clear()
        run.versions.clear()
    return dist.reduce(data, op=run.op, group_dst=run.root, **run.how)


def broadcast(run: Run) -> Any:
    return dist.broadcast(run.tensor(), group_src=run.root, **run.how)


def all_gather(run: Run) -> Any:
    return dist.all_gather(run.parts(), run.tensor(), **run.how)


def all_gather_single(run: Run) -> Any:
    return dist.all_gather_single(run.whole(), run.tensor(), **run.how)


def all_gather_in_place(run: Run) -> Any:
    whole = run.tensor(run.step.rows * run.size)
    own = whole.narrow(0, run.rank * run.step.rows, run.step.rows)
    return dist.all_gather_single(whole, own, **run.how)


def reduce_scatter(run: Run) -> Any:
    return dist.reduce_scatter(run.tensor(), run.parts(), run.op, **run.how)


def reduce_scatter_single(run: Run) -> Any:
    return dist.reduce_scatter_single(run.tensor(), run.whole(), run.op, **run.how)


def gather(run: Run) -> Any:
    parts = run.parts() if run.rank == run.root else None
    return dist.gather(run.tensor(), parts, group_dst=run.root, **run.how)


def scatter(run: Run) -> Any:
    parts = run.parts() if run.rank == run.root else None
    return dist.scatter(run.tensor(), parts, group_src=run.root, **run.how)


def all_to_all(run: Run) -> Any:
    return dist.all_to_all(run.parts(), [run.tensor() for _ in range(run.size)], **run.how)


def all_to_all_single(run: Run) -> Any:
    return dist.all_to_all_single(run.whole(), run.tensor(run.step.rows * run.size), **run.how)


def all_to_all_split(run: Run) -> Any:
    sent = [(2 * run.rank + peer + run.step.salt) % 4 for peer in range(run.size)]
    expected = [(2 * peer + run.rank + run.step.salt) % 4 for peer in range(run.size)]
    out = run.faulty(sum(expected))
    return dist.all_to_all_single(out, run.tensor(sum(sent)), expected, sent, **run.how)


def barrier(run: Run) -> Any:
    return dist.barrier(**run.how)


def ring(run: Run) -> Any:
    after = (run.rank + 1) % run.size
    before = (run.rank - 1) % run.size
    how = {"group": run.group, "tag": run.step.salt}
    send = dist.P2POp(dist.isend, run.tensor(), group_peer=after, **how)
    receive = dist.P2POp(dist.irecv, run.tensor(), group_peer=before, **how)
    return dist.batch_isend_irecv([send, receive])


def recv_any(run: Run) -> Any:
    receiver = (run.step.root + 1) % run.size
    if run.rank == run.step.root:
        dist.send(run.tensor(), group=run.group, group_dst=receiver, tag=run.step.salt)
    elif run.rank == receiver:
        run.senders.append(dist.recv(run.tensor(), group=run.group, tag=run.step.salt))


OPERATIONS: dict[str, Callable[[Run], Any]] = {
    operation.__name__: operation
    for operation in [
        all_reduce,
        all_reduce_coalesced,
        reduce,
        broadcast,
        all_gather,
        all_gather_single,
        all_gather_in_place,
        reduce_scatter,
        reduce_scatter_single,
        gather,
        scatter,
        all_to_all,
        all_to_all_single,
        all_to_all_split,
        barrier,
        ring,
        recv_any,
    ]
}


MESSAGES = {"ring", "recv_any"}
# Gloo refuses a view that is not contiguous in these calls.
NEED_CONTIGUOUS = MESSAGES | {"all_to_all_single", "all_to_all_split"}
# In these it takes the wrong elements of a view with gaps.
NEED_DENSE = {"all_reduce", "reduce", "broadcast", "scatter", "reduce_scatter"}
# Gloo finishes these only in `wait`.
NEED_WAIT = MESSAGES | {"reduce_scatter", "reduce_scatter_single"}


def is_left_out(step: Step) -> bool:
    """True for a step in which the backends differ. docs/torch.md has a row for each kind."""
    if step.operation in NEED_CONTIGUOUS and step.layout in ("transposed", "strided"):
        return True
    if step.operation in NEED_DENSE and step.layout == "strided":
        return True
    if step.operation in NEED_WAIT and step.ending not in ("blocking", "wait"):
        return True
    if step.operation == "recv_any" and step.rows == 0:
        return True
    if step.op == "AVG" and not step.dtype.is_floating_point:
        return True
    if step.team.makes_mistakes and "barrier" in (step.operation, step.ending):
        return True
    is_bitwise_on_floats = step.op.startswith("B") and step.dtype.is_floating_point
    if (step.mistake or is_bitwise_on_floats) and not step.team.makes_mistakes:
        return True
    # Only the root would make the mistake, and Gloo's other ranks would wait for it.
    return step.operation in ("gather", "scatter") and step.mistake not in (None, "root")


def program(seed: int, teams: list[Team]) -> list[Step]:
    choices = random.Random(seed)
    steps: list[Step] = []
    while len(steps) < STEPS:
        team = choices.choice(teams)
        step = Step(
            operation=choices.choice(list(OPERATIONS)),
            team=team,
            dtype=choices.choice(DTYPES),
            op=choices.choice(OPS),
            rows=choices.choice(ROWS),
            root=choices.randrange(len(team.members)),
            layout=choices.choice(LAYOUTS),
            ending=choices.choice(ENDINGS),
            mistake=choices.choice(MISTAKES) if choices.random() < 0.3 else None,
            delay=choices.randrange(4),
            salt=choices.randrange(1 << 20),
        )
        if not is_left_out(step):
            steps.append(step)
    return steps


def start(run: Run) -> None:
    try:
        handles = OPERATIONS[run.step.operation](run)
    except (RuntimeError, ValueError):
        run.has_raised = True
        return
    if handles is not None:
        run.handles = handles if isinstance(handles, list) else [handles]


def end(run: Run) -> None:
    try:
        if run.step.ending == "barrier":
            dist.barrier(run.group)
        for handle in run.handles:
            _end_one(run, handle)
    except (RuntimeError, ValueError):
        run.has_raised = True


def _end_one(run: Run, handle: Any) -> None:
    is_work = isinstance(handle, dist.Work)
    match run.step.ending:
        case "poll":
            while not (handle.is_completed() if is_work else handle.done()):
                time.sleep(0.0005)
            handle.wait()
        case "future":
            run.future_values = (handle.get_future() if is_work else handle).wait()
        case "callback":
            future = handle.get_future() if is_work else handle
            run.future_values = future.then(lambda done: done.value()).wait()
        case "barrier":
            pass
        case _:
            handle.wait()


def observe(run: Run) -> dict[str, Any]:
    """All that a program could notice."""
    if run.has_raised:
        return {"has raised": True}
    pairs = zip(run.bases, run.versions, strict=True)
    values = run.future_values or []
    if not run.bases:
        values = []
    return {
        "has raised": False,
        "tensors": [base.view(torch.uint8).numpy().tobytes() for base in run.bases],
        "versions": [base._version != version for base, version in pairs],
        "future": [(value.shape, value.double().sum().item()) for value in values],
        "senders": run.senders,
    }


Groups = dict[Team, dist.ProcessGroup]


def execute(steps: list[Step], groups: Groups) -> dict[int, dict[str, Any]]:
    """What this rank observes of each step that it takes part in."""
    observed = {}
    running: dict[int, Run] = {}
    for now in range(len(steps) + max(step.delay for step in steps)):
        if now < len(steps) and dist.get_rank() in steps[now].team.members:
            running[now] = Run(steps[now], groups[steps[now].team])
            start(running[now])
        for index in [index for index in running if index + steps[index].delay <= now]:
            run = running.pop(index)
            end(run)
            observed[index] = observe(run)
    return observed


def compare(seeds: range) -> list[str]:
    """This rank's differences. The world must have 3 ranks or more."""
    warnings.simplefilter("ignore")
    everyone = tuple(range(dist.get_world_size()))
    teams = [
        Team(everyone, makes_mistakes=False),
        Team(everyone, makes_mistakes=True),
        Team(everyone[1:], makes_mistakes=False),
        Team((0, everyone[-1]), makes_mistakes=True),
    ]
    groups: dict[str, Groups] = {"gloo": {}, "comm": {}}
    for backend, own in groups.items():
        for team in teams:
            own[team] = dist.new_group(team.members, TIMEOUT, backend)
    differences = []
    for seed in seeds:
        steps = program(seed, teams)
        theirs = execute(steps, groups["gloo"])
        ours = execute(steps, groups["comm"])
        for index, expected in theirs.items():
            for aspect, value in expected.items():
                if ours[index][aspect] != value:
                    found = f"{value} on Gloo, and {ours[index][aspect]} here"
                    found = "they differ" if aspect == "tensors" else found
                    differences.append(f"seed {seed}, {steps[index]}: {aspect}: {found}")
                    break
    return differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", nargs="?", type=int, default=0)
    parser.add_argument("programs", nargs="?", type=int, default=300)
    arguments = parser.parse_args()
    dist.init_process_group("comm")
    differences = compare(range(arguments.first_seed, arguments.first_seed + arguments.programs))
    for difference in differences:
        print(f"WRONG   rank {dist.get_rank()}, {difference}\n", end="", flush=True)
    count = torch.tensor(len(differences))
    dist.all_reduce(count)
    if dist.get_rank() == 0:
        calls = arguments.programs * STEPS
        print(f"{calls} calls on {dist.get_world_size()} ranks: {count} differ from Gloo's")
    dist.destroy_process_group()
    raise SystemExit(bool(count))


if __name__ == "__main__":
    main()
