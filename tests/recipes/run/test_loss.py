import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_mx.recipes.run import loss
from tests.helpers import assert_close, devices

TOKENS, HIDDEN, VOCABULARY = 50, 4, 200


class LargestFloat32(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.dtype == torch.float32:
                self.size = max(self.size, x.numel())
        return result


@devices
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("with_head", [True, False])
def test_it_is_cross_entropy_without_all_logits_in_float32(monkeypatch, device, dtype, tolerance, with_head):
    monkeypatch.setattr(loss, "CHUNK", 7 * VOCABULARY)
    x, w = (torch.randn(n, HIDDEN, device=device, dtype=dtype, requires_grad=True) for n in (TOKENS, VOCABULARY))
    targets = torch.randint(VOCABULARY, (TOKENS,), device=device)
    if not with_head:
        targets[5:20] = -100
    with LargestFloat32() as largest:
        got = loss.head_loss(x, w, targets) if with_head else loss.logits_loss(x @ w.T, targets)
        gradients = torch.autograd.grad(got * 0.3, (x, w))
    assert dtype == torch.float32 or largest.size == 7 * VOCABULARY
    expected = F.cross_entropy(x.double() @ w.double().T, targets, reduction="sum")
    assert got.item() == pytest.approx(expected.item(), rel=tolerance / 5)
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected * 0.3, (x, w)), strict=True):
        assert_close(gradient, wanted, tolerance)
