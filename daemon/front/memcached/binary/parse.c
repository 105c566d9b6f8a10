/* Turns a packet into the request that the same command has in the text protocol. */
#include "daemon/front/memcached/binary/binary.h"
#include "daemon/front/memcached/binary/private.h"
#include "daemon/front/memcached/commands/plan.h"
#include "daemon/front/memcached/commands/state.h"
#include "daemon/front/memcached/commands/stats.h"

/* What a command's body has, beside its extras. */
enum packet_body { UNKNOWN_COMMAND, NO_KEY, KEY, KEY_AND_VALUE, OPTIONAL_KEY };

enum { TIME_EXTRAS = 4, STORE_EXTRAS = 8, ARITHMETIC_EXTRAS = 20 };

/* As the expiry time of an increment, it says that a missing key is not to be made. */
#define DO_NOT_CREATE UINT32_MAX

struct packet_command {
    uint8_t body;
    uint8_t extras_size;
    uint8_t verb;
    uint8_t mode;
    uint16_t options;
    const char *line;
};

enum { GET = MC_WITH_VALUE, GET_AND_TOUCH = MC_WITH_VALUE | MC_EXPTIME };

/* By opcode. */
static const struct packet_command commands[] = {
    [0x00] = {KEY, 0, MC_GET, .options = GET},
    [0x01] = {KEY_AND_VALUE, STORE_EXTRAS, MC_STORE, .mode = MC_SET},
    [0x02] = {KEY_AND_VALUE, STORE_EXTRAS, MC_STORE, .mode = MC_ADD},
    [0x03] = {KEY_AND_VALUE, STORE_EXTRAS, MC_STORE, .mode = MC_REPLACE},
    [0x04] = {KEY, 0, .verb = MC_DELETE},
    [0x05] = {KEY, ARITHMETIC_EXTRAS, MC_ARITHMETIC, .mode = MC_INCR},
    [0x06] = {KEY, ARITHMETIC_EXTRAS, MC_ARITHMETIC, .mode = MC_DECR},
    [0x07] = {NO_KEY, 0, MC_QUIT, .line = ""},
    [0x08] = {NO_KEY, TIME_EXTRAS, .verb = MC_FLUSH},
    [0x09] = {KEY, 0, MC_GET, .options = GET | MC_QUIET},
    [0x0a] = {NO_KEY, 0, MC_SAY, .line = ""}, /* noop */
    [0x0b] = {NO_KEY, 0, MC_SAY, .line = MC_VERSION},
    [0x0c] = {KEY, 0, MC_GET, .options = GET | MC_WITH_KEY},
    [0x0d] = {KEY, 0, MC_GET, .options = GET | MC_WITH_KEY | MC_QUIET},
    [0x0e] = {KEY_AND_VALUE, 0, MC_STORE, .mode = MC_APPEND},
    [0x0f] = {KEY_AND_VALUE, 0, MC_STORE, .mode = MC_PREPEND},
    [0x10] = {OPTIONAL_KEY, 0, MC_STATS, .mode = MC_STATS_GENERAL},
    [0x11] = {KEY_AND_VALUE, STORE_EXTRAS, MC_STORE, MC_SET, .options = MC_QUIET},
    [0x12] = {KEY_AND_VALUE, STORE_EXTRAS, MC_STORE, MC_ADD, .options = MC_QUIET},
    [0x13] = {KEY_AND_VALUE, STORE_EXTRAS, MC_STORE, MC_REPLACE, .options = MC_QUIET},
    [0x14] = {KEY, 0, MC_DELETE, .options = MC_QUIET},
    [0x15] = {KEY, ARITHMETIC_EXTRAS, MC_ARITHMETIC, MC_INCR, .options = MC_QUIET},
    [0x16] = {KEY, ARITHMETIC_EXTRAS, MC_ARITHMETIC, MC_DECR, .options = MC_QUIET},
    [0x17] = {NO_KEY, 0, MC_QUIT, .options = MC_QUIET, .line = ""},
    [0x18] = {NO_KEY, TIME_EXTRAS, MC_FLUSH, .options = MC_QUIET},
    [0x19] = {KEY_AND_VALUE, 0, MC_STORE, MC_APPEND, .options = MC_QUIET},
    [0x1a] = {KEY_AND_VALUE, 0, MC_STORE, MC_PREPEND, .options = MC_QUIET},
    /* A touch answers with the key's flags and cas unique, so it is a get without the value. */
    [0x1c] = {KEY, TIME_EXTRAS, MC_GET, .options = MC_EXPTIME},
    [0x1d] = {KEY, TIME_EXTRAS, MC_GET, .options = GET_AND_TOUCH},
    [0x1e] = {KEY, TIME_EXTRAS, MC_GET, .options = GET_AND_TOUCH | MC_QUIET},
    [0x23] = {KEY, TIME_EXTRAS, MC_GET, .options = GET_AND_TOUCH | MC_WITH_KEY},
    [0x24] = {KEY, TIME_EXTRAS, MC_GET, .options = GET_AND_TOUCH | MC_WITH_KEY | MC_QUIET},
};

struct packet_sizes {
    size_t extras;
    size_t key;
    size_t value;
};

struct binary_parser {
    bool has_ended; /* the request before was the last one */
};

static uint32_t load_big_u32(const uint8_t *at)
{
    return __builtin_bswap32(load_u32(at));
}

static uint64_t load_big_u64(const uint8_t *at)
{
    return __builtin_bswap64(load_u64(at));
}

static bool fits(const struct packet_command *command, struct packet_sizes sizes)
{
    bool may_lack_extras = command->verb == MC_FLUSH;

    if (sizes.extras != command->extras_size && !(may_lack_extras && sizes.extras == 0))
        return false;
    if (sizes.value > 0 && command->body != KEY_AND_VALUE)
        return false;
    return command->body == OPTIONAL_KEY || (sizes.key == 0) == (command->body == NO_KEY);
}

