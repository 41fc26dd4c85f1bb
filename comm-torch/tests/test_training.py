"""Each kind of parallelism gives Gloo's losses."""

import pytest
import training
from ranks import run


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", training.KINDS)
def test_losses(kind, size):
    run(size, lambda rank: training.compare(kind))
