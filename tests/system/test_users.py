"""Users as an operator meets them: the file, logging in, reloads, and clusters."""

import json
import re

import pytest

import harness
import memcached_client
from clusters import SECRET, Cluster, secret_file
from python_package import pykvd
from users import ADMIN, RULES, Users


@pytest.fixture
def users(tmp_path):
    return Users(tmp_path)


@pytest.fixture
def node(make_kvd, users):
    return make_kvd({"listen": harness.free_endpoint(), "rdma.enable": False, **users.settings})


def test_a_denial_is_explained_counted_and_logged_with_the_address(node, users):
    harness.kvctl(node.tcp, "--user", "web", "--secret-file", users.secret_file("web"),
                  "put", "web:k", "v")
    for words, cause in ((["get", "pay:\x1b"], b"outside the user's prefix"),
                         (["put", "web:k", "w"], b"read-only"), (["keys", "pay:"], b"prefix"),
                         (["clear", "--yes"], b"read-only")):
        errors = harness.kvctl(node.tcp, *words, env=users.env("viewer"), status=3).stderr
        assert b"access denied" in errors and cause in errors and b'"viewer"' in errors
    assert node.stats()["ops_denied"] >= 4
    assert re.search(r'denied the user "viewer" at 127.0.0.1:\d+ .* "pay:\\x1b"', node.log())


@pytest.mark.parametrize("link", ["tcp", "tls", "socket"])
def test_a_wrong_name_and_a_wrong_secret_look_the_same(node, users, link):
    answers = {harness.kvctl(getattr(node, link), "ping", "--user", name, "--secret-file",
                             users.secret_file(owner), status=3).stderr
               for name, owner in (("web", "report"), ("nobody", "report"), ("web", ADMIN),
                                   ("nobody", ADMIN))}
    assert len(answers) == 1 and b"name or secret is wrong" in answers.pop()
    assert node.stats()["sessions_denied"] == 4
    assert re.search(r'refused a client on \w+ from .+, as the user "nobody"', node.log())


def test_a_name_that_cannot_work_is_refused_before_dialling(node):
    for name, status, cause in (("web", 3, b"needs its secret"), ("a b", 2, b"cannot name a user"),
                                ("", 2, b"is empty")):
        assert cause in harness.kvctl(node.tcp, "ping", "--user", name, status=status).stderr


def test_a_reload_ends_a_removed_users_sessions_and_changes_the_others_rules(node, users):
    with pykvd.Client(node.tcp, **users.keywords("web")) as web, \
            pykvd.Client(node.tls, **users.keywords("loader")) as loader:
        web.put("web:k", b"v")
        loader.put("pay:k", b"v")
        users.write({"loader": (b"pay:", False), "new": (b"new:", True)})
        assert 'the user "web" is removed' in node.reload()
        harness.wait_until(lambda: node.stats()["sessions_tcp"] == 1)
        with pytest.raises(pykvd.Denied, match="name or secret"):
            web.get("web:k")
        assert loader.get("pay:k") == b"v" and loader.client_stats()["reconnects"] == 0
        for call in (lambda: loader.put("pay:k", b"w"), lambda: loader.get("web:k")):
            with pytest.raises(pykvd.Denied):
                call()
    harness.kvctl(node.tcp, "put", "new:k", "v", env=users.env("new"))


def test_a_users_secret_changes_while_its_client_runs(node, users, tmp_path):
    own = secret_file(tmp_path, users.secret_file("web").read_bytes(), "the client's copy")
    new = secret_file(tmp_path, b"a new secret for web", "new")
    with pykvd.Client(node.tcp, user="web", secret_file=own) as client:
        users.write({"web": RULES["web"]}, f'second_secret_file = "{new}";')
        node.reload()
        for path in (own, new):
            harness.kvctl(node.tls, "ping", "--user", "web", "--secret-file", path)
        users.secret_file("web").write_bytes(new.read_bytes())
        users.write({"web": RULES["web"]})
        node.reload()
        harness.kvctl(node.tcp, "ping", "--user", "web", "--secret-file", own, status=3)
        client.put("web:k", b"the open session goes on")
        own.write_bytes(new.read_bytes())
        node.restart()
        assert client.get("web:k") is None


ONE = '{ name = "web"; secret_file = "SECRET"; prefix = "web:"; read_only = true; }'
OTHER = '{ name = "b"; secret_file = "SECRET"; }'
CLEAN = f"users = (\n  {ONE},\n  {OTHER}\n);\n"


def save(users, text):
    data = text if isinstance(text, bytes) else text.encode()
    users.file.write_bytes(data.replace(b"SECRET", bytes(users.secret_file("web"))))


def test_the_file_reads_the_same_however_it_was_saved(node, users):
    node.ctl("put", "web:k", "v")
    for text in (CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\r"), "\ufeff" + CLEAN,
                 CLEAN.rstrip(";\n"), CLEAN.replace(" ", "\t"), CLEAN.replace(" ", "\u00a0"),
                 CLEAN.replace('"', "'"), CLEAN.replace("},", "}"), CLEAN.replace("}\n", "},\n"),
                 CLEAN.replace("},", "};"), CLEAN.replace("(", "[").replace(")", "]"),
                 CLEAN.replace(";", "\n"), CLEAN.replace("; ", ", "), CLEAN.replace(" = ", ": "),
                 CLEAN.replace("true", "True"), CLEAN.replace("true", '"true"'),
                 CLEAN.replace("(\n", "( # caf\u00e9 }\n/* { */\n").replace("\n)", " // )\n\n)"),
                 b"# caf\xe9\n" + CLEAN.encode()):
        save(users, "users = ();")
        assert "not reloaded" not in node.reload()
        save(users, text)
        assert "not reloaded" not in node.reload(), text
        for words, status in ((["get", "web:k"], 0), (["get", "web"], 3), (["del", "web:k"], 3)):
            harness.kvctl(node.tcp, *words, env=users.env("web"), status=status)
        node.restart().ctl("put", "web:k", "v")
    assert 'the users "web" and "b" have the same secret' in node.log()


