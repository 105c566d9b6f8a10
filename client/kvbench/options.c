#include "client/kvbench/options.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "client/kvbench/chooser.h"
#include "client/kvbench/key.h"
#include "kvd.h"
#include "proto/base/clock.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

enum {
    MAX_THREADS = 1024,
    MAX_DEPTH = 1 << 20,
    MAX_IDLE_SESSIONS = 1 << 20,
    MAX_GPU_DEVICE = 63,
    MAX_THETA = 10,
    MAX_RANGE_TEXT = 64,
    INSERT_DIGITS = 10, /* workload d keeps adding keys */

    DEFAULT_KEYS = 1 << 20,
    DEFAULT_DATA_BYTES = 256 << 20,
    DEFAULT_DEPTH = 256,
    DEFAULT_BYTES_IN_FLIGHT = 2 << 20,
    DEFAULT_DURATION_MS = 5000,
    SWEEP_DURATION_MS = 500,
    SWEEP_MIN = 64,
    SWEEP_MAX = 64 << 20,
};

#define MAX_TIME_MS (UINT64_C(3650) * 24 * 3600 * 1000)
#define MAX_OPS (UINT64_C(1) << 60)
#define YCSB_THETA 0.99

/* clang-format off */
#define OPTIONS(X) \
    X(SERVER, "server", 1)       X(SECRET_FILE, "secret-file", 1) X(TIMEOUT, "timeout", 1) \
    X(USER, "user", 1) \
    X(KEYS, "keys", 1)           X(KEY_SIZE, "key-size", 1)       X(VALUE_SIZE, "value-size", 1) \
    X(TTL, "ttl", 1)             X(NO_LOAD, "no-load", 0)         X(BUFFERS, "buffers", 1) \
    X(READS, "reads", 1)         X(DIST, "dist", 1)               X(WORKLOAD, "workload", 1) \
    X(TRACE, "trace", 1)         X(SWEEP, "sweep", 0)             X(SEED, "seed", 1) \
    X(THREADS, "threads", 1)     X(DEPTH, "depth", 1)             X(CONNECTIONS, "connections", 1) \
    X(IDLE, "idle-sessions", 1)  X(CPUS, "cpus", 1)               X(DURATION, "duration", 1) \
    X(OPS, "ops", 1)             X(RATE, "rate", 1)               X(VERIFY, "verify", 0) \
    X(JSON, "json", 0)           X(QUIET, "quiet", 0)             X(HELP, "help", 0) \
    X(VERSION, "version", 0)     X(META, "meta", 0)               X(PREFIX, "prefix", 1) \
    X(CLEAN, "clean", 0)         X(BLOCK_TRACE, "block-trace", 1)
/* clang-format on */

#define AS_ENUM(id, ...) OPTION_##id,
enum option_id { OPTIONS(AS_ENUM) OPTION_COUNT };

/* Long options get codes above 255, which cannot be mistaken for a short option's letter. */
enum { OPTION_BASE = 256 };

#define AS_ROW(id, name, has_argument) {name, has_argument, NULL, OPTION_BASE + OPTION_##id},
static const struct option option_table[] = {OPTIONS(AS_ROW){NULL, 0, NULL, 0}};

static enum status parse_count(const char *text, uint64_t least, uint64_t most, uint64_t *count,
                               struct error *err)
{
    if (units_parse_size(text, count, err) != STATUS_OK)
        return err->status;
    if (*count < least || *count > most)
        return FAIL(err, STATUS_INVALID, "%s is out of range; give %" PRIu64 " to %" PRIu64,
                    ESCAPED(text), least, most);
    return STATUS_OK;
}

static enum status parse_time(const char *text, uint64_t least_ms, uint64_t *ms, struct error *err)
{
    if (units_parse_time(text, ms, err) != STATUS_OK)
        return err->status;
    if (*ms < least_ms || *ms > MAX_TIME_MS)
        return FAIL(err, STATUS_INVALID, "%s is out of range; give %" PRIu64 "ms to 3650d",
                    ESCAPED(text), least_ms);
    return STATUS_OK;
}

static enum status parse_real(const char *text, const char *suffix, double most, double *number,
                              struct error *err)
{
    char *end;

