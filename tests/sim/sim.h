/*
 * A deterministic simulator: the real library and up to five real nodes in one thread, on a
 * virtual network. Each node has a clock and a disk of its own. One seed decides everything.
 */
#pragma once

#include "client/lib/api/connect.h"
#include "daemon/cluster/agent.h"
#include "daemon/persist/storage.h"
#include "daemon/serve/server.h"
#include "daemon/tier/tier.h"
#include "tests/support/history.h"
#include "tests/support/virtual_disk.h"

enum {
    SIM_NODES = 5,
    SIM_WORKERS = 3,
    SIM_MEMORY = 4 << 20,
    SIM_CLIENTS = 3,
    SIM_KEYS = 24,
    SIM_COUNTERS = 3
};
enum { SIM_TIMEOUT_MS = 400, CLOCK_MOST_STEPS = 128 };

/* How long a managed cluster may take to heal. It shuns a member that keeps failing for 32 s. */
#define HEALING_NS (60 * sim.lease_ns + 40 * NS_PER_S)

/* A writer looks at its disk four times a second, and heartbeats then carry the news. */
#define NOTICE_ROOM_NS (300 * NS_PER_MS + sim.lease_ns)

/* The lines of the history, after one for each client. */
enum { LINE_SCANS = SIM_CLIENTS, LINE_CLEARS, LINE_NODES };

/* The ends of the network's paths, after one for each node. */
enum { PARTY_CLIENTS = SIM_NODES, PARTY_ETCD = PARTY_CLIENTS + SIM_CLIENTS, PARTIES };

/* What happened over all seeds, to show that each fault really strikes. */
/* clang-format off */
#define SIM_TALLIES(X) \
    X(operations) X(large_values) X(attached_puts) X(attached_gets) X(unknown_outcomes) X(refused_full) X(refused_disk) X(dropped) \
    X(duplicated) X(torn) X(retransmits) X(failed_moves) X(failed_allocations) X(failed_calls) \
    X(crashes) X(power_losses) X(clean_restarts) X(stalls) X(killed_clients) X(evictions) \
    X(cleaned_bytes) X(compactions) X(lossy_crashes) X(clock_steps) X(scans) X(clears) \
    X(waits_in_line) X(tier_hits) X(tier_loads) X(tier_drops) X(tier_losses) X(tier_wraps) \
    X(tier_restored)
#define SIM_MANAGED_TALLIES(X) \
    X(wiped_disks) X(hung_disks) X(paused_workers) X(suspends) X(stale_clocks) X(partitions) \
    X(held_frames) X(etcd_outages) X(etcd_lost_answers) X(etcd_late_swaps) X(etcd_restores) \
    X(restore_drills) X(etcd_write_backs) X(maps) X(failovers) X(hand_overs) X(restarted_leaders) \
    X(lossy_leaders) X(learners) X(dropped_copies) X(doubts) X(dead_slots) X(drills) \
    X(compared_copies) X(counted_clears) X(strangers) X(gentle_stops) X(removals) \
    X(forced_removals) X(replacements) X(replica_changes) X(lease_changes) X(empty_leaders) \
    X(killed_sources) X(killed_learners) X(planned_drills) X(maps_under_scans)
/* clang-format on */

struct tallies {
#define AS_FIELD(name) uint64_t name;
    SIM_TALLIES(AS_FIELD)
    SIM_MANAGED_TALLIES(AS_FIELD)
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
    uint32_t etcd; /* a call is slow, or its answer is lost */
};

struct node_clock {
    uint64_t boot_ns;
    uint64_t rate_ppm;
    uint64_t slept_ns; /* in suspends, the last of which may not be over */
    uint64_t wakes_ns;
    bool went_back;
    uint32_t step_count;
    struct {
        uint64_t at_ns;
        uint64_t offset_ms;
    } steps[CLOCK_MOST_STEPS];
};

/* One who dials: a client, or a thread of a node. */
struct caller {
    struct environment environment;
    uint32_t party;
    bool news; /* set when a descriptor of its links would turn readable */
};

enum wire_kind { WIRE_SHARED, WIRE_LOSSY, WIRE_STREAM };

