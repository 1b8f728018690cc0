"""A worker for `streams.py` that has the real API server, and a fake engine that runs no model.

The engine is a child process that gives every request one token every `--step-ms`.
"""

import argparse
import asyncio
import gc
import itertools
import multiprocessing
import os
import socket
import time
from multiprocessing.connection import Connection

import uvloop

from twostroke import __version__
from twostroke.common.api.text.tokenizer import keep_torch_out, load_tokenizer
from twostroke.common.api.worker.app import create_worker_app
from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.config.server import ServerSettings
from twostroke.common.net import zmq_sockets
from twostroke.common.net.address import ANY_PORT
from twostroke.common.protocol import engine
from twostroke.common.protocol.engine import Cancel, Events, Export, Ping, Status, Submit, TokenEvent
from twostroke.common.protocol.worker_info import WorkerInfo
from twostroke.deploy.server.http import serving

HOST = "127.0.0.1"
BOOTSTRAP_PORT = 8998  # only advertised, since no page moves
CONTEXT_LENGTH = 2**17


class ClientRequests:
    """One client's open requests. Each one's output is its own prompt, repeated."""

    def __init__(self) -> None:
        self.live: dict[str, tuple[Submit, itertools.count[int]]] = {}

    def step(self) -> list[TokenEvent]:
        events = []
        for request_id, (request, positions) in list(self.live.items()):
            position = next(positions)
            event = TokenEvent(request_id, 0, position, request.prompt[position % len(request.prompt)])
            if isinstance(request.handoff, Export) or position + 1 == request.sampling.max_new_tokens:
                event.finish = "length"
                del self.live[request_id]
            events.append(event)
        return events


def run_engine(boot_id: str, step_s: float, parent_pid: int, port_pipe: Connection) -> None:
    """Gives every request a token each step, in one message for each client, as a real engine does."""
    gc.disable()
    sock, port = zmq_sockets.bind_router(HOST, ANY_PORT, "--token-port", NO_KEY)
    port_pipe.send_bytes(b"%d" % port)
    clients: dict[bytes, ClientRequests] = {}
    while os.getppid() == parent_pid:
        time.sleep(step_s - time.monotonic() % step_s)
        for client, frame in zmq_sockets.waiting_frames(sock):
            live = clients.setdefault(client, ClientRequests()).live
            match engine.decode_to_engine(frame):
                case Ping(serial):
                    status = Status(serial, boot_id, True, engine.EngineStats())
                    zmq_sockets.try_send(sock, client, engine.encode(status))
                case Cancel(request_id):
                    live.pop(request_id, None)
                case Submit(request_id) as request:
                    live[request_id] = request, itertools.count()
        for client, answers in list(clients.items()):
            if answers.live and not zmq_sockets.try_send(sock, client, engine.encode(Events(answers.step()))):
                del clients[client]


async def run_api(arguments: argparse.Namespace, boot_id: str, token_port: int) -> None:
    keep_torch_out()
    tokenizer = load_tokenizer(arguments.model)
    info = WorkerInfo(
        version=__version__,
        boot_id=boot_id,
        disaggregation_mode=arguments.role,
        model_path=arguments.model,
        tokenizer_path=arguments.model,
        served_model_name="stand-in",
        fingerprint="stand-in",
        vocab_size=tokenizer.vocab_size,
        context_length=CONTEXT_LENGTH,
        eos_token_ids=[],
        device="cpu",
        dtype="float32",
        page_size=16,
        kv_page_bytes=0,
        max_total_num_tokens=CONTEXT_LENGTH,
        advertise_host=HOST,
        token_port=token_port,
        disaggregation_transfer_backend="tcp",
        disaggregation_bootstrap_port=BOOTSTRAP_PORT if arguments.role == "prefill" else None,
    )
    app = create_worker_app([info], HOST, tokenizer, NO_KEY)
    async with serving(app, socket.create_server((HOST, arguments.port)), ServerSettings()):
        gc.freeze()  # as a real worker does
        await asyncio.Event().wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["prefill", "decode"])
    parser.add_argument("--model", required=True, help="a folder with a tokenizer")
    parser.add_argument("--step-ms", type=float, required=True)
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    context, boot_id = multiprocessing.get_context("fork"), engine.new_boot_id()
    ours, theirs = context.Pipe()
    context.Process(target=run_engine, args=(boot_id, arguments.step_ms / 1e3, os.getpid(), theirs)).start()
    uvloop.run(run_api(arguments, boot_id, int(ours.recv_bytes())))


if __name__ == "__main__":
    main()
