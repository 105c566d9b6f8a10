"""Every operation of every protocol, as each kind of user, inside and outside its prefix."""

import contextlib
import re
import struct

import pytest

import harness
import memcached_binary as binary
import memcached_client
import raw_client as wire
from python_package import pykvd
from raw_client import op
from users import ADMIN, RULES, Users, rule_of, secret_of

OK, NOT_FOUND, TRANSFER_FAILED = 0, 1, 20
FEATURE_MEMBER, FEATURE_CARRY = 2, 8
OWN, FOREIGN = b"web:a-long-prefix:k", b"pay:k"
KEYS = [OWN, FOREIGN, b"web:", b"web", b"web;k", b"WEB:k", b"\0web:k", b"web:a-long-prefiX:k"]
LARGE = 100_000


def anyone(user, key):
    return True


def administrator(user, key):
    return user == ADMIN


def reader(user, key):
    return key.startswith(rule_of(user)[0])


def any_writer(user, key):
    return rule_of(user)[1]


def writer(user, key):
    return reader(user, key) and any_writer(user, key)


def lister(user, key):
    return reader(user, key) or rule_of(user)[0].startswith(key)


def clearer(user, key):
    return lister(user, key) and any_writer(user, key)


# Who may run each operation, and the forms in which it is tried.
OPERATIONS = {
    "GET": (reader, [{}, {"options": wire.DETAILS}, {"range": (0, 1)}, {"hold": 0, "number": 9}]),
    "PUT": (writer, [{"value": b"1"}, {"value": b"1", "ttl": 99999}, {"hold": 1},
                     {"value": b"1", "if_version": 1}, {"value": b"1", "options": wire.CARRY},
                     {"range": (0, 9), "options": wire.CARRY}]),
    "DELETE": (writer, [{}, {"if_version": 1}]),
    "STAT": (reader, [{}, {"ttl": 1000}]),
    "TOUCH": (writer, [{"ttl": 99999}]),
    "INCR": (writer, [{"number": 0}]),
    "SCAN": (lister, [{"number": 0}]),
    "CLEAR": (clearer, [{"number": 0}, {"number": 0, "options": wire.LAST}]),
    "PING": (anyone, [{}]),
    "STATS": (anyone, [{"number": 0}]),
    "RESERVE": (any_writer, [{"hold": 2, "number": 5000}]),
    "MOVE": (anyone, [{"hold": 3, "range": (0, 1), "number": 0, "value": bytes(16)}]),
    "RELEASE": (anyone, [{"hold": 2}]),
    "MAP": (anyone, [{"number": 0}]),
    "EPOCH": (anyone, [{"number": 0}]),
    "SESSIONS": (anyone, [{"number": 0}, {"number": 0, "options": wire.LAST}]),
    "SAMPLE": (lister, [{}]),
    **dict.fromkeys(["HEARTBEAT", "COPY_PUT", "COPY_TOUCH", "COPY_DELETE", "COPY_END", "DOUBT",
                     "AMEND"], (administrator, [{"value": b"1"}])),
    # These exist only inside the daemon.
    "WATCH_MARK": (anyone, [{"number": 0}]),
    "END_RUN": (anyone, [{}]),
    "DENIED": (lambda user, key: False, [{}]),
}


def read_sources(*patterns):
    return "".join(path.read_text() for each in patterns for path in harness.ROOT.glob(each))


CODES = {name: int(code) for name, code in re.findall(
    r"\bOP_(\w+) = (\d+)\b(?! <<)", read_sources("proto/wire/*.h", "daemon/serve/*.h"))
    if not name.endswith(("_SIZE", "_SHIFT"))}


@pytest.fixture
def users(tmp_path):
    return Users(tmp_path)


@pytest.fixture
def node(make_kvd, users):
    return make_kvd({"listen": harness.free_endpoint(), "workers": 1, "rdma.enable": False,
                     **users.settings}, start=False)