    *number = strtod(text, &end);
    if (end == text || (*end && strcmp(end, suffix) != 0) || !(*number >= 0 && *number <= most))
        return FAIL(err, STATUS_INVALID, "\"%s\" is not a number from 0 to %g", ESCAPED(text),
                    most);
    return STATUS_OK;
}

static enum status parse_value_size(const char *text, struct options *o, struct error *err)
{
    const char *dash = strchr(text, '-');
    bool range = dash && dash > text && dash - text < MAX_RANGE_TEXT;
    char first[MAX_RANGE_TEXT] = "";

    if (range)
        memcpy(first, text, (size_t)(dash - text));
    if (parse_count(range ? first : text, 0, KVD_MAX_VALUE_SIZE, &o->value_min, err) != STATUS_OK)
        return err->status;
    return parse_count(range ? dash + 1 : text, o->value_min, KVD_MAX_VALUE_SIZE, &o->value_max,
                       err);
}

static enum status parse_prefix(const char *text, struct options *o, struct error *err)
{
    o->prefix = bytes_of(text, strlen(text));
    if (o->prefix.size > OPTIONS_MAX_PREFIX)
        return FAIL(err, STATUS_INVALID, "it has %zu bytes; give at most %d", o->prefix.size,
                    OPTIONS_MAX_PREFIX);
    return STATUS_OK;
}

static enum status parse_distribution(const char *text, struct options *o, struct error *err)
{
    if (strcasecmp(text, "uniform") == 0) {
        o->distribution = DIST_UNIFORM;
    } else if (strcasecmp(text, "sequential") == 0) {
        o->distribution = DIST_SEQUENTIAL;
    } else if (strcasecmp(text, "zipf") == 0) {
        o->distribution = DIST_ZIPF;
    } else if (strncasecmp(text, "zipf:", 5) == 0) {
        o->distribution = DIST_ZIPF;
        return parse_real(text + 5, "", MAX_THETA, &o->theta, err);
    } else {
        return FAIL(err, STATUS_INVALID, "\"%s\" is not uniform, zipf[:THETA] or sequential",
                    ESCAPED(text));
    }
    return STATUS_OK;
}

static enum status parse_workload(const char *text, struct options *o, struct error *err)
{
    static const struct {
        const char *name;
        double reads;
        enum distribution distribution;
        bool read_before_write;
    } workloads[] = {
        {"a", 50, DIST_ZIPF, false},   {"b", 95, DIST_ZIPF, false}, {"c", 100, DIST_ZIPF, false},
        {"d", 95, DIST_LATEST, false}, {"f", 50, DIST_ZIPF, true},
    };

    for (size_t i = 0; i < COUNT_OF(workloads); i++) {
        if (strcasecmp(text, workloads[i].name) == 0) {
            o->reads = workloads[i].reads;
            o->distribution = workloads[i].distribution;
            o->read_before_write = workloads[i].read_before_write;
            return STATUS_OK;
        }
    }
    return FAIL(err, STATUS_INVALID,
                "\"%s\" is not a, b, c, d or f (e scans ranges, and kvd keeps no key order)",
                ESCAPED(text));
}

static enum status parse_buffers(const char *text, struct options *o, struct error *err)
{
    if (strcasecmp(text, "host") == 0) {
        o->buffers = BUFFERS_HOST;
    } else if (strcasecmp(text, "heap") == 0) {
        o->buffers = BUFFERS_HEAP;
    } else if (strcasecmp(text, "gpu") == 0) {
        o->buffers = BUFFERS_GPU;
    } else if (strncasecmp(text, "gpu:", 4) == 0) {
        o->buffers = BUFFERS_GPU;
        return parse_count(text + 4, 0, MAX_GPU_DEVICE, &o->gpu_device, err);
    } else {
        return FAIL(err, STATUS_INVALID, "\"%s\" is not host, gpu[:DEVICE] or heap", ESCAPED(text));
    }
    return STATUS_OK;
}

