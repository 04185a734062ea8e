import pytest
import torch

import moe_mx
from tests.kernels.sandbox import sandbox  # noqa: F401


def test_the_list_describes_each_kernel_best_first():
    rows = moe_mx.list_kernels("scaled_mm")
    assert [row.priority for row in rows] == sorted((row.priority for row in rows), reverse=True)
    assert rows[-1] == ("torch.scaled_mm", "scaled_mm", "torch", 0, None, None, (), ("deterministic",))
    assert "one scale a tensor" in next(row for row in rows if row.name == "aten.scaled_mm").needs
    assert set(rows) < set(moe_mx.list_kernels())


def test_a_user_s_kernel_runs_where_it_fits():
    a, b = torch.randn(4, 8), torch.randn(8, 3)
    expected = moe_mx.scaled_mm(a, b)

    @moe_mx.register_kernel("scaled_mm", "mine", formats=["fp32"], needs=["no scales"], tags=["doubling"])
    def doubled(a, b, alpha, bias, dtype):
        return 2 * a.data @ b.data.T

    assert moe_mx.list_kernels("scaled_mm")[0].tags == ("doubling",)
    torch.testing.assert_close(moe_mx.scaled_mm(a, b), 2 * expected)
    torch.testing.assert_close(moe_mx.scaled_mm(a, b, backend="torch"), expected)
    moe_mx.kernels_used(reset=True)
    moe_mx.scaled_mm(a.half(), b.half())
    assert "not mine: takes fp32, not fp16" in str(moe_mx.kernels_used()[0])


def test_a_checked_kernel_that_is_wrong_never_serves():
    moe_mx.register_kernel("scaled_mm", "mine", needs=["no scales"], check=True)(lambda a, b, *_: -a.data @ b.data.T)
    with pytest.warns(RuntimeWarning, match="mine failed its check"):
        assert moe_mx.scaled_mm(torch.ones(1, 2), torch.ones(2, 1)).item() == 2


def test_a_check_that_no_sample_reaches_does_not_pass():
    moe_mx.register_kernel("scaled_mm", "mine", formats=["e2m1"], check=True)(lambda *_: None)
    q = moe_mx.quantize(torch.ones(1, 2), format="e2m1")
    with pytest.warns(RuntimeWarning, match="mine failed its check"):
        assert moe_mx.scaled_mm(q, q.mT).item() == 2


@pytest.mark.parametrize(
    ("args", "options", "kind", "message"),
    [
        (("matmul", "mine"), {}, ValueError, "op is 'matmul'"),
        (("scaled_mm", "torch.scaled_mm"), {}, ValueError, "already registered"),
        (("scaled_mm", "triton"), {}, ValueError, "back end"),
        (("scaled_mm", "mine"), {"formats": "bf16"}, TypeError, "list of strings"),
        (("scaled_mm", "mine"), {"formats": ["bfloat16"]}, ValueError, "a format is 'bfloat16'"),
        (("scaled_mm", "mine"), {"needs": ["no scale"]}, ValueError, "must be one of .*'no scales'"),
        (("scaled_mm", "mine"), {"priority": "high"}, TypeError, "priority"),
    ],
)
def test_bad_registrations_are_named(args, options, kind, message):
    before = moe_mx.list_kernels()
    with pytest.raises(kind, match=message):
        moe_mx.register_kernel(*args, **options)(print)
    assert moe_mx.list_kernels() == before
