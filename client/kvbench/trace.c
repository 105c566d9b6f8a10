#include "client/kvbench/trace.h"

#include <errno.h>
#include <inttypes.h>

#include "proto/base/text.h"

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

enum status trace_open(struct trace *trace, const char *path, size_t max_key_size,
                       struct error *err)
{
    bool standard_input = strcmp(path, "-") == 0;

    *trace = (struct trace){.name = standard_input ? "standard input" : path,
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

/*
 * Reads a line that ends in LF, CRLF, CR or the end of the file, less the blanks around it.
 * Returns its size, and stops early with a size above the limit if it is too long.
 */
static size_t read_line(struct trace *trace)
{
    size_t length = 0;
    size_t size = 0;
    int c = getc_unlocked(trace->file);

    if (c == '\n' && trace->after_cr)
        c = getc_unlocked(trace->file);
    for (; c != EOF && c != '\n' && c != '\r'; c = getc_unlocked(trace->file)) {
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
    trace->line++;
    return size;
}

static enum status check_line(const struct trace *trace, size_t size, struct error *err)
{
    for (size_t i = 0; trace->line == 1 && i < COUNT_OF(packings); i++)
        if (size >= packings[i].size && memcmp(trace->key, packings[i].mark, packings[i].size) == 0)
            return FAIL(err, STATUS_INVALID, "%s is %s; use %s FILE | kvbench --trace -",
                        ESCAPED(trace->name), packings[i].kind, packings[i].filter);
    if (memchr(trace->key, 0, MIN(size, sizeof trace->key)))
        return FAIL(err, STATUS_INVALID,
                    "%s:%" PRIu64 ": a NUL byte; a trace is plain text with one key a line",
                    ESCAPED(trace->name), trace->line);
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
        size_t size = read_line(trace);
        if (ferror_unlocked(trace->file) && errno == EINTR)
            return STATUS_NOT_FOUND;
        if (ferror_unlocked(trace->file))
            return FAIL(err, STATUS_INVALID, "cannot read the trace %s: %m", ESCAPED(trace->name));
        if (size > 0) {
            trace->keys++;
            *key = bytes_of(trace->key, size);
            return check_line(trace, size, err);
        }
    }
    if (trace->keys == 0)
        return FAIL(err, STATUS_INVALID, "%s holds no keys; a trace has one key a line",
                    ESCAPED(trace->name));
    return STATUS_NOT_FOUND;
}
