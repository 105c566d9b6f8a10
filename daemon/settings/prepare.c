#include "daemon/settings/prepare.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/base/text.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0"
#define ZERO_WIDTH_SPACE "\xe2\x80\x8b"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

/* No input grows more than a bare value of one backslash does, to "\\". */
enum { MAX_GROWTH = 4, MAX_DEPTH = 8 };

/* A group, or a list of groups, that is open. */
struct opening {
    int line;
    char closer;
    bool has_items;
};

struct scanner {
    enum syntax syntax;
    const char *at;
    char *out;
    int line;
    struct opening open[MAX_DEPTH];
    int depth;
    struct error *err;
};

#define REFUSE(s, ...) FAIL((s)->err, STATUS_INVALID, __VA_ARGS__)

/* The rest of the line, for a message. */
#define REST(s) text_escape((char[64]){0}, 64, (s)->at, strcspn((s)->at, "\n"))

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_one_of(char c, const char *characters)
{
    return c != '\0' && strchr(characters, c);
}

static void copy_one(struct scanner *s)
{
    s->line += *s->at == '\n';
    *s->out++ = *s->at++;
}

/* The length of the blank at text, or 0. Pasted text and joined files bring the unusual ones. */
static size_t blank_length(const char *text)
{
    static const char *const blanks[] = {
        " ", "\t", "\f", BYTE_ORDER_MARK, NO_BREAK_SPACE, ZERO_WIDTH_SPACE};

    for (size_t i = 0; i < COUNT_OF(blanks); i++) {
        if (starts_with(text, blanks[i]))
            return strlen(blanks[i]);
    }
    return 0;
}

static enum status skip_block_comment(struct scanner *s)
{
    const char *end = strstr(s->at + 2, "*/");

    /* If another opens within it, the end that was found is most likely that one's. */
    for (const char *inner = s->at + 2; end && inner < end; inner++) {
        if (isspace((uint8_t)inner[-1]) && starts_with(inner, "/*"))
            end = NULL;
    }
    if (!end)
        return REFUSE(s, "this comment is not closed; end it with */");
    while (s->at < end + 2) {
        if (*s->at == '\n')
            copy_one(s);
        else
            s->at++;
    }
    return STATUS_OK;
}

static enum status skip_space(struct scanner *s)
{
    for (;;) {
        if (*s->at == '\n')
            copy_one(s);
        else if (blank_length(s->at) > 0)
            s->at += blank_length(s->at);
        else if (*s->at == '#' || starts_with(s->at, "//"))
            s->at += strcspn(s->at, "\n");
        else if (!starts_with(s->at, "/*"))
            return STATUS_OK;
        else if (skip_block_comment(s))
            return STATUS_INVALID;
    }
}

static void put_literal(struct scanner *s, const char *text, const char *end)
{
    *s->out++ = '"';
    for (; text < end; text++) {
        if (*text == '"' || *text == '\\')
            *s->out++ = '\\';
        *s->out++ = *text;
    }
    *s->out++ = '"';
}

static enum status scan_string(struct scanner *s)
{
    char quote = *s->at;
    const char *end = s->at + 1;

    for (; *end != quote; end++) {
        if (quote == '"' && (starts_with(end, "\\x00") || starts_with(end, "\\X00")))
            return REFUSE(s, "a value cannot hold \\x00");
        end += quote == '"' && *end == '\\';
        if (*end == '\n' || *end == '\0')
            return REFUSE(s, "the string %s is not closed on its line; end it with %c", REST(s),
                          quote);
    }
    if (quote == '"')
        s->out = mempcpy(s->out, s->at, (size_t)(end + 1 - s->at));
    else
        put_literal(s, s->at + 1, end);
    s->at = end + 1;
    return STATUS_OK;
}

/* libconfig needs nothing between settings, so "a = 1 b = 2" is two of them. */
static bool starts_setting(const char *text)
{
    if (!isalpha((uint8_t)*text))
        return false;
    text += strspn(text, NAME_CHARACTERS);
    text += strspn(text, " \t");
    return *text == '=' || (*text == ':' && is_one_of(text[1], " \t\n\"{["));
}

