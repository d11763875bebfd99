"""Reads the main loop of a plain f16 product off AMD machine code: ours, and Triton's for our tile.

It needs no GPU. Triton is a plain `tl.dot` loop with its default pipelining, for the same waves.
"""

from __future__ import annotations

import argparse
from dataclasses import astuple, replace

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import main_loops
import rockfuse as rf
from rockfuse.build import compilation
from rockfuse.build.options import Options
from rockfuse.hardware import chips
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.toolchain import machine_code


@triton.jit
def product(a, b, c, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    sums = tl.zeros((M, N), tl.float32)
    for start in range(0, SIZE, K):
        k = start + tl.arange(0, K)
        left = tl.load(a + rows[:, None] * SIZE + k[None, :])
        right = tl.load(b + columns[None, :] * SIZE + k[:, None])
        sums = tl.dot(left, right, sums)
    tl.store(c + rows[:, None] * SIZE + columns[None, :], sums.to(tl.float16))


def tritons(config: GemmConfig, target: str, size: int) -> str:
    tile = {"SIZE": size, "M": config.block_m, "N": config.block_n, "K": config.block_k}
    signature = dict.fromkeys("abc", "*fp16") | dict.fromkeys(tile, "constexpr")
    # What its launcher promises of aligned tensors under 2 GiB, which lets it use buffer loads.
    promises = {(n,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for n in range(3)}
    source = triton.compiler.ASTSource(product, signature, tile, promises)
    options = {"num_warps": config.waves_m * config.waves_n, "matrix_instr_nonkdim": 16}
    gpu = GPUTarget("hip", target, chips.find(target).wave_size)
    return triton.compile(source, gpu, options).asm["amdgcn"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", default=["gfx942", "gfx950", "gfx1100", "gfx1201"])
    parser.add_argument("--size", type=int, default=8192, help="of m, n and k")
    args = parser.parse_args()
    g = rf.Graph()
    a, b = (g.input(name, (args.size, args.size), "float16") for name in "ab")
    g.output("c", a @ b.transpose(0, 1))
    for target in args.targets:
        problem = GemmProblem(1, *[args.size] * 3, "f16", 2, 4 * args.size**2)
        ranked = config_space(chips.find(target)).ranked(problem)
        # Triton's tiles have sides that are powers of two.
        config = next(one for one in ranked if (one.block_m * one.block_n).bit_count() == 1)
        options = Options(target, gemm_config=astuple(config))
        (ours,) = compilation.build(compilation.Source.of(g), options).kernels
        print(target, ours.config)
        theirs = replace(ours, assembly=tritons(config, target, args.size))
        for name, kernel in (("rockfuse", ours), (f"Triton {triton.__version__}", theirs)):
            print(f"  {name:14}", main_loops.schedule(machine_code.main_loop(kernel)))
            for fault in machine_code.faults(kernel)[:3]:
                print(f"    {fault}")


if __name__ == "__main__":
    main()
