"""Rounding to TF32. Tensor cores drop a factor's last 13 bits, which would shrink every product, so cuBLAS rounds."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def rounded(factor: tl.tensor, rounds: tl.constexpr) -> tl.tensor:
    """To the nearest TF32 number if `rounds`, with ties away from zero."""
    if rounds:
        if _INTERPRETED:
            bits = (factor.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
            factor = tl.where(factor == factor, bits.to(tl.float32, bitcast=True), factor)
        else:
            factor = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [factor], tl.float32, True, 1)
    return factor
