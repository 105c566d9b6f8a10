#include "client/kvbench/memcached_text.h"

#include "proto/base/clock.h"
#include "proto/base/text.h"

/* memcached reads a longer time to live as a Unix time. */
enum { MAX_RELATIVE_S = 30 * 24 * 3600, MAX_DIGITS = 20 };

#define LITERAL(text) bytes_of(text, sizeof(text) - 1)

static uint8_t *put(uint8_t *out, struct bytes bytes)
{
    copy_small(out, bytes.data, bytes.size);
    return out + bytes.size;
}

static uint8_t *put_number(uint8_t *out, uint64_t number)
{
    uint8_t digits[MAX_DIGITS];
    size_t first = sizeof digits;

    do {
        digits[--first] = (uint8_t)('0' + number % 10);
        number /= 10;
    } while (number > 0);
    *out++ = ' ';
    while (first < sizeof digits)
        *out++ = digits[first++];
    return out;
}

bool memcached_key_fits(const kvd_op *op)
{
    const uint8_t *key = op->key;
    bool fits = op->key_size <= MEMCACHED_MAX_KEY;

    for (size_t i = 0; i < op->key_size; i++)
        fits &= key[i] > ' ';
    return fits;
}

uint8_t *memcached_write_command(uint8_t *out, const kvd_op *op, bool meta)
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
        out = put_number(put_number(put_number(out, 0), expiry), op->size);
        out = put(put(out, LITERAL("\r\n")), bytes_of(op->value, op->size));
    }
    return put(out, LITERAL("\r\n"));
}

/* Steps over prefix, if text starts with it. */
static inline bool take(struct bytes *text, struct bytes prefix)
{
    if (text->size < prefix.size || memcmp(text->data, prefix.data, prefix.size) != 0)
        return false;
    *text = bytes_of(text->data + prefix.size, text->size - prefix.size);
    return true;
}

static bool take_number(struct bytes *text, uint64_t *number)
{
    size_t digits = 0;

    if (!take(text, LITERAL(" ")))
        return false;
    *number = 0;
    while (digits < MIN(text->size, MAX_DIGITS - 1) && (unsigned)(text->data[digits] - '0') < 10)
        *number = *number * 10 + (uint64_t)(text->data[digits++] - '0');
    *text = bytes_of(text->data + digits, text->size - digits);
    return digits > 0;
}

static enum status unexpected(struct bytes line, struct error *err)
{
    char text[100];

    return FAIL(err, STATUS_PROTOCOL,
                "the server sent \"%s\", which is no reply to the command; check that the "
                "address is that of a memcached port",
                text_escape(text, sizeof text, line.data, line.size));
}

static enum status read_value(struct bytes input, struct bytes line, kvd_op *op, size_t *used,
                              struct error *err)
{
    struct bytes rest = line;
    uint64_t flags;
    uint64_t size;
    bool classic = take(&rest, LITERAL("VALUE "));
    bool known = classic
                     ? take(&rest, bytes_of(op->key, op->key_size)) && take_number(&rest, &flags)
                     : take(&rest, LITERAL("VA"));
    struct bytes ending = classic ? LITERAL("\r\nEND\r\n") : LITERAL("\r\n");

    if (!known || !take_number(&rest, &size) || size > KVD_MAX_VALUE_SIZE)
        return unexpected(line, err);

    *used = line.size + size + ending.size;
    if (input.size < *used)
        return STATUS_AGAIN;
    rest = bytes_of(input.data + line.size + size, ending.size);
    if (!bytes_equal(rest, ending))
        return unexpected(rest, err);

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

enum status memcached_read_reply(struct bytes input, kvd_op *op, size_t *used, struct error *err)
{
    const uint8_t *end = memchr(input.data, '\n', MIN(input.size, MEMCACHED_MAX_LINE));

    if (!end)
        return input.size < MEMCACHED_MAX_LINE ? STATUS_AGAIN : unexpected(input, err);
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
        return unexpected(line, err);
    }
    return STATUS_OK;
}
