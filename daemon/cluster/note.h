/*
 * The file in storage.dir in which a member of a managed cluster notes which cluster it belongs
 * to, how far its data can be trusted at the next start, and the newest map that it has seen.
 *
 * Threads: any, one call at a time. Those after note_decode() block on the disk.
 */
#pragma once

#include "daemon/persist/files/disk.h"
#include "proto/placement/slots.h"

#define NOTE_NAME "cluster"

struct note {
    uint64_t cluster_id;
    bool tentative; /* it was about to found that cluster, and another node may have come first */
    uint32_t starts;
    enum copy_state standing; /* what its copies are worth, if this is the last note of its run */
    struct bytes sealed_map;  /* as etcd has it */
    uint32_t joined;          /* as in its entry in the map, or 0 while it has had none */
};

/* The caller frees the result's data, which is NULL if there is no memory. */
struct bytes note_encode(const struct note *note);

/* *note points into the bytes. */
enum status note_decode(struct bytes bytes, struct note *note, struct error *err);

/* Gives empty bytes if there is no note. The caller frees their data. */
enum status note_load(struct disk *disk, struct bytes *bytes, struct error *err);

/* Replaces the note in one step, and syncs it. */
enum status note_store(struct disk *disk, struct bytes bytes, struct error *err);

/* Whether the directory at this path has a note, and not just another file of that name. */
bool note_is_in(const char *directory);
