"""What a call on device arrays costs the host, and whether many calls leak memory."""

from __future__ import annotations

import resource
import statistics
import time

import numpy as np

import rockfuse as rf

CALLS, BURST = 10_000, 100


def main() -> None:
    g = rf.Graph()
    x = g.input("x", (rf.Dim("batch", max=8), 16, 8, 8), "float16", "nhwc")
    g.output("y", rf.conv2d(x, np.ones((16, 16, 3, 3), np.float16)).relu().mean((2, 3)))
    model = rf.load(rf.compile(g))
    device, seconds, marks = model.device, [], []
    image = device.put(np.ones((4, 16, 8, 8), np.float16), "nhwc")
    for _ in range(CALLS // BURST + 1):
        start = time.perf_counter()
        for _ in range(BURST):  # short enough that no queue fills up
            model(x=image)
        seconds.append((time.perf_counter() - start) / BURST)
        device.synchronize()
        marks.append((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, device.allocated_bytes))
    host, on_device = np.subtract(marks[-1], marks[0])
    print(f"{device.name}: {statistics.median(seconds) * 1e6:.1f} us of the host's time a call")
    print(f"{CALLS} calls added {host} KiB on the host, and {on_device} bytes on the device")


if __name__ == "__main__":
    main()
