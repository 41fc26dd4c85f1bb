"""Runs the `distributed_test` suite in torch's wheel on Gloo and on this backend.

It fails unless each test that passes on Gloo passes here too, or fails as `suite.toml` says.
"""

import argparse
import collections
import contextlib
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import tomllib
import unittest
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import torch

import comm_torch  # noqa: F401

# The backend whose tests are picked, the size, and the names. A test runs in the first of these
# that does not skip it. Only MPI gets the tests of all-to-all on the CPU, so they have no peer.
PASSES = [("gloo", 3, ""), ("gloo", 4, ""), ("gloo", 8, ""), ("mpi", 8, "all_to_all")]

SKIPPED, WRONG = "skipped", "WRONG"


class Name(str):
    """A backend's name for which the suite takes the branches that it has for Gloo."""

    def __eq__(self, other: object) -> bool:
        return other in (str(self), "gloo")

    __hash__ = str.__hash__


def load(folder: str, backend: str, size: int) -> tuple[ModuleType, Any]:
    """The suite picks its tests when it is imported, by the backend's name and the size."""
    os.environ.update(
        BACKEND=backend,
        WORLD_SIZE=str(size),
        TEMP_DIR=folder,
        INIT_METHOD=f"file://{folder}/store",
        CUDA_VISIBLE_DEVICES="",
    )
    suite: Any = importlib.import_module("torch.testing._internal.distributed.distributed_test")

    def fork(case: Any) -> None:
        """The suite would spawn its ranks, and each would import torch again."""
        Path(folder, "store").unlink(missing_ok=True)
        case._start_processes(multiprocessing.get_context("fork").Process)

    def set_up(case: Any) -> None:
        suite.TestDistBackend.setUp(case)
        fork(case)

    bases = suite.TestDistBackend, suite.DistributedTest._DistTestBase
    cases: Any = type("Cases", bases, {"setUp": set_up})
    cases.setUpClass()
    return suite, cases


@contextlib.contextmanager
def output_to(log: IO[str]) -> Iterator[None]:
    saved = {number: os.dup(number) for number in (1, 2)}
    sys.stdout.flush()
    for number in saved:
        os.dup2(log.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        for number, copy in saved.items():
            os.dup2(copy, number)
            os.close(copy)


def run(suite: Any, case: unittest.TestCase, backend: str) -> tuple[str, str]:
    """Whether it has passed, failed or been skipped, and what it printed."""
    suite.BACKEND, os.environ["BACKEND"] = Name(backend), backend
    result = unittest.TestResult()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with output_to(log):
            case.run(result)
        log.seek(0)
        faults = "".join(text for _, text in result.errors + result.failures)
        return (
            "failed" if faults else "skipped" if result.skipped else "passed",
            log.read() + faults,
        )


def judge(suite: Any, cases: Any, name: str, has_peer: bool) -> str:
    if has_peer:
        outcome, output = run(suite, cases(name), "gloo")
        if outcome == "failed":
            print(f"{name} fails on Gloo: {output.strip().splitlines()[-1]}")
        if outcome != "passed":
            return SKIPPED if outcome == "skipped" else "fail on Gloo"
    listing = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    listed = [entry for entry in listing["difference"] if name in entry["tests"]]
    outcome, output = run(suite, cases(name), "comm")
    if outcome == "skipped" and not has_peer:
        return SKIPPED
    if outcome == "passed" and not listed:
        print(f"ok      {name}")
        return "pass on both" if has_peer else "pass here and are not for Gloo"
    reasons = [entry["reason"] for entry in listed if re.search(entry["output"], output)]
    if outcome == "failed" and reasons:
        print(f"listed  {name}: {reasons[0]}")
        return "differ as listed"
    print(f"{output}\n{WRONG}   {name} has {outcome}{', not as listed' if listed else ''}")
    return WRONG


def run_pass(backend: str, size: int, patterns: list[str], done: set[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        suite, cases = load(folder, backend, size)
        return {
            name: judge(suite, cases, name, has_peer=backend == "gloo")
            for name in unittest.defaultTestLoader.getTestCaseNames(cases)
            if name not in done and all(re.search(it, name) for it in patterns)
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="runs the tests whose names match")
    pattern = parser.parse_args().pattern
    verdicts: dict[str, str] = {}
    for backend, size, names in PASSES:
        print(f"== {backend}'s tests on {size} ranks", flush=True)
        done = {name for name, verdict in verdicts.items() if verdict != SKIPPED}
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            verdicts |= process.submit(run_pass, backend, size, [pattern, names], done).result()
    counts = collections.Counter(verdicts.values())
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    print(f"torch {torch.__version__}, {counts.total()} tests: {summary}")
    sys.exit(WRONG in counts or set(counts) <= {SKIPPED, "fail on Gloo"})


if __name__ == "__main__":
    main()
