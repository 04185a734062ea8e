#!/usr/bin/env bash
# Runs every CUDA kernel on ragged shapes and bad input under compute-sanitizer's memcheck. Needs an sm_90 GPU.
# Without torch's caching allocator, each tensor is its own allocation, so a step past its end is caught.
# API errors are left to the library, which checks each call: on import, cuda-bindings asks for functions that a driver
# may lack, and memcheck would count each.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTORCH_NO_CUDA_MEMORY_CACHING=1 exec compute-sanitizer --tool memcheck --error-exitcode 1 --padding 1024 \
  --report-api-errors no python -m pytest -q -m gpu tests/kernels/cuda/test_bounds.py "$@"
