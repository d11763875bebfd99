"""A stand-in for libamdhip64, which checks its arguments and hands launches to the simulator.

The real hip-python loads it. It reads what a kernel takes from the code object, as HIP does, and
follows clr's rules for the current device, for captures and for cooperative launches. It has no
call that begins a capture: tests do that through `capture`.
"""

import ctypes
import itertools
import struct
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import hip_occupancy
from rockfuse.simulator.device import Simulator
from rockfuse.toolchain import code_objects
from rockfuse_runtime.device import Dispatch
from stand_in_library import StandInLibrary, as_int, put

OUT_OF_MEMORY, NO_DEVICE, LAUNCH_FAILURE, TOO_LARGE, CAPTURE_IMPLICIT = 2, 100, 719, 720, 906
GLOBAL_MODE, RELAXED_MODE = 0, 2
# Offsets into hipDeviceProp_tR0600.
NAME, MEMORY, MULTIPROCESSORS, COOPERATIVE_LAUNCH, ARCH_NAME = 0, 288, 388, 688, 1160


@dataclass
class Card:
    """HIP reports `multiprocessors`, which are WGPs on RDNA; `usable` may be fewer."""

    target: str = "gfx1100"
    multiprocessors: int = 48
    cooperative: bool = True
    memory: int = 1 << 30
    usable: int | None = None


@dataclass
class Capture:
    """A caller's capture, in the global mode."""

    stream: int
    blocking: bool
    dispatches: list = field(default_factory=list)


class _Thread(threading.local):
    device, mode, error = 0, GLOBAL_MODE, 0


