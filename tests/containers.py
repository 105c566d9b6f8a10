"""kvd as the Containerfile and conf/kubernetes.yaml start it, with namespaces for an engine.

The root is $KVD_IMAGE, which tools/bare-image makes. Without that it is made up of this host's /usr
and the build's programs, and kvd keeps the test's user, though with no capabilities.
"""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import yaml

import harness
from clusters import SECRET
from harness import ROOT
from own_network import PATH

IMAGE = os.environ.get("KVD_IMAGE")
CLONE_NEWNS = 0x20000


def instruction(name):
    return re.search(f"^{name} (.*)", (ROOT / "Containerfile").read_text(), re.M)[1]


MANIFEST = {part["kind"]: part["spec"]
            for part in yaml.safe_load_all((ROOT / "conf/kubernetes.yaml").read_text())}
POD = MANIFEST["StatefulSet"]["template"]["spec"]
CONTAINER, = POD["containers"]
MOUNTS = {mount["name"]: mount["mountPath"] for mount in CONTAINER["volumeMounts"]}
PORTS = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
PROGRAM, *IMAGE_ARGS = json.loads(instruction("ENTRYPOINT"))


def pod_args(name, address):
    """The container's arguments, with its variables filled in as the kubelet would."""
    fields = {"metadata.name": name, "metadata.namespace": "shop", "status.podIP": address}
    values = {variable["name"]: fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
              for variable in CONTAINER["env"]}
    return [re.sub(r"\$\((\w+)\)", lambda found: values[found[1]], word)
            for word in CONTAINER["args"]]


class Names:
    """A hosts file in place of the cluster's DNS. This process uses it too, from here on."""

    def __init__(self, directory):
        self.path = directory / "hosts"
        self.path.touch()
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "--bind", self.path, "/etc/hosts"], check=True)

    def publish(self, lines):
        self.path.write_text("".join(f"{line}\n" for line in lines))


def _make_up_root(root):
    for name in "usr", "etc/kvd/secrets", "var/lib/kvd", "proc", "dev", "opt":
        (root / name).mkdir(parents=True)
    for name in "bin", "sbin", "lib", "lib64":
        (root / name).symlink_to(f"usr/{name}")
    for name in "etc/hosts", "dev/null":
        (root / name).touch()
    (root / "etc/nsswitch.conf").write_text("hosts: files\n")
    shutil.copy(ROOT / "conf/container.conf", root / "etc/kvd/kvd.conf")
    return root


class Container(harness.Kvd):
    """kvd as PID 1, with only its volume writable. Set .host and .args before each start."""

    def __init__(self):
        super().__init__({"socket": None, "memory": None, "workers": None})
        self.program = PROGRAM
        self.host = None
        self.proc = "/proc"
        self.root = Path(IMAGE).resolve() if IMAGE else _make_up_root(self.dir / "root")
        (self.dir / "data/lost+found").mkdir(mode=0o700, parents=True)
        (self.dir / "secrets/..data").mkdir(parents=True)
        (self.dir / "secrets/secret").symlink_to("..data/secret")
        (self.dir / "secrets/secret").write_bytes(SECRET)
        (self.dir / "secrets/secret").chmod(POD["volumes"][0]["secret"]["defaultMode"])
        self.user = []
        if IMAGE:
            ids = POD["securityContext"]
            self.user = [f"--reuid={ids['runAsUser']}", f"--regid={ids['runAsGroup']}",
                         f"--groups={ids['fsGroup']}"]
            for name in "data", "secrets/secret":
                os.chown(self.dir / name, 0, ids["fsGroup"])
            (self.dir / "data").chmod(0o2775)

    def limit(self, millicpus, memory):
        """Gives it a made-up /proc, which leads to a cgroup with these limits."""
        self.proc = self.dir / "proc"
        for name, text in {"self/cgroup": "0::/", "cg/cpu.max": f"{millicpus * 100} 100000",
                           "self/mountinfo": "1 1 0:1 / /proc/cg ro - cgroup2 none rw",
                           "cg/memory.max": memory}.items():
            (self.proc / name).parent.mkdir(parents=True, exist_ok=True)
            (self.proc / name).write_text(f"{text}\n")

    def _enter(self):
        """A command that runs another one in the container."""
        mounts = [(self.root, "", "--bind -o ro"), (self.proc, "/proc", "--rbind"),
                  ("/dev/null", "/dev/null", "--bind"), ("/etc/hosts", "/etc/hosts", "--bind"),
                  (self.dir / "secrets", MOUNTS["secrets"], "--bind -o ro"),
                  (self.dir / "data", MOUNTS["data"], "--bind")]
        if not IMAGE:
            mounts += [("/usr", "/usr", "--rbind -o ro"),
                       (harness.BUILD / "bin", "/opt", "--bind -o ro")]
        script = "".join(f"mount {options} '{source}' '{self.root}{target}'\n"
                         for source, target, options in mounts)
        script += f"test ! -w '{self.root}/etc'\n"
        return [*self.host.wrapper, "env", "-i", f"PATH={PATH}", "unshare", "--mount", "--pid",
                "--kill-child", "sh", "-ec", f'{script}exec "$@"', "sh", "chroot", self.root,
                "/usr/bin/setpriv", *self.user, "--bounding-set=-all", "--no-new-privs",
                "/usr/bin/env", "PATH=/opt:/usr/local/bin:/usr/bin", *instruction("ENV").split()]

    def arguments(self):
        return [*IMAGE_ARGS, *self.args]

    def start(self, wait=True):
        self.wrapper = self._enter()
        return super().start(wait)

    def signal(self, number):
        """unshare passes no signal on, so this goes to its child."""
        children = Path(f"/proc/{self.pid}/task/{self.pid}/children")
        for child in children.read_text().split() if self.process.poll() is None else []:
            os.kill(int(child), number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def run(self, *command):
        """Runs a program of the image beside kvd, and returns its output."""
        return subprocess.run([*self._enter(), *command], check=True, stdout=subprocess.PIPE,
                              timeout=harness.TIMEOUT).stdout
