"""conf/grafana.json, against a real Prometheus that scrapes a cluster under load."""

import contextlib
import json
import math
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest

import harness
from python_package import pykvd
from users import Users

DASHBOARD = json.loads((harness.ROOT / "conf" / "grafana.json").read_text())
VARIABLES = {"$instance": ".*", "$__rate_interval": "1m"}

pytestmark = [pytest.mark.unsanitized, pytest.mark.skipif(
    not shutil.which("prometheus"), reason="no prometheus: `tools/deps packaging` installs it")]


@contextlib.contextmanager
def prometheus(directory, targets):
    """Yields a function that gives a query's values, by their labels."""
    def query(expression):
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        url = f"http://{endpoint}/api/v1/query?" + urllib.parse.urlencode({"query": expression})
        with opener.open(url, timeout=harness.TIMEOUT) as answer:
            return {tuple(each["metric"].values()): float(each["value"][1])
                    for each in json.load(answer)["data"]["result"]}

    def has_scraped():
        with contextlib.suppress(OSError):
            return sum(query("up").values()) == len(targets)

    endpoint, opener = harness.free_endpoint(), urllib.request.build_opener(
        urllib.request.ProxyHandler({}))
    (directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [
        {"job_name": "kvd", "scrape_interval": "500ms",
         "static_configs": [{"targets": targets}]}]}))
    with subprocess.Popen(["prometheus", f"--config.file={directory}/prometheus.yml",
                           f"--storage.tsdb.path={directory}/prometheus", "--log.level=warn",
                           f"--web.listen-address={endpoint}"]) as server:
        try:
            harness.wait_until(has_scraped, "Prometheus")
            yield query
        finally:
            server.kill()


def test_every_query_returns_data(make_managed, memcached, tmp_path):
    users = Users(tmp_path)
    cluster = make_managed(sync="second", settings={
        **users.settings, "registry.servers": memcached.endpoint, "memory": "32M",
        "when_full": "evict", "disk.size": "128M"})
    targets = [harness.free_endpoint() for _ in "abc"]
    for name, target in zip("abc", targets):
        cluster.add(name, {"metrics.listen": target, "disk.dir": tmp_path / f"{name}.tier"})
    queries = [target["expr"] for panel in DASHBOARD["panels"]
               for target in panel.get("targets", [])]
    keys = [f"web:{n}" for n in range(80)]
    assert len(queries) > 40

    def lacking_data():
        web.put_many(dict.fromkeys(keys[:60], bytes(1 << 20)))
        web.get_many(keys)
        web.lookup_prefix(keys)
        return [each for each in queries
                if not (values := query(each).values()) or any(map(math.isnan, values))]

    cluster.start()
    with prometheus(tmp_path, targets) as query:
        with pykvd.Client(cluster.tcp, **users.keywords("web")) as web:
            with contextlib.suppress(AssertionError):
                harness.wait_until(lambda: not lacking_data())
            assert lacking_data() == []
        by_user = query("sum by (user) (kvd_user_ops_total)")
        assert by_user[("web",)] > 200 and by_user[("report",)] == 0
        assert query('sum(kvd_requests_total{kind="put"})')[()] >= 60
        assert 0.1 < query("sum(process_cpu_seconds_total)")[()] < 1000
        assert 16 << 20 < query("min(process_resident_memory_bytes)")[()] < 256 << 20

        cluster["c"].kill()
        memcached.kill()
        for expression, expected in (("min(kvd_registry_down)", {(): 1}),
                                     ("min by (member) (kvd_member_up)",
                                      {("a",): 1, ("b",): 1, ("c",): 0})):
            with contextlib.suppress(AssertionError):
                harness.wait_until(lambda: query(expression) == expected, timeout=15)
            assert query(expression) == expected
