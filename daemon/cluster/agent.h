/*
 * What makes a server a member of a managed cluster. The agent keeps the map, trades heartbeats and
 * leases with the other members, tells the workers which slots to serve and to copy, and proposes
 * the next map. docs/replication.md has the protocol.
 *
 * It has no thread, clock or I/O of its own. Its host runs it on one loop, and does its calls to
 * etcd and to the disk:
 *
 *     server_open, storage_open, agent_open, server_start,
 *     agent_step after anything that the loop has run, and at the time that it last returned,
 *     for a planned stop: agent_begin_stop, and more steps until agent_phase() allows it,
 *     server_end_sessions, server_stop, agent_last_note, agent_close, storage_stop
 *
 * Threads: that loop's, or any one while neither it nor the workers run.
 */
#pragma once

#include "client/lib/dial/environment.h"
#include "daemon/serve/server.h"
#include "proto/placement/slots.h"

/* The map's key in etcd is only ever read, or replaced on the condition that it is unchanged. */
struct etcd_call {
    struct bytes wanted;   /* empty for a read */
    struct bytes expected; /* the value to replace, or empty if the key must be absent */
};

enum etcd_outcome {
    ETCD_SWAPPED,
    ETCD_READ,     /* a read, or a swap that its condition stopped. An absent key gives no bytes */
    ETCD_NOT_DONE, /* it has certainly changed nothing, and never will */
    ETCD_UNKNOWN   /* it may have taken effect, or may yet */
};

/* In place of a worker's index. */
#define AGENT_THREAD UINT32_MAX

/* None of these may call the agent. */
struct agent_host {
    /* Starts a call, whose bytes last until agent_take_etcd(). One is under way at a time. */
    void (*call_etcd)(struct agent_host *host, const struct etcd_call *call);

    /* Starts note_store(). The bytes last until agent_note_stored(). NULL with no storage.dir. */
    void (*store_note)(struct agent_host *host, struct bytes note);

    /* The world in which a worker, or the agent, dials the other members. NULL: the real one. */
    struct environment *(*environment)(struct agent_host *host, uint32_t worker);
};

struct agent_config {
    struct agent_host *host;
    struct server *server; /* opened with `managed` */
    struct loop *loop;
    struct credentials credentials; /* for other members; with the server's keyring */

    const char *zone;     /* or "" */
    const char *address;  /* where others reach this node, as for kvd_connect() */
    const char *map_name; /* for messages: which key of which etcd, already escaped */
    uint32_t min_copies;  /* 0: one fewer than the map's replicas, and at least 1 */
    uint64_t replace_after_ns;
    uint64_t hand_over_ns; /* the longest that it waits for others to take its slots, at a stop */

    /* These count only if this node founds the cluster. */
    uint32_t replicas;
    uint32_t lease_ms;
    uint32_t slot_count;

    struct bytes note; /* from note_load(), or empty; borrowed for agent_open() */
    bool syncs_always; /* storage.sync = "always" */
};

struct agent;

/* The strings of the config must outlive it. */
enum status agent_open(const struct agent_config *config, struct agent **opened, struct error *err);

/* The workers must have stopped, and so must any call to etcd or to the disk. */
void agent_close(struct agent *agent);

/* Returns when to call it again, on the clock of the server's now_ns(). */
uint64_t agent_step(struct agent *agent);

/* value goes with ETCD_READ, and why with the two failures. Both are borrowed for the call. */
void agent_take_etcd(struct agent *agent, enum etcd_outcome outcome, struct bytes value,
                     const struct error *why);

/* failure is NULL if the note is on the disk. */
void agent_note_stored(struct agent *agent, const struct error *failure);

/* Any thread: whether the disk hangs. While it does, the node lets others take its place. */
void agent_set_disk_hangs(struct agent *agent, bool hangs);

/*
 * STATUS_OK once this node is in the map, and STATUS_PENDING until then, with what it waits for.
 * Any other status is final, at a start or later: the node serves nothing, and kvd must log *err
 * and exit. Of those, only STATUS_CANCELLED is no failure: the node has been removed.
 */
enum status agent_status(const struct agent *agent, struct error *err);

/* Any thread: has the node take on nothing more, and give its slots to the others. */
void agent_begin_stop(struct agent *agent);

enum agent_phase {
    AGENT_CATCHES_UP, /* since its start or a failure, it has not had all its copies in sync */
    AGENT_IN_SYNC,
    AGENT_HANDS_OVER,
    AGENT_MAY_STOP
};

/* *lacking is the number of slots of which it should have a copy in sync, and has none. */
enum agent_phase agent_phase(const struct agent *agent, uint32_t *lacking);

/* The newest map that it has, or NULL. It lasts until the next call that changes the agent. */
const struct slot_map *agent_map(const struct agent *agent);

/* Whether that map's member answers this node's heartbeats, or is this node. */
bool agent_hears(const struct agent *agent, uint32_t member);

/*
 * The note that says that this run ended cleanly, for note_store() once storage_stop() has
 * succeeded. The caller frees its data. It is empty if there is nothing to store.
 */
struct bytes agent_last_note(const struct agent *agent);

/*
 * For a host that can ask etcd before it opens storage.dir, which then stays untouched: whether a
 * node with this note may join the cluster whose map is `value`. Either may be empty. has_files
 * says that the directory's files hold changes, and not just the headers that a start leaves. The
 * agent makes the same checks again.
 */
enum status agent_check_start(const struct secret_pair *secrets, const char *map_name,
                              const char *node, struct bytes note, bool has_files,
                              struct bytes value, struct error *err);
