import torch
import torch.distributed as dist

import comm_torch  # noqa: F401

dist.init_process_group("comm")
grads = torch.full([1024], float(dist.get_rank()))
dist.all_reduce(grads, dist.ReduceOp.AVG)
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: {grads[0]}\n", end="")
dist.destroy_process_group()
