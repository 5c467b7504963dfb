"""A GPU job for the hardware check: `job.py libcuda` or `job.py torch`.

It opens a context on the first visible card and prints that card's UUID. Each line of
standard input is then the number of bytes to hold, and is echoed once they are held.
"""

import ctypes
import importlib
import sys
import uuid


class Libcuda:
    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        self.pointer = ctypes.c_uint64()
        device, context = ctypes.c_int(), ctypes.c_void_p()
        identity = ctypes.create_string_buffer(16)
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), 0)
        self.call("cuDeviceGetUuid", identity, device)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)
        self.uuid = str(uuid.UUID(bytes=identity.raw))

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self.library, name)(*arguments):
            sys.exit(f"{name} returned CUDA error {code}")

    def hold(self, size: int) -> None:
        if self.pointer.value:
            self.call("cuMemFree_v2", self.pointer)
            self.pointer.value = 0
        if size:
            self.call("cuMemAlloc_v2", ctypes.byref(self.pointer), ctypes.c_size_t(size))


class Torch:
    def __init__(self) -> None:
        self.torch = importlib.import_module("torch")
        self.uuid = str(self.torch.cuda.get_device_properties(0).uuid)

    def hold(self, size: int) -> None:
        self.tensor = self.torch.ones(size, dtype=self.torch.uint8, device="cuda")
        self.torch.cuda.synchronize()


def main() -> None:
    card = Torch() if sys.argv[1] == "torch" else Libcuda()
    print(f"GPU-{card.uuid}", flush=True)
    for line in sys.stdin:
        card.hold(int(line))
        print(int(line), flush=True)


if __name__ == "__main__":
    main()
