"""SGLang's gRPC scheduler, for smg. On bare HTTP/2, since grpcio cannot write several messages at once."""

import asyncio
import sys
from functools import partial

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes
from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

from benchmarks.engines.player import CONTEXT, PROMPT_TOKENS, Player

SERVICE = "/sglang.grpc.scheduler.SglangScheduler/"
WINDOW = 1 << 30
UNIMPLEMENTED = "12"


def framed(message):
    data = message.SerializeToString()
    return b"\0" + len(data).to_bytes(4) + data


class Scheduler(Player):
    def __init__(self, folder):
        super().__init__()
        model = proto.GetModelInfoResponse(
            model_path=folder,
            tokenizer_path=folder,
            served_model_name="bench",
            is_generation=True,
            max_context_length=CONTEXT,
            max_req_input_len=CONTEXT - 1,
            vocab_size=129280,
            eos_token_ids=[1],
            model_type="deepseek_v4",
            architectures=["DeepseekV4ForCausalLM"],
        )
        self.answers = {
            "HealthCheck": proto.HealthCheckResponse(healthy=True),
            "GetModelInfo": model,
            "GetServerInfo": proto.GetServerInfoResponse(sglang_version="1.0.1", server_type="grpc"),
            "GetLoads": proto.GetLoadsResponse(dp_rank_count=1, loads=[proto.SchedulerLoad()]),
            "Abort": proto.AbortResponse(success=True),
        }

    def events(self, ids, texts):
        def event(count, kind, values):
            counts = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": count}
            return framed(proto.GenerateResponse(request_id="0" * 32, **{kind: values | counts}))

        *chunks, last = [event(count, "chunk", {"token_ids": [id]}) for count, id in enumerate(ids, 1)]
        ending = {"output_ids": ids, "finish_reason": "stop", "matched_token_id": ids[-1]}
        return [*chunks, last + event(len(ids), "complete", ending)]

    def prompt(self, body):
        return list(proto.GenerateRequest.FromString(body[5:]).tokenized.input_ids)

    async def connected(self, reader, writer):
        await Connection(self, writer).serve(reader)


class Connection:
    def __init__(self, scheduler, writer):
        self.scheduler, self.writer = scheduler, writer
        self.h2 = H2Connection(H2Configuration(client_side=False, header_encoding="ascii"))
        self.requests, self.tasks = {}, {}
        self.credit = asyncio.Event()

    async def serve(self, reader):
        self.h2.initiate_connection()
        sizes = {SettingCodes.INITIAL_WINDOW_SIZE: WINDOW, SettingCodes.MAX_FRAME_SIZE: 1 << 22}
        self.h2.update_settings(sizes | {SettingCodes.MAX_CONCURRENT_STREAMS: 1000})
        self.h2.increment_flow_control_window(WINDOW)
        while data := await reader.read(1 << 22):
            for event in self.h2.receive_data(data):
                self.handle(event)
            self.flush()

    def handle(self, event):
        match event:
            case events.RequestReceived():
                self.requests[event.stream_id] = dict(event.headers)[":path"], []
            case events.DataReceived():
                self.requests[event.stream_id][1].append(event.data)
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case events.StreamEnded(stream_id=stream):
                path, pieces = self.requests.pop(stream)
                self.tasks[stream] = asyncio.create_task(self.answer(stream, path, b"".join(pieces)))
            case events.StreamReset() if task := self.tasks.pop(event.stream_id, None):
                task.cancel()
            case events.WindowUpdated():
                self.credit.set()

    async def answer(self, stream, path, body):
        method = path.removeprefix(SERVICE)
        self.h2.send_headers(stream, [(":status", "200"), ("content-type", "application/grpc")])
        if method == "Generate":
            await self.scheduler.play(body, None, partial(self.write, stream))
        elif method in self.scheduler.answers:
            await self.write(stream, framed(self.scheduler.answers[method]), True)
        else:
            self.h2.send_headers(stream, [("grpc-status", UNIMPLEMENTED)], end_stream=True)
            self.flush()
        del self.tasks[stream]

    async def write(self, stream, data, last):
        while data:
            while not (room := self.h2.local_flow_control_window(stream)):
                self.flush()
                self.credit.clear()
                await self.credit.wait()
            size = min(room, self.h2.max_outbound_frame_size)
            self.h2.send_data(stream, data[:size])
            data = data[size:]
        if last:
            self.h2.send_headers(stream, [("grpc-status", "0")], end_stream=True)
        self.flush()

    def flush(self):
        self.writer.write(self.h2.data_to_send())


if __name__ == "__main__":
    asyncio.run(Scheduler(sys.argv[1]).serve())
