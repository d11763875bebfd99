"""The simulator must notice faults, so these plant them: in a real kernel, or in a bare one."""

import re
from dataclasses import replace

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest
import torch

import rockfuse as rf
import support
from rockfuse.simulator import machine
from rockfuse.simulator.device import Simulator
from rockfuse_runtime.device import Dispatch
from rockfuse_runtime.errors import RunError

A, B = support.random((64, 128), "float16"), support.random((128, 64), "float16", seed=1)
DECLARATIONS = """
declare i32 @sim_id(i32)
declare void @sim_barrier(i32)
declare void @sim_sleep()
"""


def product(target="gfx942"):
    graph, inputs = support.graph_of(lambda _, a, b: a @ b, A, B)
    return support.compile_with(graph, target, gemm_config=(32, 32, 32, 2, 2, 1, 1)), inputs


def with_code(kernel, text):
    return replace(kernel, simulator_bitcode=llvm.parse_assembly(text).as_bitcode())


def run_bare(body, workgroups=1, **options):
    """Runs LLVM IR that has the buffer %memory, and gives that buffer's words."""
    entry = f"define void @sim_entry(ptr %slots) {{\n%memory = load ptr, ptr %slots\n{body}\n}}"
    kernel = with_code(product()[0].kernels[0], DECLARATIONS + entry)
    device = Simulator(**options)
    memory, function = device.put(np.zeros(4, np.int32)), device.load(kernel)[0]
    device.launch(Dispatch(kernel, function, (workgroups, 1), [(memory.address, 16)], []), 0)
    return memory.numpy()


def expect_fault(program, inputs, message):
    with pytest.raises(RunError, match=f"kernel {program.kernels[0].name}: thread .*{message}"):
        rf.load(program, "sim").run(inputs)


@pytest.mark.parametrize(("number", "verb"), [(0, "reads"), (2, "writes")])
def test_an_access_past_a_buffer_is_a_fault(number, verb, monkeypatch):
    def with_a_shorter_buffer(self, dispatch, stream):
        buffers = list(dispatch.buffers)
        buffers[number] = (buffers[number][0], buffers[number][1] - 2)
        launch(self, replace(dispatch, buffers=buffers), stream)

    launch = Simulator.launch
    monkeypatch.setattr(Simulator, "launch", with_a_shorter_buffer)
    expect_fault(*product(), f"{verb} .* of argument {number}, outside its buffers")


def test_an_access_past_lds_is_a_fault():
    program, inputs = product()
    (kernel,) = program.kernels
    smaller = replace(kernel.resources, lds_bytes=kernel.resources.lds_bytes - 16)
    expect_fault(
        replace(program, kernels=(replace(kernel, resources=smaller),)), inputs, "outside its LDS"
    )


@pytest.mark.parametrize("target", support.FAMILIES)
def test_a_missing_barrier_reads_lds_that_nothing_wrote(target):
    program, inputs = product(target)
    text = str(llvm.parse_bitcode(program.kernels[0].simulator_bitcode))
    kernel = with_code(program.kernels[0], re.sub(r"call void @sim_barrier.*", "", text))
    expect_fault(replace(program, kernels=(kernel,)), inputs, "which nothing wrote")


@pytest.mark.parametrize("call", ["await_loads", "barrier"])
def test_a_direct_load_has_not_landed_before_its_wait_and_a_barrier(call):
    graph, inputs = support.graph_of(lambda _, a, b: a @ b, A, B)
    config = (64, 64, 64, 2, 2, 2, 1, 0, "direct")
    program = support.compile_with(graph, "gfx950", gemm_config=config)
    text = str(llvm.parse_bitcode(program.kernels[0].simulator_bitcode))
    kernel = with_code(program.kernels[0], re.sub(rf"call void @sim_{call}.*", "", text))
    expect_fault(replace(program, kernels=(kernel,)), inputs, "not waited for|which nothing wrote")


