"""A device plugin (API v1beta1) that offers the ids on its command line as nvidia.com/gpu. Runs in the guest."""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc  # type: ignore[import-untyped]

SOCKETS = "unix:///var/lib/kubelet/device-plugins"
ENDPOINT = "standin.sock"


def field(number: int, value: bytes) -> bytes:
    """A protobuf string or message of under 128 bytes, which is all that these messages hold."""
    return bytes([number << 3 | 2, len(value)]) + value


def list_and_watch(_request: bytes, _context: object) -> Iterator[bytes]:
    yield b"".join(field(1, field(1, device.encode()) + field(2, b"Healthy")) for device in sys.argv[1:])
    threading.Event().wait()


def main() -> None:
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        # The kubelet asks for one container at a time, and this one is given no files.
        "Allocate": grpc.unary_unary_rpc_method_handler(lambda *_: field(1, b"")),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)])
    server.add_insecure_port(f"{SOCKETS}/{ENDPOINT}")
    server.start()
    # Go's gRPC server refuses the default authority, which is the socket's path.
    kubelet = grpc.insecure_channel(f"{SOCKETS}/kubelet.sock", [("grpc.default_authority", "localhost")])
    request = field(1, b"v1beta1") + field(2, ENDPOINT.encode()) + field(3, b"nvidia.com/gpu")
    kubelet.unary_unary("/v1beta1.Registration/Register")(request, wait_for_ready=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