static enum status parse_option(enum option_id id, const char *text, struct options *o,
                                struct error *err)
{
    switch (id) {
    case OPTION_TIMEOUT:
        return parse_time(text, 1, &o->timeout_ms, err);
    case OPTION_KEYS:
        return parse_count(text, 1, CHOOSER_MAX_KEYS, &o->keys, err);
    case OPTION_KEY_SIZE:
        return parse_count(text, 1, KVD_MAX_KEY_SIZE, &o->key_size, err);
    case OPTION_PREFIX:
        return parse_prefix(text, o, err);
    case OPTION_VALUE_SIZE:
        return parse_value_size(text, o, err);
    case OPTION_TTL:
        return parse_time(text, 0, &o->ttl_ms, err);
    case OPTION_BUFFERS:
        return parse_buffers(text, o, err);
    case OPTION_READS:
        return parse_real(text, "%", 100, &o->reads, err);
    case OPTION_DIST:
        return parse_distribution(text, o, err);
    case OPTION_WORKLOAD:
        return parse_workload(text, o, err);
    case OPTION_SEED:
        return parse_count(text, 0, UINT32_MAX, &o->seed, err);
    case OPTION_THREADS:
        return parse_count(text, 1, MAX_THREADS, &o->threads, err);
    case OPTION_DEPTH:
        return parse_count(text, 1, MAX_DEPTH, &o->depth, err);
    case OPTION_CONNECTIONS:
        return parse_count(text, 1, OPTIONS_MAX_CONNECTIONS, &o->connections, err);
    case OPTION_IDLE:
        return parse_count(text, 0, MAX_IDLE_SESSIONS, &o->idle_sessions, err);
    case OPTION_CPUS:
        return units_parse_cpus(text, &o->cpus, err);
    case OPTION_DURATION:
        return parse_time(text, 0, &o->duration_ms, err);
    case OPTION_OPS:
        return parse_count(text, 0, MAX_OPS, &o->ops, err);
    case OPTION_RATE:
        return parse_count(text, 1, MAX_OPS, &o->rate, err);
    default:
        return STATUS_OK;
    }
}

/* Collects each option's text, or "" for a switch. The last one given counts. */
static enum status collect(int argc, char **argv, const char **given, struct error *err)
{
    int code;

    opterr = 0;
    while ((code = getopt_long(argc, argv, ":s:qh", option_table, NULL)) != -1) {
        if (code == ':')
            return FAIL(err, STATUS_INVALID, "%s needs a value", ESCAPED(argv[optind - 1]));
        if (code == '?' && optopt > 0 && optopt < OPTION_BASE)
            return FAIL(err, STATUS_INVALID, "there is no option -%s",
                        ESCAPED(((char[]){(char)optopt, 0})));
        if (code == '?')
            return FAIL(err, STATUS_INVALID, "there is no option %s", ESCAPED(argv[optind - 1]));
        int id = code == 's'   ? OPTION_SERVER
                 : code == 'q' ? OPTION_QUIET
                 : code == 'h' ? OPTION_HELP
                               : code - OPTION_BASE;
        given[id] = optarg ? optarg : "";
    }
    if (optind < argc)
        return FAIL(err, STATUS_INVALID, "unexpected argument \"%s\"; an address goes after -s",
                    ESCAPED(argv[optind]));
    return STATUS_OK;
}

static enum status check_conflicts(const char **given, struct error *err)
{
    static const enum option_id conflicts[][2] = {
        {OPTION_WORKLOAD, OPTION_READS},       {OPTION_WORKLOAD, OPTION_DIST},
        {OPTION_TRACE, OPTION_WORKLOAD},       {OPTION_TRACE, OPTION_READS},
        {OPTION_TRACE, OPTION_DIST},           {OPTION_TRACE, OPTION_SWEEP},
        {OPTION_SWEEP, OPTION_WORKLOAD},       {OPTION_SWEEP, OPTION_READS},
        {OPTION_SWEEP, OPTION_NO_LOAD},        {OPTION_BLOCK_TRACE, OPTION_TRACE},
        {OPTION_BLOCK_TRACE, OPTION_WORKLOAD}, {OPTION_BLOCK_TRACE, OPTION_READS},
        {OPTION_BLOCK_TRACE, OPTION_DIST},     {OPTION_BLOCK_TRACE, OPTION_SWEEP},
    };

    for (size_t i = 0; i < COUNT_OF(conflicts); i++)
        if (given[conflicts[i][0]] && given[conflicts[i][1]])
            return FAIL(err, STATUS_INVALID, "--%s and --%s do not go together; leave one out",
                        option_table[conflicts[i][0]].name, option_table[conflicts[i][1]].name);
    return STATUS_OK;
}

