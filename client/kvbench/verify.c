#include "client/kvbench/verify.h"

#include <inttypes.h>

#include "client/kvbench/pattern.h"
#include "proto/base/text.h"
#include "proto/memory/gpu.h"

static struct bytes key_of(const kvd_op *op)
{
    return bytes_of(op->key, op->key_size);
}

static bool copy_with_gpu(struct runner *runner, void *to, const void *from, size_t size)
{
    return size == 0 || gpu_copy(runner->plan->gpu, (uintptr_t)to, (uintptr_t)from, size,
                                 &runner->failure) == STATUS_OK;
}

void verify_begin(struct runner *runner, struct connection *c, struct slot *slot)
{
    const struct plan *plan = runner->plan;
    kvd_op *op = &slot->op;

    slot->stamp = c->stamp = history_next_stamp(c->stamp);
    if (plan->history)
        slot->floors = history_begin(plan->history, slot->key_id);
    if (op->type != KVD_PUT)
        return;
    pattern_fill(plan->gpu ? runner->scratch : op->value, op->size, key_of(op), slot->stamp);
    if (plan->gpu)
        copy_with_gpu(runner, op->value, runner->scratch, op->size);
}

/* Counts a wrong value, and returns where its cause goes. */
static struct error *count_wrong(struct runner *runner, struct error *spare)
{
    return runner->result.wrong++ == 0 ? &runner->result.first_wrong : spare;
}

#define WRONG(runner, op, format, ...)                                                             \
    error_set(count_wrong(runner, &(struct error){0}), STATUS_PROTOCOL, "key %s " format,          \
              text_escape((char[100]){0}, 100, (op)->key, (op)->key_size), __VA_ARGS__)

/* Returns false if the value tells nothing about the key's history. */
static bool check_bytes(struct runner *runner, const kvd_op *op, uint64_t *stamp)
{
    const struct plan *plan = runner->plan;
    struct bytes value = bytes_of(plan->gpu ? runner->scratch : op->value, op->value_size);

    if (value.size < plan->options.value_min) {
        WRONG(runner, op, "has %zu bytes, fewer than --value-size", value.size);
        return false;
    }
    if (plan->gpu && !copy_with_gpu(runner, runner->scratch, op->value, value.size))
        return false;
    size_t offset = pattern_check(value, key_of(op));
    if (offset < value.size) {
        WRONG(runner, op,
              "is wrong from byte %zu of %zu (or was last written by something other than "
              "kvbench --verify)",
              offset, value.size);
        return false;
    }
    *stamp = pattern_stamp(value);
    return true;
}

void verify_end(struct runner *runner, struct connection *c, struct slot *slot)
{
    const kvd_op *op = &slot->op;
    uint64_t seen = 0;

    if (op->status != KVD_OK && op->status != KVD_NOT_FOUND) {
        /* This write may land after the handle's later ones, so those count as a new writer's. */
        if (op->status == KVD_TIMEOUT || op->status == KVD_OUTCOME_UNKNOWN)
            c->stamp = 0;
        return;
    }
    if (op->type == KVD_PUT && op->size >= PATTERN_STAMPED_SIZE)
        seen = slot->stamp;
    if (op->type == KVD_GET && op->status == KVD_OK && !check_bytes(runner, op, &seen))
        return;
    if (!history_end(runner->plan->history, slot->key_id, &slot->floors, slot->stamp, seen))
        WRONG(runner, op,
              "went back in time: operation %016" PRIx64 " found the value of write %016" PRIx64,
              slot->stamp, seen);

    /* Wipe the buffer, or a later GET that delivers nothing would pass with these old bytes. */
    if (!runner->plan->gpu && op->size > 0)
        memset(op->value, 0,
               op->type == KVD_GET && op->status == KVD_OK ? op->value_size : op->size);
}
