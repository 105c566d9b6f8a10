/* Finds a request's line, its command and its value. */
#include "daemon/front/memcached/text/parse.h"

#include "daemon/front/memcached/commands/plan.h"
#include "daemon/front/memcached/text/line_private.h"

enum { MAX_INDENT = 100 }; /* the spaces before a get whose line may be long */

struct command {
    char name[15];
    uint8_t size;
    uint8_t verb;
    uint8_t mode;
    uint16_t options;
    mc_line_parser *parse; /* NULL where further words are ignored */
    const char *line;
};

#define NAME(text) text, sizeof(text) - 1

/* The most frequent come first. */
static const struct command commands[] = {
    {NAME("get"), MC_GET, 0, MC_WITH_VALUE, mc_parse_get, NULL},
    {NAME("set"), MC_STORE, MC_SET, 0, mc_parse_store, NULL},
    {NAME("mg"), MC_GET, 0, MC_META, mc_parse_meta, NULL},
    {NAME("ms"), MC_STORE, MC_SET, MC_META, mc_parse_meta, NULL},
    {NAME("gets"), MC_GET, 0, MC_WITH_VALUE | MC_WITH_CAS, mc_parse_get, NULL},
    {NAME("delete"), MC_DELETE, 0, 0, mc_parse_delete, NULL},
    {NAME("md"), MC_DELETE, 0, MC_META, mc_parse_meta, NULL},
    {NAME("mn"), MC_SAY, 0, 0, NULL, "MN"},
    {NAME("add"), MC_STORE, MC_ADD, 0, mc_parse_store, NULL},
    {NAME("cas"), MC_STORE, MC_SET, MC_IF_CAS, mc_parse_store, NULL},
    {NAME("incr"), MC_ARITHMETIC, MC_INCR, 0, mc_parse_arithmetic, NULL},
    {NAME("decr"), MC_ARITHMETIC, MC_DECR, 0, mc_parse_arithmetic, NULL},
    {NAME("ma"), MC_ARITHMETIC, MC_INCR, MC_META, mc_parse_meta, NULL},
    {NAME("touch"), MC_TOUCH, 0, MC_EXPTIME, mc_parse_touch, NULL},
    {NAME("gat"), MC_GET, 0, MC_WITH_VALUE | MC_EXPTIME, mc_parse_get, NULL},
    {NAME("gats"), MC_GET, 0, MC_WITH_VALUE | MC_EXPTIME | MC_WITH_CAS, mc_parse_get, NULL},
    {NAME("replace"), MC_STORE, MC_REPLACE, 0, mc_parse_store, NULL},
    {NAME("append"), MC_STORE, MC_APPEND, 0, mc_parse_store, NULL},
    {NAME("prepend"), MC_STORE, MC_PREPEND, 0, mc_parse_store, NULL},
    {NAME("me"), MC_DEBUG, 0, MC_META | MC_NO_BUMP, mc_parse_debug, NULL},
    {NAME("stats"), MC_STATS, MC_STATS_GENERAL, 0, mc_parse_stats, NULL},
    {NAME("flush_all"), MC_FLUSH, 0, 0, mc_parse_flush, NULL},
    {NAME("version"), MC_SAY, 0, 0, NULL, "VERSION " MC_VERSION},
    {NAME("verbosity"), MC_SAY, 0, 0, mc_parse_verbosity, "OK"},
    {NAME("quit"), MC_QUIT, 0, 0, NULL, NULL},
    {NAME("shutdown"), MC_SAY, 0, 0, NULL, "ERROR: shutdown not enabled"},
    {NAME("lru_crawler"), MC_SAY, 0, 0, mc_parse_crawler, NULL},
    {NAME("cache_memlimit"), MC_SAY, 0, 0, mc_parse_tuning, NULL},
    {NAME("slabs"), MC_SAY, 0, 0, mc_parse_tuning, NULL},
    {NAME("lru"), MC_SAY, 0, 0, mc_parse_tuning, NULL},
    {NAME("extstore"), MC_SAY, 0, 0, mc_parse_tuning, NULL},
};

static bool is_named(const struct command *command, struct bytes name)
{
    if (command->size != name.size)
        return false;
    for (size_t i = 0; i < name.size; i++)
        if (name.data[i] != (uint8_t)command->name[i])
            return false;
    return true;
}

