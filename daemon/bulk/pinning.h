/*
 * Pins host memory for a GPU's copy engine, a chunk at a time as copies come to it. Only then do
 * they run at the bus's speed, and beside the worker.
 */
#pragma once

#include "daemon/base/loop.h"
#include "proto/memory/region.h"

struct pinning;

/* It pins on the `slow` loop. Returns NULL without memory, which the other calls take too. */
struct pinning *pinning_open(const struct region *memory, struct loop *slow);

/* On that loop or after its end, once no copy uses the memory. */
void pinning_close(struct pinning *pinning);

/* Any thread. Cuts *size at the chunk's end, and says if that is pinned; if not, it soon may be. */
bool pinning_covers(struct pinning *pinning, uint64_t address, uint32_t *size,
                    const struct gpu *gpu);
