"""Records Jittor's answers: mpirun -n N python record_jittor.py FOLDER.

The oracle "jittor" is Jittor's own MPI operators. Those abort on i64, so there the oracle
"jittor_local" does what they would, a sum and then a division, with Jittor in one process.
"""

import functools
import operator
import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import jittor as jt
import numpy as np
from recording import FLOATS, Answer, Case, write

NUMPY_DTYPES = {"f32": "float32", "f64": "float64", "i32": "int32", "i64": "int64", "u8": "uint8"}
OUR_DTYPES = {theirs: ours for ours, theirs in NUMPY_DTYPES.items()}


def cases(n: int) -> Iterator[Case]:
    """Every call to record on `n` ranks."""
    for dtype in ("f32", "f64", "i32", "i64"):
        oracle = "jittor_local" if dtype == "i64" else "jittor"
        for values in ("whole", "rough" if dtype in FLOATS else "any"):
            for op in ("add", "mean"):
                yield Case("jittor_all_reduce", oracle, dtype, values, [(4, 5)], op)
                if oracle == "jittor":
                    for root in sorted({0, n - 1}):
                        yield Case("jittor_reduce", oracle, dtype, values, [(7,)], op, root)
    for dtype in ("f32", "f64", "i32", "u8"):
        values = "rough" if dtype in FLOATS else "any"
        for root in sorted({0, n - 1}):
            yield Case("jittor_broadcast", "jittor", dtype, values, [(2, 3)], root=root)


def variable(case: Case, rank: int) -> jt.Var:
    """A rank's input."""
    flat = np.frombuffer(case.input(rank), NUMPY_DTYPES[case.dtype])
    return jt.array(flat.reshape(case.shape(rank)).copy())


def answer(case: Case) -> Answer:
    """Asks the case's oracle."""
    x = variable(case, jt.rank)
    if case.oracle == "jittor_local":
        out = functools.reduce(operator.add, [variable(case, r) for r in range(jt.world_size)])
        if case.op == "mean":
            out = jt.divide(out, jt.array(np.array([jt.world_size], np.int32)))
    elif case.case == "jittor_all_reduce":
        out = x.mpi_all_reduce(case.op)
    elif case.case == "jittor_reduce":
        out = x.mpi_reduce(case.op, case.root)
    else:
        out = x.mpi_broadcast(case.root)
    # Jittor is lazy: a rank that does not read its result never makes the call.
    result = out.numpy()
    return Answer(OUR_DTYPES[result.dtype.name], result.shape, result.tobytes().hex())


def main() -> None:
    """Records every case, and writes the file on rank 0."""
    if not jt.in_mpi:
        sys.exit("record_jittor.py must run under Open MPI's mpirun")
    jt.flags.auto_convert_64_to_32 = 0
    folder, n = Path(sys.argv[1]), jt.world_size
    calls = list(cases(n))

    # The answers meet in files, so that they do not pass through the operators being recorded.
    parts = [folder / f"jittor-{n}.{rank}.part" for rank in range(n)]
    parts[jt.rank].write_bytes(pickle.dumps([answer(case) for case in calls]))
    jt.mpi.mpi_barrier()
    if jt.rank == 0:
        answers = [pickle.loads(part.read_bytes()) for part in parts]
        banner = subprocess.check_output(["ompi_info", "--version"], text=True)
        versions = {"jittor": jt.__version__, "numpy": np.__version__, "mpi": banner.split("\n")[0]}
        write(folder / f"jittor-{n}.jsonl", versions, calls, answers)
        for part in parts:
            part.unlink()


if __name__ == "__main__":
    main()
