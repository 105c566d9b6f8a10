/* The lines of the commands that report on the server, list its keys, or would tune it. */
#include "daemon/front/memcached/commands/stats.h"
#include "daemon/front/memcached/text/line_private.h"

enum { CLASSES = 64 }; /* memcached numbers its slab classes below this */

static const char *say(struct mc_request *request, const char *line)
{
    request->verb = MC_SAY;
    request->line = line;
    return NULL;
}

static const char *list_keys(struct mc_request *request, enum mc_mode mode, uint64_t limit)
{
    request->verb = MC_LIST;
    request->mode = (uint8_t)mode;
    request->limit = limit;
    return NULL;
}

static const char *parse_cachedump(const struct mc_line *line, struct mc_request *request)
{
    uint32_t class;
    uint32_t limit;

    if (line->count < 4)
        return "CLIENT_ERROR bad command line";
    if (!mc_read_u32(line->words[2], &class) || !mc_read_u32(line->words[3], &limit))
        return MC_BAD_FORMAT;
    if (class >= CLASSES)
        return "CLIENT_ERROR Illegal slab id";
    return class == MC_ONLY_CLASS ? list_keys(request, MC_CACHEDUMP, limit) : say(request, "END");
}

/* kvd keeps no figures by prefix, so the report is empty whether it is switched on or off. */
static const char *parse_detail(const struct mc_line *line, struct mc_request *request)
{
    struct bytes action = line->count > 2 ? line->words[2] : bytes_of(NULL, 0);

    if (mc_word_is(action, "on") || mc_word_is(action, "off"))
        return say(request, "OK");
    if (mc_word_is(action, "dump"))
        return say(request, "END");
    return "CLIENT_ERROR usage: stats detail on|off|dump";
}

const char *mc_parse_stats(struct mc_line *line, struct mc_request *request)
{
    if (line->count == 1)
        return NULL;
    if (mc_word_is(line->words[1], "cachedump"))
        return parse_cachedump(line, request);
    if (mc_word_is(line->words[1], "detail"))
        return parse_detail(line, request);
    return mc_choose_report(request, line->words[1]) ? NULL : MC_UNKNOWN_COMMAND;
}

/* Reads `all`, `hash`, or slab classes with commas between them. Returns false if it is none. */
static bool read_classes(struct bytes list, bool *has_keys)
{
    *has_keys = mc_word_is(list, "all") || mc_word_is(list, "hash");
    if (*has_keys)
        return true;
    while (list.size > 0) {
        const uint8_t *comma = memchr(list.data, ',', list.size);
        size_t size = comma ? (size_t)(comma - list.data) : list.size;
        uint32_t class;

        if (!mc_read_u32(bytes_of(list.data, size), &class) || class == 0 || class >= CLASSES)
            return false;
        *has_keys |= class == MC_ONLY_CLASS;
        size += comma != NULL;
        list = bytes_of(list.data + size, list.size - size);
    }
    return true;
}

/* kvd removes expired keys by itself at all times, which is all that `enable` and `crawl` ask. */
const char *mc_parse_crawler(struct mc_line *line, struct mc_request *request)
{
    bool has_keys;

    if (line->count == 2 && mc_word_is(line->words[1], "enable"))
        return say(request, "OK");
    if (line->count != 3)
        return MC_UNKNOWN_COMMAND;

    bool dumps = mc_word_is(line->words[1], "metadump");
    if (!dumps && !mc_word_is(line->words[1], "crawl"))
        return MC_UNKNOWN_COMMAND;
    if (!read_classes(line->words[2], &has_keys))
        return "BADCLASS invalid class id";
    if (!dumps)
        return say(request, "OK");
    return has_keys ? list_keys(request, MC_METADUMP, 0) : say(request, "END");
}

/* A client that asks for no reply would take the error for the answer to its next command. */
const char *mc_parse_tuning(struct mc_line *line, struct mc_request *request)
{
    if (line->count > 2 && mc_word_is(line->words[line->count - 1], "noreply"))
        request->options |= MC_NOREPLY;
    return MC_UNKNOWN_COMMAND;
}