class StandIn(StandInLibrary):
    prefix = "hip"

    def __init__(self, *cards, version=(7, 2)):
        super().__init__()
        self.cards, self.version, self.thread = cards, version, _Thread()
        self.programs, self.launched = [], []
        self.blocks, self.objects, self.captures = {}, {}, {}
        self._simulator = Simulator()
        self._numbers = itertools.count(0x1000, 0x10)

    @contextmanager
    def capture(self, stream, *, blocking=False):
        self.captures[stream] = Capture(stream, blocking)
        yield self.captures[stream]
        del self.captures[stream]

    def replay(self, dispatches):
        for dispatch in dispatches:
            assert all(self._room(address) == nbytes for address, nbytes in dispatch.buffers)
            self.launched.append(dispatch.kernel.solver)
            Simulator(self.card.target).launch(dispatch, 0)

    @property
    def card(self):
        return self.cards[self.thread.device]

    def note(self, status):
        self.thread.error = status or self.thread.error
        return status

    def _create(self, out, kind, value=None):
        put(out, handle := next(self._numbers))
        self.objects[kind, handle] = value

    def _may_stall(self):
        assert not self.captures or self.thread.mode == RELAXED_MODE, "it breaks a capture"

    def _check_stream(self, stream, *, capturable=False):
        assert stream == 0 or self.objects["stream", stream] == self.thread.device
        assert stream or not self._default_is_blocked(), "it breaks a blocking stream's capture"
        assert capturable or stream not in self.captures, "it breaks this stream's capture"

    def _default_is_blocked(self):
        return any(capture.blocking for capture in self.captures.values())

    def _room(self, address):
        """The bytes from `address` to the end of its allocation."""
        start = max(start for start in self.blocks if start <= address)
        nbytes, device = self.blocks[start]
        assert address <= start + nbytes and device == self.thread.device
        return start + nbytes - address

    def hipRuntimeGetVersion(self, out):
        put(out, self.version[0] * 10_000_000 + self.version[1] * 100_000 + 42134, ctypes.c_int)

    def hipGetLastError(self):
        self.thread.error = 0

    def hipGetDeviceCount(self, out):
        put(out, len(self.cards), ctypes.c_int)
        return 0 if self.cards else NO_DEVICE

    def hipGetDevice(self, out):
        put(out, self.thread.device, ctypes.c_int)

    def hipSetDevice(self, ordinal):
        assert as_int(ordinal) < len(self.cards)
        self.thread.device = as_int(ordinal)

    def hipGetDevicePropertiesR0600(self, out, ordinal):
        card = self.cards[as_int(ordinal)]
        for offset, text in {NAME: "Stand-in", ARCH_NAME: f"{card.target}:xnack-"}.items():
            ctypes.memmove(out + offset, text.encode() + b"\0", len(text) + 1)
        put(out + MEMORY, card.memory)
        put(out + MULTIPROCESSORS, card.multiprocessors, ctypes.c_int)
        put(out + COOPERATIVE_LAUNCH, card.cooperative, ctypes.c_int)

    def hipThreadExchangeStreamCaptureMode(self, slot):
        mode = ctypes.c_int.from_address(slot)
        assert mode.value in range(3)
        self.thread.mode, mode.value = mode.value, self.thread.mode

    def hipMalloc(self, out, nbytes):
        self._may_stall()
        if sum(size for size, _ in self.blocks.values()) + nbytes > self.card.memory:
            return OUT_OF_MEMORY
        put(out, address := self._simulator.allocate(nbytes))
        self.blocks[address] = (nbytes, self.thread.device)
        return 0

    def hipFree(self, address):
        self._may_stall()
        del self.blocks[address]
        self._simulator.free(address)

    def hipMemcpyHtoDAsync(self, device, host, nbytes, stream):
        self._check_stream(stream)
        assert nbytes <= self._room(device)
        ctypes.memmove(device, host, nbytes)

    def hipMemcpyDtoHAsync(self, host, device, nbytes, stream):
        self._check_stream(stream)
        assert nbytes <= self._room(device)
        ctypes.memmove(host, device, nbytes)

    def hipMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self._check_stream(stream)
        assert nbytes <= min(self._room(target), self._room(source))
        ctypes.memmove(target, source, nbytes)

    def hipModuleLoadData(self, out, image):
        self._may_stall()
        header = ctypes.string_at(image, 64)
        table, entry_bytes, entries = struct.unpack_from("<Q10xHH", header, 40)
        code = ctypes.string_at(image, table + entry_bytes * entries)
        assert code_objects.metadata(code)["amdhsa.target"].endswith(f"--{self.card.target}")
        self._create(out, "module", code)

    def hipModuleUnload(self, module):
        self._may_stall()
        del self.objects["module", module]

    def hipModuleGetFunction(self, out, module, name):
        code = self.objects["module", module]
        (note,) = code_objects.metadata(code)["amdhsa.kernels"]
        assert note[".name"] == ctypes.string_at(name).decode()
        kernels = (kernel for program in self.programs for kernel in program.kernels)
        kernel = next(kernel for kernel in kernels if kernel.code_object == code)
        self._create(out, "function", (module, note, kernel, self._simulator.load(kernel)[0]))

    def _dispatch(self, function, grid, workgroup, lds, slots):
        module, note, kernel, native = self.objects["function", function]
        assert ("module", module) in self.objects
        gx, gy, gz = map(as_int, grid)
        assert list(map(as_int, workgroup)) == note[".reqd_workgroup_size"]
        assert gx and gy and gz == 1 and gx * kernel.threads < 2**32 and not as_int(lds)
        buffers, scalars = [], []
        for number, argument in enumerate(note[".args"]):
            kind = argument[".value_kind"]
            if not kind.startswith("hidden"):
                slot = ctypes.c_uint64.from_address(slots + 8 * number).value
                value = int.from_bytes(ctypes.string_at(slot, argument[".size"]), "little")
                if kind == "global_buffer":
                    buffers.append((value, self._room(value)))
                else:
                    scalars.append(value)
        return Dispatch(kernel, native, (gx, gy), buffers, scalars)

    def _enqueue(self, dispatch, stream):
        self._check_stream(stream, capturable=True)
        if stream in self.captures:
            self.captures[stream].dispatches.append(dispatch)
        else:
            self.replay([dispatch])

    def hipModuleLaunchKernel(self, function, gx, gy, gz, bx, by, bz, lds, stream, slots, extra):
        dispatch = self._dispatch(function, (gx, gy, gz), (bx, by, bz), lds, slots)
        assert not extra and not dispatch.kernel.cooperative
        self._enqueue(dispatch, stream)

    @property
    def _misreads_wgp_mode(self):
        """It then takes a WGP for two compute units, each with two SIMDs."""
        return self.version <= (6, 3) and not self.card.target.startswith("gfx9")

    def _occupancy(self, kernel):
        simds = 2 if self._misreads_wgp_mode else 4
        return hip_occupancy.per_multiprocessor(kernel.code_object, simds=simds)

    def hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, lds):
        kernel = self.objects["function", function][2]
        assert (as_int(threads), lds) == (kernel.threads, 0)
        put(out, self._occupancy(kernel), ctypes.c_int)

    def hipModuleLaunchCooperativeKernel(
        self, function, gx, gy, gz, bx, by, bz, lds, stream, slots
    ):
        dispatch = self._dispatch(function, (gx, gy, gz), (bx, by, bz), lds, slots)
        card, kernel, workgroups = self.card, dispatch.kernel, dispatch.grid[0]
        if not card.cooperative:
            return LAUNCH_FAILURE
        usable = card.usable or card.multiprocessors
        if workgroups > max(self._occupancy(kernel), 1) * usable * (1 + self._misreads_wgp_mode):
            return TOO_LARGE
        lds_bytes = 1 << 16 if card.target.startswith("gfx9") else 1 << 17
        room = hip_occupancy.per_multiprocessor(kernel.code_object, lds_bytes=lds_bytes) * usable
        assert workgroups <= room, "its barrier would time out"
        assert stream not in self.captures or self.version > (6, 3), "replays would leave it out"
        return self._enqueue(dispatch, stream)

    def hipStreamCreateWithFlags(self, out, flags):
        assert as_int(flags) == 1
        self._create(out, "stream", self.thread.device)

    def hipStreamIsCapturing(self, stream, out):
        if stream == 0 and self._default_is_blocked():
            return CAPTURE_IMPLICIT
        return put(out, stream in self.captures, ctypes.c_int)

    def hipStreamSynchronize(self, stream):
        self._may_stall()
        self._check_stream(stream)

    def hipStreamWaitEvent(self, stream, event, flags):
        self._check_stream(stream)
        assert self.objects["event", event] is not None and not as_int(flags)

    def hipGraphCreate(self, out, flags):
        self._create(out, "graph", {})

    def hipGraphAddKernelNode(self, out, graph, dependencies, count, parameters):
        nodes, fields = self.objects["graph", graph], ctypes.string_at(parameters, 60)
        bx, by, bz, extra, function, gx, gy, gz, slots, lds = struct.unpack("3IPP3IPI", fields)
        dispatch = self._dispatch(function, (gx, gy, gz), (bx, by, bz), lds, slots)
        after = (ctypes.c_uint64 * count).from_address(dependencies)[:] if count else []
        assert after == list(nodes)[-1:] and not extra and not dispatch.kernel.cooperative
        put(out, node := next(self._numbers))
        nodes[node] = dispatch

    def hipGraphInstantiateWithFlags(self, out, graph, flags):
        self._may_stall()
        self._create(out, "executable", list(self.objects["graph", graph].values()))

    def hipGraphDestroy(self, graph):
        del self.objects["graph", graph]

    def hipGraphExecDestroy(self, executable):
        self._may_stall()
        del self.objects["executable", executable]

    def hipGraphLaunch(self, executable, stream):
        self._check_stream(stream)
        self.replay(self.objects["executable", executable])

    def hipEventCreateWithFlags(self, out, flags):
        self._create(out, "event")

    def hipEventRecord(self, event, stream):
        self._check_stream(stream)
        assert ("event", event) in self.objects
        self.objects["event", event] = self._simulator.record_event()

    def hipEventSynchronize(self, event):
        self._may_stall()
        assert self.objects["event", event] is not None

    def hipEventElapsedTime(self, out, start, end):
        seconds = self._simulator.elapsed(self.objects["event", start], self.objects["event", end])
        put(out, seconds * 1000, ctypes.c_float)

    def hipEventDestroy(self, event):
        del self.objects["event", event]
