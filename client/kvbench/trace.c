#include "client/kvbench/trace.h"

#include <errno.h>
#include <inttypes.h>

#include "proto/base/text.h"

enum { BLOCK_MAX_DIGITS = 80 }; /* enough for a hash of 256 bits */

#define UTF8_MARK "\xef\xbb\xbf"
#define MARK(text) text, sizeof(text) - 1

/* What a first line starts with when the file is not plain text. */
static const struct {
    const char *mark;
    size_t size;
    const char *kind;
    const char *filter;
} packings[] = {
    {MARK("\xfd\x37zXZ"), "compressed", "xzcat"},
    {MARK("\x1f\x8b"), "compressed", "zcat"},
    {MARK("\x28\xb5\x2f\xfd"), "compressed", "zstdcat"},
    {MARK("BZh91AY&SY"), "compressed", "bzcat"},
    {MARK("\xff\xfe"), "UTF-16", "iconv -f UTF-16 -t UTF-8"},
    {MARK("\xfe\xff"), "UTF-16", "iconv -f UTF-16 -t UTF-8"},
};

enum status trace_open(struct trace *trace, const char *path, bool of_blocks, size_t max_key_size,
                       struct error *err)
{
    bool standard_input = strcmp(path, "-") == 0;

    *trace = (struct trace){.name = standard_input ? "standard input" : path,
                            .of_blocks = of_blocks,
                            .max_key_size = max_key_size};
    trace->file = standard_input ? stdin : fopen(path, "re");
    if (!trace->file)
        return FAIL(err, STATUS_INVALID, "cannot open the trace %s: %m", ESCAPED(path));
    return STATUS_OK;
}

void trace_close(struct trace *trace)
{
    if (trace->file && trace->file != stdin)
        fclose(trace->file);
}

static bool is_blank(int c)
{
    return c == ' ' || c == '\t';
}

/* Spreadsheets and printed lists put more than blanks around numbers. */
static bool parts_blocks(int c)
{
    return is_blank(c) || c == ',' || c == ';' || c == '"' || c == '[' || c == ']';
}

static const char *layout_of(const struct trace *trace)
{
    return trace->of_blocks ? "one request a line, as the numbers of its blocks" : "one key a line";
}

/*
 * Reads a block's number, or a line that ends in LF, CRLF, CR or the end of the file, less the
 * blanks around it. Returns its size, and stops early with a size above the limit if it is too
 * long.
 */
static size_t read_key(struct trace *trace)
{
    size_t length = 0;
    size_t size = 0;
    int c = getc_unlocked(trace->file);

    if (c == '\n' && trace->after_cr)
        c = getc_unlocked(trace->file);
    for (; c != EOF && c != '\n' && c != '\r'; c = getc_unlocked(trace->file)) {
        if (trace->of_blocks && parts_blocks(c))
            break;
        if (length == 0 && is_blank(c))
            continue;
        if (length < sizeof trace->key)
            trace->key[length] = (uint8_t)c;
        length++;
        if (!is_blank(c))
            size = length;
        if (size > sizeof trace->key)
            break;
        /* A byte order mark is dropped on any line, since traces are often joined with cat. */
        if (length == strlen(UTF8_MARK) && memcmp(trace->key, MARK(UTF8_MARK)) == 0)
            length = size = 0;
    }
    trace->after_cr = c == '\r';
    trace->line += !trace->within_line;
    trace->within_line = c != '\n' && c != '\r';
    return size;
}

/* Drops the zeros in front of a number, which is the same block without them. */
static enum status check_block(const struct trace *trace, struct bytes *key, struct error *err)
{
    size_t sign = key->size > 1 && key->data[0] == '-';
    bool is_number = key->size <= BLOCK_MAX_DIGITS;
    char text[BLOCK_MAX_DIGITS];

    for (size_t i = sign; is_number && i < key->size; i++)
        is_number = key->data[i] >= '0' && key->data[i] <= '9';
    if (!is_number)
        return FAIL(err, STATUS_INVALID,
                    "%s:%" PRIu64 ": \"%s\" is not a whole number of up to %d digits; %s",
                    ESCAPED(trace->name), trace->line,
                    text_escape(text, sizeof text, key->data, MIN(key->size, sizeof trace->key)),
                    BLOCK_MAX_DIGITS,
                    key->data[0] == '{'
                        ? "for JSON, use jq -c .hash_ids FILE | kvbench --block-trace -"
                        : "a line has only the numbers of one request's blocks");
    while (key->size > 1 && key->data[0] == '0')
        *key = bytes_of(key->data + 1, key->size - 1);
    return STATUS_OK;
}

static enum status check_key(const struct trace *trace, struct bytes *key, struct error *err)
{
    size_t size = key->size;

    for (size_t i = 0; trace->line == 1 && i < COUNT_OF(packings); i++)
        if (size >= packings[i].size && memcmp(trace->key, packings[i].mark, packings[i].size) == 0)
            return FAIL(err, STATUS_INVALID, "%s is %s; use %s FILE | kvbench --%s -",
                        ESCAPED(trace->name), packings[i].kind, packings[i].filter,
                        trace->of_blocks ? "block-trace" : "trace");
    if (memchr(trace->key, 0, MIN(size, sizeof trace->key)))
        return FAIL(err, STATUS_INVALID,
                    "%s:%" PRIu64 ": a NUL byte; a trace is plain text with %s",
                    ESCAPED(trace->name), trace->line, layout_of(trace));
    if (trace->of_blocks)
        return check_block(trace, key, err);
    if (size > sizeof trace->key)
        return FAIL(err, STATUS_INVALID,
                    "%s:%" PRIu64 ": a key has at most %d bytes; a trace has one key a line",
                    ESCAPED(trace->name), trace->line, KVD_MAX_KEY_SIZE);
    if (size > trace->max_key_size)
        return FAIL(err, STATUS_INVALID,
                    "%s:%" PRIu64 ": a key has at most %d bytes with its prefix; shorten --prefix",
                    ESCAPED(trace->name), trace->line, KVD_MAX_KEY_SIZE);
    return STATUS_OK;
}

enum status trace_next(struct trace *trace, struct bytes *key, struct error *err)
{
    while (!feof_unlocked(trace->file)) {
        size_t size = read_key(trace);
        if (ferror_unlocked(trace->file) && errno == EINTR)
            return STATUS_NOT_FOUND;
        if (ferror_unlocked(trace->file))
            return FAIL(err, STATUS_INVALID, "cannot read the trace %s: %m", ESCAPED(trace->name));
        if (size > 0) {
            trace->keys++;
            *key = bytes_of(trace->key, size);
            trace->starts_its_line = trace->key_line != trace->line;
            trace->key_line = trace->line;
            return check_key(trace, key, err);
        }
    }
    if (trace->keys == 0)
        return FAIL(err, STATUS_INVALID, "%s holds no keys; a trace has %s", ESCAPED(trace->name),
                    layout_of(trace));
    return STATUS_NOT_FOUND;
}
