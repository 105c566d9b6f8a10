#include "daemon/settings/kinds.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "proto/base/text.h"
#include "proto/base/units.h"

char *copy_trimmed(char out[SETTING_TEXT_SIZE], const char *text, size_t size)
{
    for (; size > 0 && (*text == ' ' || *text == '\t'); size--)
        text++;
    while (size > 0 && (text[size - 1] == ' ' || text[size - 1] == '\t'))
        size--;
    memcpy(out, text, size);
    out[size] = '\0';
    return out;
}

static void append(char out[SETTING_TEXT_SIZE], const char *separator, const char *item)
{
    size_t used = strlen(out);

    snprintf(out + used, SETTING_TEXT_SIZE - used, "%s%s", used > 0 ? separator : "", item);
}

static bool made_of(const char *text, const char *characters)
{
    return *text && text[strspn(text, characters)] == '\0';
}

typedef enum status measure_parser(const char *text, uint64_t *n, struct error *err);

static enum status check_range(measure_parser *parse, const char *range, const char *text,
                               uint64_t n, struct error *err)
{
    const char *dots = strstr(range, "..");
    char least_text[UNITS_TEXT_SIZE];
    uint64_t least = 0;
    uint64_t most = 0;

    snprintf(least_text, sizeof least_text, "%.*s", (int)(dots - range), range);
    if (parse(least_text, &least, err) || parse(dots + 2, &most, err))
        return err->status;
    if (n < least || n > most)
        return FAIL(err, STATUS_INVALID, "%s is out of range; it must be from %s to %s",
                    ESCAPED(text), least_text, dots + 2);
    return STATUS_OK;
}

static enum status parse_size(const char *range, const char *text, void *value, struct error *err)
{
    uint64_t *n = value;

    if (strncasecmp(text, "0x", 2) == 0 && made_of(text + 2, "0123456789abcdefABCDEF"))
        *n = strtoull(text, NULL, 16);
    else if (units_parse_size(text, n, err))
        return err->status;
    return check_range(units_parse_size, range, text, *n, err);
}

static void format_size(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    (void)range;
    units_format_size(out, *(const size_value *)value);
}

static enum status parse_duration(const char *range, const char *text, void *value,
                                  struct error *err)
{
    if (units_parse_time(text, value, err))
        return err->status;
    return check_range(units_parse_time, range, text, *(duration_value *)value, err);
}

static void format_duration(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    (void)range;
    units_format_time(out, *(const duration_value *)value);
}

static enum status parse_count(const char *range, const char *text, void *value, struct error *err)
{
    uint64_t n = 0;

    if (parse_size(range, text, &n, err))
        return FAIL(err, STATUS_INVALID, "\"%s\" is not a whole number from %.*s to %s",
                    ESCAPED(text), (int)strcspn(range, "."), range, strrchr(range, '.') + 1);
    *(count_value *)value = (count_value)n;
    return STATUS_OK;
}

static void format_count(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    (void)range;
    snprintf(out, SETTING_TEXT_SIZE, "%" PRIu32, *(const count_value *)value);
}

static enum status parse_number(const char *range, const char *text, void *value, struct error *err)
{
    if (strcasecmp(text, "auto") == 0)
        *(number_value *)value = SETTING_AUTO;
    else if (parse_count(range, text, value, err))
        return FAIL(err, STATUS_INVALID, "%s, or \"auto\"", err->text);
    return STATUS_OK;
}

static void format_number(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    if (*(const number_value *)value == SETTING_AUTO)
        append(out, "", "auto");
    else
        format_count(range, value, out);
}

static enum status parse_mode(const char *range, const char *text, void *value, struct error *err)
{
    unsigned long mode = strtoul(text, NULL, 8);

    (void)range;
    if (!made_of(text, "01234567") || mode > 0777 || (mode & 0600) != 0600)
        return FAIL(err, STATUS_INVALID,
                    "\"%s\" is not an octal mode that lets the owner read and write; write it "
                    "like 0660",
                    ESCAPED(text));
    *(mode_value *)value = (mode_value)mode;
    return STATUS_OK;
}

static void format_mode(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    (void)range;
    snprintf(out, SETTING_TEXT_SIZE, "%04o", *(const mode_value *)value);
}

/* Copies the word at this place among "a|b|c". False past the last. */
static bool choice_at(const char *words, uint32_t place, char out[SETTING_TEXT_SIZE])
{
    for (; place > 0; place--) {
        words = strchr(words, '|');
        if (!words)
            return false;
        words++;
    }
    copy_trimmed(out, words, strcspn(words, "|"));
    return true;
}

