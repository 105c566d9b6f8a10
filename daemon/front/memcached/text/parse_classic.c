/*
 * The lines of the classic commands. A line with several faults gets the error that memcached
 * gives.
 */
#include "daemon/front/memcached/text/line_private.h"

#define BAD_EXPTIME "CLIENT_ERROR invalid exptime argument"

/* Checks the number of words, and notes a noreply at the end. One extra word is allowed for it. */
static bool has_words(const struct mc_line *line, size_t least, size_t most,
                      struct mc_request *request)
{
    if (line->count < least || line->count > most + 1)
        return false;
    if (mc_word_is(line->words[line->count - 1], "noreply"))
        request->options |= MC_NOREPLY;
    return true;
}

static bool take_key(const struct mc_line *line, struct mc_request *request)
{
    request->head.key = line->words[1];
    return request->head.key.size <= MC_MAX_KEY;
}

const char *mc_parse_get(struct mc_line *line, struct mc_request *request)
{
    struct bytes rest = line->rest;
    struct bytes word = mc_next_word(&rest);

    if (word.size == 0)
        return MC_UNKNOWN_COMMAND;
    if (mc_has(request, MC_EXPTIME)) {
        if (!mc_read_i64(word, &request->exptime))
            return BAD_EXPTIME;
        word = mc_next_word(&rest);
    }
    if (word.size == 0) {
        request->verb = MC_SAY;
        request->line = "END";
    }

    request->head.key = bytes_of(word.data, 0);
    for (; word.size > 0; word = mc_next_word(&rest)) {
        if (word.size > MC_MAX_KEY)
            return MC_BAD_FORMAT;
        if (request->head.key.size > 0)
            request->options |= MC_MORE_KEYS;
        request->head.key.size = (size_t)(rest.data - request->head.key.data);
    }
    return NULL;
}

const char *mc_parse_store(struct mc_line *line, struct mc_request *request)
{
    bool cas = mc_has(request, MC_IF_CAS);
    size_t words = cas ? 6 : 5;

    if (!has_words(line, words, words, request))
        return MC_UNKNOWN_COMMAND;
    if (!take_key(line, request) || !mc_read_u32(line->words[2], &request->flags) ||
        !mc_read_i64(line->words[3], &request->exptime) ||
        (cas && !mc_read_u64(line->words[5], &request->cas)) ||
        !mc_expect_value(line, line->words[4]))
        return MC_BAD_FORMAT;
    return NULL;
}

const char *mc_parse_delete(struct mc_line *line, struct mc_request *request)
{
    if (line->count != 2) {
        if (!has_words(line, 3, 3, request))
            return MC_UNKNOWN_COMMAND;

        /* Old clients send a hold time, and only 0 is still understood. */
        size_t extra = line->count - 2 - mc_has(request, MC_NOREPLY);
        if (extra > 1 || (extra == 1 && !mc_word_is(line->words[2], "0")))
            return MC_BAD_FORMAT ".  Usage: delete <key> [noreply]";
    }
    return take_key(line, request) ? NULL : MC_BAD_FORMAT;
}

const char *mc_parse_touch(struct mc_line *line, struct mc_request *request)
{
    if (!has_words(line, 3, 3, request))
        return MC_UNKNOWN_COMMAND;
    if (!take_key(line, request))
        return MC_BAD_FORMAT;
    return mc_read_i64(line->words[2], &request->exptime) ? NULL : BAD_EXPTIME;
}

const char *mc_parse_arithmetic(struct mc_line *line, struct mc_request *request)
{
    if (!has_words(line, 3, 3, request))
        return MC_UNKNOWN_COMMAND;
    if (!take_key(line, request))
        return MC_BAD_FORMAT;
    if (!mc_read_u64(line->words[2], &request->delta))
        return "CLIENT_ERROR invalid numeric delta argument";
    return NULL;
}

const char *mc_parse_flush(struct mc_line *line, struct mc_request *request)
{
    if (!has_words(line, 1, 2, request))
        return MC_UNKNOWN_COMMAND;
    if (line->count - mc_has(request, MC_NOREPLY) > 1 &&
        !mc_read_i64(line->words[1], &request->exptime))
        return BAD_EXPTIME;
    return NULL;
}

const char *mc_parse_verbosity(struct mc_line *line, struct mc_request *request)
{
    uint32_t level;

    if (!has_words(line, 2, 2, request))
        return MC_UNKNOWN_COMMAND;
    return mc_read_u32(line->words[1], &level) ? NULL : MC_BAD_FORMAT;
}
