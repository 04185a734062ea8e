import pytest

from tests.kernels.cuda.test_build import dump


@pytest.mark.parametrize(("gating", "shaped_and_summed"), [("HALVES", "false"), ("INTERLEAVED", "true")])
def test_the_derivative_keeps_its_three_tiles_in_registers(gating, shaped_and_summed, tmp_path):
    kind = f"bf16, Function::SILU, Gating::{gating}, {shaped_and_summed}"
    name = f"activate_backward<{kind}, true, Region::ROW, Region::ROW, Region::TILE, {shaped_and_summed}>"
    sass = dump("layer/activate.cu", name, "-sass", tmp_path)
    assert sass.count("MUFU.EX2") == 64 and sass.count("STL") <= 16
