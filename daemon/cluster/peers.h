/* Watches the other records of the cluster for signs of wrong settings, and logs each once. */
#pragma once

#include "proto/registry/registry.h"

/* Zero it. For the publisher's thread. */
struct peers {
    bool published;   /* set by the caller once our record has been in the registry */
    uint32_t next;    /* the member to look at next */
    uint64_t missing; /* a bit for each other member that has no record which agrees with ours */
    enum status verdicts[WIRE_MAX_MEMBERS];
    uint64_t namesake; /* the instance of the last one that was logged */
    uint32_t stranger_count;
    char strangers[WIRE_MAX_MEMBERS][WIRE_NAME_SIZE]; /* publishers that are not on our list */
};

/* Blocks as the registry does. */
void peers_check(struct peers *peers, struct registry *registry, const struct node_record *self);
