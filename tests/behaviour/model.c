/* Random batches of every operation, small and large on the same few keys, against a plain map. */
#include "tests/behaviour/memory.h"

#include <inttypes.h>

enum { KEYS = 12, MAX_BATCH = 48, MAX_SIZE = 40000 };

struct entry {
    kvd_key key;
    bool present;
    bool is_number;
    int64_t number;
    uint8_t *value;
    size_t size;
    uint64_t version;
    uint64_t expires_at_ms;
    uint32_t user_flags;
};

static size_t random_size(void)
{
    static const size_t bounds[] = {40, 40, 1200, 4200, MAX_SIZE};

    return random_below(6) ? random_below(bounds[random_below(COUNT_OF(bounds))])
                           : 4090 + random_below(12);
}

static void choose_put(kvd_op *op)
{
    static const uint16_t flags[] = {
        0, 0, 0, KVD_IF_ABSENT, KVD_IF_PRESENT, KVD_IF_VERSION, KVD_KEEP_EXPIRY};

    op->flags = flags[random_below(COUNT_OF(flags))];
    op->user_flags = random_below(2) ? random_below(UINT32_MAX) : 0;
    op->size = random_size();
    fill_pattern(op->value, op->size, random_below(UINT32_MAX));
    *(char *)op->value = 'x';
}

static kvd_op choose(struct entry *entry, void *buffer)
{
    static const kvd_op_type types[] = {KVD_GET,    KVD_GET,   KVD_GET,       KVD_PUT,
                                        KVD_PUT,    KVD_PUT,   KVD_STAT,      KVD_INCR,
                                        KVD_DELETE, KVD_TOUCH, KVD_EXISTS_OP, KVD_LOOKUP};
    kvd_op op = op_on(types[random_below(COUNT_OF(types))], entry->key, buffer, 0);

    op.context = entry;
    op.if_version = entry->version;
    if (op.type == KVD_PUT)
        choose_put(&op);
    if (op.type == KVD_GET) {
        op.flags = KVD_DETAILS | (random_below(4) ? 0 : KVD_RANGE);
        op.size = random_below(3) ? MAX_SIZE : random_size();
        op.offset = op.flags & KVD_RANGE ? random_size() : 0;
    }
    if (op.type == KVD_LOOKUP)
        op.ttl_ms = random_below(3);
    if (op.type == KVD_INCR)
        op.number = (int64_t)random_below(2001) - 1000;
    if (op.type == KVD_DELETE && random_below(2))
        op.flags = KVD_IF_VERSION;
    /* Long past or far ahead, so that the model needs no clock. */
    if ((op.type == KVD_TOUCH || (op.type == KVD_PUT && !op.flags)) && random_below(2))
        op.expires_at_ms = random_below(4) ? (UINT64_C(1) << 42) + random_below(1000) : 1;
    return op;
}

static kvd_status predict(const kvd_op *op, const struct entry *entry)
{
    bool creates = op->type == KVD_INCR ||
                   (op->type == KVD_PUT && !(op->flags & (KVD_IF_PRESENT | KVD_IF_VERSION)));

    if (!entry->present)
        return creates ? KVD_OK : KVD_NOT_FOUND;
    if (op->flags & KVD_IF_ABSENT)
        return KVD_EXISTS;
    if ((op->flags & KVD_IF_VERSION) && op->if_version != entry->version)
        return KVD_VERSION_MISMATCH;
    if (op->type == KVD_INCR && !entry->is_number)
        return KVD_NOT_A_NUMBER;
    if (op->type == KVD_GET && !(op->flags & KVD_RANGE) && op->size < entry->size)
        return KVD_BUFFER_TOO_SMALL;
    return KVD_OK;
}

static void check_read(const kvd_op *op, const struct entry *entry)
{
    assert_int_equal(op->value_size, entry->size);
    assert_int_equal(op->version, entry->version);
    assert_int_equal(op->expires_at_ms, entry->expires_at_ms);
    assert_int_equal(op->user_flags, entry->user_flags);
    if (op->type == KVD_GET && op->offset < entry->size)
        assert_true(
            !memcmp(op->value, entry->value + op->offset, MIN(op->size, entry->size - op->offset)));
}

static void apply_write(const kvd_op *asked, const kvd_op *op, struct entry *entry)
{
    assert_int_not_equal(op->version, entry->version);
    entry->version = op->version;
    if (!entry->present)
        entry->number = 0, entry->expires_at_ms = 0, entry->user_flags = 0;
    entry->present = true;
    entry->is_number = op->type == KVD_INCR;
    if (op->type == KVD_INCR) {
        entry->number += asked->number;
        assert_true(op->number == entry->number);
        entry->size = snprintf((char *)entry->value, MAX_SIZE, "%" PRId64, entry->number);
        return;
    }
    memcpy(entry->value, op->value, op->size);
    entry->size = op->size;
    entry->user_flags = asked->user_flags;
    if (!(op->flags & KVD_KEEP_EXPIRY))
        entry->expires_at_ms = asked->expires_at_ms;
}

static void apply(const kvd_op *asked, const kvd_op *op)
{
    struct entry *entry = op->context;
    kvd_status wanted = predict(asked, entry);

    if (op->status != (int)wanted)
        fail_msg("operation type %d, flags %d, size %zu gave \"%s\", not \"%s\"", op->type,
                 op->flags, op->size, kvd_strerror(op->status), kvd_strerror(wanted));
    if (wanted != KVD_OK)
        return;
    if (op->type == KVD_GET || op->type == KVD_STAT || op->type == KVD_LOOKUP)
        check_read(op, entry);
    if (op->type == KVD_PUT || op->type == KVD_INCR)
        apply_write(asked, op, entry);
    if (op->type == KVD_TOUCH)
        entry->expires_at_ms = asked->expires_at_ms;
    if (op->type == KVD_DELETE || entry->expires_at_ms == 1)
        entry->present = false;
}

DEFINE(random_batches_agree_with_a_map)
{
    size_t room = (size_t)MAX_BATCH * MAX_SIZE;
    uint8_t *memories[] = {scratch(room), memory_make(ALLOCATED, room).data};
    struct entry entries[KEYS];
    kvd_op asked[MAX_BATCH];
    kvd_op ops[MAX_BATCH];

    for (size_t i = 0; i < KEYS; i++)
        entries[i] = (struct entry){.key = key_of("%zu", i), .value = scratch(MAX_SIZE)};
    for (size_t round = 0; round < rounds(300); round++) {
        size_t count = 1 + random_below(MAX_BATCH);

        for (size_t i = 0; i < count; i++) {
            uint8_t *buffer = memories[random_below(2)] + i * MAX_SIZE;

            ops[i] = asked[i] = choose(&entries[random_below(KEYS)], buffer);
        }
        kvd_batch(client, ops, count);
        for (size_t i = 0; i < count; i++)
            apply(&asked[i], &ops[i]);
    }
}

GROUP(model, NULL, TEST(random_batches_agree_with_a_map));
