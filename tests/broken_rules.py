"""broken_rules.py BUILD [RULE...]: breaks each rule of replication, and sees the simulator fail.

A break replaces part of one line in a copy of a source file, so the product needs no hook for it.
"""

import pathlib
import subprocess
import sys
from typing import NamedTuple

ROOT = pathlib.Path(__file__).resolve().parent.parent
MOST_SEEDS = 5000


class Break(NamedTuple):
    name: str  # the rule's number, and a letter if it can be broken in several ways
    effect: str
    path: str
    old: str
    new: str

    def source(self) -> str:
        text = (ROOT / self.path).read_text()
        if text.count(self.old) != 1:
            raise ValueError(f"{self.path} must have this exactly once: {self.old}")
        return text.replace(self.old, self.new)


LEAD = "daemon/partition/lead.c"
HOLDINGS = "daemon/replicate/holdings.c"
BACKUP = "daemon/replicate/backup.c"
AGENT = "daemon/cluster/agent.c"
JOINING = "daemon/cluster/joining.c"
MENDING = "daemon/cluster/mending.c"
CALLS = "daemon/cluster/calls.c"

BREAKS = [
    Break("1a", "a worker checks its leases by the time at which its turn began", HOLDINGS,
          "replicator->worker->server->config.lease_ns();",
          "replicator->worker->server->config.lease_ns() + replicator->worker->now_ns"
          " - replicator->worker->server->config.now_ns();"),
    Break("1b", "leases are counted on a clock that stops in a suspend", "daemon/serve/server.c",
          "= config->lease_ns ? config->lease_ns", "= false ? config->lease_ns"),
    Break("1c", "a primary serves without its witness's lease", HOLDINGS,
          "return !holding->has_witness ||", "return true ||"),
    Break("1d", "a shorter lease counts before the longer ones have run out",
          "daemon/cluster/planner.c", "&& sight->old_leases_over", ""),
    Break("2a", "a hit counts as proof of ownership", LEAD,
          "if (!lead_is_open(lead, slot))",
          "if (!lead_is_open(lead, slot) && !store_peek(partition->hot.store, lookup, item))"),
    Break("2b", "a node counts the keys that it only backs up", "daemon/partition/partition.c",
          "partition->hot.lead->led_keys", "stats.keys"),
    Break("2c", "a scan lists the keys that a node only backs up", LEAD,
          "return !slot_set_has(scan->slots, lead_slot_of(scan->lead, key)) ||", "return"),
    Break("2d", "a cache's clear leaves the keys that only backups have", LEAD,
          "head->has_holes |= !of_backups && lead->has_holes[slot];", ""),
    Break("2e", "a cache's clear counts the keys that it removes at their backups", LEAD,
          "status == STATUS_OK ? STATUS_NOT_FOUND : status", "status"),
    Break("2f", "a scan forgets how far it had come with a slot that moves",
          "client/lib/api/scan_slots.c",
          "is_clear(scan) || state->pass.reached.cursor == 0", "true"),
    Break("3a", "a copy keeps its standing after any crash", JOINING,
          "agent->config.syncs_always ? COPY_RESTARTED : COPY_PARTIAL", "COPY_RESTARTED"),
    Break("3b", "an incomplete copy leads while a better one is away", MENDING,
          "better < state;", "false;"),
    Break("3c", "--force does not wait out the dead node's leases", MENDING,
          "member_has(&sight->lapsed_before_restart, slot_primary(slot))", "true"),
    Break("4", "backups remember no doubts", BACKUP, "stamp->doubtful != 0 &&", "false &&"),
    Break("5a", "a primary keeps an expiry to itself", LEAD,
          "expirations++;\n    send_removal(partition, slot, lookup);", "expirations++;"),
    Break("5b", "a primary keeps an eviction to itself", LEAD, "if (sends)", "if (!evicts)"),
    Break("5c", "a copy that has dropped keys keeps a miss to itself", LEAD,
          "if (!partition->hot.lead->has_holes[partition->slot])", "if (true)"),
    Break("5d", "a backup expires keys by its own clock", LEAD,
          "(!sends && !evicts)", "(!sends && !evicts && lead->leads[slot])"),
    Break("6", "a node does not empty a slot that it loses or gains", HOLDINGS,
          "holding->must_empty = lead->keys[number] > 0;", ""),
    Break("7a", "a learner is not told the highest version", BACKUP,
          "partition_skip_versions(replicator->partition, next_version);", ""),
    Break("7b", "the map's floor on versions is ignored", HOLDINGS,
          "partition_skip_versions(replicator->partition, map->version_floor);", ""),
    Break("8", "a node that hears nobody blames the others at once", "daemon/cluster/sight.c",
          "if (2 * heard >= member_total(&members))", "if (true)"),
    Break("9a", "heartbeats go on while the workers hang", AGENT,
          "is_healthy = workers_run &&", "is_healthy ="),
    Break("9b", "heartbeats go on while the disk hangs", AGENT,
          "!atomic_load(&agent->disk_hangs)", "true"),
    Break("10a", "a lane serves a slot that it has just refused", HOLDINGS,
          "serves ? holding->term :", "serves ? 0 :"),
    Break("10b", "a handle's older session lives on", "daemon/serve/managed.c",
          "        end_older_session(lane);", ""),
    Break("10c", "a backup takes changes from a primary's older session", BACKUP,
          "stamp->session < (*source)->session", "false"),
    Break("11a", "a node goes back to the map of a restored etcd", CALLS,
          "map ? map->epoch < agent->map->epoch :", "map ? false :"),
    Break("11b", "a node forgets the map on its disk", JOINING,
          "    if (note.tentative)", "    if (true)"),
    Break("11c", "a node opens the directory of another cluster", JOINING,
          "noted.tentative ? 0 : noted.cluster_id", "0"),
    Break("11d", "a node opens the directory of a single node", JOINING,
          "status = has_files &&", "status = false &&"),
    Break("11e", "an agent joins with the directory of another cluster", CALLS,
          "agent->note.is_tentative ? 0 : agent->note.cluster_id", "0"),
    Break("11f", "an agent joins with the keys of a single node", JOINING,
          "if (agent->note.has_keys)", "if (false)"),
    Break("11g", "a node proposes as soon as a restored etcd is back", CALLS,
          "return !starts_alone && contacts_all_have_map(agent, agent->etcd.found_ns);",
          "return !starts_alone;"),
]