@pytest.fixture
def log_in():
    with contextlib.ExitStack() as stack:
        def to(node, user, features=FEATURE_CARRY):
            client = wire.RawClient.to(node)
            stack.enter_context(client.link)
            return client.log_in(secret_of(user), user.encode(), features)

        yield to


def contents(admin):
    return {key: (admin.get(key), admin.stat(key)) for key in admin.keys()}


def test_every_operation_has_a_row():
    assert set(CODES) == set(OPERATIONS)


@pytest.mark.parametrize("user", [ADMIN, *RULES])
def test_each_operation_follows_the_rule(node, log_in, user):
    rows = {CODES[name]: row for name, row in OPERATIONS.items()}
    with pykvd.Client(node.start().socket) as admin:
        client = log_in(node, user)
        for code in range(64):
            allows, forms = rows.get(code, (administrator, [{}]))
            for key in [b"", *KEYS]:
                admin.put_many(dict.fromkeys(KEYS, b"1"))
                before = contents(admin)
                replies = client.run(*(op(code, key, **form) for form in forms))
                denied = [reply for reply in replies if reply.status == wire.DENIED]
                assert denied == ([] if allows(user, key) else
                                  [wire.Reply(wire.DENIED, 0, b"", b"")] * len(forms)), (code, key)
                after = contents(admin)
                assert all(before.get(name) == after.get(name) for name in {*before, *after}
                           if not writer(user, name)), (code, key)


def walk(client, prefix=b""):
    """Every reply of a whole scan."""
    replies, cursor = [], 0
    while not replies or cursor:
        replies += client.run(op(CODES["SCAN"], prefix, number=cursor))
        cursor, = struct.unpack("<Q", replies[-1].details)
    return replies


def test_nothing_tells_a_user_whether_anothers_key_exists(node, log_in):
    def all_it_can_learn():
        replies = [client.run(op(CODES[name], FOREIGN, **form))
                   for name, (_, forms) in OPERATIONS.items() for form in forms
                   if name not in ("STATS", "SESSIONS")]
        figures = client.run(op(CODES["STATS"], number=0))[0].payload
        return (replies, walk(client), walk(client, b"w"), client.run(op(CODES["SAMPLE"])),
                re.sub(rb"(?s).{10}uptime_seconds", b"", figures))

    with pykvd.Client(node.start().socket) as admin:
        admin.put(OWN, b"mine")
        client = log_in(node, "viewer")
        without = all_it_can_learn()
        assert b"".join(reply.payload for reply in without[1]) == wire.text(OWN)
        for value in (b"small", bytes(LARGE)):
            admin.put_many({FOREIGN: value, **{f"pay:{n}": value for n in range(20)}})
            admin.get(FOREIGN)
            assert all_it_can_learn() == without


def test_holds_give_no_way_round_the_rule(node, log_in):
    get, put, reserve, move = (CODES[name] for name in ("GET", "PUT", "RESERVE", "MOVE"))
    fetch = op(move, hold=0, range=(0, LARGE), number=0, value=struct.pack("<QII", 0, LARGE, 0))
    with pykvd.Client(node.start().socket) as admin:
        admin.put_many({FOREIGN: b"s" * LARGE, b"pay:gone": b"s" * LARGE, OWN: bytes(LARGE)})
        admin.delete(b"pay:gone")
        client = log_in(node, "web")
        for ops, statuses in [
                ([op(get, FOREIGN, hold=0, number=LARGE), fetch], [wire.DENIED, NOT_FOUND]),
                # A denied get lets go of what the hold had, as any other does.
                ([op(get, OWN, hold=0, number=LARGE), op(get, FOREIGN, hold=0, number=LARGE),
                  fetch], [OK, wire.DENIED, NOT_FOUND]),
                ([op(get, OWN, hold=0, number=LARGE), op(put, FOREIGN, hold=0)], [OK, wire.DENIED]),
                # Fresh room still has the bytes of the value that was deleted.
                ([op(reserve, hold=0, number=LARGE), op(put, b"web:old", hold=0)],
                 [OK, TRANSFER_FAILED]),
                ([op(reserve, hold=0, number=LARGE), op(put, FOREIGN, hold=0), fetch],
                 [OK, wire.DENIED, NOT_FOUND])]:
            assert [reply.status for reply in client.run(*ops)] == statuses
        assert admin.get(FOREIGN) == b"s" * LARGE and admin.get(b"web:old") is None
    harness.wait_until(lambda: node.stats()["pins"] == 0)