/* What runs a managed node's agent. */
struct sim_host {
    struct agent_host host;
    struct agent *agent; /* NULL while the node is down */
    struct loop loop;
    struct caller callers[SIM_WORKERS + 1]; /* the last is the agent's */
    char address[32];
    char zone[4];
    uint64_t step_ns;
    struct bytes note; /* on its way to the disk */
    uint64_t note_ns;
    bool told_of_hang;
    bool is_stopping;
    bool is_removed;             /* from the map, and it has not joined again */
    bool is_stranger;            /* its directory is not this cluster's */
    uint64_t failed_allocations; /* the tally at the start */
};

struct sim_tier {
    struct virtual_disk *disk; /* or NULL */
    struct disk_tier *running; /* NULL while the node is down */
    uint64_t size;
    uint64_t slowness_ns;
    uint64_t io_ns[2]; /* for each direction */
    uint64_t hung_until_ns;
    bool was_killed; /* in its last start */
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
    uint32_t idle_turns[SIM_WORKERS]; /* since it last found work */
    uint64_t write_ns[SIM_WORKERS];
    uint64_t paused_until_ns;
    uint64_t workers_paused_until_ns;
    uint64_t disk_hung_since_ns;
    uint64_t disk_hung_until_ns;

    /* What a worker's clocks showed just before it was paused; or 0. */
    uint64_t stale_ns[SIM_WORKERS];
    uint64_t stale_unix_ms;

    struct sim_host host;
    struct sim_tier tier;
    enum copy_state worst_standing; /* the least that any of its stops has left its copies worth */

    uint64_t started_ns;
    uint64_t calm_since_ns;
    uint64_t safe_until_ns; /* with "second", the writes that were answered by then are on disk */
};

struct sim {
    uint64_t seed;
    uint64_t random;
    uint64_t now_ns;
    bool traces;
    struct faults faults;
    struct tallies tallies;

    size_t memory;
    bool evict;
    bool tier; /* every node has a disk tier */
    bool persistent;
    enum storage_mode mode;
    uint32_t frame_size;
    uint32_t key_count;
    struct members members;
    uint64_t blocked_until_ns[PARTIES][PARTIES]; /* by sender and receiver */
    uint64_t troubled_until_ns;                  /* by the faults that cannot be called off */

