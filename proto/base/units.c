#include "proto/base/units.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#include "proto/base/bytes.h"
#include "proto/base/text.h"

enum { MAX_DECIMALS = 18 };

struct unit {
    const char *name;
    uint64_t scale;
};

/* What is measured, and how the messages speak of it. */
struct measure {
    const char *noun;
    const char *forms;
    const char *grain;
    const struct unit *units;
    size_t unit_count;
};

/* whole + fraction / divisor, with no rounding. */
struct decimal {
    unsigned __int128 whole;
    uint64_t fraction;
    uint64_t divisor;
};

/* clang-format off */
#define BINARY(letter, shift) \
    {letter, UINT64_C(1) << (shift)}, \
    {letter "i", UINT64_C(1) << (shift)}, \
    {letter "B", UINT64_C(1) << (shift)}, \
    {letter "iB", UINT64_C(1) << (shift)}

static const struct unit size_units[] = {
    {"", 1}, {"B", 1}, BINARY("K", 10), BINARY("M", 20), BINARY("G", 30), BINARY("T", 40),
};
static const struct unit time_units[] = {
    {"", 1000}, {"ms", 1}, {"s", 1000}, {"m", 60000}, {"h", 3600000}, {"d", 86400000},
};
/* clang-format on */

static const char prefixes[] = "KMGT";

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static const char *skip_blanks(const char *text)
{
    return text + strspn(text, " \t");
}

/* Returns the text after the number, or NULL. A number past 64 bits stays past them. */
static const char *read_decimal(const char *at, struct decimal *number)
{
    *number = (struct decimal){.divisor = 1};
    if (!is_digit(at[*at == '.']))
        return NULL;
    for (; is_digit(*at); at++) {
        if (number->whole <= UINT64_MAX)
            number->whole = number->whole * 10 + (unsigned)(*at - '0');
    }
    if (*at != '.')
        return at;
    int decimals = 0;
    for (at++; is_digit(*at) && decimals < MAX_DECIMALS; at++, decimals++) {
        number->fraction = number->fraction * 10 + (unsigned)(*at - '0');
        number->divisor *= 10;
    }
    return decimals > 0 ? at : NULL;
}

static const struct unit *find_unit(const struct measure *measure, const char *text)
{
    size_t length = strcspn(text, " \t");

    if (*skip_blanks(text + length) != '\0')
        return NULL;
    for (size_t i = 0; i < measure->unit_count; i++) {
        const struct unit *unit = &measure->units[i];
        if (strlen(unit->name) == length && strncasecmp(unit->name, text, length) == 0)
            return unit;
    }
    return NULL;
}

static enum status parse_measure(const struct measure *measure, const char *text, uint64_t *result,
                                 struct error *err)
{
    struct decimal number;
    const char *rest = read_decimal(skip_blanks(text), &number);
    const struct unit *unit = rest ? find_unit(measure, skip_blanks(rest)) : NULL;

    if (!unit)
        return FAIL(err, STATUS_INVALID, "\"%s\" is not a %s; write it like %s", ESCAPED(text),
                    measure->noun, measure->forms);

    /* "0.1G" may round down, but "1.5" bytes or "0.1ms" is a slip. */
    unsigned __int128 part = (unsigned __int128)number.fraction * unit->scale / number.divisor;
    if (number.fraction > 0 && part == 0)
        return FAIL(err, STATUS_INVALID, "\"%s\" is not a whole number%s; write it like %s",
                    ESCAPED(text), measure->grain, measure->forms);

    unsigned __int128 total = number.whole * unit->scale + part;
    if (total > UINT64_MAX)
        return FAIL(err, STATUS_INVALID, "\"%s\" is too large", ESCAPED(text));
    *result = (uint64_t)total;
    return STATUS_OK;
}

enum status units_parse_size(const char *text, uint64_t *size, struct error *err)
{
    static const struct measure sizes = {"size or count", "4096, 64K, 512M, 1.5G or 1T", "",
                                         size_units, COUNT_OF(size_units)};

    return parse_measure(&sizes, text, size, err);
}

enum status units_parse_time(const char *text, uint64_t *ms, struct error *err)
{
    static const struct measure times = {"time", "250ms, 10s, 5m, 2h or 1d", " of milliseconds",
                                         time_units, COUNT_OF(time_units)};

    return parse_measure(&times, text, ms, err);
}

/* Returns the text after the number and its blanks, or NULL. */
static const char *read_cpu(const char *at, size_t *cpu)
{
    struct decimal number;

    at = read_decimal(skip_blanks(at), &number);
    if (!at || number.divisor != 1)
        return NULL;
    *cpu = (size_t)MIN(number.whole, CPU_SETSIZE);
    return skip_blanks(at);
}

enum status units_parse_cpus(const char *text, cpu_set_t *cpus, struct error *err)
{
    cpu_set_t set;

    CPU_ZERO(&set);
    for (const char *at = text;; at++) {
        size_t first = 0;
        at = read_cpu(at, &first);
        size_t last = first;
        if (at && *at == '-')
            at = read_cpu(at + 1, &last);
        if (!at || (*at != ',' && *at != '\0') || last < first)
            return FAIL(err, STATUS_INVALID, "\"%s\" is not a list of CPUs; write it like 0-3,8",
                        ESCAPED(text));
        if (last >= CPU_SETSIZE)
            return FAIL(err, STATUS_INVALID, "\"%s\" names a CPU above %d", ESCAPED(text),
                        CPU_SETSIZE - 1);
        for (size_t cpu = first; cpu <= last; cpu++)
            CPU_SET(cpu, &set);
        if (*at == '\0')
            break;
    }
    *cpus = set;
    return STATUS_OK;
}

char *units_format_size(char out[UNITS_TEXT_SIZE], uint64_t size)
{
    size_t steps = 0;

    for (; size > 0 && size % 1024 == 0 && prefixes[steps]; steps++)
        size /= 1024;
    if (steps == 0)
        snprintf(out, UNITS_TEXT_SIZE, "%" PRIu64, size);
    else
        snprintf(out, UNITS_TEXT_SIZE, "%" PRIu64 "%c", size, prefixes[steps - 1]);
    return out;
}

char *units_format_time(char out[UNITS_TEXT_SIZE], uint64_t ms)
{
    const struct unit *unit = &time_units[COUNT_OF(time_units) - 1];

    while (unit->scale > 1 && (ms == 0 || ms % unit->scale != 0))
        unit--;
    snprintf(out, UNITS_TEXT_SIZE, "%" PRIu64 "%s", ms / unit->scale, unit->name);
    return out;
}

char *units_format_bytes(char out[UNITS_TEXT_SIZE], uint64_t size)
{
    if (size < 1024) {
        snprintf(out, UNITS_TEXT_SIZE, "%" PRIu64 " B", size);
        return out;
    }
    /* In integers, because the caller's locale may have another decimal mark. */
    for (unsigned step = 0;; step++) {
        unsigned shift = 10 * (step + 1);
        uint64_t tenths = (uint64_t)((((unsigned __int128)size * 20 >> shift) + 1) / 2);
        if (tenths >= 10240 && prefixes[step + 1])
            continue;
        if (tenths % 10 == 0)
            snprintf(out, UNITS_TEXT_SIZE, "%" PRIu64 " %ciB", tenths / 10, prefixes[step]);
        else
            snprintf(out, UNITS_TEXT_SIZE, "%" PRIu64 ".%" PRIu64 " %ciB", tenths / 10, tenths % 10,
                     prefixes[step]);
        return out;
    }
}