static const char *end_of_bare_value(const char *start, bool in_list)
{
    const char *end = start;

    for (const char *at = start; *at && !is_one_of(*at, in_list ? "\n;,])" : "\n;}");) {
        bool spaced = at == start || at > end;
        bool comment = *at == '#' || starts_with(at, "//") || starts_with(at, "/*");
        /* In a path or an address such a mark is part of the value. */
        if (comment && (spaced || !memchr(start, '/', (size_t)(at - start))) && at[-1] != ':')
            break;
        if (spaced && starts_setting(at))
            break;
        if (blank_length(at) > 0)
            at += blank_length(at);
        else if (*at++ != ',')
            end = at;
    }
    return end;
}

/* Leaves out the L that libconfig wants after a 64-bit integer. */
static const char *without_long_mark(const char *start, const char *end)
{
    const char *digits_end = starts_with(start, "0x")
                                 ? start + 2 + strspn(start + 2, "0123456789abcdefABCDEF")
                                 : start + strspn(start, "0123456789");

    return digits_end > start && digits_end + strspn(digits_end, "L") == end ? digits_end : end;
}

static enum status scan_scalar(struct scanner *s, bool in_list, int name_line)
{
    if (is_one_of(*s->at, "\"'"))
        return scan_string(s);

    const char *end = end_of_bare_value(s->at, in_list);
    size_t length = (size_t)(end - s->at);
    if (length == 0) {
        s->line = name_line;
        return REFUSE(s, "a value is missing; for an empty one write \"\"");
    }
    if (starts_with(s->at, "\xe2\x80"))
        return REFUSE(s, "%s has typographic quotes; use plain ones (\")", REST(s));
    if (memchr(s->at, '"', length))
        return REFUSE(s, "%s has a stray quote; put the whole value between two", REST(s));
    put_literal(s, s->at, without_long_mark(s->at, end));
    s->at = end;
    return STATUS_OK;
}

static enum status scan_plain_list(struct scanner *s, char close)
{
    for (bool first = true;; first = false) {
        if (skip_space(s))
            return STATUS_INVALID;
        if (*s->at == close)
            break;
        if (is_one_of(*s->at, "[({"))
            return REFUSE(s, "a list holds only plain values; put an IPv6 address in quotes");
        if (!first)
            *s->out++ = ',';
        if (scan_scalar(s, true, s->line) || skip_space(s))
            return STATUS_INVALID;
        if (*s->at == ',')
            s->at++;
        else if (*s->at != close)
            return REFUSE(s, "the list needs a comma or its closing %c here", close);
    }
    s->at++;
    *s->out++ = ']';
    return STATUS_OK;
}

/* Takes the ';' or ',' that may end a setting. */
static enum status end_setting(struct scanner *s)
{
    *s->out++ = ';';
    if (skip_space(s))
        return STATUS_INVALID;
    s->at += is_one_of(*s->at, ";,");
    return STATUS_OK;
}

static enum status scan_name(struct scanner *s)
{
    if (starts_with(s->at, "@include"))
        return REFUSE(s, "@include is not supported; put all settings in one file");
    if (is_one_of(*s->at, "\"'"))
        return REFUSE(s, "stray quote at %s; names take no quotes, and a value is one string",
                      REST(s));
    if (!isalpha((uint8_t)*s->at))
        return REFUSE(s, "expected a setting such as memory = \"4G\"; but found %s", REST(s));

    const char *name = s->at;
    int length = (int)strspn(name, NAME_CHARACTERS);
    int line = s->line;
    for (; s->at < name + length; s->at++)
        *s->out++ = (char)(*s->at == '.' ? PREPARED_DOT : *s->at);
    *s->out++ = '='; /* at once, so that libconfig gives the setting the line of its name */
    if (skip_space(s))
        return STATUS_INVALID;
    if (is_one_of(*s->at, "=:"))
        s->at++;
    else if (*s->at != '{') {
        s->line = line;
        return REFUSE(s, "expected = and a value after %.*s", MIN(length, 64), name);
    }
    return STATUS_OK;
}

static enum status go_deeper(struct scanner *s, int line, char closer)
{
    if (s->depth == MAX_DEPTH)
        return REFUSE(s, "groups nest too deeply; a closing } is missing above");
    s->open[s->depth++] = (struct opening){.line = line, .closer = closer};
    return STATUS_OK;
}

