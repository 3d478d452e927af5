#!/usr/bin/env python3
"""Runs a shell command as a job and exits as it did. It needs `pip install 'nats-py[nkeys]' msgpack`."""

import asyncio
import contextlib
import os
import secrets
import socket
import ssl
import sys
from base64 import b64encode
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import msgpack
import nats
import nats.errors
import nkeys


def fetch_credential() -> Any:
    """The gateway learns from the kernel who is asking."""
    cluster = os.environ.get("MUSTER_DIR") or Path(os.environ["SLURM_CONF"]).parents[1]
    with socket.socket(socket.AF_UNIX) as gateway, gateway.makefile("rb") as replies:
        gateway.connect(f"{cluster}/run/gateway.sock")
        request = msgpack.packb("Credential")
        gateway.sendall(len(request).to_bytes(4, "big") + request)
        return msgpack.unpackb(replies.read(int.from_bytes(replies.read(4), "big")))["Credential"]


@contextlib.asynccontextmanager
async def scheduler() -> AsyncIterator[Callable[[str, dict[str, Any]], Awaitable[Any]]]:
    """A function that sends a request and returns its answer."""
    credential = fetch_credential()
    site, uid = credential["site"].replace(".", "~"), credential["name"]
    key = nkeys.from_seed(bytearray(credential["seed"].encode()))
    servers = [(server["host"], server["port"]) for server in credential["servers"]]
    bus = await nats.connect(
        [f"nats://{f'[{host}]' if ':' in host else host}:{port}" for host, port in servers],
        tls=credential["authority"] and ssl.create_default_context(cafile=credential["authority"]),
        tls_hostname="muster",
        tls_handshake_first=bool(credential["authority"]),
        user_jwt_cb=lambda: credential["jwt"].encode(),
        signature_cb=lambda nonce: b64encode(key.sign(nonce.encode())),
        inbox_prefix=f"muster.{site}.inbox.{uid}",
    )

    async def call(verb: str, request: dict[str, Any]) -> Any:
        """Any request may be sent again, which carries a client through a restart of the daemons."""
        while True:
            with contextlib.suppress(nats.errors.TimeoutError, nats.errors.NoRespondersError):
                message = await bus.request(f"muster.{site}.api.{uid}.scheduler.{verb}", msgpack.packb(request), 40)
                reply = msgpack.unpackb(message.data)
                return reply["Ok"] if "Ok" in reply else sys.exit(f"refused: {reply['Err']}")
            await asyncio.sleep(0.5)

    yield call
    await bus.close()


async def main(command: str) -> int:
    spec = {
        "name": "example",
        "work_dir": os.getcwd(),
        "request": {"chunks": [{"copies": 1, "each": {"cpus": 1}}]},
        "time_limit": {"Seconds": 600},
        "batch": {"streams": {"output": {"File": "example-%j.out"}}},
    }
    context = {"environment": b"".join(name + b"=" + value + b"\0" for name, value in os.environb.items())}
    script = f"#!/bin/sh\n{command}\n".encode()
    submission = {"token": secrets.randbits(64), "spec": spec, "script": script, "context": msgpack.packb(context)}

    async with scheduler() as call:
        last = (await call("events", {}))["last"]
        job = (await call("submit", submission))["job"]
        while True:
            news = await call("events", {"after": last, "jobs": [{"job": job}]})
            last = news["last"]
            for event in news["events"]:
                print(job, event["state"], flush=True)
                if "exit" in event and event["state"] != "Requeued":
                    return event["exit"]["code"] or int(event["state"] != "Completed")


if __name__ == "__main__":
    sys.exit(asyncio.run(main(" ".join(sys.argv[1:]))))
