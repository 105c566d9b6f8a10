/* RESP2, the protocol of Valkey and Redis. */
#include "client/kvbench/dialect_private.h"
#include "proto/base/text.h"

static bool key_fits(const kvd_op *op)
{
    return op->key_size <= KVD_MAX_KEY_SIZE;
}

static uint8_t *put_string(uint8_t *out, const void *data, size_t size)
{
    out = put(put_number(put(out, LITERAL("$")), size), LITERAL("\r\n"));
    return put(put(out, bytes_of(data, size)), LITERAL("\r\n"));
}

static uint8_t *write_command(uint8_t *out, const kvd_op *op, bool meta)
{
    uint8_t ttl[MAX_DIGITS];

    (void)meta;
    if (op->type == KVD_GET)
        return put_string(put(out, LITERAL("*2\r\n$3\r\nGET\r\n")), op->key, op->key_size);
    if (op->type == KVD_DELETE)
        return put_string(put(out, LITERAL("*2\r\n$3\r\nDEL\r\n")), op->key, op->key_size);

    out = put(out, op->ttl_ms ? LITERAL("*5\r\n$3\r\nSET\r\n") : LITERAL("*3\r\n$3\r\nSET\r\n"));
    out = put_string(put_string(out, op->key, op->key_size), op->value, op->size);
    if (!op->ttl_ms)
        return out;
    return put_string(put(out, LITERAL("$2\r\nPX\r\n")), ttl,
                      (size_t)(put_number(ttl, op->ttl_ms) - ttl));
}

static enum status read_value(struct bytes input, struct bytes line, kvd_op *op, size_t *used,
                              struct error *err)
{
    struct bytes rest = line;
    uint64_t size;

    if (!take(&rest, LITERAL("$")) || !take_number(&rest, &size) || size > KVD_MAX_VALUE_SIZE)
        return dialect_unexpected(&valkey_dialect, line, err);
    *used = line.size + size + strlen("\r\n");
    if (input.size < *used)
        return STATUS_AGAIN;
    rest = bytes_of(input.data + line.size + size, strlen("\r\n"));
    if (!bytes_equal(rest, LITERAL("\r\n")))
        return dialect_unexpected(&valkey_dialect, rest, err);

    op->value_size = size;
    op->status = size <= op->size ? KVD_OK : KVD_BUFFER_TOO_SMALL;
    if (op->status == KVD_OK)
        copy_small(op->value, input.data + line.size, size);
    return STATUS_OK;
}

static enum status read_reply(struct bytes input, kvd_op *op, size_t *used, struct error *err)
{
    const uint8_t *end = memchr(input.data, '\n', MIN(input.size, DIALECT_MAX_LINE));

    if (!end)
        return input.size < DIALECT_MAX_LINE ? STATUS_AGAIN
                                             : dialect_unexpected(&valkey_dialect, input, err);
    struct bytes line = bytes_of(input.data, (size_t)(end - input.data) + 1);
    struct bytes reason = line;
    *used = line.size;

    if ((op->type == KVD_PUT && bytes_equal(line, LITERAL("+OK\r\n"))) ||
        (op->type == KVD_DELETE && bytes_equal(line, LITERAL(":1\r\n")))) {
        op->status = KVD_OK;
    } else if ((op->type == KVD_GET && bytes_equal(line, LITERAL("$-1\r\n"))) ||
               (op->type == KVD_DELETE && bytes_equal(line, LITERAL(":0\r\n")))) {
        op->status = KVD_NOT_FOUND;
    } else if (take(&reason, LITERAL("-"))) {
        char text[200];
        enum status status = take(&reason, LITERAL("OOM ")) ? STATUS_FULL : STATUS_SYSTEM;
        op->status = FAIL(err, status, "the server said: %s",
                          text_escape(text, sizeof text, line.data, line.size - 2));
    } else if (op->type == KVD_GET) {
        return read_value(input, line, op, used, err);
    } else {
        return dialect_unexpected(&valkey_dialect, line, err);
    }
    return STATUS_OK;
}

const struct dialect valkey_dialect = {
    .name = "valkey",
    .port = 6379,
    .key_rule = "kvbench's keys have at most 512 bytes",
    .key_fits = key_fits,
    .write_command = write_command,
    .read_reply = read_reply,
};
