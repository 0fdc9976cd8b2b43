"""Clients of a server or node that listens on loopback."""

import json
import select
import socket
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPResponse

from . import language
from .jobs import HOST, Client, Job, Reply

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
# How long a connection must be silent to count as waiting, and how late a timeout may be.
PATIENCE = 2


def serve(client: Client, flags: str = "", model: str | None = None) -> Job:
    return Job(f"serve {model or language.folder()} --threads 1 {flags}", client)


def post(path: str, bodies: Iterable[dict[str, object]]) -> Client:
    """Gives the first reply that is no success, or else the last."""
    texts = [json.dumps({"max_tokens": 1, **body}, separators=(",", ":")) for body in bodies]

    def client(port: int) -> Reply:
        with closing(HTTPConnection(HOST, port)) as connection:
            for text in texts:
                connection.request("POST", path, text)
                reply = (response := connection.getresponse()).status, response.read().decode()
                if response.status != 200:
                    break
        return reply

    return client


def user(content: str = "a") -> dict[str, object]:
    return {"role": "user", "content": content}


def chat(**fields: object) -> Job:
    return serve(post(CHAT, [{"messages": [user()], **fields}]))


def tool(name: str, schema: object = None) -> dict[str, object]:
    function = {"name": name, "strict": True, "parameters": schema or record(1)}
    return {"type": "function", "function": function}


def record(count: int, start: str = "p") -> dict[str, object]:
    names = language.numbered(start, count)
    properties = dict.fromkeys(names, {"type": "integer"})
    return {
        "type": "object",
        "properties": properties,
        "required": names,
        "additionalProperties": False,
    }


def response_format(schema: object) -> dict[str, object]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def head(length: int | None) -> bytes:
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n\r\n".encode()


def connect(stack: ExitStack, port: int, start: bytes = b"") -> socket.socket:
    connection = stack.enter_context(socket.create_connection((HOST, port), timeout=60))
    connection.sendall(start)
    return connection


def receive(connection: socket.socket) -> Reply:
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, f"{response.headers}{response.read().decode()}"


def answered(
    connections: Iterable[socket.socket], seconds: float, events: int = select.POLLIN
) -> list[socket.socket]:
    by_number, poll = {own.fileno(): own for own in connections}, select.poll()
    for number in by_number:
        poll.register(number, events)
    return [by_number[number] for number, _ in poll.poll(1000 * seconds)]


def crowd(count: int, request: bytes) -> Client:
    """Sends a request on so many connections, and gives the first reply."""

    def client(port: int) -> Reply:
        with ExitStack() as stack:
            ready = answered([connect(stack, port, request) for _ in range(count)], 5 * PATIENCE)
            return receive(ready[0]) if ready else (0, "no reply")

    return client


def one_connection_more(count: int) -> Client:
    def client(port: int) -> Reply:
        with ExitStack() as stack:
            for _ in range(count):
                receive(held := connect(stack, port, HEALTH))
            waits = not answered([last := connect(stack, port, HEALTH)], PATIENCE)
            held.close()
            return receive(last)[0], "it waited" if waits else "it was served at once"

    return client


def closing_time(port: int, start: bytes, seconds: int, repeats: bool = False) -> str:
    """Sends `start`, if it `repeats` until that blocks, and then neither writes nor reads."""
    with ExitStack() as stack:
        connection = connect(stack, port, start)
        connection.settimeout(PATIENCE)
        since = time.monotonic()
        with suppress(TimeoutError):
            while repeats:
                connection.sendall(start * 100)
                since = time.monotonic()
        answered([connection], seconds + PATIENCE, select.POLLRDHUP)
        spent = time.monotonic() - since
        if abs(spent - seconds) >= PATIENCE:
            return f"{spent:.0f} s"
        return f"{receive(connection)[0]} on time" if start == head(9) else "on time"


def stall(port: int) -> Reply:
    """In the head, in the body and in reading, all at once."""
    cases = [(HEALTH[:9], 30), (head(9), 30), (HEALTH.replace(b"health", b"metrics"), 30, True)]
    with ThreadPoolExecutor(len(cases)) as pool:
        return 0, ", ".join(pool.map(lambda case: closing_time(port, *case), cases))


def silent_callers(count: int) -> Client:
    def client(port: int) -> Reply:
        with ExitStack() as stack:
            callers = [connect(stack, port) for _ in range(count)]
            dropped = answered(callers, PATIENCE, select.POLLRDHUP)
            return 0, f"dropped {[callers.index(caller) for caller in dropped]}"

    return client
