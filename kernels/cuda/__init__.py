"""CUDA kernels for sm_90, compiled from csrc/ at first use."""
