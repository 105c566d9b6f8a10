/*
 * Which of this host's ports may reach which of a server's, and which pair to try next. Addresses
 * only suggest an answer: two InfiniBand fabrics usually have the same subnet prefix. So every pair
 * that may work is tried in its turn, and one that fails is tried again after a pause.
 *
 * Nothing here does any I/O.
 */
#pragma once

#include "proto/link/verbs/messages.h"

enum { PAIRS_MOST_LOCAL = 16, PAIRS_MOST_REMOTE = DEVICE_MAX_PORTS, PAIRS_MOST_ADDRESSES = 8 };

struct local_port {
    struct host_device *device;
    uint8_t number;
    bool usable;
    bool ethernet;
    unsigned changes; /* the device's port_changes when the rest was read */
    uint32_t gid_count;
    uint8_t gids[PAIRS_MOST_ADDRESSES][16];
    uint8_t prefix_bits[PAIRS_MOST_ADDRESSES]; /* of each GID's subnet, or 0 if it is not known */
};

struct remote_port {
    struct offered_port offered;
    uint8_t source[16]; /* our address on the kernel's route there, as a GID; or zeros */
};

enum pair_merit { PAIR_IMPOSSIBLE, PAIR_POSSIBLE, PAIR_ROUTED, PAIR_SAME_SUBNET, PAIR_MET };

struct pair {
    uint8_t merit;
    uint8_t gid; /* which of the local port's to use */
    uint8_t failures;
    bool has_worked;
    uint64_t retry_ns;
};

/* Zero it, fill in the fields before `of`, and call pairs_rate() after each change to them. */
struct pairs {
    uint32_t seed; /* spreads sessions over pairs that are equally good */
    uint32_t local_count;
    struct local_port locals[PAIRS_MOST_LOCAL];
    uint32_t remote_mask;
    struct remote_port remotes[PAIRS_MOST_REMOTE];

    struct pair of[PAIRS_MOST_LOCAL][PAIRS_MOST_REMOTE]; /* one that is PAIR_MET stays so */
};

struct pair_index {
    uint8_t local;
    uint8_t remote;
};

static inline struct pair *pair_at(struct pairs *pairs, struct pair_index index)
{
    return &pairs->of[index.local][index.remote];
}

static inline bool pair_is(struct pair_index a, struct pair_index b)
{
    return a.local == b.local && a.remote == b.remote;
}

/* Returns the number of pairs that may work. */
uint32_t pairs_rate(struct pairs *pairs);

/* A bit for each port that is already in use. */
struct pair_cover {
    uint32_t locals;
    uint32_t remotes;
};

static inline void pair_cover_add(struct pair_cover *cover, struct pair_index index)
{
    cover->locals |= 1U << index.local;
    cover->remotes |= 1U << index.remote;
}

/*
 * The best pair that is not pausing and has a port outside the cover. One with two such ports goes
 * first, and among equals one that ends at the favoured remote port. False if there is none.
 */
bool pairs_next(const struct pairs *pairs, struct pair_cover cover, uint32_t favoured,
                uint64_t now_ns, struct pair_index *next);

void pairs_note_failure(struct pairs *pairs, struct pair_index index, uint64_t now_ns);
void pairs_note_success(struct pairs *pairs, struct pair_index index);
