/*
 * A deterministic simulator: the real library and up to three real nodes in one thread, on a
 * virtual network. Each node has a clock and a disk of its own. One seed decides everything.
 */
#pragma once

#include "client/lib/api/connect.h"
#include "daemon/persist/storage.h"
#include "daemon/serve/server.h"
#include "tests/support/history.h"
#include "tests/support/virtual_disk.h"

enum { SIM_NODES = 3, SIM_WORKERS = 3, SIM_CLIENTS = 3, SIM_KEYS = 24, SIM_COUNTERS = 3 };
enum { SIM_TIMEOUT_MS = 400, CLOCK_MOST_STEPS = 128 };

/* The lines of the history, after one for each client. */
enum { LINE_SCANS = SIM_CLIENTS, LINE_CLEARS, LINE_NODES };

/* What happened over all seeds, to show that each fault really strikes. */
/* clang-format off */
#define SIM_TALLIES(X) \
    X(operations) X(large_values) X(unknown_outcomes) X(refused_full) X(refused_disk) X(dropped) \
    X(duplicated) X(torn) X(retransmits) X(failed_moves) X(failed_allocations) X(failed_calls) \
    X(crashes) X(power_losses) X(clean_restarts) X(stalls) X(killed_clients) X(evictions) \
    X(cleaned_bytes) X(compactions) X(lossy_crashes) X(clock_steps) X(scans) X(clears) \
    X(waits_in_line)
/* clang-format on */

struct tallies {
#define AS_FIELD(name) uint64_t name;
    SIM_TALLIES(AS_FIELD)
#undef AS_FIELD
};

/* Each is in 1024ths, and all are 0 once the faults stop. */
struct faults {
    uint32_t drop;
    uint32_t duplicate;
    uint32_t delay;
    uint32_t tear;
    uint32_t move;
    uint32_t allocation;
};

struct node_clock {
    uint64_t boot_ns;
    uint64_t rate_ppm;
    bool went_back;
    uint32_t step_count;
    struct {
        uint64_t at_ns;
        uint64_t offset_ms;
    } steps[CLOCK_MOST_STEPS];
};

/* Its times are true ones, except in calls to its server. */
struct sim_node {
    struct node_clock clock;
    struct virtual_disk *disk; /* or NULL */
    uint64_t disk_slowness_ns;

    struct server *server; /* NULL while it is down */
    struct storage *storage;
    struct storage_worker parts[SIM_WORKERS];
    uint32_t last_workers;
    uint64_t turn_ns[SIM_WORKERS];
    uint64_t write_ns[SIM_WORKERS];
    uint64_t paused_until_ns;

    uint64_t started_ns;
    uint64_t calm_since_ns;
    uint64_t safe_until_ns; /* with "second", the writes that were answered by then are on disk */
};

struct sim {
    uint64_t seed;
    uint64_t random;
    uint64_t now_ns;
    struct faults faults;
    struct tallies tallies;

    size_t memory;
    bool evict;
    bool persistent;
    enum storage_mode mode;
    uint32_t frame_size;
    uint32_t key_count;
    struct members members;
    struct sim_node nodes[SIM_NODES];
    struct sim_node *running; /* the node whose clock the daemon's code reads */
};

#define EACH_NODE(node)                                                                            \
    for (struct sim_node * (node) = sim.nodes; (node) < sim.nodes + sim.members.count; (node)++)

extern struct sim sim;

uint64_t sim_below(uint64_t limit);

static inline bool sim_chance(uint32_t in_1024)
{
    return in_1024 > 0 && sim_below(1024) < in_1024;
}

bool sim_fill(void *out, size_t size);

