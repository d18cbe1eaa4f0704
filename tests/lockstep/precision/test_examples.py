import pytest
import torch

from tests.support import ROOT, distance


def losses_of(lines):
    exec("".join(lines), names := {})
    return torch.tensor(names["losses"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm_fp8", "hf_mxfp8"])
def test_an_example_is_a_plain_loop_with_two_more_lines_and_learns_as_that_does(name):
    lines = (ROOT / f"examples/{name}.py").read_text().splitlines(keepends=True)
    plain = [line for line in lines if "lockstep" not in line]
    assert len(lines) - len(plain) == 2
    ours, theirs = losses_of(lines), losses_of(plain)
    assert 1e-5 < distance(ours[:10], theirs[:10]) < 0.05
    assert ours[-10:].mean() < 0.6 * ours[0]
    assert ours[-10:].mean() == pytest.approx(theirs[-10:].mean().item(), rel=0.25)
