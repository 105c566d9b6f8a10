/* The blocking and batch calls, each a thin wrapper of kvd_ops. */
#include <stdlib.h>

#include "client/lib/api/private.h"

enum { PREFIX_BATCH = 256 };

static kvd_status no_handle(void)
{
    return REFUSE(STATUS_INVALID, "the handle is NULL; check what kvd_connect() returned");
}

static kvd_status explained(kvd_client *client, const kvd_op *op)
{
    if (op->status != KVD_OK)
        router_explain(client->router, op, handle_last_error());
    return (kvd_status)op->status;
}

static kvd_status run(kvd_client *client, kvd_op *op)
{
    if (!client)
        return no_handle();
    /* A blocking call can afford to ask, and so takes a GPU's memory without being told. */
    if (op->pieces || (op->value && gpu_locate(op->value) >= 0))
        op->flags |= KVD_DEVICE_MEMORY;
    router_run(client->router, op, 1);
    return explained(client, op);
}

static kvd_op op_on(kvd_op_type type, const void *key, size_t key_size)
{
    return (kvd_op){.type = (uint16_t)type, .key = key, .key_size = key_size};
}

static kvd_status set_pieces(kvd_op *op, const kvd_piece *pieces, size_t count)
{
    if (!pieces && count > 0)
        return REFUSE(STATUS_INVALID, "the list of pieces is NULL, but its count is not 0");
    op->pieces = pieces;
    op->piece_count = (uint32_t)MIN(count, UINT32_MAX);
    return KVD_OK;
}

static kvd_status run_put(kvd_client *client, kvd_op *op, const kvd_put_options *given)
{
    kvd_put_options options = {0};

    if (handle_take_options(&options, sizeof options, given, handle_last_error()))
        return (kvd_status)handle_last_error()->status;
    op->flags = (uint16_t)MIN(options.flags, UINT16_MAX);
    op->user_flags = options.user_flags;
    op->ttl_ms = options.ttl_ms;
    op->expires_at_ms = options.expires_at_ms;
    op->if_version = options.if_version;

    kvd_status status = run(client, op);
    if (status == KVD_OK && options.version)
        *options.version = op->version;
    return status;
}

kvd_status kvd_put(kvd_client *client, const void *key, size_t key_size, const void *value,
                   size_t value_size, const kvd_put_options *options)
{
    kvd_op op = op_on(KVD_PUT, key, key_size);

    op.value = (void *)value;
    op.size = value_size;
    return run_put(client, &op, options);
}

kvd_status kvd_putv(kvd_client *client, const void *key, size_t key_size, const kvd_piece *pieces,
                    size_t count, const kvd_put_options *options)
{
    kvd_op op = op_on(KVD_PUT, key, key_size);
    kvd_status status = set_pieces(&op, pieces, count);

    return status == KVD_OK ? run_put(client, &op, options) : status;
}

static kvd_status run_get(kvd_client *client, kvd_op *op, size_t *value_size)
{
    kvd_status status = run(client, op);

    if (value_size)
        *value_size = status == KVD_OK || status == KVD_BUFFER_TOO_SMALL ? op->value_size : 0;
    return status;
}

kvd_status kvd_get(kvd_client *client, const void *key, size_t key_size, void *buffer,
                   size_t capacity, size_t *value_size)
{
    kvd_op op = op_on(KVD_GET, key, key_size);

    op.value = buffer;
    op.size = capacity;
    return run_get(client, &op, value_size);
}

kvd_status kvd_getv(kvd_client *client, const void *key, size_t key_size, const kvd_piece *pieces,
                    size_t count, size_t *value_size)
{
    kvd_op op = op_on(KVD_GET, key, key_size);
    kvd_status status = set_pieces(&op, pieces, count);

    return status == KVD_OK ? run_get(client, &op, value_size) : status;
}

kvd_status kvd_get_range(kvd_client *client, const void *key, size_t key_size, size_t offset,
                         void *buffer, size_t capacity, size_t *copied)
{
    kvd_op op = op_on(KVD_GET, key, key_size);
    size_t size;

    op.flags = KVD_RANGE;
    op.offset = offset;
    op.value = buffer;
    op.size = capacity;
    kvd_status status = run_get(client, &op, &size);
    if (copied)
        *copied = MIN(capacity, size - MIN(offset, size));
    return status;
}

static kvd_status run_for_info(kvd_client *client, kvd_op *op, size_t *value_size, kvd_info *info)
{
    if (info && info->size < sizeof info->size)
        return REFUSE(STATUS_INVALID, "set the info's size to sizeof(kvd_info)");

    kvd_status status = run_get(client, op, value_size);
    kvd_info whole = {sizeof whole,      op->value_size, op->version,
                      op->expires_at_ms, op->user_flags, 0};
    if (status == KVD_OK && info)
        handle_copy_sized(info, info->size, &whole, sizeof whole);
    return status;
}

