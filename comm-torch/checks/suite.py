"""Runs the `distributed_test` suite in torch's wheel on Gloo and on this backend, on 3 ranks.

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
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import torch

import comm_torch  # noqa: F401


def load(folder: str) -> tuple[ModuleType, Any]:
    """The suite picks its tests by the backend's name when it is imported, so that is Gloo's."""
    os.environ.update(
        BACKEND="gloo",
        WORLD_SIZE="3",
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
    suite.BACKEND = os.environ["BACKEND"] = backend
    result = unittest.TestResult()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with output_to(log):
            case.run(result)
        log.seek(0)
        faults = "".join(text for _, text in result.errors + result.failures)
        return "failed" if faults else "skipped" if result.skipped else "passed", log.read() + faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="runs the tests whose names match")
    pattern = parser.parse_args().pattern
    listing = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    listed = {name: entry for entry in listing["difference"] for name in entry["tests"]}
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        suite, cases = load(folder)
        for name in unittest.defaultTestLoader.getTestCaseNames(cases):
            if not re.search(pattern, name):
                continue
            outcome, output = run(suite, cases(name), "gloo")
            if outcome != "passed":
                counts[f"{outcome} on Gloo"] += 1
                if outcome == "failed":
                    print(f"{name} fails on Gloo: {output.strip().splitlines()[-1]}")
                continue
            outcome, output = run(suite, cases(name), "comm")
            entry = listed.get(name)
            if outcome == "passed" and not entry:
                counts["passed on both"] += 1
                print(f"ok      {name}")
            elif outcome == "failed" and entry and re.search(entry["output"], output):
                counts["listed"] += 1
                print(f"listed  {name}: {entry['reason']}")
            else:
                counts["WRONG"] += 1
                print(f"{output}\nWRONG   {name} has {outcome}{', not as listed' * bool(entry)}")
    summary = ", ".join(f"{count} {what}" for what, count in counts.most_common())
    print(f"torch {torch.__version__}, {counts.total()} tests: {summary}")
    sys.exit(counts["WRONG"] > 0 or not counts["passed on both"] + counts["listed"])


if __name__ == "__main__":
    main()
