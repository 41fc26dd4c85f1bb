"""A few of the random programs that `scripts/torch-check differential` runs many of."""

import differential
from ranks import on


@on(3)
def test_random_programs_cannot_tell_the_backends_apart(rank):
    assert differential.compare(range(5)) == []


@on(3)
def test_the_comparison_notices_a_version_counter_that_does_not_move(rank, monkeypatch):
    monkeypatch.setattr("torch.autograd.graph.increment_version", lambda tensors: None)
    differences = differential.compare(range(1))
    assert differences and all("versions" in difference for difference in differences)
