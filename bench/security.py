"""What a user's rule and TLS cost, and TLS beside Valkey's."""

from functools import partial
from typing import Iterator

from bench import peers, sizes
from bench.figures import Figure
from bench.network import PIPELINED
from bench.rig import MIB, Rig, column, endpoint, mops
from bench.servers import TlsValkey, output_of

# As long as the standard keys.
USERS_KEYS = ("--prefix", "web:", "--key-size", 12)


def _new_secret(rig: Rig) -> str:
    path = str(rig.stem().with_suffix(".secret"))
    output_of([rig.build / "bin" / "kvctl", "secret", path])
    return path


def users(rig: Rig) -> Iterator[Figure]:
    secret, own, file = _new_secret(rig), _new_secret(rig), rig.stem().with_suffix(".users")
    file.write_text(f'users = ({{ name = "web"; secret_file = "{own}"; prefix = "web:"; }});')
    as_admin, as_user = ("--secret-file", secret), ("--secret-file", own, "--user", "web")
    with rig.kvd({"listen": endpoint(), "auth.secret_file": secret, "auth.users_file": file},
                 cpus=[rig.server_cpu]) as kvd:
        rig.load(kvd.socket, *USERS_KEYS)
        kvd.settle()
        for title, address, load in (("TCP", kvd.tcp, PIPELINED),
                                     ("shared memory", kvd.socket, ())):
            user, admin = rig.interleave(*(partial(rig.measure, address, *USERS_KEYS, *load, *login)
                                           for login in (as_user, as_admin)))
            yield Figure(f"a user with a prefix, {title}", mops(user), "M/s", "the administrator",
                         mops(admin), at_least=0.95)


def tls(rig: Rig) -> Iterator[Figure]:
    login = ("--secret-file", _new_secret(rig))
    settings: dict[str, object] = {"listen": endpoint(), "auth.secret_file": login[1]}
    cpus = [rig.server_cpu]
    with rig.kvd(settings, cpus=cpus) as kvd:
        rig.load(kvd.socket)
        kvd.settle()
        ours, plain = rig.interleave(*(partial(rig.measure, address, *PIPELINED, *login)
                                       for address in (kvd.tls, kvd.tcp)))
        yield Figure("TLS, 4 connections of depth 64", mops(ours), "M/s", "TCP", mops(plain),
                     at_least=0.7)

    load = sizes.pipelined(rig, MIB)
    with rig.kvd({**settings, "memory": "512M"}, cpus=cpus) as kvd, \
            TlsValkey(peers.valkey().program, rig.stem(), rig.disk, cpus) as valkey:
        rig.load(kvd.socket, *load.data)
        sizes.fill_valkey(valkey, load)
        for verb in sizes.VERBS:
            ours, theirs = rig.interleave(sizes.sampled(rig, kvd.tls, load, verb, *login),
                                          sizes.valkey_benchmark(rig, valkey, load, verb))
            yield Figure(f"TLS, 1 MiB {verb}", column(ours, "ops_per_s", 1e9 / MIB), "GB/s",
                         peers.valkey().name, column(theirs, "ops_per_s", 1e9 / MIB), at_least=1)
