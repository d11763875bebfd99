"""What the real cuda-bindings send to the driver. test_gpu.py runs the same on a GPU."""

import ctypes
import gc
import itertools
import struct
from dataclasses import replace

import pytest

import rockfuse as rf
import samples
from rockfuse_runtime import loader
from rockfuse_runtime.device import Dispatch
from stand_in_library import StandInLibrary, as_int, in_a_process, put

pytest.importorskip("cuda.bindings")
OURS, THEIRS, RELAXED, COOPERATIVE = 0x100, 0x200, 2, 2


def words(address, count):
    return (ctypes.c_uint64 * count).from_address(address)[:]


class Driver(StandInLibrary):
    """Two GPUs, of which the second has more SMs. It keeps a graph, and runs nothing."""

    prefix = "cu"

    def __init__(self, folder):
        super().__init__()
        self.contexts, self.mode, self.retained = [THEIRS], 0, []
        self.nodes, self.edges, self.cooperative = {}, [], []
        self._handles = itertools.count(0x1000, 0x10)
        self._library = ctypes.CDLL(self.install(folder / "libcuda.so.1"))

    def cuGetProcAddress_v2(self, name, out):
        function = getattr(self._library, ctypes.string_at(name).decode(), None)
        put(out, ctypes.cast(function, ctypes.c_void_p).value or 0)

    def cuInit(self):
        pass

    def cuDeviceGetCount(self, out):
        put(out, 2, ctypes.c_int)

    def cuDeviceGet(self, out, ordinal):
        put(out, as_int(ordinal), ctypes.c_int)

    def cuDeviceGetAttribute(self, out, attribute, device):
        values = {75: 9, 76: 0, 16: (114, 132)[as_int(device)], 95: 1}
        put(out, values[as_int(attribute)], ctypes.c_int)

    def cuDeviceGetName(self, out):
        ctypes.memmove(out, b"Stand-in\0", 9)

    def cuDeviceTotalMem(self, out):
        put(out, 80 << 30)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self.retained.append(as_int(device))
        put(out, OURS)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, out):
        put(out, self.contexts.pop())

    def cuThreadExchangeStreamCaptureMode(self, slot):
        assert self.contexts[-1] == OURS
        mode = ctypes.c_int.from_address(slot)
        self.mode, mode.value = mode.value, self.mode

    def cuStreamIsCapturing(self, stream, out):
        put(out, stream == 5, ctypes.c_int)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, lds):
        put(out, 2, ctypes.c_int)

    def cuGraphCreate(self, out):
        put(out, next(self._handles))

    def cuGraphAddKernelNode(self, out, graph, dependencies, count, parameters):
        function, *shape, slots = struct.unpack("P7IP", ctypes.string_at(parameters, 48))
        assert not count
        put(out, node := next(self._handles))
        self.nodes[node] = (function, shape, [words(slot, 1)[0] for slot in words(slots, 2)])

    def cuGraphKernelNodeSetAttribute(self, node, attribute, value):
        assert (as_int(attribute), ctypes.c_int.from_address(value).value) == (COOPERATIVE, 1)
        self.cooperative.append(node)

    def cuGraphAddDependencies(self, graph, sources, targets, data, count):
        ports = struct.iter_unpack("BBB5x", ctypes.string_at(data, 8 * count))
        self.edges += zip(words(sources, count), words(targets, count), ports, strict=True)

    def cuGraphInstantiateWithFlags(self, out):
        assert (self.contexts[-1], self.mode) == (OURS, RELAXED)
        put(out, next(self._handles))

    def cuGraphLaunch(self, executable, stream):
        assert (self.contexts[-1], stream) == (OURS, 7)

    def cuGraphDestroy(self):
        pass

    def cuGraphExecDestroy(self):
        pass