def test_a_barrier_that_one_lane_skips_is_a_fault():
    with pytest.raises(RunError, match="thread 70 of workgroup 0 is not at the barrier"):
        run_bare("""
            %thread = call i32 @sim_id(i32 0)
            %skips = icmp eq i32 %thread, 70
            br i1 %skips, label %end, label %wait
            wait: call void @sim_barrier(i32 1)
            br label %end
            end: ret void""")


def test_resident_workgroups_can_wait_for_each_other():
    """Workgroup 0 waits for the word that workgroup 1 writes, and copies it."""
    words = run_bare(
        """
        %group = call i32 @sim_id(i32 1)
        %first = icmp eq i32 %group, 0
        br i1 %first, label %spin, label %signal
        signal: store i32 7, ptr %memory
        ret void
        spin: call void @sim_sleep()
        %seen = load volatile i32, ptr %memory
        %set = icmp ne i32 %seen, 0
        br i1 %set, label %copy, label %spin
        copy: %second = getelementptr i32, ptr %memory, i32 1
        store i32 %seen, ptr %second
        ret void""",
        workgroups=2,
        resident=2,
    )
    assert words.tolist() == [7, 7, 0, 0]


def test_only_the_chosen_workgroups_run():
    program, inputs = product()
    y = rf.load(program, Simulator(only=lambda _, count: [count - 1])).run(inputs)["y0"]
    assert np.isfinite(y).sum() == 32 * 32
    support.assert_close(y[32:, 32:], (A.astype(float) @ B.astype(float))[32:, 32:])


@pytest.mark.parametrize(
    ("stride", "nbytes", "cycles"),
    [
        (4, 4, (2, 0)),
        (0, 4, (2, 0)),
        (8, 4, (4, 2)),
        (16, 16, (8, 0)),
        (32, 16, (16, 8)),
        (64, 16, (32, 24)),
    ],
)
def test_bank_conflicts_are_counted(stride, nbytes, cycles):
    """One wave writes, each lane `stride` bytes past the last."""
    program = product()[0]
    text = f"""{DECLARATIONS}
        declare ptr @sim_lds()
        declare void @sim_check_lds(ptr, i32, i32)
        define void @sim_entry(ptr %slots) {{
            %thread = call i32 @sim_id(i32 0)
            %offset = mul i32 %thread, {stride}
            %lds = call ptr @sim_lds()
            %place = getelementptr i8, ptr %lds, i32 %offset
            call void @sim_check_lds(ptr %place, i32 {nbytes}, i32 1)
            ret void }}"""
    program = replace(program, kernels=(replace(with_code(program.kernels[0], text), threads=64),))
    assert Simulator().lds_cycles(program, program.launches[0]) == cycles


@pytest.mark.parametrize("host_flushes", [False, True])
def test_subnormals_are_kept(host_flushes):
    x = np.float32([5e-39, 9.6e-39, -1.1e-38, 1.0])
    graph, inputs = support.graph_of(lambda _, x: [x.to("bfloat16"), x + x], x)
    model = rf.load(rf.compile(graph, "gfx942"), "sim")
    try:
        torch.set_flush_denormal(host_flushes)
        narrow, doubled = model(**inputs).values()
        assert (x[0] * x[3] == 0) == host_flushes  # the caller gets its mode back
    finally:
        torch.set_flush_denormal(False)
    assert narrow.tobytes() == x.astype(ml_dtypes.bfloat16).tobytes()
    assert doubled.tobytes() == (x + x).tobytes()


@pytest.mark.parametrize("features", ["+avx512bf16,+avx512vl", "+avxneconvert", "+avx10.2"])
def test_no_cpu_converts_to_bf16_with_its_flushing_instruction(features, monkeypatch):
    """The code is only read, so this CPU need not have the features."""
    machine._host()
    monkeypatch.setattr(machine, "_host", lambda: features)
    text = "define bfloat @f(float %x) { %y = fptrunc float %x to bfloat ret bfloat %y }"
    unguarded = llvm.Target.from_default_triple().create_target_machine(features=features)
    assert "cvtneps2bf16" in unguarded.emit_assembly(llvm.parse_assembly(text))
    assert "cvtneps2bf16" not in machine._target_machine().emit_assembly(llvm.parse_assembly(text))