static enum status open_group(struct scanner *s)
{
    copy_one(s);
    return go_deeper(s, s->line, '}');
}

static enum status scan_list(struct scanner *s)
{
    char close = *s->at++ == '[' ? ']' : ')';
    char *opener = s->out++;
    int line = s->line;

    if (skip_space(s))
        return STATUS_INVALID;
    bool has_groups = s->syntax == SYNTAX_LISTS_OF_GROUPS && *s->at == '{';
    *opener = has_groups ? '(' : '[';
    if (has_groups)
        return go_deeper(s, line, close);
    return scan_plain_list(s, close) ? STATUS_INVALID : end_setting(s);
}

static enum status scan_setting(struct scanner *s)
{
    int line = s->line;

    if (scan_name(s) || skip_space(s))
        return STATUS_INVALID;
    if (*s->at == '{')
        return open_group(s);
    if (is_one_of(*s->at, "[("))
        return scan_list(s);
    return scan_scalar(s, false, line) ? STATUS_INVALID : end_setting(s);
}

static bool is_among_groups(const struct scanner *s)
{
    return s->depth > 0 && s->open[s->depth - 1].closer != '}';
}

/* The commas between a list's groups may be missing or doubled. */
static enum status scan_among_groups(struct scanner *s)
{
    struct opening *list = &s->open[s->depth - 1];

    if (is_one_of(*s->at, ",;")) {
        s->at++;
        return STATUS_OK;
    }
    if (*s->at == '{') {
        if (list->has_items)
            *s->out++ = ',';
        list->has_items = true;
        return open_group(s);
    }
    if (*s->at != list->closer)
        return REFUSE(s, "expected { or the list's closing %c, but found %s", list->closer,
                      REST(s));
    s->at++;
    s->depth--;
    *s->out++ = ')';
    return end_setting(s);
}

static enum status close_group(struct scanner *s)
{
    if (s->depth == 0)
        return REFUSE(s, "this } closes no group; remove it");
    s->depth--;
    copy_one(s);
    return is_among_groups(s) ? STATUS_OK : end_setting(s);
}

static enum status scan_file(struct scanner *s)
{
    for (;;) {
        if (skip_space(s))
            return STATUS_INVALID;
        if (*s->at == '\0')
            break;
        if (is_among_groups(s) ? scan_among_groups(s)
            : *s->at == '}'    ? close_group(s)
                               : scan_setting(s))
            return STATUS_INVALID;
    }
    if (s->depth > 0) {
        s->line = s->open[s->depth - 1].line;
        return REFUSE(s, "this %s is not closed; end it with %c;",
                      is_among_groups(s) ? "list" : "group", s->open[s->depth - 1].closer);
    }
    memcpy(s->out, "\n", sizeof "\n");
    return STATUS_OK;
}

/* Copies text as a C string whose lines end in LF, whether they did in LF, CRLF or CR. */
static enum status unify_lines(struct bytes text, char *out, int *line, struct error *err)
{
    *line = 1;
    for (size_t i = 0; i < text.size; i++) {
        char c = (char)text.data[i];
        if (c == '\0')
            return FAIL(err, STATUS_INVALID,
                        "the file holds a NUL byte, so it is UTF-16 or not text; save it as UTF-8");
        if (c == '\r' && i + 1 < text.size && text.data[i + 1] == '\n')
            continue;
        *out = (char)(c == '\r' ? '\n' : c);
        *line += *out++ == '\n';
    }
    *out = '\0';
    return STATUS_OK;
}

enum status settings_prepare(struct bytes text, enum syntax syntax, char **prepared, int *line,
                             struct error *err)
{
    char *plain = calloc(text.size + 1, 1);
    char *out = malloc(text.size * MAX_GROWTH + sizeof "\n");
    enum status status = plain && out ? unify_lines(text, plain, line, err)
                                      : FAIL(err, STATUS_NO_MEMORY, "out of memory");

    if (status == STATUS_OK) {
        struct scanner s = {.syntax = syntax, .at = plain, .out = out, .line = 1, .err = err};
        status = scan_file(&s);
        *line = s.line;
    }
    free(plain);
    if (status == STATUS_OK)
        *prepared = out;
    else
        free(out);
    return status;
}