def test_a_user_cannot_pass_for_a_member_or_for_the_administrator(node):
    node.start()
    for user, features in ((b"web", FEATURE_MEMBER), (b"", 0), (b"", FEATURE_MEMBER),
                           (b"loader", 0)):
        client = wire.RawClient.to(node)
        with client.link:
            answer = client.shake_hands(secret_of("web"), user, features)
        assert answer[:2] == bytes([wire.REFUSAL, wire.DENIED])


@pytest.mark.parametrize("link", ["tcp", "tls", "socket"])
@pytest.mark.parametrize("user", RULES)
def test_values_of_every_size_follow_the_rule(node, users, user, link):
    def attempt(call, *arguments):
        with contextlib.suppress(pykvd.Denied):
            return call(*arguments) or True

    with pykvd.Client(node.start().socket) as admin, \
            pykvd.Client(getattr(node, link), **users.keywords(user)) as client:
        for size in (10, 4097, 20_000, LARGE, 3 << 20):
            for key in (OWN, FOREIGN):
                admin.put(key, b"a" * size)
                assert attempt(client.get, key) == (b"a" * size if reader(user, key) else None)
                assert attempt(client.get_into, key, bytearray(size)) == (
                    size if reader(user, key) else None)
                assert bool(attempt(client.put, key, b"u" * size)) == writer(user, key)
                assert admin.get(key) == (b"u" if writer(user, key) else b"a") * size
        assert set(client.keys()) == {key for key in (OWN, FOREIGN) if reader(user, key)}
        assert bool(attempt(client.clear, "")) == any_writer(user, OWN)
        assert set(admin.keys()) == {key for key in (OWN, FOREIGN) if not writer(user, key)}
    harness.wait_until(lambda: node.stats()["pins"] == 0)


def storing(command, tail=b""):
    return writer, [b"%s KEY 0 0 %d%s\r\n%s" % (command, size, tail, b"2" * size)
                    for size in (1, LARGE)]


TEXT_COMMANDS = {
    "get": (reader, [b"get KEY"]), "gets": (reader, [b"gets KEY"]), "me": (reader, [b"me KEY"]),
    "mg": (reader, [b"mg KEY v s"]),
    "gat": (writer, [b"gat 999 KEY"]), "gats": (writer, [b"gats 999 KEY"]),
    "touch": (writer, [b"touch KEY 999"]), "delete": (writer, [b"delete KEY"]),
    "incr": (writer, [b"incr KEY 1"]), "decr": (writer, [b"decr KEY 1"]),
    "ms": (writer, [b"ms KEY 1\r\n2", b"ms KEY 1 MA\r\n2"]), "ma": (writer, [b"ma KEY"]),
    "md": (writer, [b"md KEY", b"md KEY I"]), "cas": storing(b"cas", b" 1"),
    **{name: storing(name.encode()) for name in ("set", "add", "replace", "append", "prepend")},
    "flush_all": (any_writer, [b"flush_all"]),
    "lru_crawler": (anyone, [b"lru_crawler metadump all"]),
    "stats": (anyone, [b"stats items", b"stats cachedump 1 0"]),
    **{name: (anyone, [name.encode()]) for name in (
        "mn", "version", "verbosity", "shutdown", "cache_memlimit", "slabs", "lru", "extstore")},
    "quit": (anyone, []),
}


def binary_rows(opcodes, allows, make):
    return {opcode: (allows, make) for opcode in opcodes}


