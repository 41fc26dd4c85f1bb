"""Repeats reductions through torch, and compares every bit with the library's results.

    commctl run -n 2 -- python3 compare_torch.py FOLDER [BACKEND]

FOLDER is what `gpu-checks cases-for-torch` wrote on as many ranks. BACKEND is torch's: nccl by
default, or gloo on the CPU. With two ranks no result depends on the order of a sum.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i32": torch.int32,
    "i64": torch.int64,
}
OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
}


def read(path: Path) -> torch.Tensor:
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)


def agrees(case: Path, device: torch.device) -> bool:
    """Runs one case on every rank, and says whether this rank has the library's bytes."""
    dtype, count, operation, op = case.stem.split("-")
    data = read(case.with_name(f"{dtype}-{count}.input")).view(DTYPES[dtype]).to(device)
    if operation == "all_reduce":
        dist.all_reduce(data, OPS[op])
    elif operation == "reduce":
        dist.reduce(data, 0, OPS[op])
        # Gloo leaves partial results on the other ranks.
        if dist.get_rank() != 0:
            return True
    else:
        whole, data = data, data.new_empty(len(data) // dist.get_world_size())
        dist.reduce_scatter_tensor(data, whole, OPS[op])
    return bool(torch.equal(data.cpu().view(torch.uint8), read(case)))


def main(folder: Path, backend: str) -> bool:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    meeting = (folder / "meeting").resolve().as_uri()
    dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=size)
    cases = sorted((folder / str(rank)).glob("*.result"))
    differs = [int(not agrees(case, device)) for case in cases]
    anywhere = torch.tensor(differs, dtype=torch.int32, device=device)
    dist.all_reduce(anywhere, dist.ReduceOp.MAX)
    wrong = [case.stem for case, is_wrong in zip(cases, anywhere.tolist(), strict=True) if is_wrong]
    if rank == 0:
        print("".join(f"differs: {name}\n" for name in wrong), end="")
        same = f"{len(cases) - len(wrong)} of {len(cases)} reductions have the bits"
        print(f"figure: {same} of torch {torch.__version__} on {backend}", flush=True)
    dist.destroy_process_group()
    return bool(cases) and not wrong and not any(differs)


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "nccl") else 1)
