"""A slow cable between two new TAP devices, for kernels with no netem: `cable.py NAME NAME`."""

import fcntl
import os
import queue
import struct
import sys
import threading
import time

DELAY_SECONDS = 0.001
TUNSETIFF, TAP_WITHOUT_HEADERS = 0x400454CA, 0x1002


def open_device(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITHOUT_HEADERS))
    return device


def receive(device, frames):
    while True:
        frames.put((os.read(device, 65536), time.monotonic() + DELAY_SECONDS))


def deliver(device, frames):
    for frame, due in iter(frames.get, None):
        time.sleep(max(due - time.monotonic(), 0))
        try:
            os.write(device, frame)
        except OSError:
            continue  # The other end is down, so the frame is lost.


if __name__ == "__main__":
    ends = [open_device(name) for name in sys.argv[1:]]
    for source, target in ends, ends[::-1]:
        frames = queue.SimpleQueue()
        threading.Thread(target=receive, args=(source, frames)).start()
        threading.Thread(target=deliver, args=(target, frames)).start()
    print("ready", flush=True)