kvd_status kvd_get_alloc(kvd_client *client, const void *key, size_t key_size, void **value,
                         size_t *value_size, kvd_info *info)
{
    kvd_op op = op_on(KVD_GET, key, key_size);

    if (!value)
        return REFUSE(STATUS_INVALID, "kvd_get_alloc() needs somewhere to put the value");
    op.flags = KVD_ALLOCATE | (info ? KVD_DETAILS : 0);
    kvd_status status = run_for_info(client, &op, value_size, info);
    *value = op.value;
    return status;
}

void kvd_free(void *value)
{
    free(value);
}

kvd_status kvd_stat(kvd_client *client, const void *key, size_t key_size, kvd_info *info)
{
    kvd_op op = op_on(KVD_STAT, key, key_size);

    return run_for_info(client, &op, NULL, info);
}

kvd_status kvd_delete(kvd_client *client, const void *key, size_t key_size)
{
    kvd_op op = op_on(KVD_DELETE, key, key_size);

    return run(client, &op);
}

kvd_status kvd_exists(kvd_client *client, const void *key, size_t key_size)
{
    kvd_op op = op_on(KVD_EXISTS_OP, key, key_size);

    return run(client, &op);
}

kvd_status kvd_touch(kvd_client *client, const void *key, size_t key_size, uint64_t ttl_ms)
{
    kvd_op op = op_on(KVD_TOUCH, key, key_size);

    op.ttl_ms = ttl_ms;
    return run(client, &op);
}

kvd_status kvd_incr(kvd_client *client, const void *key, size_t key_size, int64_t by,
                    int64_t *result)
{
    kvd_op op = op_on(KVD_INCR, key, key_size);

    op.number = by;
    kvd_status status = run(client, &op);
    if (status == KVD_OK && result)
        *result = op.number;
    return status;
}

kvd_status kvd_batch(kvd_client *client, kvd_op *ops, size_t count)
{
    if (!client)
        return no_handle();
    if (!ops && count > 0)
        return REFUSE(STATUS_INVALID, "the list of operations is NULL, but its count is not 0");
    router_run(client->router, ops, count);
    for (size_t i = 0; i < count; i++)
        if (ops[i].status > KVD_VERSION_MISMATCH)
            return explained(client, &ops[i]);
    return KVD_OK;
}

/* Returns the status of the first key that is not counted, or KVD_OK if they all are. */
static kvd_status count_leading(kvd_client *client, const kvd_key *keys, size_t count,
                                kvd_op_type type, uint64_t lease_ms, size_t *present)
{
    kvd_op ops[PREFIX_BATCH];

    if (!client)
        return no_handle();
    if (!present || (!keys && count > 0))
        return REFUSE(STATUS_INVALID, "counting needs keys, and somewhere to put the count");
    for (*present = 0; *present < count;) {
        size_t size = MIN(count - *present, (size_t)PREFIX_BATCH);
        for (size_t i = 0; i < size; i++) {
            ops[i] = op_on(type, keys[*present + i].data, keys[*present + i].size);
            ops[i].ttl_ms = lease_ms;
        }
        router_run(client->router, ops, size);
        for (size_t i = 0; i < size; i++, ++*present)
            if (ops[i].status != KVD_OK)
                return ops[i].status == KVD_NOT_FOUND ? KVD_NOT_FOUND : explained(client, &ops[i]);
    }
    return KVD_OK;
}

kvd_status kvd_count_prefix(kvd_client *client, const kvd_key *keys, size_t count, size_t *present)
{
    kvd_status status = count_leading(client, keys, count, KVD_EXISTS_OP, 0, present);

    return status == KVD_NOT_FOUND ? KVD_OK : status;
}

static bool is_as_good_as_missing(kvd_status status)
{
    return status == KVD_NOT_FOUND || status == KVD_UNAVAILABLE || status == KVD_TIMEOUT;
}

kvd_status kvd_count_available(kvd_client *client, const kvd_key *keys, size_t count,
                               size_t *present, kvd_status *stopped_by)
{
    kvd_status status = count_leading(client, keys, count, KVD_EXISTS_OP, 0, present);

    if (stopped_by)
        *stopped_by = status;
    return is_as_good_as_missing(status) ? KVD_OK : status;
}

kvd_status kvd_lookup_prefix(kvd_client *client, const kvd_key *keys, size_t count,
                             uint64_t lease_ms, size_t *present, kvd_status *stopped_by)
{
    kvd_status status =
        count_leading(client, keys, count, lease_ms ? KVD_EXISTS_OP : KVD_LOOKUP, 0, present);

    /* The caller will read no key behind a gap, so a lease on one would only use up the share. */
    if (lease_ms && (status == KVD_OK || is_as_good_as_missing(status))) {
        kvd_status leased = count_leading(client, keys, *present, KVD_LOOKUP, lease_ms, present);

        status = leased == KVD_OK ? status : leased;
    }
    if (stopped_by)
        *stopped_by = status;
    return is_as_good_as_missing(status) ? KVD_OK : status;
}
