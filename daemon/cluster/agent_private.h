/* An agent's state, and what its files offer each other. */
#pragma once

#include "daemon/cluster/agent.h"
#include "daemon/cluster/desk.h"
#include "daemon/cluster/note.h"
#include "daemon/cluster/planner.h"
#include "daemon/cluster/roster.h"
#include "daemon/replicate/peer.h"
#include "daemon/replicate/replicator.h"

/* What the agent has with one member. Times are on the server's now_ns(), unless they say so. */
struct contact {
    struct peer peer;
    struct agent *agent;
    uint32_t member;
    uint32_t joined;      /* as the map has it, which tells one member from the next at an index */
    uint64_t incarnation; /* of the member; all the rest is about this one */

    struct call beat;
    uint8_t request[HEARTBEAT_SIZE];
    uint8_t answer[2 * HEARTBEAT_SIZE]; /* a later version's may be longer */
    bool is_beating;
    bool has_answer;
    uint64_t asked_ns;
    uint64_t asked_lease_ns; /* the same on the lease clock */
    uint64_t beat_ns;        /* when the next is due */
    uint64_t pause_ns;       /* which is short while there is something to wait for */

    bool was_tried;            /* it has answered or failed */
    bool is_twin;              /* it has this node's name, and is running */
    uint32_t epoch;            /* of its map, as it last said */
    uint64_t known_ns;         /* when the agent began to expect answers from this incarnation */
    uint64_t heard_ns;         /* when it last granted a lease, or 0 */
    uint64_t figures_ns;       /* when the heartbeat was sent that its standing comes from */
    uint64_t steady_ns;        /* since when it has granted leases without a gap */
    uint64_t offered_lease_ns; /* counts once the map has offered_epoch */
    uint32_t offered_epoch;
    bool is_down;        /* as the log last said */
    uint64_t shunned_ns; /* until then it is given nothing to learn */
    uint32_t strikes;    /* how often it has been shunned */
};

/* A map on its way from a member, a page at a time. */
struct fetch {
    struct contact *from; /* or NULL */
    struct call call;
    bool is_out;
    uint8_t *bytes;
    size_t size;
    uint64_t epoch;
};

enum proposal_stage {
    PROPOSAL_NONE,
    PROPOSAL_PREPARING, /* the workers have yet to obey it */
    PROPOSAL_READY,
    PROPOSAL_UNRESOLVED /* it has been sent, and may land */
};

struct proposal {
    enum proposal_stage stage;
    bool was_in_doubt; /* some earlier call with it may still land */
    struct slot_map *map;
    struct bytes sealed;
    struct plan plan;
    uint64_t made_ns;
};

enum purpose { PURPOSE_NONE, PURPOSE_READ, PURPOSE_PROPOSE, PURPOSE_WRITE_BACK, PURPOSE_RESEAL };

struct agent {
    struct agent_config config;
    struct server *server;
    struct slot_member identity;
    uint64_t next_version; /* the highest of the stores', at the start */
    uint64_t now_ns;
    uint64_t lease_now_ns;     /* on the lease clock, when it last took its sight */
    uint64_t lease_changed_ns; /* on that clock, when the lease last got another length */
    uint64_t due_ns;           /* of the next step, as this one works it out */
    uint64_t calm_ns;   /* until then it moves no slot, as the last hand-over took too long */
    uint64_t awake_ns;  /* since when it has been running without a gap */
    uint64_t lonely_ns; /* since when it has heard fewer than half the members, or NEVER */
    struct error end;   /* why it is over, if that is not STATUS_OK */

    struct slot_map *map;
    struct bytes sealed; /* with the seal that etcd has, once that has been seen */
    uint32_t self;       /* or HEARTBEAT_NO_MEMBER until the map has this incarnation */
    bool is_member;      /* the map has this incarnation, and the note on the disk says so */

    struct {
        uint64_t cluster_id;
        bool is_tentative;
        enum copy_state standing; /* of the data that it started with */
        uint32_t starts_before;
        uint32_t joined;
        bool has_keys;
        uint32_t version, storing_version, stored_version; /* count its changes */
        uint32_t entered_version;                          /* the first as a member */
        struct bytes storing;
        uint64_t retry_ns;
        struct error trouble;
    } note;

    struct {
        enum purpose purpose;
        struct etcd_call call; /* its bytes are its own */
        struct bytes stale;    /* what it holds in place of the map, if is_behind */
        bool is_behind;
        struct secret first_secret; /* as of the last look at the seal */
        uint64_t reseal_ns;         /* of the next */
        bool is_current; /* it answered the last call, and had no newer map than this node's */
        uint32_t called_epoch;   /* of the map when the call began */
        uint64_t read_ns;        /* when the next read is due */
        uint64_t answered_ns;    /* when etcd last answered */
        uint64_t found_ns;       /* when it first had a map, or came back after a failure; or 0 */
        uint64_t quiet_ns;       /* until then other nodes may still write a newer map back */
        uint32_t withheld_epoch; /* of a map that it could not fetch, */
        uint64_t withheld_ns;    /* and for which it waits until then */
        uint64_t pause_ns;       /* between calls while they fail, or 0 */
        struct error trouble;
    } etcd;

    struct {
        atomic_bool wants_stop;
        bool may_stop;
        bool is_in_sync;
        uint32_t lacking;
        uint32_t stopping_epoch; /* of the map when the stop began, */
        uint64_t stopping_ns;    /* and when that was, or 0 */
        uint64_t finished_ns;    /* since when it has had nothing more to give away, or NEVER */
    } phase;

