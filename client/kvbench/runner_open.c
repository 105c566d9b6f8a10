/* A runner's connections and memory. */
#include <stdlib.h>

#include "client/kvbench/key.h"
#include "client/kvbench/runner.h"
#include "proto/base/units.h"

/* Up to this size values travel inside frames, and gain nothing from the library's buffers. */
enum { SMALL_VALUE = 4096, SMALL_ALIGNMENT = 16 };

static void *allocate(size_t size, struct error *err)
{
    void *memory = aligned_alloc(CACHE_LINE, ROUND_UP(size + 1, CACHE_LINE));
    char text[UNITS_TEXT_SIZE];

    if (memory)
        return memset(memory, 0, size);
    error_set(err, STATUS_NO_MEMORY, "cannot allocate %s; lower --depth or --value-size",
              units_format_bytes(text, size));
    return NULL;
}

static uint8_t *allocate_values(const struct plan *plan, struct connection *c, size_t size,
                                struct error *err)
{
    const struct options *o = &plan->options;
    bool large = o->buffers == BUFFERS_HOST && o->value_max > SMALL_VALUE;
    void *values = NULL;

    if (!plan->driver->buffer_alloc || !(large || o->buffers == BUFFERS_GPU)) {
        c->heap_values = allocate(size, err);
        return c->heap_values;
    }
    if (plan->driver->buffer_alloc(c->handle, o, size, &values, err) != STATUS_OK) {
        error_prefix(err, "cannot get buffers (they take --depth times --value-size)");
        return NULL;
    }
    /* Touching the pages now keeps their faults out of the measurement. */
    return large ? memset(values, 0, size) : values;
}

static enum status open_connection(const struct plan *plan, struct connection *c, struct error *err)
{
    const struct options *o = &plan->options;
    size_t key_size = o->prefix.size + o->key_size;
    size_t key_stride = o->trace ? KVD_MAX_KEY_SIZE : ROUND_UP(key_size, KEY_DIGITS);
    size_t alignment = o->value_max > SMALL_VALUE ? SMALL_VALUE : SMALL_ALIGNMENT;
    size_t value_stride = ROUND_UP(MAX(o->value_max, 1), alignment);

    if (plan->driver->connect(o, &c->handle, err) != STATUS_OK)
        return err->status;
    c->slots = allocate(c->depth * sizeof(struct slot), err);
    c->idle = allocate(c->depth * sizeof(kvd_op *), err);
    c->keys = allocate(c->depth * key_stride, err);
    uint8_t *values = allocate_values(plan, c, c->depth * value_stride, err);
    if (!c->slots || !c->idle || !c->keys || !values)
        return err->status;

    memset(c->keys, '0', c->depth * key_stride);
    for (size_t i = 0; i < c->depth; i++) {
        kvd_op *op = &c->slots[i].op;
        op->key = c->keys + i * key_stride + (o->trace ? 0 : key_stride - key_size);
        op->key_size = key_size;
        op_set_prefix(op, o);
        op->value = values + i * value_stride;
        op->size = o->value_max;
        op->ttl_ms = o->ttl_ms;
        c->idle[c->idle_count++] = op;
    }
    return STATUS_OK;
}

void runner_open(struct runner *runner)
{
    const struct plan *plan = runner->plan;
    const struct options *o = &plan->options;
    struct error *err = &runner->failure;
    uint64_t seed = o->seed << 32 | runner->index;

    runner->random = random_next(&seed);
    runner->draws.counter = random_next(&seed);
    if (o->trace) {
        runner->replay = allocate(sizeof *runner->replay, err);
        if (!runner->replay || trace_open(&runner->replay->trace, o->trace, o->of_blocks,
                                          KVD_MAX_KEY_SIZE - o->prefix.size, err) != STATUS_OK)
            return;
    }
    if (plan->gpu)
        runner->scratch = allocate(o->value_max, err);
    runner->connections = allocate(o->connections * sizeof(struct connection), err);
    for (uint64_t i = 0; i < o->connections && err->status == STATUS_OK; i++) {
        struct connection *c = &runner->connections[i];
        c->index = runner->index * o->connections + i;
        c->depth = (o->depth + i) / o->connections;
        open_connection(plan, c, err);
    }
}

void runner_close(struct runner *runner)
{
    for (uint64_t i = 0; runner->connections && i < runner->plan->options.connections; i++) {
        struct connection *c = &runner->connections[i];
        if (c->handle)
            runner->plan->driver->close(c->handle);
        free(c->slots);
        free((void *)c->idle);
        free(c->keys);
        free(c->heap_values);
    }
    if (runner->replay) {
        trace_close(&runner->replay->trace);
        json_decref(runner->replay->to_delete);
    }
    free(runner->replay);
    free(runner->connections);
    free(runner->scratch);
}

const char *runner_transport(const struct runner *runner)
{
    return runner->plan->driver->transport(runner->connections[0].handle);
}
