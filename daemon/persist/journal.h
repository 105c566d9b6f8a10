/*
 * One worker's side of persistence. A write calls journal_reserve(), changes the store, and then
 * records what it did.
 *
 * Threads: only the worker that owns the partition. No call blocks.
 */
#pragma once

#include "daemon/store/store.h"

struct journal;

/*
 * Sets room aside for one change, until it is recorded or the next one is reserved.
 * STATUS_AGAIN: the disk is behind; the worker is woken when it has caught up.
 * STATUS_STORAGE: the disk is full.
 */
enum status journal_reserve(struct journal *journal, size_t key_size, size_t value_size);

/* A large value is pinned until it has been written. */
void journal_put(struct journal *journal, struct bytes key, const struct item *item);
void journal_touch(struct journal *journal, struct bytes key, const struct item *item);
void journal_delete(struct journal *journal, struct bytes key);

/* Records an eviction, beside any reservation. False if there is no room for it now. */
bool journal_evict(struct journal *journal, struct bytes key);

/*
 * A reply made now may leave once journal_durable() has reached journal_mark(). The worker is
 * woken when that moves. Both are 0 unless storage.sync is "always".
 */
uint64_t journal_mark(const struct journal *journal);
uint64_t journal_durable(const struct journal *journal);

/*
 * Call once a turn of the worker's loop. Hands changes to the writer, drops pins, and does a
 * few microseconds of compaction. Nearly free when idle. Returns whether more is waiting.
 */
bool journal_step(struct journal *journal, uint64_t now_ns);

/* When journal_step() next has work if nothing else happens, or NEVER. */
uint64_t journal_next_step_ns(const struct journal *journal);