static void take_extras(struct mc_request *request, const uint8_t *extras, size_t size)
{
    if (size == TIME_EXTRAS) {
        request->exptime = load_big_u32(extras);
    } else if (size == STORE_EXTRAS) {
        request->flags = load_big_u32(extras);
        request->exptime = load_big_u32(extras + 4);
    } else if (size == ARITHMETIC_EXTRAS) {
        request->delta = load_big_u64(extras);
        request->initial = load_big_u64(extras + 8);
        request->vivify = load_big_u32(extras + 16);
        if (request->vivify != DO_NOT_CREATE)
            request->options |= MC_VIVIFY;
    }
}

static void refuse(struct mc_request *request, enum packet_result result)
{
    request->verb = MC_SAY;
    request->result = (uint8_t)result;
    request->line = mc_result_text(result);
}

static void refuse_value(struct mc_request *request, enum packet_result result)
{
    /* In this protocol memcached deletes the older value even if the set has a cas unique. */
    request->options &= (uint16_t)~MC_IF_CAS;
    request->result = (uint8_t)result;
    mc_refuse_value(request, mc_result_text(result));
}

void mc_binary_refuse_value(struct front_context *context, struct front_request *head)
{
    struct mc_request *request = (struct mc_request *)head;

    mc_worker_of(context)->counts.store_no_memory++;
    refuse_value(request, RESULT_NO_MEMORY);
    mc_classify(request);
}

/* The packet has come up to the end of its key, and its sizes suit the command. */
static void take_command(struct mc_request *request, const struct packet_command *command,
                         const uint8_t *packet, struct packet_sizes sizes)
{
    const uint8_t *extras = packet + PACKET_HEADER_SIZE;

    request->verb = command->verb;
    request->mode = command->mode;
    request->options = command->options;
    request->line = command->line;
    request->head.key = bytes_of(extras + sizes.extras, sizes.key);
    request->cas = load_big_u64(packet + PACKET_AT_CAS);
    if (request->cas != 0)
        request->options |= MC_IF_CAS;
    take_extras(request, extras, sizes.extras);
    if (request->verb == MC_STATS && sizes.key > 0 && !mc_choose_report(request, request->head.key))
        refuse(request, RESULT_NOT_FOUND);
}

/* Makes the request the connection's last, because the next packet's start is in doubt. */
static void give_up(struct front_parser *parser, struct mc_request *request,
                    enum packet_result result)
{
    refuse(request, result);
    parser->fault = "it sent a malformed packet of the binary protocol";
}

static struct front_parsed parse_packet(struct front_parser *parser, struct bytes input,
                                        struct mc_request *request)
{
    const uint8_t *packet = input.data;
    size_t body_size = load_big_u32(packet + PACKET_AT_BODY_SIZE);
    struct packet_sizes sizes = {.extras = packet[PACKET_AT_EXTRAS_SIZE],
                                 .key = __builtin_bswap16(load_u16(packet + PACKET_AT_KEY_SIZE))};
    size_t value_at = PACKET_HEADER_SIZE + sizes.extras + sizes.key;
    struct front_parsed whole = {FRONT_PARSED, PACKET_HEADER_SIZE + body_size};
    const struct packet_command *command =
        packet[PACKET_AT_OPCODE] < COUNT_OF(commands) ? &commands[packet[PACKET_AT_OPCODE]] : NULL;
    bool is_known = command && command->body != UNKNOWN_COMMAND;
    struct mc_worker *worker = mc_worker_of(parser->context);

    if (input.size < value_at)
        return (struct front_parsed){FRONT_NEEDS_MORE, 0};
    *request = (struct mc_request){.opcode = packet[PACKET_AT_OPCODE],
                                   .opaque = bytes_of(packet + PACKET_AT_OPAQUE, 4)};
    if (whole.size < value_at) {
        give_up(parser, request, RESULT_UNKNOWN_COMMAND);
        return whole;
    }

    sizes.value = whole.size - value_at;
    if (sizes.key > MC_MAX_KEY || (is_known && !fits(command, sizes))) {
        give_up(parser, request, RESULT_INVALID);
    } else if (!is_known) {
        refuse(request, RESULT_UNKNOWN_COMMAND);
    } else {
        take_command(request, command, packet, sizes);
        if (sizes.value > worker->max_value) {
            worker->counts.store_too_large++;
            refuse_value(request, RESULT_TOO_LARGE);
        } else if (input.size < whole.size) {
            whole.verdict = FRONT_NEEDS_VALUE;
        } else {
            request->head.value = bytes_of(packet + value_at, sizes.value);
        }
    }
    return whole;
}

struct front_parsed mc_binary_parse(struct front_parser *parser, struct bytes input,
                                    struct front_request *head)
{
    struct binary_parser *binary = (void *)parser->state;
    struct mc_request *request = (struct mc_request *)head;

    if (binary->has_ended)
        return (struct front_parsed){FRONT_ENDS, 0};
    if (input.size < PACKET_HEADER_SIZE)
        return (struct front_parsed){FRONT_NEEDS_MORE, 0};
    if (input.data[PACKET_AT_MAGIC] != MC_BINARY_MAGIC) {
        parser->fault = "it began with the binary protocol, and then sent something else";
        return (struct front_parsed){FRONT_ENDS, 0};
    }

    struct front_parsed parsed = parse_packet(parser, input, request);
    if (parsed.verdict == FRONT_PARSED) {
        mc_classify(request);
        binary->has_ended = request->verb == MC_QUIT || parser->fault;
    }
    return parsed;
}
