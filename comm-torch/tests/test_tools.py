"""torch's own tools, which see a call only if it passes through the dispatcher."""

import gc
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import on
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode

import comm_torch


@on(2)
def test_wait_tensor_waits_for_a_started_call(rank):
    time.sleep(0.2 * rank)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        data = torch.tensor([rank + 1.0])
        dist.all_reduce(data, async_op=True)
        assert functional.wait_tensor(data).item() == 3


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@on(2)
def test_jit_trace_refuses_a_call_that_it_cannot_record(rank):
    def step(data):
        data = data + 1
        dist.all_reduce(data)
        return data

    warnings.simplefilter("ignore")
    with pytest.raises(RuntimeError, match=r"[Tt]rac"):
        torch.jit.trace(step, torch.ones(2), check_trace=False)


@on(2)
def test_func_grad(rank):
    def gradient(group):
        def loss(weight):
            scale = torch.full([2], rank + 1.0)
            dist.all_reduce(scale, group=group)
            return (weight * scale).sum()

        return torch.func.grad(loss)(torch.ones(2)).tolist()

    assert gradient(None) == gradient(dist.new_group(backend="gloo")) == [3, 3]


@on(2)
def test_fake_and_meta_tensors_make_no_call(rank):
    if rank == 0:
        with FakeTensorMode():
            dist.all_reduce(torch.ones(4))
        dist.all_reduce(torch.ones(4, device="meta"))
    data = torch.tensor(rank + 1)
    dist.all_reduce(data)
    assert data == 3


@on(2)
def test_the_profiler_and_the_debug_mode_count_calls(rank):
    def calls():
        dist.all_reduce(torch.ones(4))
        dist.all_reduce(torch.ones(4), async_op=True).wait()
        dist.broadcast(torch.ones(4), 0)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        calls()
    names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    assert names == ["c10d::allreduce_", "c10d::allreduce_", "c10d::broadcast_"]
    with CommDebugMode() as mode:
        calls()
    assert mode.get_total_counts() == 3


@on(2)
def test_torchs_detailed_checks(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group()
    gc.collect()
    data = torch.tensor(rank + 1)
    dist.all_reduce(data, group=group)
    assert (data.item(), comm_torch.transport(group)) == (3, "local")


@on(2)
def test_batch_p2p_ops(rank):
    tensors = [torch.tensor([rank + 5.0]), torch.zeros(1)]
    results = torch.ops._c10d_functional.batch_p2p_ops(
        ["isend", "irecv"], [1 - rank] * 2, [0, 0], tensors, dist.group.WORLD.group_name
    )
    for result in results:
        functional.wait_tensor(result)
    assert tensors[1].item() == 6 - rank


@on(2)
def test_a_compiled_function(rank):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    @torch.compile(backend=compiler)
    def step(data):
        data = data + rank
        dist.all_reduce(data)
        # These break the graph, so Dynamo meets the backend's own frames.
        dist.broadcast(data.add_(rank), 1, async_op=True).wait()
        outs = [torch.zeros(2), torch.zeros(2)]
        dist.all_gather(outs, data, async_op=True).wait()
        dist.barrier()
        return outs[0] + outs[1]

    assert step(torch.tensor([1.0, 2.0])).tolist() == [8, 12]
    assert graphs and not any("comm_torch" in graph for graph in graphs)
