/*
 * Loads verified stretches into one store, from the newest change to the oldest. The first record
 * that it meets for a key decides, so the store never holds more than it will at the end.
 *
 * Threads: the store's owner.
 */
#pragma once

#include "daemon/persist/recovery/superseded.h"
#include "daemon/persist/recovery/survey.h"
#include "proto/memory/gpu.h"

struct replayed_change;

struct replay {
    struct store *store;
    struct gpu *gpu;
    uint32_t worker;
    uint32_t workers;
    uint64_t now_ms;
    bool may_drop; /* a key that does not fit is left out, and is no error */

    uint64_t dropped;
    uint64_t next_version; /* above that of every record, stored or not */

    struct superseded superseded;
    struct reader heads;
    struct reader values;
    bool shared;   /* the file holds other workers' keys too */
    bool has_past; /* older records of its keys may follow */
    struct replayed_change *changes;
    size_t change_count; /* those of the stretch that are left */
};

/* Set the first six fields, and zero the rest. Goes on to a file that `survey` has opened. */
enum status replay_open_file(struct replay *replay, const struct survey *survey, struct error *err);
void replay_close(struct replay *replay);

/* Only when change_count is 0. */
enum status replay_read(struct replay *replay, struct file_stretch stretch, struct error *err);

/* Applies what was read, or as much as the store has room for now. STATUS_FULL is final. */
enum status replay_apply(struct replay *replay, struct error *err);
