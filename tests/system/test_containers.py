"""The Containerfile's command and conf/kubernetes.yaml. See also `make test-image`."""

import contextlib
import http.client
import signal

import pytest

import harness
from clusters import secret_file
from containers import CONTAINER, MANIFEST, POD, PORTS, Container, Names, instruction, pod_args
from own_network import HUB, in_own_network, network
from python_package import pykvd

pytestmark = pytest.mark.unsanitized


def passes(pod, probe):
    request = CONTAINER[probe]["httpGet"]
    link = http.client.HTTPConnection(pod.host.address, PORTS[request["port"]],
                                      timeout=harness.TIMEOUT)
    with contextlib.closing(link):
        link.request("GET", request["path"])
        return link.getresponse().status == 200


@pytest.mark.parametrize("address", ["192.0.2.1", "2001:db8::1"])
def test_the_manifests_settings_are_valid(tmp_path, address):
    harness.run("kvd", "-c", harness.ROOT / "conf/container.conf", *pod_args("kvd-0", address),
                "-o", f"auth.secret_file={secret_file(tmp_path)}", "-o", f"storage.dir={tmp_path}",
                "--check")


def test_the_manifests_parts_agree():
    labels = MANIFEST["StatefulSet"]["template"]["metadata"]["labels"]
    assert labels == MANIFEST["Service"]["selector"]
    for kind in "StatefulSet", "PodDisruptionBudget":
        assert labels == MANIFEST[kind]["selector"]["matchLabels"]
    assert instruction("USER") == "{runAsUser}:{runAsGroup}".format(**POD["securityContext"])
    assert instruction("EXPOSE").split() == [str(port) for port in PORTS.values()]


@in_own_network
def test_the_images_command_keeps_its_data_as_its_limits_change(tmp_path):
    with network(1) as (host,), contextlib.closing(Container()) as kvd:
        kvd.host, kvd.args = host, ["-o", "workers=3"]
        kvd.limit(millicpus=1500, memory=1 << 30)
        kvd.start()
        assert "pid 1: 1 GiB of memory, 3 workers" in kvd.log()
        assert "within the 1 GiB that kvd's cgroup allows" in kvd.log()
        assert "kvd's cgroup allows 1.5," in kvd.log()
        kvd.run("kvctl", "put", "key", "value")
        kvd.signal(signal.SIGHUP)
        kvd.wait_for_log("reloaded")
        kvd.stop()

        kvd.args = ["-o", "memory=512Mi"]
        kvd.start()
        assert "written by 3 workers; rewriting it for 1" in kvd.log()
        assert "cgroup" not in kvd.log()
        assert kvd.run("kvctl", "get", "key") == b"value"


@in_own_network
def test_pods_found_a_cluster_and_all_return_at_other_addresses(tmp_path, make_etcd):
    def start(hosts):
        for number, (pod, host) in enumerate(zip(pods, hosts)):
            pod.host = host
            pod.args = [*pod_args(f"kvd-{number}", host.address), "-o", "memory=64Mi",
                        "-o", f"cluster.etcd={etcd.url}", "-o", "storage.sync=always"]
        # One goes by a name, which is missing or out of date until all have started.
        pods[0].args += ["-o", "advertise=kvd-0.kvd"]
        for pod in pods:
            pod.start(wait=False)
        for pod in pods:
            pod.wait_for_log("ready to serve")
            assert passes(pod, "livenessProbe")
        names.publish(f"{pod.host.address} kvd-{number}.kvd" for number, pod in enumerate(pods))
        harness.wait_until(lambda: all(passes(pod, "readinessProbe") for pod in pods), "readiness")
        pods[1].run("kvctl", "--timeout", "30s", "cluster", "wait")

    def serves():
        with contextlib.suppress(pykvd.Unavailable):
            return client.get_many(keys) == keys

    keys = [b"key-%d" % number for number in range(100)]
    names = Names(tmp_path)
    with network(4) as hosts, contextlib.ExitStack() as stack:
        etcd = make_etcd(host=HUB)
        pods = [stack.enter_context(contextlib.closing(Container()))
                for _ in range(MANIFEST["StatefulSet"]["replicas"])]
        start(hosts)
        with pykvd.Client("tcp://kvd-0.kvd,kvd-1.kvd,kvd-2.kvd", secret_file=secret_file(tmp_path),
                          timeout=harness.TIMEOUT) as client:
            for key in keys:
                client.put(key, key)
            for pod in pods:
                pod.kill()
            # Two of them get an address that another had.
            start(hosts[1:])
            harness.wait_until(serves, "the open handle to find the pods")
        for pod in pods:
            pod.kill()
