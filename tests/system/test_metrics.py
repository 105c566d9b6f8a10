"""/metrics, /healthz, /readyz and the alert rules."""

import contextlib
import http.client
import json
import re
import shutil
import signal
import socket
import subprocess

import pytest

import harness
from python_package import pykvd

ALERTS = harness.ROOT / "conf" / "alerts.yml"
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"),
                                    reason="no promtool: `tools/deps packaging` installs it")


@pytest.fixture
def kvd(make_kvd):
    port = harness.free_port()
    kvd = make_kvd({"metrics.listen": f"127.0.0.1:{port}"})
    kvd.metrics_address = ("127.0.0.1", port)
    return kvd


def fetch(kvd, path, method="GET"):
    connection = http.client.HTTPConnection(*kvd.metrics_address, timeout=harness.TIMEOUT)
    with contextlib.closing(connection):
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def samples(kvd):
    lines = fetch(kvd, "/metrics")[1].splitlines()
    return {name: float(value) for name, value in
            (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))}


def test_metrics_count_what_clients_do(kvd):
    kvd.ctl("put", "key", "value")
    kvd.ctl("get", "key")
    kvd.ctl("get", "other", status=1)
    expected = {"kvd_keys": 1, "kvd_gets_total": 2, "kvd_hits_total": 1, "kvd_misses_total": 1,
                "kvd_memory_limit": 64 << 20, "kvd_workers": 2, "kvd_stalled": 0}
    harness.wait_until(lambda: expected.items() <= samples(kvd).items(), expected)


def test_every_figure_of_kvctl_stats_is_a_metric(kvd):
    metrics = samples(kvd)
    figures = [name for name, value in kvd.stats().items() if isinstance(value, int)]
    assert len(figures) > 40
    for name in set(figures) - {"nodes", "nodes_down"}:
        metric = "kvd_" + re.sub("_ms$", "_seconds", name)
        assert metric in metrics or f"{metric}_total" in metrics


def test_histograms_add_up(kvd):
    kvd.bench("--keys", "1K", "--ops", "100K")
    metrics = harness.wait_until(lambda: (now := samples(kvd))["kvd_batch_seconds_count"] and now)
    buckets = [value for name, value in metrics.items() if name.startswith("kvd_batch_seconds_b")]
    assert buckets == sorted(buckets)
    assert buckets[-1] == metrics["kvd_batch_seconds_count"]
    assert metrics["kvd_batch_seconds_sum"] > 0


def test_other_requests_get_plain_answers(kvd):
    assert fetch(kvd, "/healthz") == (200, "ok\n")
    assert fetch(kvd, "/healthz", "HEAD") == (200, "")
    assert fetch(kvd, "/readyz") == (200, "ready\n")
    assert fetch(kvd, "/")[0] == 404
    assert fetch(kvd, "/metrics", "POST")[0] == 405


def test_a_node_that_waits_for_etcd_is_healthy_and_says_why_it_is_not_ready(make_kvd):
    port = harness.free_port()
    kvd = make_kvd({"metrics.listen": f"127.0.0.1:{port}", "listen": harness.free_endpoint(),
                    "cluster.etcd": harness.free_endpoint()}, start=False)
    kvd.metrics_address = ("127.0.0.1", port)
    kvd.start(wait=False).wait_for_log("waiting to join")
    assert fetch(kvd, "/healthz") == (200, "ok\n")
    assert fetch(kvd, "/metrics")[0] == 503
    status, why = fetch(kvd, "/readyz")
    assert status == 503 and why.startswith("starting: waiting to join the cluster: ")


def test_silent_connections_keep_no_one_else_out(kvd):
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            peer = stack.enter_context(
                socket.create_connection(kvd.metrics_address, source_address=("127.0.0.2", 0)))
            with contextlib.suppress(ConnectionError):
                peer.sendall(b"GET /met")
        assert fetch(kvd, "/healthz")[0] == 200
        kvd.stop()


def test_the_alerts_use_only_metrics_that_exist(kvd):
    used = set(re.findall(r"\bkvd_\w+", ALERTS.read_text()))
    assert used and used <= set(samples(kvd))


@needs_promtool
@pytest.mark.unsanitized
def test_promtool_accepts_the_metrics_and_the_rules(kvd):
    subprocess.run(["promtool", "check", "metrics"], input=fetch(kvd, "/metrics")[1], text=True,
                   check=True)
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", ALERTS], check=True)


def memory_alerts(kvd, tmp_path):
    """Whether KvdMemoryNearlyFull would fire if the daemon stayed as it is for an hour."""
    series = [{"series": name, "values": f"{value:.0f}+0x60"}
              for name, value in samples(kvd).items() if "_seconds" not in name]
    query = {"expr": 'count(ALERTS{alertname="KvdMemoryNearlyFull", alertstate="firing"})',
             "eval_time": "1h", "exp_samples": []}
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({
        "rule_files": [str(ALERTS)],
        "tests": [{"interval": "1m", "input_series": series, "promql_expr_test": [query]}]}))
    result = subprocess.run(["promtool", "test", "rules", plan], capture_output=True, text=True)
    assert result.returncode == 0 or "got: {} 1E+00" in result.stdout + result.stderr, result
    return result.returncode != 0


@needs_promtool
@pytest.mark.unsanitized
def test_the_memory_alert_follows_what_is_available(kvd, tmp_path):
    with pykvd.Client(kvd.socket) as client:
        keys = [f"key{i}" for i in range(70_000)]
        with pytest.raises(pykvd.Error, match="full"):
            client.put_many(dict.fromkeys(keys, bytes(1000)))
        assert memory_alerts(kvd, tmp_path)

        client.delete_many(keys[::4])
        harness.wait_until(lambda: samples(kvd)["kvd_memory_available"] > 12 << 20)
        assert samples(kvd)["kvd_memory_used"] > 0.9 * (64 << 20)
        assert not memory_alerts(kvd, tmp_path)
    assert re.search(rb"^memory_available +\d+ \(1\d\S* MiB\)", kvd.ctl("stats").stdout, re.M)


@needs_promtool
@pytest.mark.unsanitized
def test_the_memory_alert_leaves_a_node_out_while_it_is_a_cache(make_kvd, tmp_path):
    settings = tmp_path / "kvd.conf"
    settings.write_text('when_full = "evict"')
    port = harness.free_port()
    kvd = make_kvd({"metrics.listen": f"127.0.0.1:{port}"}, args=["-c", settings])
    kvd.metrics_address = ("127.0.0.1", port)
    kvd.bench("-q", "--keys", "80K", "--value-size", 1000, "--duration", 0)
    assert samples(kvd)["kvd_memory_available"] < 4 << 20
    assert not memory_alerts(kvd, tmp_path)

    settings.write_text('when_full = "reject"')
    kvd.signal(signal.SIGHUP)
    kvd.wait_for_log("reloaded the settings")
    assert memory_alerts(kvd, tmp_path)
