"""What `model=hf` asks of a device: no wait in a pass, and attention that needs no dense mask."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from lockstep.models.hugging_face import from_transformers
from tests.texts import llama

IDS = torch.arange(12).view(2, 6)


@pytest.fixture
def models():
    (theirs := llama()).save_pretrained("llama")
    return from_transformers("llama", True, {}, None), theirs


def test_a_pass_reads_no_tensor_and_given_positions_still_part_packed_sequences(models):
    ours, theirs = models
    with mock.patch.object(torch.Tensor, "__bool__", side_effect=AssertionError("read a tensor")):
        whole = ours(IDS).logits
        with pytest.raises(AssertionError, match="read a tensor"):
            theirs(IDS)
    assert torch.equal(whole, theirs(IDS).logits)
    packed = ours(IDS, position_ids=torch.tensor([[0, 1, 2] * 2])).logits
    torch.testing.assert_close(packed[:, 3:], theirs(IDS[:, 3:]).logits)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.14", reason="transformers takes an older compiler for an export")
def test_compiled_attention_gets_no_mask(models):
    calls = []

    def backend(graph, _inputs):
        calls.extend(node.kwargs for node in graph.graph.nodes if node.target is F.scaled_dot_product_attention)
        return graph

    logits = torch.compile(models[0], backend=backend, fullgraph=True)(IDS).logits
    assert [(call["attn_mask"], call["is_causal"]) for call in calls] == [(None, True)] * 2
    torch.testing.assert_close(logits, models[1](IDS).logits)
