"""The block quantizer, for use inside your own Triton kernels. Importing this module imports Triton."""

from moe_mx.kernels.triton.device.mx import quantize_block

__all__ = ["quantize_block"]
