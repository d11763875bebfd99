"""The cost model's constants, which benchmarks/fit.py fitted to measured times."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Weights:
    """Cycles, and bytes per cycle and compute unit."""

    cache_bandwidth: float = 48
    lds_bandwidth: float = 128
    store_bandwidth: float = 32
    load_latency: float = 800
    step_overhead: float = 80
    tile_overhead: float = 1500
    # The time of loading, as a multiple, where neither operand is K-contiguous.
    transposed_loads: float = 1.0
    # What each other instruction of a main loop takes from the matrix unit's time.
    issue_cycles: float = 4
    # The norm that joins times which overlap imperfectly: 1 adds them, infinity takes the largest.
    overlap: float = 3.0
    # The same, between the chip's work and the time of memory.
    memory_overlap: float = 3.0
    # What the split sums cost, as a multiple of reading them once; and their kernel's start.
    split_traffic: float = 1.0
    split_microseconds: float = 2.5
    # The time of the multiplications, as a multiple of that at the peak rate.
    slowdown: float = 1.0
    # The same for matrix instructions in f32, which draw less power and so keep the clock up.
    f32_slowdown: float = 1.0
    # The time of memory, as a multiple of moving each tensor once. A last-level cache lowers it.
    memory_traffic: float = 1.0
    # The rest is for persistent workgroups, and was fitted on an H200. These are as those above.
    persistent_overlap: float = 2.3
    persistent_cache_bandwidth: float = 91
    persistent_store_bandwidth: float = 34
    persistent_step_overhead: float = 43
    persistent_tile_overhead: float = 740
    # This one on an H100.
    persistent_transposed_loads: float = 1.55
    # That of the whole kernel.
    persistent_overhead: float = 2800
    # An operation of the epilogue, as a multiple of its issue; and a reduction, in operations.
    persistent_operations: float = 0.68
    reduction_operations: float = 6.1
    # What a warpgroup does for each column, as so many rows.
    column_rows: float = 52
    # For each byte that a thread's epilogue reads.
    read_latency: float = 14


# By generation for matrix instructions, and by vendor for the vector unit. AMD measured its times
# with its own kernels; docs/performance.md has the errors.
WEIGHTS = {
    # Composable Kernel's plain loop with its tiles, on an MI300X: MIOpen's find database.
    "cdna3": Weights(
        cache_bandwidth=23,
        lds_bandwidth=140,
        store_bandwidth=36,
        load_latency=780,
        step_overhead=230,
        tile_overhead=3900,
        issue_cycles=2.6,
        overlap=5.7,
        memory_overlap=1.8,
        split_microseconds=4.5,
        slowdown=2.1,
        f32_slowdown=1.2,
        memory_traffic=0.96,
    ),
    # MIOpen's best NHWC kernels on an MI210, taken for our best.
    "cdna2": Weights(
        cache_bandwidth=18,
        lds_bandwidth=140,
        step_overhead=230,
        tile_overhead=4900,
        transposed_loads=0.92,
        issue_cycles=2.6,
        overlap=5.4,
        memory_overlap=1.7,
        split_microseconds=2.1,
        slowdown=1.5,
        f32_slowdown=1.2,
    ),
    # The same on an MI100.
    "cdna1": Weights(
        cache_bandwidth=12,
        lds_bandwidth=140,
        store_bandwidth=29,
        step_overhead=230,
        tile_overhead=6700,
        transposed_loads=0.83,
        issue_cycles=2.6,
        overlap=5.1,
        memory_overlap=1.8,
        split_microseconds=2.1,
        slowdown=1.3,
        f32_slowdown=1.1,
    ),
    # The best libraries' GEMMs in AITER's tables, taken for our best.
    "cdna4": Weights(
        cache_bandwidth=53,
        lds_bandwidth=170,
        store_bandwidth=30,
        load_latency=350,
        step_overhead=180,
        tile_overhead=1200,
        issue_cycles=2.5,
        overlap=5.3,
        memory_overlap=1.5,
        split_microseconds=3.5,
        slowdown=1.7,
        f32_slowdown=1.2,
        memory_traffic=0.97,
    ),
    # rocBLAS's kernels with their tiles, on gfx1100. No times are known for RDNA4.
    "rdna3": Weights(
        cache_bandwidth=49,
        lds_bandwidth=150,
        store_bandwidth=31,
        load_latency=430,
        step_overhead=72,
        tile_overhead=1400,
        issue_cycles=2.7,
        overlap=4,
        memory_overlap=3.3,
        split_microseconds=3.3,
        slowdown=1.1,
        memory_traffic=0.85,
    ),
    # The same on gfx1030, with dot products.
    "amd": Weights(
        cache_bandwidth=47,
        lds_bandwidth=110,
        load_latency=570,
        step_overhead=81,
        overlap=1.9,
        memory_overlap=3.1,
        split_microseconds=3.3,
        slowdown=1.4,
        memory_traffic=1.3,
    ),
    # Our kernels on an H100.
    "hopper": Weights(
        cache_bandwidth=51,
        lds_bandwidth=150,
        store_bandwidth=22,
        load_latency=1200,
        step_overhead=14,
        tile_overhead=1600,
        transposed_loads=0.89,
        overlap=4,
        memory_overlap=2.3,
        split_traffic=1.2,
        split_microseconds=0.93,
        slowdown=0.84,
    ),
    "nvidia": Weights(
        cache_bandwidth=39,
        lds_bandwidth=130,
        store_bandwidth=34,
        load_latency=760,
        step_overhead=79,
        tile_overhead=1900,
        transposed_loads=1,
        overlap=1.4,
        memory_overlap=3,
        split_traffic=1,
        split_microseconds=3.6,
        slowdown=1.2,
    ),
}