BINARY_COMMANDS = {
    **binary_rows((binary.GET, binary.GETQ, binary.GETK, binary.GETKQ), reader, binary.packet),
    **binary_rows((binary.DELETE, binary.DELETEQ), writer, binary.packet),
    **binary_rows((binary.SET, binary.ADD, binary.REPLACE, binary.SETQ, binary.ADDQ,
                   binary.REPLACEQ), writer, lambda opcode, key: binary.store(key, b"2", opcode)),
    **binary_rows((binary.APPEND, binary.PREPEND, binary.APPENDQ, binary.PREPENDQ), writer,
                  lambda opcode, key: binary.packet(opcode, key, value=b"2")),
    **binary_rows((binary.INCR, binary.DECR, binary.INCRQ, binary.DECRQ), writer,
                  lambda opcode, key: binary.count(key, opcode)),
    **binary_rows((binary.TOUCH, binary.GAT, binary.GATQ, binary.GATK, binary.GATKQ), writer,
                  lambda opcode, key: binary.timed(opcode, key, 999)),
    **binary_rows((binary.FLUSH, binary.FLUSHQ), any_writer,
                  lambda opcode, key: binary.packet(opcode)),
    **binary_rows((binary.NOOP, binary.VERSION, binary.QUIT, binary.QUITQ), anyone,
                  lambda opcode, key: binary.packet(opcode)),
    binary.STAT: (anyone, lambda opcode, key: binary.packet(opcode, b"items")),
}


def test_every_memcached_command_has_a_row():
    text = re.findall(r'\{NAME\("(\w+)"\)', read_sources("daemon/front/memcached/text/parse.c"))
    opcodes = re.findall(r"\[(0x\w+)\] = \{", read_sources("daemon/front/memcached/binary/parse.c"))
    assert set(text) == set(TEXT_COMMANDS)
    assert {int(opcode, 16) for opcode in opcodes} == set(BINARY_COMMANDS)


class TextClient(memcached_client.Client):
    END, END_REPLY = b"verbosity 0 0 0\r\nmn\r\n", b"ERROR\r\nMN\r\n"


def memcached_exchanges(port, key):
    """For each command: who may run it, and a function that does and returns the answer."""
    def exchange(kind, request):
        with kind(port) as client:
            return repr(client.exchange(request))

    for allows, lines in TEXT_COMMANDS.values():
        for line in lines:
            yield allows, lambda: exchange(TextClient, line.replace(b"KEY", key) + b"\r\n")
    for opcode, (allows, make) in BINARY_COMMANDS.items():
        yield allows, lambda: exchange(binary.Client, make(opcode, key))


def check_memcached(admin, port, user):
    for key in (OWN, FOREIGN):
        for allows, exchange in memcached_exchanges(port, key):
            admin.put_many({OWN: b"1", FOREIGN: b"1"})
            before = contents(admin)
            answer = exchange()
            after = contents(admin)
            assert all(before.get(name) == after.get(name) for name in before
                       if not writer(user, name)), answer
            # A write that reads first may end there, where the user may read.
            assert ("access denied" in answer) != allows(user, key) or (
                reader(user, key) and re.search("EXISTS|NOT_STORED|result=[25]", answer)), answer
            if not reader(user, FOREIGN):
                assert "pay" not in answer
                admin.delete(FOREIGN)
                assert key == OWN or exchange() == answer or "key=web" in answer


@pytest.mark.parametrize("user", RULES)
def test_the_memcached_front_follows_its_users_rule(node, user):
    port = harness.free_port()
    node.settings.update({"memcached.listen": f"127.0.0.1:{port}", "memcached.user": user})
    with pykvd.Client(node.start().socket) as admin:
        check_memcached(admin, port, user)
    with TextClient(port) as client:
        assert "items:1:number" in client.stats(b"items")


@pytest.mark.parametrize("user", ["web", "report"])
def test_a_members_memcached_front_follows_it_too(make_managed, users, user):
    cluster, port = make_managed(settings=users.settings), harness.free_port()
    cluster.add("a", {"memcached.listen": f"127.0.0.1:{port}", "memcached.user": user})
    with cluster.start("ab").client() as admin:
        check_memcached(admin, port, user)