BAD_FILES = [
    ("", 1, "users = ();"),
    (CLEAN[:-4], 1, "list is not closed"),
    (CLEAN[:30], 2, "expected = and a value"),
    (CLEAN.replace("true; }", "true;"), 2, "expected a setting"),
    (CLEAN.replace("read_only", "readonly"), 2, 'unknown field "readonly"'),
    (CLEAN.replace("true", "ture"), 2, "read_only"),
    (CLEAN.replace('"b"', '"web"'), 3, "on line 2 already"),
    (CLEAN.replace('"b"', '"b c"'), 3, "cannot name a user"),
    (CLEAN.replace('name = "b";', ""), 3, "has no name"),
    (CLEAN.replace('"b"; secret_file = "SECRET"', '"b"'), 3, "has no secret_file"),
    (CLEAN.replace('"b"; secret_file = "SECRET', '"b"; secret_file = "SECRET.gone'), 3, "read it"),
    (CLEAN.replace('"web:"', '["web:", "www:"]'), 2, "takes one value"),
    (CLEAN.replace('"web:"', '"web:"; prefix = "www:"'), 2, "duplicate"),
    (CLEAN.replace('"web:"', f'"{"w" * 257}"'), 2, "at most 256 bytes"),
    (CLEAN.replace('"web:"', "\u201cweb:\u201d"), 2, "typographic"),
    (CLEAN.replace("users", "user"), 1, 'unknown setting "user"'),
    (f"users = {ONE};", 1, "takes a list"),
    ('users = ("web");', 1, "each user is a group"),
    (CLEAN.encode("utf-16"), 1, "UTF-8"),
    ("users = (\n" + "".join(OTHER.replace('"b"', f'"u{n}"') + "\n" for n in range(257)) + ")",
     258, "more than 256"),
]


def test_a_bad_file_names_its_line_and_leaves_the_old_users(node, users):
    for text, line, cause in BAD_FILES:
        save(users, text)
        said = node.reload()
        assert "not reloaded" in said and f"users.conf:{line}: " in said and cause in said, text
        harness.kvctl(node.tcp, "ping", env=users.env("report"))
    node.stop()
    assert "users.conf:258: " in node.refused()


def test_settings_that_would_bypass_the_rules_are_refused(make_kvd, users):
    front = {"memcached.listen": harness.free_endpoint()}
    for settings, cause in (({"auth.secret_file": None}, "set auth.secret_file"),
                            ({"auth.allow_anonymous": True}, "giving no name"),
                            ({"auth.secret_file": users.secret_file("web")}, "own secret"),
                            (front, "set memcached.user"),
                            ({**front, "memcached.user": "nobody"}, 'no user "nobody"')):
        assert cause in make_kvd({**users.settings, **settings}, start=False).refused()


def test_a_reload_cannot_bypass_them_either(make_kvd, users, tmp_path):
    file, port = tmp_path / "kvd.conf", harness.free_port()
    base = f'memcached.listen = 127.0.0.1:{port}; auth.secret_file = "{users.secret_file(ADMIN)}";'
    whole = base + f'auth.users_file = "{users.file}"; memcached.user = "web";'
    file.write_text(base)
    node = make_kvd(args=["-c", file])
    node.port = port
    for text, cause in ((whole, "restart kvd"), ("", "cannot remove it")):
        file.write_text(text)
        assert re.search(f"not reloaded.*{cause}", node.reload())

    file.write_text(whole)
    node.restart()
    users.write({"web": (b"", False)})
    node.reload()
    assert b"denied" in memcached_client.exchange(node, memcached_client.store(b"web:k", b"v"))
    file.write_text(base)
    assert re.search('not reloaded.*no user "web"', node.reload())


def check_reaches_every_node(address, users):
    keys = {f"web:{n}".encode(): b"v" for n in range(60)}
    with pykvd.Client(address, **users.keywords("web")) as client:
        client.put_many(keys)
        assert set(client.keys()) == set(keys)
        with pytest.raises(pykvd.Denied):
            client.put("pay:k", b"w")
        assert client.clear("") == len(keys)
    shown = json.loads(harness.kvctl(address, "cluster", "--json", env=users.env("web")).stdout)
    assert [member["state"] for member in shown["members"]] == ["up"] * 3


def test_a_user_reaches_a_fixed_cluster_through_any_member(make_kvd, memcached, users):
    cluster = Cluster(make_kvd, [memcached], secret=users.secret_file(ADMIN),
                      settings=users.settings)
    cluster.wait_until_whole()
    cluster.ctl("put", "pay:k", "v")
    for address in (cluster.nodes["a"].tcp, cluster.nodes["b"].tls):
        check_reaches_every_node(address, users)
    assert cluster.ctl("keys").stdout == b"pay:k\n"
    assert b"nodes' addresses" in cluster.ctl("ping", env=users.env("web"), status=2).stderr


def test_a_user_reaches_a_managed_cluster_and_cannot_change_it(make_managed, users):
    cluster = make_managed(settings=users.settings).start()
    cluster.ctl("put", "pay:k", "v")
    check_reaches_every_node(cluster.tcp, users)
    for words in (["replicas", "1"], ["remove", "c"], ["lease", "5s"]):
        result = harness.kvctl(cluster.tcp, "cluster", *words, env=users.env("loader"), status=3)
        assert b"only the administrator" in result.stderr
    assert cluster.ctl("keys").stdout == b"pay:k\n" and SECRET.decode() not in cluster["a"].log()