static const char *usual_word(const char *text)
{
    static const char *const others[][2] = {
        {"yes", "true"}, {"on", "true"},   {"1", "true"},
        {"no", "false"}, {"off", "false"}, {"0", "false"},
    };

    for (size_t i = 0; i < COUNT_OF(others); i++) {
        if (strcasecmp(text, others[i][0]) == 0)
            return others[i][1];
    }
    return text;
}

static enum status parse_choice(const char *range, const char *text, void *value, struct error *err)
{
    char word[SETTING_TEXT_SIZE];
    char all[SETTING_TEXT_SIZE] = "";

    for (uint32_t place = 0; choice_at(range, place, word); place++) {
        if (strcasecmp(word, usual_word(text)) == 0) {
            *(choice_value *)value = place;
            return STATUS_OK;
        }
        append(all, ", ", word);
    }
    return FAIL(err, STATUS_INVALID, "\"%s\" is not one of: %s", ESCAPED(text), all);
}

static void format_choice(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    choice_at(range, *(const choice_value *)value, out);
}

static enum status parse_flag(const char *range, const char *text, void *value, struct error *err)
{
    choice_value place = 0;
    enum status status = parse_choice("true|false", text, &place, err);

    (void)range;
    *(flag_value *)value = status == STATUS_OK && place == 0;
    return status;
}

static void format_flag(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    (void)range;
    append(out, "", *(const flag_value *)value ? "true" : "false");
}

static enum status parse_text(const char *range, const char *text, void *value, struct error *err)
{
    size_t length = strlen(text);

    if (length > strtoul(range, NULL, 10))
        return FAIL(err, STATUS_INVALID, "\"%s\" has %zu bytes, and the most is %s", ESCAPED(text),
                    length, range);
    if (text[0] == '~')
        return FAIL(err, STATUS_INVALID, "kvd does not expand the ~ in \"%s\"; write it in full",
                    ESCAPED(text));
    for (size_t i = 0; i < length; i++) {
        if ((uint8_t)text[i] < ' ' || text[i] == 0x7f)
            return FAIL(err, STATUS_INVALID,
                        "\"%s\" holds a control character; for a backslash in a file, write two",
                        ESCAPED(text));
    }
    memcpy(value, text, length + 1);
    return STATUS_OK;
}

static void format_text(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    (void)range;
    append(out, "", value);
}

static enum status parse_name(const char *range, const char *text, void *value, struct error *err)
{
    (void)range;
    if (*text && !placement_name_is_valid(text))
        return FAIL(err, STATUS_INVALID,
                    "\"%s\" is not a name; use 1 to %d letters, digits, '.', '_' and '-'",
                    ESCAPED(text), WIRE_NAME_SIZE - 1);
    snprintf(value, WIRE_NAME_SIZE, "%s", text);
    return STATUS_OK;
}

static enum status parse_cpus(const char *range, const char *text, void *value, struct error *err)
{
    (void)range;
    return *text ? units_parse_cpus(text, value, err) : STATUS_OK;
}

static void format_cpus(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    const cpu_set_t *cpus = value;

    (void)range;
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, cpus))
            continue;
        size_t first = cpu;
        while (CPU_ISSET(cpu + 1, cpus))
            cpu++;
        char run[UNITS_TEXT_SIZE];
        if (cpu > first)
            snprintf(run, sizeof run, "%zu-%zu", first, cpu);
        else
            snprintf(run, sizeof run, "%zu", cpu);
        append(out, ",", run);
    }
}

/* Takes the next item of a list with commas. *text is NULL after the last. */
static enum status next_item(const char **text, char item[SETTING_TEXT_SIZE], struct error *err)
{
    size_t length = strcspn(*text, ",");

    copy_trimmed(item, *text, length);
    *text = (*text)[length] ? *text + length + 1 : NULL;
    if (*item == '\0')
        return FAIL(err, STATUS_INVALID, "the list has an empty item; remove it, or its comma");
    return STATUS_OK;
}

static enum status parse_endpoints(const char *range, const char *text, void *value,
                                   struct error *err)
{
    struct endpoints *list = value;
    uint16_t default_port = (uint16_t)strtoul(range, NULL, 10);
    char item[SETTING_TEXT_SIZE];

    for (const char *rest = *text ? text : NULL; rest; list->count++) {
        if (list->count == SETTING_MAX_ENDPOINTS)
            return FAIL(err, STATUS_INVALID, "the list has more than %d addresses",
                        SETTING_MAX_ENDPOINTS);
        if (next_item(&rest, item, err))
            return err->status;
        /* The resolver would take a bare number for an IPv4 address. */
        if (made_of(item + (*item == ':'), "0123456789"))
            return FAIL(err, STATUS_INVALID, "\"%s\" has no host; write it like 127.0.0.1:%s",
                        ESCAPED(item), ESCAPED(item + (*item == ':')));
        if (endpoint_parse(item, default_port, &list->items[list->count], err))
            return err->status;
    }
    return STATUS_OK;
}

