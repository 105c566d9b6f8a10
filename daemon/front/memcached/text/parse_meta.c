/* The lines of the meta commands. Each takes every flag, and ignores those it has no use for. */
#include <sodium.h>

#include "daemon/front/memcached/text/line_private.h"

#define BAD_TOKEN "CLIENT_ERROR bad token in command line format"

struct bytes mc_decode_key(struct bytes key, uint8_t scratch[WIRE_MAX_KEY])
{
    size_t size;

    if (sodium_base642bin(scratch, MC_MAX_KEY, (const char *)key.data, key.size, NULL, &size, NULL,
                          sodium_base64_VARIANT_ORIGINAL) != 0)
        size = 0;
    return bytes_of(scratch, size);
}

static bool is_base64(struct bytes key)
{
    uint8_t scratch[WIRE_MAX_KEY];

    return mc_decode_key(key, scratch).size > 0;
}

/* The option that a flag sets, 0 if it sets none, or -1 if there is no such flag. */
static int option_of(uint8_t letter)
{
    switch (letter) {
    case 'b':
        return MC_BASE64;
    case 'h':
        return MC_WITH_HIT;
    case 'q':
        return MC_QUIET;
    case 'u':
        return MC_NO_BUMP;
    case 'v':
        return MC_WITH_VALUE;
    case 'C':
        return MC_IF_CAS;
    case 'I':
        return MC_INVALIDATE;
    case 'N':
        return MC_VIVIFY;
    case 'R':
        return MC_RECACHE;
    case 'T':
        return MC_EXPTIME;
    default:
        return strchr("cfklstDFJLMOP", letter) ? 0 : -1;
    }
}

/* Takes what follows a flag's letter. Returns the error so far, or a new one that outranks it. */
static const char *take_token(struct mc_request *request, uint8_t letter, struct bytes token,
                              uint8_t *mode, const char *error)
{
    switch (letter) {
    case 'b':
        return is_base64(request->head.key) ? error : "CLIENT_ERROR error decoding key";
    case 'C':
        return mc_read_u64(token, &request->cas) ? error : BAD_TOKEN;
    case 'D':
        return mc_read_u64(token, &request->delta) ? error
                                                   : "CLIENT_ERROR invalid numeric delta value";
    case 'F':
        return mc_read_u32(token, &request->flags) || error ? error : MC_BAD_FORMAT;
    case 'J':
        return mc_read_u64(token, &request->initial) ? error
                                                     : "CLIENT_ERROR invalid numeric initial value";
    case 'M':
        if (token.size != 1)
            return "CLIENT_ERROR incorrect length for M token";
        *mode = token.data[0];
        return error;
    case 'N':
        return mc_read_i64(token, &request->vivify) ? error : BAD_TOKEN;
    case 'O':
        request->opaque = token;
        return error;
    case 'R':
        return mc_read_i64(token, &request->recache) ? error : BAD_TOKEN;
    case 'T':
        return mc_read_i64(token, &request->exptime) ? error : BAD_TOKEN;
    default:
        return error;
    }
}

static const char *take_flags(const struct mc_line *line, size_t first, struct mc_request *request,
                              uint8_t *mode)
{
    const char *error = NULL;

    memset(request->letters, 0, sizeof request->letters);
    request->opaque = bytes_of(NULL, 0);
    request->delta = 1;
    request->initial = 0;
    for (size_t i = first; i < line->count; i++) {
        struct bytes word = line->words[i];
        uint8_t letter = word.data[0];
        int option = option_of(letter);

        if (letter > '~' || strchr(request->letters, letter))
            return "CLIENT_ERROR duplicate flag";
        if (option < 0)
            return "CLIENT_ERROR invalid flag";
        request->letters[i - first] = (char)letter;
        request->options |= (uint16_t)option;
        error = take_token(request, letter, bytes_of(word.data + 1, word.size - 1), mode, error);
    }
    return error;
}

static const char *take_store_mode(struct mc_request *request, uint8_t mode)
{
    static const char modes[] = {
        [MC_SET] = 'S', [MC_ADD] = 'E', [MC_REPLACE] = 'R', [MC_APPEND] = 'A', [MC_PREPEND] = 'P'};
    const char *found = memchr(modes, mode ? mode : 'S', sizeof modes);

    if (!found)
        return "CLIENT_ERROR invalid mode for ms M token";
    request->mode = (uint8_t)(found - modes);
    if (request->mode == MC_ADD ||
        (mc_extends(request) && mc_has(request, MC_IF_CAS) && request->cas == 0))
        request->options &= (uint16_t)~MC_IF_CAS;
    if (mc_extends(request) || !mc_has(request, MC_IF_CAS))
        request->options &= (uint16_t)~MC_INVALIDATE;
    request->options &= (uint16_t)~MC_WITH_VALUE;
    return NULL;
}

static const char *take_arithmetic_mode(struct mc_request *request, uint8_t mode)
{
    if (mode == 'D' || mode == '-')
        request->mode = MC_DECR;
    else if (mode != 0 && mode != 'I' && mode != '+')
        return "CLIENT_ERROR invalid mode for ma M token";
    if (mc_has(request, MC_IF_CAS) && request->cas == 0)
        request->options &= (uint16_t)~MC_IF_CAS;
    return NULL;
}

const char *mc_parse_meta(struct mc_line *line, struct mc_request *request)
{
    bool stores = request->verb == MC_STORE;
    uint8_t mode = 0;

    if (line->count < 2)
        return MC_UNKNOWN_COMMAND;
    request->head.key = line->words[1];
    if (request->head.key.size > MC_MAX_KEY || (stores && line->count < 3))
        return MC_BAD_FORMAT;
    if (line->count > MC_MAX_META_WORDS)
        return request->verb == MC_GET ? "CLIENT_ERROR options flags are too long"
                                       : "CLIENT_ERROR options flags too long";
    if (stores && !mc_expect_value(line, line->words[2]))
        return MC_BAD_FORMAT;

    const char *error = take_flags(line, stores ? 3 : 2, request, &mode);
    if (error)
        return stores || request->verb == MC_GET ? error : "CLIENT_ERROR invalid or duplicate flag";
    if (stores)
        error = take_store_mode(request, mode);
    else if (request->verb == MC_ARITHMETIC)
        error = take_arithmetic_mode(request, mode);
    else if (request->verb == MC_DELETE)
        request->options &= (uint16_t)~MC_WITH_VALUE;
    if (!error && request->opaque.size > MC_MAX_OPAQUE)
        error = "CLIENT_ERROR opaque token too long";
    return error;
}

const char *mc_parse_debug(struct mc_line *line, struct mc_request *request)
{
    if (line->count < 2 || line->words[1].size > MC_MAX_KEY)
        return MC_BAD_FORMAT;
    request->head.key = line->words[1];
    request->letters[0] = '\0';
    if (line->count > 2 && mc_word_is(line->words[2], "b"))
        request->options |= MC_BASE64;
    return !mc_has(request, MC_BASE64) || is_base64(request->head.key) ? NULL : MC_BAD_FORMAT;
}