/* Prints the message and the command that replays the seed, and exits. */
_Noreturn void sim_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define SIM_CHECK(condition)                                                                       \
    ((condition) ? (void)0 : sim_fail("%s:%d: %s", __FILE__, __LINE__, #condition))

/* allocations.c. The simulator's own memory never fails, and counts towards leaks like any. */
void *sim_alloc(size_t size);
int64_t sim_live_allocations(void);

/* clock.c */
struct wall_range {
    uint64_t least_ms;
    uint64_t most_ms;
};

void clock_begin(struct node_clock *clock);
uint64_t clock_local_ns(const struct node_clock *clock);
uint64_t clock_true_ns(const struct node_clock *clock, uint64_t local_ns); /* when it shows that */
uint64_t clock_wall_ms(const struct node_clock *clock);
void clock_step(struct node_clock *clock, int64_t by_ms);
struct wall_range clock_wall_range(const struct node_clock *clock, uint64_t from_ns,
                                   uint64_t to_ns);

/* node.c */
void node_begin(struct sim_node *node);
void node_end(struct sim_node *node);
void node_start(struct sim_node *node);
void node_stop(struct sim_node *node, bool cleanly);
void node_pause(struct sim_node *node, uint64_t until_ns);
void node_trouble_disk(struct sim_node *node);
void node_mend_disk(struct sim_node *node);
void node_settle(struct sim_node *node); /* leaves it running on a sound disk */
void node_check_idle(struct sim_node *node);

/* threads.c */
void threads_start(struct sim_node *node);
void threads_wake_writer(struct sim_node *node, uint32_t worker);
void threads_poke_worker(struct sim_node *node, uint32_t worker, bool wakes);

/* Runs the nodes and the network until then, or until *interrupt is set. */
void sim_run(uint64_t until_ns, const bool *interrupt);

/* network.c */
struct wire;

enum packet_kind {
    PACKET_CONTROL_UP,
    PACKET_CONTROL_DOWN,
    PACKET_HANG_UP,
    PACKET_HANG_DOWN,
    PACKET_WAKE_UP,
    PACKET_WAKE_DOWN,
    PACKET_MOVE,
    /* These may be lost, repeated and reordered. */
    PACKET_WRITE,
    PACKET_NUDGE,
    PACKET_REPLY
};

struct packet {
    struct packet *next;
    uint64_t due_ns;
    struct wire *wire;
    enum packet_kind kind;
    uint64_t words; /* of a WRITE: bit n says whether the 8-byte words n, n + 64... arrive */
    size_t size;
    uint8_t data[];
};

void network_send(struct wire *wire, enum packet_kind kind, struct bytes data);
uint64_t network_next_ns(void);
void network_deliver_next(void);
void network_clear(void);

/* link.c: both ends of a session, as on RDMA or as on shared memory. */
enum status wire_dial(struct sim_node *node, bool lossy, bool *news, struct link **link,
                      struct error *err);
void wire_take_packet(struct packet *packet); /* frees it, now or later */
uint64_t *wire_ordered_ns(struct wire *wire, bool up);
void wires_cut(const struct sim_node *node); /* it is dying: nothing more leaves it */
void wires_free(void);

/* keys.c */
void keys_begin(uint32_t count);
struct bytes key_bytes(uint32_t key);
int key_find(struct bytes bytes); /* or -1 */
struct sim_node *key_node(uint32_t key);

/* events.c */
struct event *events_begin(uint32_t line, uint32_t key, enum action action);
void events_end(struct event *event, kvd_status status);
const struct event *events_find(uint64_t id);
void events_befall_keys(const struct sim_node *node, enum action action);

/* The node's writes that began and ended between these times can no longer be lost. */
void events_are_safe(const struct sim_node *node, uint64_t from_ns, uint64_t to_ns);

/* Fails unless each key's history is right. Then forgets them. */
void events_check(void);

/* scans.c. One scan is under way at a time, and goes on with the handle that began it. */
void scans_go_on(kvd_client *handle);
void scans_forget(const kvd_client *handle);
void scans_clear(kvd_client *handle);

/* clients.c */
void clients_begin(void);
void clients_act(void);
void clients_kill_one(void);
void clients_add_ballast(void);
void clients_drain(void);

/* Starts more large puts than a node has room for. The second also sees that a cache takes all. */
void clients_crowd(void);
void clients_check_crowd_is_served(void);

void clients_check_all_works(void);
void clients_end(void);
