/* What the parsers of the commands' lines share. */
#pragma once

#include "daemon/front/memcached/commands/words.h"
#include "daemon/front/memcached/text/parse.h"

#define MC_UNKNOWN_COMMAND "ERROR"
#define MC_BAD_FORMAT "CLIENT_ERROR bad command line format"

struct mc_line {
    struct bytes words[MC_MAX_META_WORDS + 1]; /* the first is the command's name */
    size_t count;                              /* stops at one more than any command takes */
    struct bytes rest;                         /* all that follows the name */
    bool has_value;                            /* set by the command's parser */
    size_t value_size;
};

/* Fills in a request whose verb, mode and options are preset. Returns NULL, or the error. */
typedef const char *mc_line_parser(struct mc_line *line, struct mc_request *request);

mc_line_parser mc_parse_get, mc_parse_store, mc_parse_delete, mc_parse_touch, mc_parse_arithmetic,
    mc_parse_flush, mc_parse_verbosity, mc_parse_stats, mc_parse_crawler, mc_parse_tuning,
    mc_parse_meta, mc_parse_debug;

/* Reads the size of the value that follows the line. */
static inline bool mc_expect_value(struct mc_line *line, struct bytes word)
{
    int64_t number;

    if (!mc_read_i64(word, &number))
        return false;

    int32_t size = (int32_t)(uint32_t)number; /* memcached too keeps only these bits */
    if (size < 0 || size > INT32_MAX - 2)
        return false;
    line->has_value = true;
    line->value_size = (size_t)size;
    return true;
}
