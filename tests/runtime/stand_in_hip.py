"""A stand-in for libamdhip64, which checks its arguments and hands launches to the simulator.

The real hip-python loads it. It reads what a kernel takes from the code object, as HIP does.
"""

import ctypes
import itertools
import os
import struct
import traceback
from collections import Counter
from pathlib import Path

from rockfuse.simulator.device import Simulator
from rockfuse.toolchain import code_objects, zig
from rockfuse_runtime.device import Dispatch

OUT_OF_MEMORY, INVALID_VALUE, NO_DEVICE = 2, 1, 100
# Where gcnArchName lies in hipDeviceProp_tR0600.
ARCH_NAME_OFFSET = 1160
_WORDS = 11
_Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))


def _put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def _int(word):
    """The upper half of a register that passes an int is undefined."""
    return word & 0xFFFFFFFF


class StandIn:
    """Each method whose name starts with "hip" is that function. `complaints` lists bad calls."""

    def __init__(self, folder, target, *, gpus=1, memory=1 << 30):
        self.target, self.gpus, self.memory = target, gpus, memory
        self.simulator, self.programs = Simulator(target), []
        self.calls, self.complaints = Counter(), []
        self.blocks, self.objects, self.capturing = {}, {}, {}
        self._numbers = itertools.count(0x1000, 0x10)
        self._handler = _Handler(self._handle)
        library = self._build(Path(folder, "lib"))
        address = ctypes.cast(self._handler, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "handler").value = address
        os.environ["ROCM_PATH"] = str(folder)

    def _build(self, folder):
        words = [f"a{i}" for i in range(_WORDS)]
        signature = ", ".join(f"long {word}" for word in words)
        lines = ["int (*handler)(const char *, long *);"]
        for name in (it for it in dir(self) if it.startswith("hip")):
            body = f'return handler("{name}", (long[]){{{", ".join(words)}}});'
            lines.append(f"int {name}({signature}) {{ {body} }}")
        folder.mkdir()
        (folder / "hip.c").write_text("\n".join(lines))
        zig.run(["clang", "-fPIC", "-ffreestanding", "-c", "hip.c"], str(folder))
        zig.run(["ld.lld", "-shared", "hip.o", "-o", "libamdhip64.so"], str(folder))
        return ctypes.CDLL(str(folder / "libamdhip64.so"))

    def _handle(self, name, words):
        function = getattr(self, name.decode())
        self.calls[name.decode()] += 1
        try:
            return function(*words[: function.__code__.co_argcount - 1]) or 0
        except Exception:
            self.complaints.append(traceback.format_exc())
            return INVALID_VALUE

    def _create(self, out, kind, value=None):
        _put(out, handle := next(self._numbers))
        self.objects[kind, handle] = value

    def _check_stream(self, stream):
        assert stream == 0 or ("stream", stream) in self.objects

    def _room(self, address):
        """The bytes from `address` to the end of its allocation."""
        start = max(it for it in self.blocks if it <= address)
        assert address <= start + self.blocks[start]
        return start + self.blocks[start] - address

    def hipGetDeviceCount(self, out):
        _put(out, self.gpus, ctypes.c_int)
        return 0 if self.gpus else NO_DEVICE

    def hipSetDevice(self, ordinal):
        assert _int(ordinal) < self.gpus

    def hipGetDevicePropertiesR0600(self, out, ordinal):
        assert _int(ordinal) < self.gpus
        for offset, text in {0: "Stand-in", ARCH_NAME_OFFSET: f"{self.target}:xnack-"}.items():
            ctypes.memmove(out + offset, text.encode() + b"\0", len(text) + 1)

    def hipMalloc(self, out, nbytes):
        if sum(self.blocks.values()) + nbytes > self.memory:
            return OUT_OF_MEMORY
        _put(out, address := self.simulator.allocate(nbytes))
        self.blocks[address] = nbytes
        return 0

    def hipMemGetInfo(self, free, total):
        _put(free, self.memory - sum(self.blocks.values()))
        _put(total, self.memory)

    def hipFree(self, address):
        del self.blocks[address]
        self.simulator.free(address)

    def hipMemcpyHtoDAsync(self, device, host, nbytes, stream):
        self._check_stream(stream)
        assert nbytes <= self._room(device)
        ctypes.memmove(device, host, nbytes)

    def hipMemcpyDtoHAsync(self, host, device, nbytes, stream):
        self._check_stream(stream)
        assert nbytes <= self._room(device)
        ctypes.memmove(host, device, nbytes)

    def hipModuleLoadData(self, out, image):
        header = ctypes.string_at(image, 64)
        table, entry_bytes, entries = struct.unpack_from("<Q10xHH", header, 40)
        code = ctypes.string_at(image, table + entry_bytes * entries)
        assert code_objects.metadata(code)["amdhsa.target"].endswith(f"--{self.target}")
        self._create(out, "module", code)

    def hipModuleUnload(self, module):
        del self.objects["module", module]

    def hipModuleGetFunction(self, out, module, name):
        code = self.objects["module", module]
        (note,) = code_objects.metadata(code)["amdhsa.kernels"]
        assert note[".name"] == ctypes.string_at(name).decode()
        kernel = next(k for it in self.programs for k in it.kernels if k.code_object == code)
        self._create(out, "function", (module, note, kernel, self.simulator.load(kernel)[0]))

    def hipModuleLaunchKernel(self, function, gx, gy, gz, bx, by, bz, lds, stream, slots, extra):
        module, note, kernel, native = self.objects["function", function]
        assert ("module", module) in self.objects
        gx, gy, gz, bx, by, bz, lds = map(_int, (gx, gy, gz, bx, by, bz, lds))
        assert [bx, by, bz] == note[".reqd_workgroup_size"]
        assert gx and gy and gz == 1 and gx * bx < 2**32 and not lds and not extra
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
        self._check_stream(stream)
        dispatch = Dispatch(kernel, native, (gx, gy), buffers, scalars)
        if stream in self.capturing:
            self.capturing[stream].append(dispatch)
        else:
            self.simulator.launch(dispatch, 0)

    def hipModuleLaunchCooperativeKernel(
        self, function, gx, gy, gz, bx, by, bz, lds, stream, slots
    ):
        assert stream not in self.capturing
        self.hipModuleLaunchKernel(function, gx, gy, gz, bx, by, bz, lds, stream, slots, 0)

    def hipStreamCreateWithFlags(self, out, flags):
        self._create(out, "stream")

    def hipStreamSynchronize(self, stream):
        self._check_stream(stream)
        assert stream not in self.capturing

    def hipStreamWaitEvent(self, stream, event, flags):
        self._check_stream(stream)
        assert self.objects["event", event] is not None and not _int(flags)

    def hipStreamBeginCapture(self, stream, mode):
        assert ("stream", stream) in self.objects and stream not in self.capturing
        self.capturing[stream] = []

    def hipStreamEndCapture(self, stream, out):
        self._create(out, "graph", self.capturing.pop(stream))

    def hipGraphInstantiateWithFlags(self, out, graph, flags):
        self._create(out, "executable", self.objects["graph", graph])

    def hipGraphDestroy(self, graph):
        del self.objects["graph", graph]

    def hipGraphExecDestroy(self, executable):
        del self.objects["executable", executable]

    def hipGraphLaunch(self, executable, stream):
        self._check_stream(stream)
        for dispatch in self.objects["executable", executable]:
            assert all(self._room(address) == nbytes for address, nbytes in dispatch.buffers)
            self.simulator.launch(dispatch, 0)

    def hipEventCreateWithFlags(self, out, flags):
        self._create(out, "event")

    def hipEventRecord(self, event, stream):
        self._check_stream(stream)
        assert ("event", event) in self.objects
        self.objects["event", event] = self.simulator.record_event()

    def hipEventSynchronize(self, event):
        assert self.objects["event", event] is not None

    def hipEventElapsedTime(self, out, start, end):
        seconds = self.simulator.elapsed(self.objects["event", start], self.objects["event", end])
        _put(out, seconds * 1000, ctypes.c_float)

    def hipEventDestroy(self, event):
        del self.objects["event", event]
