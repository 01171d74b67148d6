"""Prometheus metrics. Every label comes from a fixed set, or names a replica."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from sideband.fleet import Fleet
from sideband.server.report import Report

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"sideband_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"sideband_{name}", text, labels, registry=registry)

        self._requests = counter("requests", "Turns, by how they ended.", "api", "outcome")
        self.refused = counter("refused_requests", "Requests that ended before a turn began.", "code")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._cached = counter("cached_tokens", "Prompt tokens that the engine did not compute again.")
        self._output = counter("output_tokens", "Tokens sampled, discarded ones included.")
        self._replay = counter("replay", "Prompts, by whether they extend the last one.", "result", "reason")
        self._malformed = counter("malformed_calls", "Tries whose calls or answer were refused.", "reason")
        self._resamples = counter("resamples", "Tries that were sampled in place of a refused one.")
        self._recoveries = counter("recoveries", "Flaws that had one reading, and were let pass.", "kind")
        self._first_token = Histogram(
            "sideband_time_to_first_token_seconds",
            "From request to first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._share = gauge("cached_share", "Cached tokens over prompt tokens, since the start.")
        self._healthy = gauge("replica_healthy", "1 if the replica is taking requests.", "replica")
        self._load = gauge("replica_requests", "Requests running on the replica.", "replica")

    def count(self, report: Report) -> None:
        turn, prefix = report.turn, report.prepared.prefix
        self._requests.labels(report.api, report.outcome).inc()
        self._replay.labels(prefix.state, prefix.reason).inc()
        if (seconds := report.first_token_seconds) is not None:
            self._first_token.observe(seconds)
            self._prompt.inc(turn.usage.prompt)
            self._cached.inc(turn.usage.cached)
            self._output.inc(turn.received)
        for discarded in turn.discarded:
            self._malformed.labels(discarded.fault).inc()
        if turn.resamples:
            self._resamples.inc(turn.resamples)
        for kind in turn.recoveries:
            self._recoveries.labels(kind).inc()

    def text(self) -> bytes:
        for replica in self._fleet.replicas:
            self._healthy.labels(replica.label).set(replica.healthy)
            self._load.labels(replica.label).set(replica.load)
        cached, prompt = (
            self._registry.get_sample_value(f"sideband_{n}_tokens_total") for n in ("cached", "prompt")
        )
        self._share.set((cached or 0) / (prompt or 1))
        return generate_latest(self._registry)
