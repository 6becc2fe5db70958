"""Reading a server's figures and traces."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.client import Client, until

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
PARENT = {"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01"}


def statistics(client, model):
    return client.call(f"/v2/models/{model}/stats")[1]["model_stats"][0]


def scrape(client, headers=None):
    """A function that sums a metric's samples with those labels. It gives None for no sample."""
    port = Client(client.metrics_port, None, host=client.host)
    text = port.raw("/metrics", None, headers)[1].decode()
    # As untyped, or the parser would rename the counters.
    untyped = "".join(line for line in text.splitlines(True) if not line.startswith("# TYPE"))
    samples = [s for family in text_string_to_metric_families(untyped) for s in family.samples]

    def total(name, **labels):
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(found) if found else None

    total.text = text
    return total


class Collector(ThreadingHTTPServer):
    """Takes spans over OTLP/HTTP. Use it in a `with`."""

    def __init__(self, host="127.0.0.1"):
        self.spans, self.resources = [], []
        super().__init__((host, 0), _Receiver)
        url = f"http://{host}:{self.server_port}/v1/traces"
        self.config = [f"opentelemetry,url={url}", "opentelemetry,bsp_schedule_delay=20"]
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def paths(self, count):
        """Once there are that many spans of TRACE_ID: each as the names from its root down."""
        own = lambda: {s.span_id: s for s in self.spans if s.trace_id.hex() == TRACE_ID}  # noqa: E731
        until(lambda: len(own()) >= count)
        spans = own()

        def path(span):
            parent = spans.get(span.parent_span_id)
            return f"{path(parent)}/{span.name}" if parent else span.name

        return sorted(map(path, spans.values()))


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        for each in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.resources.append(
                {a.key: a.value.string_value for a in each.resource.attributes}
            )
            self.server.spans += [span for scope in each.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
