"""A stand-in for the kubelet's pod-resources API (v1), on a real Unix socket."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc  # type: ignore[import-untyped]


def field(number: int, value: bytes | str) -> bytes:
    """A protobuf string or message of under 16 KiB."""
    data = value.encode() if isinstance(value, str) else value
    return bytes([number << 3 | 2, len(data) & 0x7F | 0x80, len(data) >> 7]) + data


@contextmanager
def kubelet(socket: Path, pods: Mapping[str, list[str]]) -> Iterator[None]:
    """`pods` has the device ids of each NAMESPACE/NAME. Every pod has one container, `main`."""
    reply = b""
    for pod, ids in pods.items():
        namespace, name = pod.split("/")
        devices = field(1, "nvidia.com/gpu") + b"".join(field(2, each) for each in ids)
        reply += field(1, field(1, name) + field(2, namespace) + field(3, field(1, "main") + field(2, devices)))
    methods = {"List": grpc.unary_unary_rpc_method_handler(lambda *_: reply)}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)]
    )
    server.add_insecure_port(f"unix://{socket}")
    server.start()
    try:
        yield
    finally:
        server.stop(None).wait()