static struct options defaults(const char **given)
{
    const char *from_environment = getenv("KVD_SERVER");
    const char *trace = given[OPTION_TRACE] ? given[OPTION_TRACE] : given[OPTION_BLOCK_TRACE];
    bool sweep = given[OPTION_SWEEP];
    uint64_t duration_ms = sweep ? SWEEP_DURATION_MS : DEFAULT_DURATION_MS;

    return (struct options){
        .action = given[OPTION_HELP]      ? ACTION_HELP
                  : given[OPTION_VERSION] ? ACTION_VERSION
                                          : ACTION_RUN,
        .address = given[OPTION_SERVER]                    ? given[OPTION_SERVER]
                   : from_environment && *from_environment ? from_environment
                                                           : NULL,
        .secret_file = given[OPTION_SECRET_FILE],
        .user = given[OPTION_USER],
        .timeout_ms = KVD_DEFAULT_TIMEOUT_MS,
        .meta = given[OPTION_META],
        .key_size = 16,
        .prefix = bytes_of("", 0),
        .value_min = sweep ? SWEEP_MIN : 32,
        .value_max = sweep ? SWEEP_MAX : 32,
        .reads = 95,
        .theta = YCSB_THETA,
        .trace = trace,
        .of_blocks = given[OPTION_BLOCK_TRACE],
        .seed = random_fresh() & UINT32_MAX,
        .threads = 1,
        .connections = 1,
        .duration_ms = given[OPTION_OPS] ? NEVER : duration_ms,
        .ops = NEVER,
        .load = !given[OPTION_NO_LOAD] && !trace,
        .clean = given[OPTION_CLEAN],
        .verify = given[OPTION_VERIFY],
        .sweep = sweep,
        .json = given[OPTION_JSON],
        .quiet = given[OPTION_QUIET],
    };
}

enum status options_parse(int argc, char **argv, struct options *o, struct error *err)
{
    const char *given[OPTION_COUNT] = {0};

    if (collect(argc, argv, given, err) != STATUS_OK || check_conflicts(given, err) != STATUS_OK)
        return err->status;
    *o = defaults(given);
    for (enum option_id id = 0; id < OPTION_COUNT; id++) {
        if (given[id] && parse_option(id, given[id], o, err) != STATUS_OK) {
            error_prefix(err, "--%s", option_table[id].name);
            return err->status;
        }
    }
    if (o->trace) {
        if (o->threads > 1 || given[OPTION_DURATION])
            fputs("kvbench: a trace runs on one thread, to its end\n", stderr);
        o->threads = 1;
        o->duration_ms = NEVER;
    }
    return STATUS_OK;
}

static uint64_t clamp(uint64_t n, uint64_t least, uint64_t most)
{
    return MIN(MAX(n, least), most);
}

enum status options_fit(struct options *o, struct error *err)
{
    uint64_t mean = MAX((o->value_min + o->value_max) / 2, 1);
    uint64_t room = key_room(o->key_size);

    if (o->keys == 0)
        o->keys = clamp(DEFAULT_DATA_BYTES / mean, 1, MIN(room, DEFAULT_KEYS));
    if (o->depth == 0) {
        uint64_t least = o->value_max > DEFAULT_DATA_BYTES / 4 ? 1 : 2;
        uint64_t suited = clamp(DEFAULT_BYTES_IN_FLIGHT / mean, least, DEFAULT_DEPTH);
        o->depth = MAX(o->trace ? 1 : suited, o->connections);
    }
    if (o->depth < o->connections)
        return FAIL(err, STATUS_INVALID,
                    "a thread's connections share its depth; raise --depth to at least %" PRIu64,
                    o->connections);
    if (!o->trace && o->keys > room)
        return FAIL(err, STATUS_INVALID,
                    "%" PRIu64 " keys do not fit in %" PRIu64
                    " digits; raise --key-size or lower --keys",
                    o->keys, o->key_size);
    if (!o->trace && o->prefix.size + o->key_size > KVD_MAX_KEY_SIZE)
        return FAIL(err, STATUS_INVALID,
                    "a key has at most %d bytes with its prefix; lower --key-size to %zu",
                    KVD_MAX_KEY_SIZE, KVD_MAX_KEY_SIZE - o->prefix.size);
    if (o->distribution == DIST_LATEST && o->key_size < INSERT_DIGITS)
        return FAIL(err, STATUS_INVALID,
                    "workload d keeps adding keys; raise --key-size to at least %d", INSERT_DIGITS);
    return STATUS_OK;
}