    struct {
        uint64_t seen_id;     /* of the operator's last amendment, */
        uint64_t seen_ns;     /* and when that came */
        uint64_t proposed_id; /* of the last that it has proposed */
        uint64_t retry_ns;    /* until then it replaces no member */
        bool said_no_room;
    } amendments;

    struct proposal proposal;
    struct sight sight; /* that it last planned for, */
    bool is_planned;    /* with this map */
    bool could_propose;
    uint32_t newest_term; /* of the slots of which it has a copy */
    bool said_stranded;

    struct desk desk;
    struct visitor visitors[MOST_MEMBERS];
    struct session_group group;
    struct contact *contacts[MOST_MEMBERS];
    struct fetch fetch;
    uint32_t rumoured_epoch; /* that a member has, if it is above the map's */
    uint32_t rumoured_at;
    uint64_t rumoured_ns;

    struct exchange *exchange;
    struct replicator *replicators[WIRE_MAX_WORKERS];
    struct orders orders;
    struct report report;
    uint32_t view_serial;
    bool needs_view;
    bool orders_changed;
    bool orders_urgent;
    uint64_t probe_version; /* of the orders that every worker must take, to count as healthy */
    uint64_t probe_ns;
    uint64_t measured_ns;
    bool is_healthy;
    atomic_bool disk_hangs;
};

static inline uint64_t agent_lease_ns(const struct agent *agent)
{
    return NS_PER_MS * (agent->map ? agent->map->lease_ms : agent->config.lease_ms);
}

/* How long a lease that this node has granted may be in use. The two clocks may differ in speed. */
static inline uint64_t agent_wait_ns(const struct agent *agent)
{
    uint64_t lease_ns = agent->self == HEARTBEAT_NO_MEMBER
                            ? agent_lease_ns(agent)
                            : NS_PER_MS * agent->map->members[agent->self].lease_ms;

    return lease_ns + lease_ns / 10;
}

static inline uint32_t agent_min_copies(const struct agent *agent)
{
    uint32_t replicas = agent->map->whole_replicas;

    return agent->config.min_copies ? MIN(agent->config.min_copies, replicas)
                                    : MAX(replicas - 1, 1U);
}

/* A later map never has other slots or fewer members' indexes, and the agent relies on that. */
static inline bool agent_map_may_become(const struct agent *agent, const struct slot_map *next)
{
    return next->slot_count == agent->map->slot_count &&
           next->member_count >= agent->map->member_count;
}

/* Whether that time has come. If not, the agent takes a step when it does. */
static inline bool agent_is_time(struct agent *agent, uint64_t at_ns)
{
    if (agent->now_ns < at_ns)
        agent->due_ns = MIN(agent->due_ns, at_ns);
    return agent->now_ns >= at_ns;
}

static inline bool agent_is_over(const struct agent *agent)
{
    return agent->end.status != STATUS_OK;
}

/* agent.c. Takes over the map, if there is the memory to. */
bool agent_adopt(struct agent *agent, struct slot_map *map);

/* contacts.c: heartbeats, and maps from other members. */
void contacts_step(struct agent *agent);
void contacts_hurry(struct agent *agent);
void contacts_follow_lease(struct agent *agent, bool is_shorter);
void contacts_arm(struct agent *agent);
void contacts_close(struct agent *agent);

/* Hurries only the heartbeats to the other copies of this node's slots that differ from `old`. */
void contacts_hurry_partners(struct agent *agent, const struct slot_map *old);

/* Whether each other member has this node's map, by its answer to a heartbeat sent since then. */
bool contacts_all_have_map(const struct agent *agent, uint64_t since_ns);

/* sight.c: what the node makes of the other members. It also keeps the log and the counters. */
void sight_take(struct agent *agent, struct sight *sight);
void sight_count_slots(struct agent *agent, const struct sight *sight);

/* proposals.c: decides what to propose, and has the workers obey it first. */
void proposals_step(struct agent *agent);
void proposals_drop(struct agent *agent);
void proposals_announce(struct agent *agent);

/* Whether the node may propose: it is well, etcd has its map, and no member may have a newer. */
bool proposals_may_go(struct agent *agent);

/* As seal_map(), with the node's first secret. */
struct bytes agent_seal(struct agent *agent, const struct slot_map *map);

/* amendments.c. Answers the operator, and returns a map to propose if it may and has one. */
struct slot_map *amendments_step(struct agent *agent, const struct sight *sight, bool may_propose);

/* Logs how the members and the cluster's settings have changed. */
void amendments_tell(const struct slot_map *old, const struct slot_map *map);

/* phase.c. `old` is the map before, or NULL. */
void phase_take_map(struct agent *agent, const struct slot_map *old);
void phase_step(struct agent *agent, const struct sight *sight);

/* calls.c: the calls to etcd. */
void calls_step(struct agent *agent);
void calls_close(struct agent *agent);

/* Whether a member with a newer map than a restored etcd has had the time to write that back. */
bool calls_waited_for_write_back(struct agent *agent);

/* joining.c: the node's way into the map, and its note. */
enum status joining_read_note(struct agent *agent, struct error *err);
void joining_step(struct agent *agent);
void joining_take_map(struct agent *agent);

/* Makes the proposal that founds the cluster, or enters this node in its map, once it may. */
struct slot_map *joining_propose(struct agent *agent);
