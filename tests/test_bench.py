"""The benchmark compares like with like. Nothing is timed here."""

import pytest

import cases
import peers
import report
import steps
from fgan_train.experiments.benchmark import check_agreement


@pytest.mark.parametrize("loss", cases.LOSSES)
def test_every_peer_computes_what_the_fused_call_does(loss):
    cells = [cell for suite in cases.SUITES.values() for cell in suite if cell.loss == loss]
    small = [cell for cell in cells if cell.size <= 1024 or cell.saturated]
    assert {report.variant(vars(cell)) for cell in cells} == {
        report.variant(vars(cell)) for cell in small
    }
    for cell in small:
        leaves = cases.draw_leaves(cell, "cpu")
        routes = peers.routes(cell, leaves[0].detach())
        calls = {name: cases.forward_and_backward(cell, f, leaves) for name, f in routes.items()}
        check_agreement(calls, leaves)


@pytest.mark.parametrize("name", [name for name in steps.WORKLOADS if "8,192" not in name])
def test_both_versions_of_a_whole_step_train_alike(name):
    def version(which):
        return steps.training_step(steps.fresh(steps.WORKLOADS[name], "cpu"), which, compiled=False)

    steps.check_losses({which: version(which) for which in ("plain", "fused")})
