/* A replicator's state, and what its files offer each other. */
#pragma once

#include "daemon/base/assert.h"
#include "daemon/replicate/peer.h"
#include "daemon/replicate/replicator.h"
#include "proto/wire/cluster.h"

enum role {
    ROLE_NONE,
    ROLE_STALE, /* it has a copy from before its restart, and takes no changes */
    ROLE_LEARNER,
    ROLE_BACKUP,
    ROLE_PRIMARY
};

/* A *lesson* is the copying of one slot to its learner. This is how far the primary has come. */
enum lesson {
    LESSON_NONE,
    LESSON_WAITING, /* for the learner to empty the slot, and for the next pass */
    LESSON_COPYING,
    LESSON_LEARNT, /* the learner has all this worker's keys of the slot on its disk */
    LESSON_SPOILT  /* the learner has missed changes, so the map must drop it */
};

/* What this worker has of a slot. */
struct holding {
    uint8_t others[SLOT_MOST_COPIES - 1]; /* a primary's backups, and then its learner */
    uint8_t other_count;
    uint8_t followers; /* how many of `others`, from the first on, are sent the slot's changes */
    uint8_t backups;   /* how many of those count as copies, and must grant leases */
    bool has_witness;  /* which only grants leases */
    uint8_t witness;
    uint64_t closed_ns; /* since when a primary has not been able to serve it, or NEVER */
    uint32_t term;
    uint32_t since;      /* the epoch at which this node's copy began */
    uint32_t since_term; /* the slot's term at that time; doubts from earlier terms are void */
    uint32_t learner_since;
    uint8_t primary;
    uint8_t learner;
    uint8_t role;
    uint8_t lesson;
    bool must_empty;
    bool is_ready;   /* a new primary has its changes on disk, and has had all the doubts */
    bool is_short;   /* it has fewer copies than cluster.min_copies, and refuses writes */
    bool is_blocked; /* it is being handed over, or a backup has restarted */
};

static inline bool holding_has_backup(const struct holding *holding, uint32_t member)
{
    return memchr(holding->others, (int)member, holding->backups) != NULL;
}

enum send_state { SEND_QUEUED, SEND_OUT, SEND_DONE };

/* One entry on its way to one member. */
struct send {
    struct call call;
    struct entry *entry;
    uint8_t member;
    uint8_t state;
    bool drops; /* a cache could not store the value, and gets the key's removal instead */
};

/* Something to send. It lies in the outbox's ring, followed by its sends, its key and its value. */
struct entry {
    uint64_t serial;
    uint64_t disk_mark; /* its reply also waits for this */
    uint64_t made_ns;
    struct item item;
    struct bytes key;
    kvd_piece *pieces; /* of a large value, once it has been sent */
    uint32_t piece_count;
    uint32_t size; /* in the ring */
    uint32_t epoch;
    uint16_t slot;
    uint16_t worker; /* for OP_COPY_END */
    uint8_t code;
    uint8_t send_count;
    uint8_t waiting; /* sends that are not done */
    bool holds_replies;
    bool outruns_learner; /* the last send is to a learner, for which replies do not wait */
    bool answers;         /* it answers a doubt */
    struct send sends[];
};

/* Positions count bytes, and only grow. */
struct outbox {
    uint8_t *ring;
    uint64_t head;
    uint64_t unsettled; /* no entry before this holds a reply back */
    uint64_t tail;      /* every entry before this is done */
    uint64_t serial;    /* of the last entry */
    uint64_t large_bytes;
    uint64_t lesson_bytes; /* of the entries that a pass has made, with their large values */
    bool is_answering;     /* the entry that is added next answers a doubt */
};

/* What this worker has used of a member's room, and the member's figures may not show yet. */
struct allowance {
    uint64_t memory, disk;               /* by the changes after `mark` */
    uint64_t memory_before, disk_before; /* by those up to it */
    uint64_t mark;
    bool has_settled;     /* `mark` has settled, so the member has stored the changes up to it */
    uint32_t room_serial; /* of the first figures that came after it had settled */
};

struct stream {
    struct peer peer;
    struct replicator *replicator;
    uint64_t incarnation;
    uint32_t member;
    uint32_t session;   /* counts its dials */
    uint32_t waiting;   /* sends that are not done */
    uint32_t doubts;    /* how many of `waiting` are doubts */
    uint32_t unhurried; /* how many of `waiting` are live changes that outrun a learner */
    uint64_t polled_ns;
    bool is_spoilt;      /* a send has failed, so later acknowledgements do not count */
    bool is_stuck;       /* the member does not take changes; cleared once no send waits for it */
    bool spoils_lessons; /* the member has no room for a slot that it is learning */
    uint64_t retry_ns;
    uint64_t pause_ns;
    uint64_t failing_ns; /* since when none has been acknowledged, though some have failed */
};

/* What a backup keeps about one worker of one primary. */
struct source {
    uint32_t session;
    uint32_t start, last, end, capacity; /* of the records in `bytes` */
    uint8_t *bytes;
    uint64_t end_serial; /* of the OP_COPY_END that waits for the disk to reach end_mark */
    uint64_t end_mark;
};

enum pass_stage { PASS_NONE, PASS_SCANNING, PASS_SCANNED, PASS_ENDING, PASS_ENDED };

struct replicator {
    struct lead lead;
    struct poller poller;
    struct worker *worker;
    struct partition *partition;
    struct exchange *exchange;
    struct loop *agent;
    struct session_group group;

    struct orders orders;
    uint64_t version;
    struct report report;
    bool report_changed;