class LoadingDriver(Driver):
    """It also has memory, modules, streams and events, and notes the grid of each launch."""

    def __init__(self, folder):
        super().__init__(folder)
        self.blocks, self.launches = {}, []

    def _new(self, out):
        assert (self.contexts[-1], self.mode) == (OURS, RELAXED)
        put(out, next(self._handles))

    cuStreamCreate = cuEventCreate = cuModuleLoadData = cuModuleGetFunction = _new

    def _accept(self):
        assert self.contexts[-1] == OURS

    cuFuncSetAttribute = cuModuleUnload = cuStreamSynchronize = cuStreamWaitEvent = _accept
    cuEventRecord = cuEventSynchronize = cuEventDestroy = cuGraphLaunch = _accept

    def cuEventElapsedTime(self, out):
        put(out, 2.0, ctypes.c_float)

    def cuMemAlloc(self, out, nbytes):
        block = ctypes.create_string_buffer(nbytes)
        self.blocks[ctypes.addressof(block)] = block
        put(out, ctypes.addressof(block))

    def cuMemFree(self, address):
        del self.blocks[address]

    def cuMemcpyHtoDAsync(self, to, source, nbytes):
        ctypes.memmove(to, source, nbytes)

    cuMemcpyDtoHAsync = cuMemcpyDtoDAsync = cuMemcpyHtoDAsync

    def cuLaunchKernelEx(self, config):
        self.launches.append((ctypes.c_uint.from_address(config).value, False))

    def cuLaunchCooperativeKernel(self, function, workgroups):
        self.launches.append((as_int(workgroups), True))


@in_a_process
def test_a_models_whole_life_leaves_the_context_and_the_mode(folder):
    driver, program = LoadingDriver(folder), rf.compile(samples.grid_rnn(), "sm_90")
    model = rf.load(program, "cuda")
    device, stream = model.device, model.device.create_stream()
    inputs = {name: device.put(array) for name, array in samples.RNN_INPUTS.items()}
    assert (inputs["x"].numpy() == samples.SEQUENCE).all()
    out = model.run(inputs, stream=stream)
    kernels = [program.kernels[launch.kernel] for launch in program.launches]
    assert driver.launches == [(kernel.grid({})[0], kernel.cooperative) for kernel in kernels]
    model.run(inputs, stream=stream, out=out)
    assert driver.calls["cuGraphLaunch"] == len(driver.cooperative) == 1
    assert model.time(inputs, repeats=2) == pytest.approx(1e-3)

    del model, inputs, out
    gc.collect()
    device.trim()
    assert not driver.blocks and driver.calls["cuModuleUnload"] == driver.calls["cuModuleLoadData"]
    assert (driver.contexts, driver.mode, driver.complaints) == ([THEIRS], 0, [])


@in_a_process
def test_a_graph_has_programmatic_edges_and_cooperative_nodes(folder):
    driver, device = Driver(folder), loader.open_gpu("cuda")
    assert (device.ordinal, device.target, device.memory_bytes) == (1, "sm_90", 80 << 30)
    assert not driver.retained
    plain = loader.read_program(samples.SAMPLES / "program.rfp").kernels[0]
    plain = replace(plain, threads=128, dynamic_lds_bytes=512)
    kernels = [plain, plain, replace(plain, cooperative=True), plain]
    function = device.api.CUfunction(0x50)
    dispatches = [
        Dispatch(kernel, function, (3, 1), [(1 << 40, 16)], [number])
        for number, kernel in enumerate(kernels)
    ]
    replay, destroy = device.record_graph(dispatches)
    replay(7)
    destroy()

    shape, (first, second, grid, last) = [3, 1, 1, 128, 1, 1, 512], driver.nodes
    assert list(driver.nodes.values()) == [(0x50, shape, [1 << 40, number]) for number in range(4)]
    early, full = (1, 0, 1), (0, 0, 0)
    assert driver.edges == [(first, second, early), (second, grid, full), (grid, last, early)]
    assert driver.cooperative == [grid] and driver.calls["cuGraphLaunch"] == 1
    for count in (1, 2):
        device.record_graph(dispatches[:count])
    assert driver.edges[3][2] == early
    assert device.is_capturing(5) and not device.is_capturing(0)
    assert "room for 264" in device.grid_obstacle(plain, function, 265, 4, captured=True)
    assert (driver.contexts, driver.mode, driver.retained) == ([THEIRS], 0, [1])
    assert not driver.complaints
