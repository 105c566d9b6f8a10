/* The packets that answer a request. No I/O, threads or clock. */
#include "daemon/front/memcached/binary/private.h"
#include "daemon/front/memcached/commands/words.h"

enum { ANSWER_MAGIC = 0x81 };

struct packet {
    enum packet_result result;
    uint64_t cas;
    struct bytes extras;
    struct bytes key;
    struct bytes value; /* if its data is NULL, its place is left as it is */
};

const char *mc_result_text(enum packet_result result)
{
    switch (result) {
    case RESULT_NOT_FOUND:
        return "Not found";
    case RESULT_EXISTS:
        return "Data exists for key.";
    case RESULT_TOO_LARGE:
        return "Too large.";
    case RESULT_INVALID:
        return "Invalid arguments";
    case RESULT_NOT_STORED:
        return "Not stored.";
    case RESULT_NOT_A_NUMBER:
        return "Non-numeric server-side value for incr or decr";
    case RESULT_UNKNOWN_COMMAND:
        return "Unknown command";
    case RESULT_NO_MEMORY:
        return "Out of memory";
    default:
        return "Internal error";
    }
}

static struct bytes bytes_of_string(const char *text)
{
    return bytes_of(text, strlen(text));
}

static inline struct front_answer put_packet(uint8_t *out, const struct mc_request *request,
                                             struct packet packet)
{
    uint8_t *key = out + PACKET_HEADER_SIZE + packet.extras.size;
    uint8_t *value = key + packet.key.size;
    size_t body_size = packet.extras.size + packet.key.size + packet.value.size;

    out[PACKET_AT_MAGIC] = ANSWER_MAGIC;
    out[PACKET_AT_OPCODE] = request->opcode;
    store_u16(out + PACKET_AT_KEY_SIZE, __builtin_bswap16((uint16_t)packet.key.size));
    store_u16(out + PACKET_AT_EXTRAS_SIZE, (uint16_t)packet.extras.size);
    store_u16(out + PACKET_AT_RESULT, __builtin_bswap16((uint16_t)packet.result));
    store_u32(out + PACKET_AT_BODY_SIZE, __builtin_bswap32((uint32_t)body_size));
    store_u32(out + PACKET_AT_OPAQUE, load_u32(request->opaque.data));
    store_u64(out + PACKET_AT_CAS, __builtin_bswap64(packet.cas));
    copy_small(out + PACKET_HEADER_SIZE, packet.extras.data, packet.extras.size);
    copy_small(key, packet.key.data, packet.key.size);
    if (packet.value.data)
        copy_small(value, packet.value.data, packet.value.size);
    return (struct front_answer){value + packet.value.size, value};
}

uint8_t *mc_binary_write_stat(uint8_t *out, const struct mc_request *request, const char *name,
                              const char *value)
{
    struct packet packet = {.key = bytes_of_string(name), .value = bytes_of_string(value)};

    return put_packet(out, request, packet).end;
}

static enum packet_result result_of(const struct mc_request *request, enum status status)
{
    switch (status) {
    case STATUS_NOT_FOUND:
        return mc_extends(request) ? RESULT_NOT_STORED : RESULT_NOT_FOUND;
    case STATUS_EXISTS:
        return mc_extends(request) ? RESULT_NOT_STORED : RESULT_EXISTS;
    case STATUS_VERSION_MISMATCH:
        return RESULT_EXISTS;
    case STATUS_TOO_LARGE:
        return RESULT_TOO_LARGE;
    case STATUS_NOT_A_NUMBER:
        return RESULT_NOT_A_NUMBER;
    case STATUS_FULL:
    case STATUS_NO_MEMORY:
        return RESULT_NO_MEMORY;
    default:
        return RESULT_INTERNAL_ERROR;
    }
}

static uint8_t *put_error(uint8_t *out, const struct mc_request *request,
                          const struct front_outcome *outcome)
{
    struct packet packet = {.result = result_of(request, outcome->status)};

    if (outcome->status == STATUS_NOT_FOUND && mc_has(request, MC_WITH_KEY))
        packet.key = request->head.key;
    else if (packet.result == RESULT_INTERNAL_ERROR)
        packet.value = bytes_of_string(mc_failure_text(outcome));
    else
        packet.value = bytes_of_string(mc_result_text(packet.result));
    return put_packet(out, request, packet).end;
}

static struct front_answer put_hit(uint8_t *out, const struct mc_request *request,
                                   const struct front_outcome *outcome, struct bytes value)
{
    uint8_t flags[sizeof outcome->flags];
    struct packet packet = {.cas = outcome->version, .extras = bytes_of(flags, sizeof flags)};

    store_u32(flags, __builtin_bswap32(outcome->flags));
    if (mc_has(request, MC_WITH_KEY))
        packet.key = request->head.key;
    if (mc_has(request, MC_WITH_VALUE))
        packet.value = bytes_of(value.data, outcome->size);
    return put_packet(out, request, packet);
}

static uint8_t *put_success(uint8_t *out, const struct mc_request *request,
                            const struct front_outcome *outcome, struct bytes value)
{
    struct packet packet = {.cas = request->verb == MC_DELETE ? 0 : outcome->version};
    uint8_t sum[sizeof(uint64_t)];
    uint64_t number;

    if (request->verb == MC_ARITHMETIC && mc_read_u64(value, &number)) {
        store_u64(sum, __builtin_bswap64(number));
        packet.value = bytes_of(sum, sizeof sum);
    }
    return put_packet(out, request, packet).end;
}

/* A quiet get says nothing about a miss, and any other quiet command nothing about success. */
static bool is_kept_quiet(const struct mc_request *request, enum status status)
{
    return mc_has(request, MC_QUIET) && request->result == RESULT_OK &&
           status == (request->verb == MC_GET ? STATUS_NOT_FOUND : STATUS_OK);
}

struct front_answer mc_binary_answer(uint8_t *out, const struct front_request *head,
                                     const struct front_outcome *outcome, struct bytes value,
                                     uint64_t now_ms)
{
    const struct mc_request *request = mc_request_of(head);

    (void)now_ms;
    if (is_kept_quiet(request, outcome->status))
        return (struct front_answer){out, NULL};
    if (request->line) {
        struct packet packet = {.result = request->result, .value = bytes_of_string(request->line)};

        out = put_packet(out, request, packet).end;
    } else if (outcome->status != STATUS_OK) {
        out = put_error(out, request, outcome);
    } else if (request->verb == MC_GET) {
        return put_hit(out, request, outcome, value);
    } else {
        out = put_success(out, request, outcome, value);
    }
    return (struct front_answer){out, NULL};
}
