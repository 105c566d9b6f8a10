/*
 * A routed front's *walks* over all the cluster's keys, which clear or list them. libkvd's calls
 * for those block, so the *walker* runs them on a thread and a handle of its own, one step at a
 * time.
 *
 * Threads: a walk is its worker's, except from front_walk_step() until its sender's next turn.
 */
#pragma once

#include "daemon/front/engine/routing_private.h"

enum front_walk_kind { FRONT_WALK_CLEARS, FRONT_WALK_LISTS };

/* What the last step has found. A clear has only one step, and no keys. */
struct front_walk {
    bool ended;
    struct error error; /* that has ended it, or STATUS_OK */
    uint32_t count;
    kvd_op stats[FRONT_BATCH]; /* one for each key. None has failed, but a key may have gone */
};

/*
 * These three are for the main thread, and the last two take NULL. After front_walker_stop(), no
 * more jobs are posted to the workers. Closing frees all walks, and never waits for the cluster.
 */
enum status front_walker_open(const struct front *front, struct front_walker **result,
                              struct error *err);
void front_walker_stop(struct front_walker *walker);
void front_walker_close(struct front_walker *walker);

/* NULL if there is no memory. */
struct front_walk *front_walk_open(struct front_worker *worker, struct front_sender *sender,
                                   enum front_walk_kind kind);

/* Starts a step of a walk that has not ended. The sender, which is in no list, then gets a turn. */
void front_walk_step(struct front_walk *walk);

/* Any thread. Takes NULL too. A step may be under way only if the walker has been stopped. */
void front_walk_close(struct front_walk *walk);