def is_caught(build: str, broken: Break) -> bool:
    copy = ROOT / build / f"broken/{broken.name}.c"
    copy.parent.mkdir(exist_ok=True)
    copy.write_text(broken.source())
    simulator = f"{build}/broken/{broken.name}.simulator"
    subprocess.run(["make", "-s", simulator], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    result = subprocess.run([ROOT / simulator, "managed", "1", str(MOST_SEEDS)],
                            capture_output=True, text=True, check=False)
    (ROOT / simulator).unlink()
    print(f"{broken.name:>3} {broken.effect}")
    if result.returncode == 0:
        print(f"    NOT CAUGHT in {MOST_SEEDS} seeds", flush=True)
        return False

    # The judge's last words come before the seed. A failed assertion is on standard error.
    *said, replay = result.stdout.splitlines()
    seed = replay.split()[1]
    if subprocess.run([ROOT / build / "tests/simulator", "managed", seed, "1"],
                      capture_output=True, check=False).returncode != 0:
        print(f"    NOT CAUGHT: seed {seed} fails without the break too", flush=True)
        return False
    print(f"    caught by seed {seed}: {(said or result.stderr.splitlines() or ['a crash'])[-1]}",
          flush=True)
    return True


def main(build: str, *rules: str) -> int:
    chosen = [broken for broken in BREAKS
              if not rules or {broken.name, broken.name.rstrip("abcdefg")} & set(rules)]
    if not chosen:
        sys.exit(f"no such rule; there are {' '.join(broken.name for broken in BREAKS)}")
    caught = sum(is_caught(build, broken) for broken in chosen)
    print(f"{caught} of {len(chosen)} caught")
    return 0 if caught == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
