/* A partition's state, and what its files offer each other. */
#pragma once

#include "daemon/partition/partition.h"
#include "daemon/partition/reader.h"
#include "daemon/partition/unsettled.h"

struct partition {
    struct partition_hot hot;
    uint64_t open_until; /* a small change that takes the head no further needs no reader's word */
    uint64_t admitted;   /* the bytes of the change that was let in, and is not in the queue yet */
    struct change_reader *readers;
    struct unsettled *unsettled; /* there while replies wait */
    struct partition_config config;
    struct change_queue changes; /* open while there are readers */
};

/* readers.c. As partition_admit(), for a delete, which may go on where a put is refused. */
enum status readers_admit_removal(struct partition *partition, size_t key_size);

/* A change was admitted before it is added. */
void readers_add_change(struct partition *partition, enum change_kind kind,
                        const struct lookup *lookup, const struct item *item);

/* Adds an eviction, beside any change that was admitted. False if there is no room for it now. */
bool readers_add_eviction(struct partition *partition, struct bytes key);

bool readers_step(struct partition *partition, uint64_t now_ns);
uint64_t readers_next_step_ns(const struct partition *partition);
