"""A baseline for gRPC throughput in Python: bytes from memory, which are neither parsed, checked nor kept."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncIterator

import grpc

_MESSAGE = bytes(1 << 20)


async def receive(address: str, size_bytes: int) -> int:
    async with grpc.aio.insecure_channel(address) as channel:
        return sum([len(message) async for message in channel.unary_stream("/Bare/Send")(b"%d" % size_bytes)])


async def _send(request: bytes, context: object) -> AsyncIterator[bytes]:
    for remaining in range(int(request), 0, -len(_MESSAGE)):
        yield _MESSAGE[:remaining]


async def _serve(address: str) -> None:
    handler = grpc.method_handlers_generic_handler("Bare", {"Send": grpc.unary_stream_rpc_method_handler(_send)})
    server = grpc.aio.server(handlers=[handler])
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
