"""Debian's memcached clients and tools, with their default settings, against kvd."""

import json
import subprocess

import pylibmc
import pymemcache
import pytest

import harness
from memcached_client import exchange, found, serve, store

MEMCACHED_TOOL = "/usr/share/memcached/scripts/memcached-tool"
KEYS = sorted(f"key{i}" for i in range(500))


@pytest.fixture
def server(make_kvd):
    kvd = serve(make_kvd)
    kvd.endpoint = f"127.0.0.1:{kvd.port}"
    return kvd


@pytest.fixture
def filled(server):
    exchange(server, *(store(key.encode(), b"value") for key in KEYS))
    return server


def tool(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True,
                            timeout=harness.TIMEOUT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def php(server, code, *settings):
    """Runs code that has a Memcached in $m, and returns what it prints, read as JSON."""
    start = f"$m = new Memcached; $m->addServer('127.0.0.1', {server.port});"
    options = [word for setting in settings for word in ("-d", setting)]
    return json.loads(tool("php", *options, "-r", start + code))


@pytest.mark.parametrize("protocol", ["-a", "-b"])
def test_memccapable_passes(server, protocol):
    report = tool("memccapable", protocol, "-t", 30, "-h", "127.0.0.1", "-p", server.port)
    assert "All tests passed" in report


@pytest.mark.parametrize("protocol", [[], ["--binary"]])
def test_memcstat_reads_every_report(filled, protocol):
    def memcstat(*options):
        return tool("memcstat", f"--servers={filled.endpoint}", *protocol, *options)

    assert "cmd_set: 500" in memcstat()
    assert "items:1:number: 500" in memcstat("--args=items")
    assert "1:used_chunks: 500" in memcstat("--args=slabs")
    assert "lru_crawler: yes" in memcstat("--args=settings")
    assert "sizes_status: disabled" in memcstat("--args=sizes")
    assert "Number of Servers Analyzed" in memcstat("--analyze")


def test_memcdump_lists_the_keys(filled):
    assert sorted(tool("memcdump", f"--servers={filled.endpoint}").split()) == KEYS


def test_memcached_tool_lists_and_dumps(filled, make_kvd):
    def run(*mode):
        return tool(MEMCACHED_TOOL, filled.endpoint, *mode)

    assert sorted(line.split()[0] for line in run("keys").splitlines()) == [
        "key=" + key for key in KEYS]
    assert len(run("keys", 7).splitlines()) == 7
    assert run("display").splitlines()[1].split()[4] == "500"
    assert "curr_items" in run("stats") and "maxbytes" in run("settings")
    assert "disabled" in run("sizes")

    copy = serve(make_kvd)
    assert exchange(copy, run("dump").replace("\n", "\r\n").encode()) == b"STORED\r\n" * 500
    assert exchange(copy, b"get key7\r\n") == found(b"key7", b"value") + b"END\r\n"


def test_pymemcache_finds_the_keys_by_their_class_and_survives_refusals(filled):
    cache = pymemcache.Client(("127.0.0.1", filled.port), timeout=harness.TIMEOUT)
    classes = {name.split(b":")[1].decode() for name in cache.stats("items")}
    assert sorted(key.decode() for number in classes
                  for key in cache.stats("cachedump", number, "0")) == KEYS
    assert cache.stats("detail", "on") == cache.stats("detail", "dump") == {}
    assert cache.version().split()[0] == b"1.6.18"
    with pytest.raises(pymemcache.MemcacheUnknownCommandError):
        cache.cache_memlimit(64)
    assert cache.get("key1") == b"value"


@pytest.mark.parametrize("binary", [False, True])
def test_pylibmc(server, binary):
    cache = pylibmc.Client([server.endpoint], binary=binary, behaviors={
        "cas": True, "tcp_nodelay": True, "_poll_timeout": harness.TIMEOUT * 1000})
    many = {f"key{i}": [i, "x" * (i * 30)] for i in range(300)}
    assert cache.set_multi(many) == []
    assert cache.get_multi([*many, "absent"]) == many
    assert cache.set("text", "é" * 200000, min_compress_len=1) and cache["text"] == "é" * 200000
    assert cache.add("n", 1) and not cache.add("n", 2)
    assert (cache.incr("n", 9), cache.decr("n")) == (10, 9)
    value, unique = cache.gets("n")
    assert cache.cas("n", value + 1, unique) and not cache.cas("n", 0, unique)
    assert cache.touch("n", 100) and cache.delete("n")
    with pytest.raises(pylibmc.NotFound):
        cache.incr("n")
    with pytest.raises(pylibmc.TooBig):
        cache.set("big", bytes(2 << 20))
    assert int(cache.get_stats()[0][1]["curr_items"]) == 301
    assert cache.flush_all() and cache.get("key3") is None


def test_php_lists_the_keys(filled):
    keys, versions = php(filled, "echo json_encode([$m->getAllKeys(), $m->getVersion()]);")
    assert sorted(keys) == KEYS and versions == {filled.endpoint: "1.6.18"}


def test_php_keeps_sessions(server):
    def visit(change):
        return php(server, f"session_id('abc'); session_start(); {change};"
                   "echo json_encode($_SESSION['visits'] ?? 0);", "session.use_cookies=0",
                   "session.save_handler=memcached", f"session.save_path={server.endpoint}")

    count = "$_SESSION['visits'] = ($_SESSION['visits'] ?? 0) + 1"
    assert [visit(count), visit(count), visit("")] == [1, 2, 2]
    assert server.ctl("keys").stdout == b"memc.sess.key.abc\n"
    visit("session_destroy()")
    assert visit("") == 0


@pytest.mark.parametrize("binary", ["false", "true"])
def test_php_swaps_with_the_unique_that_it_read(server, binary):
    assert php(server, f"""
        $m->setOption(Memcached::OPT_BINARY_PROTOCOL, {binary});
        $m->setMulti(['a' => [1, 2], 'n' => 5]);
        $unique = $m->get('a', null, Memcached::GET_EXTENDED)['cas'];
        echo json_encode([$m->cas($unique, 'a', 'x'), $m->cas($unique, 'a', 'y'),
                          $m->increment('n', 2), $m->touch('n', 100), $m->getMulti(['a', 'b'])]);
    """) == [True, False, 7, True, {"a": "x"}]


def test_dalli(server):
    assert json.loads(tool("ruby", "-rdalli", "-rjson", "-e", """
        cache = Dalli::Client.new(ARGV[0], socket_timeout: 60)
        large = Random.new(1).bytes(300_000)
        cache.set('large', large)
        cache.multi { 200.times { |i| cache.set("key#{i}", [i]) } }
        cache.set('text', 'b', 0, raw: true)
        cache.append('text', 'c')
        cache.prepend('text', 'a')
        cache.cas('key1') { |old| old + [2] }
        puts JSON.generate([
          cache.get('large') == large, cache.get_multi('key1', 'absent', 'key199'),
          cache.get('text'), cache.add('text', 'x'), cache.fetch('new') { 'made' },
          cache.incr('n', 1, 0, 10), cache.decr('n', 3), cache.incr('absent'),
          cache.touch('n', 100), cache.gat('text', 100), cache.delete('text'),
          cache.stats.values[0]['curr_items'], cache.stats(:items).values[0]['items:1:number'],
          cache.version.values[0].split[0], cache.flush, cache.get('key1')])
    """, server.endpoint)) == [
        True, {"key1": [1, 2], "key199": [199]}, "abc", False, "made", 10, 7, None, True, "abc",
        True, "203", "203", "1.6.18", [True], None]
