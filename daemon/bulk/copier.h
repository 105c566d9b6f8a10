/*
 * Copies to, from and within one GPU, which run in order beside the CPU. A failure is logged at
 * once and reported when the copies have ended, since only then may their memory be used again.
 *
 * Threads: one at a time.
 */
#pragma once

#include "proto/memory/gpu.h"

/* A zeroed one is closed, and has no copy to wait for. */
struct copier {
    struct gpu *gpu; /* its own reference, since a client's may go at any time */
    struct gpu_stream *stream;
    bool copying;
    bool failed;
};

enum status copier_open(struct copier *copier, const struct gpu *gpu, struct error *err);

/* Waits for its copies. */
void copier_close(struct copier *copier);

/* False if it is already known that the copies have failed. */
bool copier_start(struct copier *copier, uint64_t to, uint64_t from, size_t size);

/*
 * The outcome of the copies since it was last given: STATUS_OK or STATUS_TRANSFER_FAILED. While
 * some still run, the first gives STATUS_PENDING and the second waits.
 */
enum status copier_poll(struct copier *copier);
enum status copier_wait(struct copier *copier);
