/* memcached's text protocol. */
#include "client/kvbench/dialect_private.h"

#include "proto/base/clock.h"
#include "proto/base/text.h"

/* memcached reads a longer time to live as a Unix time. */
enum { MAX_RELATIVE_S = 30 * 24 * 3600, MAX_KEY = 250 };

static uint8_t *put_word(uint8_t *out, uint64_t number)
{
    return put_number(put(out, LITERAL(" ")), number);
}

static bool take_word(struct bytes *text, uint64_t *number)
{
    return take(text, LITERAL(" ")) && take_number(text, number);
}

static bool key_fits(const kvd_op *op)
{
    const uint8_t *key = op->key;
    bool fits = op->key_size <= MAX_KEY;

    for (size_t i = 0; i < op->key_size; i++)
        fits &= key[i] > ' ';
    return fits;
}

static uint8_t *write_command(uint8_t *out, const kvd_op *op, bool meta)
{
    struct bytes key = bytes_of(op->key, op->key_size);

    if (op->type == KVD_GET && meta) {
        out = put(put(put(out, LITERAL("mg ")), key), LITERAL(" v"));
    } else if (op->type == KVD_GET) {
        out = put(put(out, LITERAL("get ")), key);
    } else if (op->type == KVD_DELETE) {
        out = put(put(out, LITERAL("delete ")), key);
    } else {
        uint64_t expiry = (op->ttl_ms + 999) / 1000;
        if (expiry > MAX_RELATIVE_S)
            expiry += clock_unix_ms() / 1000;
        out = put(put(out, LITERAL("set ")), key);
        out = put_word(put_word(put_word(out, 0), expiry), op->size);
        out = put(put(out, LITERAL("\r\n")), bytes_of(op->value, op->size));
    }
    return put(out, LITERAL("\r\n"));
}

static enum status read_value(struct bytes input, struct bytes line, kvd_op *op, size_t *used,
                              struct error *err)
{
    struct bytes rest = line;
    uint64_t flags;
    uint64_t size;
    bool classic = take(&rest, LITERAL("VALUE "));
    bool known = classic ? take(&rest, bytes_of(op->key, op->key_size)) && take_word(&rest, &flags)
                         : take(&rest, LITERAL("VA"));
    struct bytes ending = classic ? LITERAL("\r\nEND\r\n") : LITERAL("\r\n");

    if (!known || !take_word(&rest, &size) || size > KVD_MAX_VALUE_SIZE)
        return dialect_unexpected(&memcached_dialect, line, err);

    *used = line.size + size + ending.size;
    if (input.size < *used)
        return STATUS_AGAIN;
    rest = bytes_of(input.data + line.size + size, ending.size);
    if (!bytes_equal(rest, ending))
        return dialect_unexpected(&memcached_dialect, rest, err);

    op->value_size = size;
    op->status = size <= op->size ? KVD_OK : KVD_BUFFER_TOO_SMALL;
    if (op->status == KVD_OK)
        copy_small(op->value, input.data + line.size, size);
    return STATUS_OK;
}

static enum status refusal_status(struct bytes reason)
{
    if (take(&reason, LITERAL("out of memory")))
        return STATUS_FULL;
    return take(&reason, LITERAL("object too large")) ? STATUS_TOO_LARGE : STATUS_SYSTEM;
}

static enum status read_reply(struct bytes input, kvd_op *op, size_t *used, struct error *err)
{
    const uint8_t *end = memchr(input.data, '\n', MIN(input.size, DIALECT_MAX_LINE));

    if (!end)
        return input.size < DIALECT_MAX_LINE ? STATUS_AGAIN
                                             : dialect_unexpected(&memcached_dialect, input, err);
    struct bytes line = bytes_of(input.data, (size_t)(end - input.data) + 1);
    struct bytes reason = line;
    *used = line.size;

    if (op->type == KVD_GET && line.data[0] == 'V')
        return read_value(input, line, op, used, err);
    if ((op->type == KVD_PUT && bytes_equal(line, LITERAL("STORED\r\n"))) ||
        (op->type == KVD_DELETE && bytes_equal(line, LITERAL("DELETED\r\n")))) {
        op->status = KVD_OK;
    } else if ((op->type == KVD_GET &&
                (bytes_equal(line, LITERAL("END\r\n")) || bytes_equal(line, LITERAL("EN\r\n")))) ||
               (op->type == KVD_DELETE && bytes_equal(line, LITERAL("NOT_FOUND\r\n")))) {
        op->status = KVD_NOT_FOUND;
    } else if (take(&reason, LITERAL("SERVER_ERROR "))) {
        char text[200];
        op->status = FAIL(err, refusal_status(reason), "the server said: %s",
                          text_escape(text, sizeof text, line.data, line.size - 2));
    } else {
        return dialect_unexpected(&memcached_dialect, line, err);
    }
    return STATUS_OK;
}

const struct dialect memcached_dialect = {
    .name = "memcached",
    .port = 11211,
    .key_rule = "memcached's keys have at most 250 bytes, and no spaces or control characters",
    .key_fits = key_fits,
    .write_command = write_command,
    .read_reply = read_reply,
};
