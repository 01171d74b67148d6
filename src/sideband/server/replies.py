"""Serves one request for a reply, in any API, streamed or whole."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from sideband.apis.exchange import Exchange, Opening
from sideband.errors import ApiError, BadRequest, ServerError
from sideband.events import Event, Reply
from sideband.server.inspector import Inspector
from sideband.server.metrics import Metrics
from sideband.server.report import Report
from sideband.server.settings import Settings
from sideband.server.stream import EventStream
from sideband.server.visit import Visit, json_response
from sideband.turn.gateway import Gateway, Prepared
from sideband.turn.turn import Client

log = logging.getLogger("sideband")
Keep = Callable[[Reply], Awaitable[None]]


class Replies:
    def __init__(
        self, gateway: Gateway, settings: Settings, metrics: Metrics, inspector: Inspector | None
    ) -> None:
        self._gateway, self._settings, self._metrics, self._inspector = gateway, settings, metrics, inspector

    async def serve(
        self, visit: Visit, exchange: Exchange, prepared: Prepared, keep: Keep | None = None
    ) -> web.StreamResponse:
        """`keep` makes the reply durable. Until it has, no call and no last event is sent."""
        if exchange.model is None:
            raise BadRequest("model: this field is required, though any name will do.", "model")
        visit.headers["sideband-prefix"] = str(prepared.prefix)
        stream = (
            EventStream(visit.request, exchange, visit.headers, self._settings.heartbeat)
            if exchange.stream
            else None
        )
        reports: list[Report] = []
        try:
            reports += [
                self._report(visit, exchange, prepared, stream, n) for n in range(prepared.request.choices)
            ]
            prompt, handles = prepared.prompt, [report.turn.handle for report in reports]
            exchange.begin(Opening(self._gateway.model.name, handles, len(prompt), lambda: prompt.ids))
            results = await self._run(reports)
            replies = [reply for reply, _ in results]
            if keep:
                await keep(replies[0])
            for report, reply in zip(reports, replies, strict=True):
                report.reply = reply
            if stream is None:
                return json_response(exchange.whole(replies), visit)
            stream.start()
            rest = [exchange.write(choice, events) for choice, (_, events) in enumerate(results) if events]
            return await stream.end(b"".join(rest) + exchange.close(replies))
        except ConnectionError:
            raise asyncio.CancelledError from None  # the client left during the last write
        except Exception as failure:
            error = as_api_error(failure, visit)
            for report in reports:
                report.error = error
            if stream is None or not stream.started:
                raise error from None
            return await stream.end(exchange.fail(error))
        finally:
            if stream:
                stream.stop()
            for report in reports:
                self._close(visit, report)

    def _report(
        self, visit: Visit, exchange: Exchange, prepared: Prepared, stream: EventStream | None, choice: int
    ) -> Report:
        hold = self._settings.hold_calls if exchange.streams_calls else None
        client = Client(partial(stream.send, choice), stream.backlog, hold) if stream else None
        turn = self._gateway.turn(prepared, choice, client)
        report = Report(visit.id, exchange.name, visit.owner, visit.started, prepared, turn)
        if self._inspector:
            self._inspector.add(report)
        return report

    async def _run(self, reports: list[Report]) -> list[tuple[Reply, list[Event]]]:
        if len(reports) == 1:
            return [await self._gateway.run(reports[0].prepared, reports[0].turn)]
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(self._gateway.run(report.prepared, report.turn)) for report in reports
                ]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    def _close(self, visit: Visit, report: Report) -> None:
        visit.reported = True
        report.ended = time.monotonic()
        self._metrics.count(report)
        if self._inspector:
            self._inspector.settle(report)
        log.info(report.log_line())


def as_api_error(failure: Exception, visit: Visit) -> ApiError:
    if isinstance(failure, ApiError):
        return failure
    log.error("%s failed unexpectedly", visit.id, exc_info=failure)
    return ServerError(f"the gateway's log has the cause, under {visit.id}.")
