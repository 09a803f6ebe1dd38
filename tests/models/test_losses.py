import pytest
import torch
from torch.nn import functional as F

from paracap.models.losses import CHUNK_ELEMENTS, map_logit_chunks


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
def test_chunked_losses_and_gradients_equal_the_plain_ones(dtype, tolerance):
    torch.manual_seed(0)
    logits = torch.randn(11, CHUNK_ELEMENTS // 4, dtype=dtype, requires_grad=True)
    labels, weights, chunk_sizes = torch.randint(logits.shape[1], (11,)), torch.randn(11), []

    def compute_losses(chunk, rows):
        chunk_sizes.append(len(chunk))
        return F.cross_entropy(chunk, labels[rows], reduction="none")

    actual = map_logit_chunks(compute_losses, logits)
    expected = F.cross_entropy(logits.float(), labels, reduction="none")

    assert chunk_sizes == [4, 4, 3]
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(losses @ weights, logits) for losses in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=1e-9)
    with torch.no_grad():
        torch.testing.assert_close(map_logit_chunks(compute_losses, logits), expected)
