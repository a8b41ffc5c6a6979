"""The benchmark compares like with like. Nothing is timed here."""

import pytest

import cases
import peers
import report
from fgan_train.experiments.benchmark import EAGER_LOSSES, check_agreement


@pytest.mark.parametrize("loss", EAGER_LOSSES)
def test_every_peer_computes_what_the_fused_call_does(loss):
    cells = [cell for suite in cases.SUITES.values() for cell in suite if cell.loss == loss]
    small = [cell for cell in cells if cell.size <= 1024 or cell.saturated]
    assert {report.variant(vars(cell)) for cell in cells} == {
        report.variant(vars(cell)) for cell in small
    }
    for cell in small:
        leaves = cases.draw_leaves(cell, "cpu")
        routes = peers.routes(cell, leaves[0].detach())
        steps = {name: cases.forward_and_backward(cell, f, leaves) for name, f in routes.items()}
        check_agreement(steps, leaves)
