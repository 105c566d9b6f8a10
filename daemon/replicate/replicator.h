/*
 * One worker's part in a managed cluster. It is its partition's lead: it says which slots may be
 * served, sends their changes to the other copies, and takes the changes of the slots that it backs
 * up. It teaches learners, and empties the slots that it has lost. docs/replication.md has the
 * rules.
 *
 * Threads: the worker's, or any one while that does not run.
 */
#pragma once

#include "client/lib/session/session.h"
#include "daemon/replicate/orders.h"
#include "daemon/serve/server.h"

struct replicator;

struct replicator_config {
    struct worker *worker;
    struct exchange *exchange;
    struct loop *agent; /* is woken for each new report */
    struct environment *environment;
    const struct credentials *credentials;
    uint32_t slot_count; /* by which the keys that the store already has are placed */
};

enum status replicator_open(const struct replicator_config *config, struct replicator **opened,
                            struct error *err);

/* Takes NULL too. */
void replicator_close(struct replicator *replicator);