static const struct command *find_command(struct bytes name)
{
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (is_named(&commands[i], name))
            return &commands[i];
    return NULL;
}

static bool lists_keys(struct bytes input)
{
    struct bytes start = bytes_of(input.data, MIN(input.size, MAX_INDENT + sizeof "gets"));
    const struct command *command = find_command(mc_next_word(&start));

    return command && command->parse == mc_parse_get && start.size > 0;
}

/* memcached hangs up on a web client, unless its first word could be a misspelt command. */
static bool is_http(struct bytes name, struct bytes rest)
{
    struct bytes last = name;

    if (name.size < 2 || strchr("acdgist", name.data[0]) || (name.size == 2 && name.data[0] == 'm'))
        return false;
    for (struct bytes word; (word = mc_next_word(&rest)).size > 0;)
        last = word;
    return last.size >= 5 && memcmp(last.data, "HTTP/", 5) == 0;
}

/* The text of a line that ends at newline: without a carriage return, and cut at any NUL. */
static struct bytes line_text(const uint8_t *start, const uint8_t *newline)
{
    size_t size = (size_t)(newline - start);

    if (size > 0 && newline[-1] == '\r')
        size--;
    return bytes_of(start, strnlen((const char *)start, size));
}

static void split_words(struct mc_line *line)
{
    struct bytes rest = line->rest;

    while (line->count < COUNT_OF(line->words) &&
           (line->words[line->count] = mc_next_word(&rest)).size > 0)
        line->count++;
}

static struct mc_parsed malformed(struct mc_request *request, const char *error, size_t size)
{
    request->verb = MC_SAY;
    request->head.value = bytes_of(NULL, 0);
    request->line = error;
    return (struct mc_parsed){MC_MALFORMED, size};
}

static struct mc_parsed take_value(struct bytes input, size_t size, size_t value_size,
                                   size_t max_value, struct mc_request *request)
{
    if (value_size > max_value) {
        mc_refuse_value(request, "SERVER_ERROR object too large for cache");
        return (struct mc_parsed){MC_OVERSIZE, size};
    }
    if (input.size < size)
        return (struct mc_parsed){MC_SHORT_VALUE, size};
    if (memcmp(input.data + size - 2, "\r\n", 2) != 0)
        return malformed(request, "CLIENT_ERROR bad data chunk", size);
    request->head.value = bytes_of(input.data + size - 2 - value_size, value_size);
    return (struct mc_parsed){MC_PARSED, size};
}

struct mc_parsed mc_parse(struct bytes input, size_t searched, size_t max_value,
                          struct mc_request *request)
{
    const uint8_t *newline = memchr(input.data + searched, '\n', input.size - searched);
    size_t size = newline ? (size_t)(newline - input.data) + 1 : input.size;

    if (size > (newline ? MC_MAX_LINE : MC_MAX_OPEN_LINE) &&
        (size + !newline > MC_MAX_GET_LINE || !lists_keys(input)))
        return (struct mc_parsed){MC_LONG_LINE, size};
    if (!newline)
        return (struct mc_parsed){MC_SHORT_LINE, 0};

    struct mc_line line;
    line.rest = line_text(input.data, newline);
    line.words[0] = mc_next_word(&line.rest);
    line.count = 1;
    line.has_value = false;

    const struct command *command = find_command(line.words[0]);
    request->options = 0;
    if (!command && is_http(line.words[0], line.rest))
        return (struct mc_parsed){MC_HTTP, size};
    if (!command)
        return malformed(request, MC_UNKNOWN_COMMAND, size);

    /* Field by field, because the classic commands never look at the rest. */
    request->verb = command->verb;
    request->mode = command->mode;
    request->options = command->options;
    request->line = command->line;
    request->flags = 0;
    request->exptime = 0;
    request->head.value = bytes_of(NULL, 0);
    if (command->parse != mc_parse_get)
        split_words(&line);

    const char *error = command->parse ? command->parse(&line, request) : NULL;
    if (line.has_value)
        size += line.value_size + 2;
    if (error)
        return malformed(request, error, size);
    if (line.has_value)
        return take_value(input, size, line.value_size, max_value, request);
    return (struct mc_parsed){MC_PARSED, size};
}
