"""The Triton kernel of `benchmarks.gpu`, apart because importing Triton needs a GPU build of torch."""

import triton
import triton.language as tl


@triton.jit
def scale_values(pointer, block_size: tl.constexpr):
    offsets = tl.program_id(0) * block_size + tl.arange(0, block_size)
    tl.store(pointer + offsets, -tl.load(pointer + offsets))