static void format_endpoints(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    const struct endpoints *list = value;
    char item[ENDPOINT_TEXT_SIZE];

    (void)range;
    for (uint32_t i = 0; i < list->count; i++)
        append(out, ",", endpoint_format(item, &list->items[i]));
}

static enum status parse_url(char *text, uint16_t default_port, struct url *url, struct error *err)
{
    url->tls = strncasecmp(text, "https://", strlen("https://")) == 0;
    if (url->tls || strncasecmp(text, "http://", strlen("http://")) == 0)
        text = strchr(text, '/') + 2;

    size_t length = strlen(text);
    if (length > 0 && text[length - 1] == '/')
        text[length - 1] = '\0';
    /* The text is not repeated, since it may hold a password. */
    if (strchr(text, '@'))
        return FAIL(err, STATUS_INVALID,
                    "a URL cannot name a user; set cluster.etcd_user and "
                    "cluster.etcd_password_file");
    if (strpbrk(text, "/?#") || made_of(text + (*text == ':'), "0123456789"))
        return FAIL(err, STATUS_INVALID,
                    "\"%s\" is not a server's URL; write it like http://HOST:%u or https://HOST:%u",
                    ESCAPED(text), default_port, default_port);
    return endpoint_parse(text, default_port, &url->endpoint, err);
}

static enum status parse_urls(const char *range, const char *text, void *value, struct error *err)
{
    struct urls *list = value;
    char item[SETTING_TEXT_SIZE];

    for (const char *rest = *text ? text : NULL; rest; list->count++) {
        if (list->count == SETTING_MAX_ENDPOINTS)
            return FAIL(err, STATUS_INVALID, "the list has more than %d URLs",
                        SETTING_MAX_ENDPOINTS);
        if (next_item(&rest, item, err) ||
            parse_url(item, (uint16_t)strtoul(range, NULL, 10), &list->items[list->count], err))
            return err->status;
    }
    return STATUS_OK;
}

char *url_format(char out[URL_TEXT_SIZE], const struct url *url)
{
    char endpoint[ENDPOINT_TEXT_SIZE];

    snprintf(out, URL_TEXT_SIZE, "%s://%s", url->tls ? "https" : "http",
             endpoint_format(endpoint, &url->endpoint));
    return out;
}

static void format_urls(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    const struct urls *list = value;
    char item[URL_TEXT_SIZE];

    (void)range;
    for (uint32_t i = 0; i < list->count; i++)
        append(out, ",", url_format(item, &list->items[i]));
}

static enum status parse_members(const char *range, const char *text, void *value,
                                 struct error *err)
{
    char item[SETTING_TEXT_SIZE];

    (void)range;
    for (const char *rest = *text ? text : NULL; rest;) {
        if (next_item(&rest, item, err) || members_add(value, item, err))
            return err->status;
    }
    return STATUS_OK;
}

static void format_members(const char *range, const void *value, char out[SETTING_TEXT_SIZE])
{
    (void)range;
    members_format(out, SETTING_TEXT_SIZE, value);
}

static enum status parse_devices(const char *range, const char *text, void *value,
                                 struct error *err)
{
    char names[SETTING_TEXT_SIZE] = "";
    char item[SETTING_TEXT_SIZE];

    for (const char *rest = *text ? text : NULL; rest;) {
        if (next_item(&rest, item, err))
            return err->status;
        append(names, ",", item);
    }
    return parse_text(range, names, value, err);
}

const struct kind size_kind = {parse_size, format_size, SPELLING_STRING, false};
const struct kind duration_kind = {parse_duration, format_duration, SPELLING_STRING, false};
const struct kind count_kind = {parse_count, format_count, SPELLING_BARE, false};
const struct kind number_kind = {parse_number, format_number, SPELLING_BARE, false};
const struct kind mode_kind = {parse_mode, format_mode, SPELLING_STRING, false};
const struct kind choice_kind = {parse_choice, format_choice, SPELLING_BARE, false};
const struct kind flag_kind = {parse_flag, format_flag, SPELLING_BARE, false};
const struct kind text_kind = {parse_text, format_text, SPELLING_STRING, false};
const struct kind devices_kind = {parse_devices, format_text, SPELLING_STRING, true};
const struct kind name_kind = {parse_name, format_text, SPELLING_STRING, false};
const struct kind cpus_kind = {parse_cpus, format_cpus, SPELLING_STRING, true};
const struct kind endpoints_kind = {parse_endpoints, format_endpoints, SPELLING_LIST, true};
const struct kind urls_kind = {parse_urls, format_urls, SPELLING_LIST, true};
const struct kind members_kind = {parse_members, format_members, SPELLING_LIST, true};
