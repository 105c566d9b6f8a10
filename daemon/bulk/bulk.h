/*
 * One worker's share of the bulk path, which large values take: the values that its lanes hold,
 * and the copies that it makes itself.
 *
 * Threads: the worker, or any one thread while the worker does not run.
 */
#pragma once

#include "daemon/base/budget.h"
#include "daemon/base/loop.h"
#include "daemon/bulk/line.h"
#include "daemon/bulk/pinning.h"
#include "daemon/partition/partition.h"

struct bulk;

/* All that it points to must outlive the bulk path. */
struct bulk_config {
    struct loop *loop; /* the worker's, as are the next three */
    const uint64_t *now_ns;
    struct counters *counters;
    struct partition *partition;
    struct line *line;
    struct budget *memory;         /* pays for holds and moves */
    struct pinning *store_pinning; /* of the store's host memory; may be NULL */
    const struct gpu *store_gpu;   /* NULL without gpu.memory */
};

/* NULL without memory, which bulk_close() takes too. */
struct bulk *bulk_open(const struct bulk_config *config);

/* Waits for the copies that a GPU is still making. */
void bulk_close(struct bulk *bulk);

/*
 * Copies up to 256 KiB, or spends as long on starting copies that a GPU makes by itself. Returns
 * whether there was anything to do or to wait for.
 */
bool bulk_step(struct bulk *bulk);

/* Releases the holds that have lain unused for too long, a few lanes at a time. */
void bulk_expire_holds(struct bulk *bulk);

/* When one of those two is next worth calling, if nothing else happens, or NEVER. */
uint64_t bulk_next_duty_ns(const struct bulk *bulk);
