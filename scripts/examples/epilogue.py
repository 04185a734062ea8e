"""A Triton kernel that quantizes its own result, so that the unquantized one never reaches memory. Needs a GPU."""

import torch
import triton
import triton.language as tl

import moe_mx
from moe_mx.epilogue import quantize_block


@triton.jit
def _relu_squared(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, width: tl.tensor, code_width: tl.tensor, format: tl.constexpr
) -> None:
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    col = part * 256 + tl.arange(0, 256)[None, :]
    y = tl.maximum(tl.load(x + row * width + col, col < width, 0.0).to(tl.float32), 0.0)

    y_codes, y_scales = quantize_block(y * y, format)

    byte = part * y_codes.shape[1] + tl.arange(0, y_codes.shape[1])[None, :]
    block = part * 8 + tl.arange(0, 8)[None, :]
    tl.store(codes + row * code_width + byte, y_codes, byte < code_width)
    tl.store(scales + row * tl.cdiv(width, 32) + block, y_scales, block * 32 < width)


def relu_squared(x: torch.Tensor, format: str = "e4m3") -> moe_mx.MXTensor:
    """x: [rows, width]."""
    rows, width = x.shape
    codes = x.new_empty((rows, triton.cdiv(width, 2) if format == "e2m1" else width), dtype=torch.uint8)
    scales = x.new_empty((rows, triton.cdiv(width, 32)), dtype=torch.uint8)
    _relu_squared[rows, triton.cdiv(width, 256)](x.contiguous(), codes, scales, width, codes.shape[1], format)
    return moe_mx.MXTensor(codes, scales, format=format, length=width)


if __name__ == "__main__":
    x = torch.randn(1024, 4096, device="cuda")
    exact = x.relu().square()
    print(f"relative error {(relu_squared(x).dequantize() - exact).norm() / exact.norm():.1%}")
