"""The real etcd on ports of a test's own, and certificates for it."""

import base64
import contextlib
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import harness

MAP_KEY = "/kvd/default/map"


def _base64(data):
    return base64.b64encode(data if isinstance(data, bytes) else data.encode()).decode()


class Authority:
    """A certificate authority in a directory. Its own certificate is .pem."""

    def __init__(self, directory, name="authority"):
        self.directory = directory
        self.pem, self.key = self._make(name, f"/O={name}")

    def _make(self, name, subject, *more):
        pem, key = self.directory / f"{name}.pem", self.directory / f"{name}.key"
        subprocess.run(["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                        "ec_paramgen_curve:P-256", "-nodes", "-days", "2", "-subj", subject,
                        "-out", pem, "-keyout", key, *more], check=True, capture_output=True)
        return pem, key

    def issue(self, name, subject="/O=kvd"):
        """Returns the files of a certificate for 127.0.0.1 and of its key."""
        return self._make(name, subject, "-CA", self.pem, "-CAkey", self.key,
                          "-addext", "basicConstraints=CA:FALSE",
                          "-addext", "subjectAltName=IP:127.0.0.1",
                          "-addext", "extendedKeyUsage=serverAuth,clientAuth")


class Etcd:
    """One member. With an Authority it speaks TLS, and wants a certificate of its clients."""

    def __init__(self, *args, authority=None, host="127.0.0.1"):
        if not shutil.which("etcd"):
            pytest.skip("etcd is missing; run tools/deps test")
        self.dir = Path(tempfile.mkdtemp(prefix="kvd-etcd-"))
        self.url = f"{'https' if authority else 'http'}://{host}:{harness.free_port()}"
        self.settings = {"cluster.etcd": self.url}
        self.process = None
        self._token = None
        self._curl = ["curl", "-qsS", "--noproxy", "*", "--max-time", "10"]
        peer = f"http://{harness.free_endpoint()}"
        # A lone member has no election to wait for.
        self.args = ["--data-dir", self.dir / "data", "--name", "test", "--logger", "zap",
                     "--listen-client-urls", self.url, "--advertise-client-urls", self.url,
                     "--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer,
                     "--initial-cluster", f"test={peer}", "--heartbeat-interval", "20",
                     "--election-timeout", "200", "--bcrypt-cost", "4", *args]
        if authority:
            pem, key = authority.issue("etcd")
            self.args += ["--cert-file", pem, "--key-file", key, "--client-cert-auth",
                          "--trusted-ca-file", authority.pem]
            pem, key = authority.issue("client")
            self._curl += ["--cacert", authority.pem, "--cert", pem, "--key", key]
            self.settings.update({"cluster.etcd_ca": authority.pem, "cluster.etcd_cert": pem,
                                  "cluster.etcd_key": key})

    def _post(self, path, request):
        login = ["-H", f"Authorization: {self._token}"] if self._token else []
        reply = subprocess.run([*self._curl, *login, "--data-binary", "@-",
                                f"{self.url}/v3/{path}"], input=json.dumps(request), text=True,
                               capture_output=True).stdout
        with contextlib.suppress(ValueError):
            return json.loads(reply)
        return {"message": reply}

    def call(self, path, **request):
        reply = self._post(path, request)
        assert "header" in reply, reply
        return reply

    def _answers(self):
        assert self.process.poll() is None, (self.dir / "log").read_text()
        return "header" in self._post("maintenance/status", {})

    def start(self):
        assert self.process is None, "etcd is running"
        self._token = None
        env = {name: value for name, value in harness.environment().items()
               if not name.startswith("ETCD") and not name.lower().endswith("_proxy")}
        with (self.dir / "log").open("wb") as log:
            self.process = subprocess.Popen(["etcd", *map(str, self.args)], env=env,
                                            stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        harness.wait_until(self._answers, "etcd")
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def lose_data(self):
        self.kill()
        shutil.rmtree(self.dir / "data")

    def close(self):
        self.kill()
        shutil.rmtree(self.dir)

    def get(self, key=MAP_KEY):
        found = self.call("kv/range", key=_base64(key)).get("kvs")
        return base64.b64decode(found[0].get("value", "")) if found else None

    def put(self, value, key=MAP_KEY):
        self.call("kv/put", key=_base64(key), value=_base64(value))

    def require_users(self):
        """Adds a user who may write /kvd/default/ alone, and names it in .settings."""
        for name in "root", "kvd":
            self.call("auth/user/add", name=name, password=f"{name}'s \"password\"")
            self.call("auth/role/add", name=name)
            self.call("auth/user/grant", user=name, role=name)
        self.call("auth/role/grant", name="kvd",
                  perm={"permType": "READWRITE", "key": _base64("/kvd/default/"),
                        "range_end": _base64("/kvd/default0")})
        self.call("auth/enable")
        self._token = self.call("auth/authenticate", name="root",
                                password="root's \"password\"")["token"]
        (self.dir / "password").write_bytes(b"kvd's \"password\"\r\n")
        self.settings.update({"cluster.etcd_user": "kvd",
                              "cluster.etcd_password_file": self.dir / "password"})
