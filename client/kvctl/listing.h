/* Going through the keys of a cluster a node at a time, for keys, big and dump. */
#pragma once

#include "client/kvctl/command.h"
#include "proto/base/bytes.h"

struct listing {
    const char *result; /* what is being made, for messages, such as "list" or "dump" */
    struct bytes prefix;
    /* Takes one node's keys. Returns false, after reporting why, if it did not get them all. */
    bool (*take)(struct listing *listing, kvd_scan *scan);
};

/*
 * Gives take() a scan of each node, or of the one that --node names. After a node has failed it
 * goes on to the others, and in the end reports whose keys are missing. Returns the exit status.
 */
int listing_run(const struct request *request, struct listing *listing);