    bool managed;
    bool has_operator;
    uint32_t replicas; /* this and the lease follow the map */
    uint32_t min_copies;
    uint32_t slot_count;
    uint64_t lease_ns;
    uint64_t replace_after_ns;
    uint32_t lossy_peers; /* in 1024ths: the links between nodes that are like RDMA's */
    struct secret secret;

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

/* Each seed leaves some faults out, so that the others get to matter. */
static inline uint32_t sim_rate_up_to(uint32_t most)
{
    return sim_below(2) ? 1 + (uint32_t)sim_below(most) : 0;
}

static inline uint32_t node_index(const struct sim_node *node)
{
    return (uint32_t)(node - sim.nodes);
}

static inline struct sim_node *sim_any_node(void)
{
    return &sim.nodes[sim_below(sim.members.count)];
}

bool sim_fill(void *out, size_t size);

/* Prints the message and the command that replays the seed, and exits. */
_Noreturn void sim_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* With KVD_TEST_LOG, prints a line with the simulated time. */
void sim_trace(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define SIM_CHECK(condition)                                                                       \
    ((condition) ? (void)0 : sim_fail("%s:%d: %s", __FILE__, __LINE__, #condition))

/* fixed.c and managed.c: a seed's world and its story, up to the checks before its nodes stop. */
void fixed_play(void);
void managed_play(void);

/* world.c: what the two share. */
void world_choose(uint32_t nodes);
void world_cause_trouble(struct sim_node *node);
void world_stop_all(bool cleanly);
void world_check_loss_is_mended(bool crowded);

/* allocations.c. The simulator's own memory is not cleared, never fails, and counts as a leak. */
void *sim_alloc(size_t size);
int64_t sim_live_allocations(void);

/* clock.c */
struct wall_range {
    uint64_t least_ms;
    uint64_t most_ms;
};

void clock_begin(struct node_clock *clock);
uint64_t clock_local_ns(const struct node_clock *clock);
uint64_t clock_lease_ns(const struct node_clock *clock); /* runs through a suspend */
void clock_suspend(struct node_clock *clock, uint64_t until_ns);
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
void node_pause_workers(struct sim_node *node, uint64_t until_ns);
void node_hang_disk(struct sim_node *node, uint64_t until_ns);
void node_wipe_disk(struct sim_node *node); /* while it is down */
bool node_disk_is_troubled(const struct sim_node *node);
void node_trouble_disk(struct sim_node *node);
void node_mend_disk(struct sim_node *node);
void node_settle(struct sim_node *node); /* leaves it running on a sound disk */
void node_check_idle(struct sim_node *node);

/* tier.c */
void sim_tier_begin(struct sim_node *node);
enum status sim_tier_start(struct sim_node *node, struct error *err);
void sim_tier_stop(struct sim_node *node, bool cleanly);
void sim_tier_mend(struct sim_node *node);
void sim_tier_run_io(struct sim_node *node, uint32_t direction);
void sim_tier_act(void); /* once a step of any story: evictions, restarts and troubles */
bool sim_tier_lost_during(const struct event *event);

/* threads.c */
void threads_start(struct sim_node *node);
void threads_wake_writer(struct sim_node *node, uint32_t worker);
void threads_poke_worker(struct sim_node *node, uint32_t worker, bool wakes);

/* During sim_run(), whatever touches a node from outside its own threads must say so. */
void threads_stir(uint32_t party);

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
    PACKET_FRAME_UP,
    PACKET_FRAME_DOWN, /* with its attached values */
    PACKET_INBOX,      /* a u32 offset, and the bytes */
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

/* One direction of a wire. */
struct route {
    uint32_t from;
    uint32_t to;
    bool blockable;
    uint64_t ordered_ns; /* when the last packet that keeps its order arrives */
    uint64_t held_until_ns;
};

static inline bool packet_goes_down(enum packet_kind kind)
{
    return kind == PACKET_CONTROL_DOWN || kind == PACKET_HANG_DOWN || kind == PACKET_WAKE_DOWN ||
           kind == PACKET_FRAME_DOWN || kind == PACKET_REPLY;
}

void network_block(uint32_t from, uint32_t to, uint64_t until_ns);
void network_cut(uint32_t one, uint32_t other, uint64_t until_ns); /* blocks both ways */
void network_send(struct wire *wire, enum packet_kind kind, struct bytes data);
uint64_t network_next_ns(void);
void network_deliver_next(void);
void network_clear(void);

/* wires.c: both ends of a session, as on RDMA, TCP or shared memory. */
enum status wire_dial(struct sim_node *node, enum wire_kind kind, struct caller *caller,
                      struct link **link, struct error *err);
void wire_take_packet(struct packet *packet); /* frees it, now or later */
struct route *wire_route(struct wire *wire, bool up);
/* What the party sends on the wires that it has dialled, or on about half, arrives only then. */
void wires_hold(uint32_t party, bool all, uint64_t until_ns);
void wires_reset_held(void); /* their clients are told that the connection is lost */
void wires_cut(const struct sim_node *node); /* it is dying: nothing more leaves it */
void wires_free(void);

/* keys.c */
void keys_begin(uint32_t count);
struct bytes key_bytes(uint32_t key);
int key_find(struct bytes bytes);        /* or -1 */
struct sim_node *key_node(uint32_t key); /* in a fixed cluster */
uint32_t key_slot(struct bytes key);     /* in a managed one */

/* events.c */
struct event *events_begin(uint32_t line, uint32_t key, enum action action);
void events_end(struct event *event, kvd_status status);
const struct event *events_find(uint64_t id);
uint32_t events_count(void);
void events_befall_keys(const struct sim_node *node, enum action action);
void events_befall_slot(uint32_t slot, enum action action);

/* The node's writes that began and ended between these times can no longer be lost. */
void events_are_safe(const struct sim_node *node, uint64_t from_ns, uint64_t to_ns);

/* Fails unless each key's history is right. Then forgets them. */
void events_check(void);

/* scans.c. One scan is under way at a time, and goes on with the handle that began it. */
void scans_go_on(kvd_client *handle);
void scans_forget(const kvd_client *handle);
void scans_clear(kvd_client *handle);

/* Starts a planned change in mid-scan. That scan and a later clear must succeed, and be exact. */
void scans_check_among_moves(kvd_client *handle, void (*change)(struct sim_node *),
                             struct sim_node *node);

/* clients.c and ballast.c */
void clients_begin(void);
void clients_act(void);
void clients_kill_one(void);
void clients_reconnect(uint32_t index); /* some node must be within its reach */
void clients_add_ballast(size_t bytes);
void clients_remove_ballast(void);
void clients_drain(void);
kvd_client *clients_caught_up(uint32_t index); /* its handle, once that reaches every key */
uint64_t clients_clear_all(void);              /* must succeed, and returns its count of keys */

/* One client reads or writes each key that is not in a dead slot. The last does not wait. */
void clients_read_all(uint32_t index);
void clients_write_all(uint32_t index);
void clients_start_on_all(uint32_t index, enum action action);

/* Starts more large puts than a node has room for. The second also sees that a cache takes all. */
void clients_crowd(void);
void clients_check_crowd_is_served(void);

void clients_check_a_few(void); /* operations, none of which may fail */
void clients_check_all_works(void);
void clients_end(void);

/* host.c: a managed node's agent, and its calls to the disk. */
void host_begin(struct sim_node *node);
enum status host_load_note(struct sim_node *node, struct bytes *note, struct error *err);
enum status host_start(struct sim_node *node, struct bytes note, struct error *err);
struct bytes host_stop(struct sim_node *node); /* returns agent_last_note() */
void host_run_agent(struct sim_node *node, uint32_t unused);
void host_store_note(struct sim_node *node, uint32_t unused);
const struct slot_map *host_map(const struct sim_node *node); /* NULL until it has joined */

/* etcd.c */
void etcd_call(struct sim_node *node, const struct etcd_call *request);
void etcd_give_answer(struct sim_node *node); /* to its agent, if one has come */
bool etcd_has_call_of(const struct sim_node *node);
void etcd_forget(const struct sim_node *node);
uint64_t etcd_next_ns(void);
void etcd_run_next(void);
void etcd_go_down(uint64_t until_ns);
void etcd_restore(struct bytes value, uint64_t until_ns); /* it refuses all calls until then */
struct bytes etcd_value(void);
bool etcd_is_quiet(void); /* it is up, and no swap is under way */
void etcd_end(void);

/* maps.c: judges each map that etcd takes, and remembers them all. */
void maps_take(struct bytes value);
const struct slot_map *maps_newest(void); /* or NULL */
struct bytes maps_recent_value(void);     /* a random one, or none */
struct bytes maps_previous_value(void);   /* the one before the newest */
bool maps_etcd_is_current(void);
struct sim_node *maps_node(uint32_t member);
bool maps_slot_is_dead(uint32_t slot); /* a store has lost the disks of all its copies */
bool maps_have_dead_slots(void);
void maps_print(void);
void maps_end(void);

/* healing.c: each of the waits fails if it takes too long. */
bool healing_is_complete(void);
void healing_await_primaries(void);
void healing_await_targets(void);
void healing_compare_copies(uint32_t reader); /* that client may read all keys meanwhile */
void healing_count_keys(void);
void healing_clear_all(void); /* no history records it, so nothing may be read afterwards */

/* restores.c: etcd loses the newest map, and the nodes must not make another under its epoch. */
void restores_try_one(void); /* unless other faults would make a restore unsafe now */
void restores_run_drill(void);

/* strangers.c: the node has a disk, and is running before and after. */
void strangers_try_one(struct sim_node *node);

/* changes.c: what an operator does. One amendment at a time waits for its verdict. */
void changes_make_one(struct sim_node *node);
void changes_kill_in_mid_copy(void);
enum status changes_poll(void);
void changes_finish(void);

/* Returns whether there was a node for which that may help. */
bool changes_add_memory(void);
void changes_outrun_lease(void);                     /* a drill too */
void changes_forget(const struct sim_node *node);    /* it has stopped */
bool changes_keep_down(const struct sim_node *node); /* the operator has called it dead */
void changes_run_drill(void); /* one change to a healthy cluster, during which nothing may fail */

/* drills.c: one fault strikes a healthy cluster at the worst moment. */
void drills_run_one(void);