    member_set leases;       /* the members whose leases lead.open_terms relies on */
    uint64_t leases_end_ns;  /* when the first of those leases ends, on the lease clock */
    uint32_t unready;        /* how many of the slots that it leads are not is_ready */
    uint64_t takeover_mark;  /* the disk must reach this before any of them becomes ready */
    uint64_t drain_position; /* the outbox's head when the view was adopted */
    uint64_t lagged_ns;      /* when the counter of the lag was last set */
    bool owes_copies;        /* some slot that it leads has a target with no copy in sync */

    struct outbox outbox;
    struct stream *streams[MOST_MEMBERS];
    member_set live_streams; /* with a session, or something to send */
    struct allowance allowances[MOST_MEMBERS];

    struct source *sources[MOST_MEMBERS]; /* each by worker, or NULL */
    uint64_t incarnations[MOST_MEMBERS];
    bool has_doubts; /* some doubts may not have been raised under this view yet */

    struct {
        enum pass_stage stage;
        bool may_begin;
        uint64_t cursor;
        uint64_t keys;        /* that it has sent */
        uint64_t position;    /* that the outbox's tail must pass */
        member_set learners;  /* that have yet to be sent their OP_COPY_ENDs */
        uint32_t learner;     /* the one that is being sent them now */
        uint32_t next_worker; /* the worker of that learner whose turn is next */
        bool is_blocked;
        uint64_t period_end_ns;
        uint64_t ops;          /* the worker's count when this period began */
        bool clients_are_busy; /* as judged by the period before */
    } pass;

    struct {
        bool wanted;
        uint64_t cursor;
        uint64_t disk_mark;
        uint64_t retry_ns;
    } sweep;

    struct holding holdings[SLOT_COUNT];
};

static inline const struct slot_map *map_of(const struct replicator *replicator)
{
    return replicator->orders.view->map;
}

/* Sets a field of the report. */
#define REPORT(replicator, field, value)                                                           \
    do {                                                                                           \
        __typeof__((replicator)->report.field) new_value = (value);                                \
        (replicator)->report_changed |= (replicator)->report.field != new_value;                   \
        (replicator)->report.field = new_value;                                                    \
    } while (0)

/* holdings.c: what each slot is to this worker. */
void holdings_adopt(struct replicator *replicator);
void holdings_check_leases(struct replicator *replicator, bool renewed);
bool holdings_step(struct replicator *replicator);

/*
 * outbox.c. Clients' writes may not fill the outbox so far that the node's own entries find no
 * room, and those in turn leave room for answers to doubts. Two nodes whose outboxes were full of
 * doubts for each other could otherwise never answer any.
 */
enum outbox_use { OUTBOX_FOR_CLIENT, OUTBOX_FOR_NODE, OUTBOX_FOR_ANSWER };

bool outbox_open(struct outbox *outbox);
void outbox_close(struct replicator *replicator);
bool outbox_has_room(const struct outbox *outbox, enum outbox_use use, uint64_t value_size);

/* *what gives the entry's code, slot, worker, key, item and holds_replies. Returns its serial. */
uint64_t outbox_add(struct replicator *replicator, const struct entry *what, const uint8_t *to,
                    uint8_t count);

/* The first entry from *position on, which then lies after it. NULL at the head. */
struct entry *outbox_next(const struct outbox *outbox, uint64_t *position);

/*
 * Whether replies may go ahead of a learner. Once this is false they wait for it, since clients'
 * writes would otherwise fill the outbox and leave no room for the learner's pass.
 */
bool outbox_is_roomy(const struct outbox *outbox);

/* Gives up the sends that the holdings no longer call for. */
void outbox_review(struct replicator *replicator);

/* Moves past what is done. Returns whether it did. */
bool outbox_step(struct replicator *replicator);

/* stream.c: the session with each member that gets entries. */
bool streams_open(struct replicator *replicator, member_set members);
void streams_close(struct replicator *replicator);
void stream_add(struct stream *stream, struct send *send);
void stream_cancel(struct stream *stream, struct send *send);
bool streams_step(struct replicator *replicator);
bool streams_arm(struct replicator *replicator);
uint64_t streams_next_step_ns(const struct replicator *replicator);

/* allowance.c: whether the slot's copies have room for a write. If so, the write takes it. */
enum status allowance_take(struct replicator *replicator, const struct holding *holding,
                           const struct lead_write *write);

/* Forgets the writes that the figures now show. Call it as soon as new orders have been taken. */
void allowances_follow(struct replicator *replicator);

/* backup.c: what comes from other members. */
enum status backup_take(struct replicator *replicator, const struct wire_op *op,
                        const struct lookup *lookup, struct item *item);
void backup_close(struct replicator *replicator);

/* doubts.c: the keys that may not be at all of a slot's copies. False if there is no memory. */
bool doubts_remember(struct replicator *replicator, struct source *source,
                     const struct stamp *stamp, uint32_t slot, struct bytes key);
void doubts_take_answer(struct replicator *replicator, uint32_t slot, struct bytes key);
void doubts_answer(struct replicator *replicator, uint32_t slot, const struct lookup *lookup);
bool doubts_step(struct replicator *replicator);

/* lessons.c: copies slots to their learners. */
void lessons_set(struct replicator *replicator, uint32_t slot, enum lesson lesson);
void lessons_give_up(struct replicator *replicator, uint32_t member);
bool lessons_step(struct replicator *replicator);
uint64_t lessons_next_step_ns(const struct replicator *replicator);
void lessons_show_progress(struct replicator *replicator);

/* sweep.c: empties the slots that it does not hold, or is to learn. */
bool sweep_step(struct replicator *replicator);
