"""How much of its speed the op keeps beside a kernel that holds some multiprocessors, as a collective does."""

import argparse

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

import moe_mx
from moe_mx.cli.bench import shapes
from moe_mx.cli.bench.timing import SECONDS, Clock

DEVICE = torch.device("cuda")


@triton.jit  # type: ignore[untyped-decorator]
def hold(nanoseconds: tl.tensor) -> None:
    """A block of the GEMM needs a whole multiprocessor, so any other block there keeps it out."""
    end = globaltimer() + nanoseconds
    while globaltimer() < end:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=shapes.OPS, default="dsv3-up")
    parser.add_argument("--multiprocessors", type=int, default=16, help="how many are held")
    parser.add_argument("--ms", type=float, default=2.5, help="for how long, from the op's start")
    parser.add_argument(
        "--seconds", type=float, default=SECONDS, help="of warm-up, and again of timing, for each figure"
    )
    args = parser.parse_args()

    torch.manual_seed(0)
    shape, side = shapes.OPS[args.shape], torch.cuda.Stream()
    x = torch.randn(shape.m, shape.k, device=DEVICE, dtype=torch.bfloat16)
    w = torch.randn(shape.experts, shape.n, shape.k, device=DEVICE, dtype=torch.bfloat16).mT / shape.k**0.5
    offs = shapes.group_ends(shape, 0).to(DEVICE)

    def alone() -> torch.Tensor:
        return moe_mx.grouped_mm(x, w, offs=offs)

    def beside() -> torch.Tensor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            hold[(args.multiprocessors,)](int(args.ms * 1e6))
        y = alone()
        torch.cuda.current_stream().wait_stream(side)
        return y

    if not torch.equal(alone(), beside()):
        raise SystemExit("the result beside the other kernel differs from the result alone")
    clock = Clock(DEVICE, args.seconds)
    ms_alone, ms_beside = clock.ms(alone), clock.ms(beside)
    share = args.ms * args.multiprocessors / torch.cuda.get_device_properties(DEVICE).multi_processor_count
    print(f"{torch.cuda.get_device_name()}, {args.shape}, forward: {ms_alone:.2f} ms alone")
    print(f"with {args.multiprocessors} multiprocessors held for {args.ms} ms: {ms_beside:.2f} ms, the same bits")
    print(f"speed kept: {ms_alone / ms_beside:.0%}, where their share leaves {ms_alone / (ms_alone + share):.0%}")


if __name__ == "__main__":
    main()
