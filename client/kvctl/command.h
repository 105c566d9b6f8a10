/* kvctl's commands, and what each is given. Every function returns the exit status. */
#pragma once

#include <stdbool.h>

#include "kvd.h"

enum exit_status {
    EXIT_OK = 0,
    EXIT_MISS = 1, /* or a failed condition */
    EXIT_USAGE = 2,
    EXIT_FAILED = 3
};

/* clang-format off */
/*    id           name           letter argument   help */
#define OPTIONS(X) \
    X(SERVER,      "server",      's', "ADDRESS", "where kvd is; else $KVD_SERVER, else the kvd on this host") \
    X(SECRET_FILE, "secret-file", 0,   "FILE",    "the shared secret; else $KVD_SECRET_FILE") \
    X(USER,        "user",        0,   "NAME",    "whose secret that is; else $KVD_USER, else the administrator's") \
    X(TIMEOUT,     "timeout",     0,   "TIME",    "give up after this long without progress (10s)") \
    X(QUIET,       "quiet",       'q', NULL,      "say nothing of progress, misses or failed conditions") \
    X(HELP,        "help",        'h', NULL,      "show help, for one command if it is named") \
    X(VERSION,     "version",     'V', NULL,      "show the version") \
    X(TTL,         "ttl",         0,   "TIME",    "expire after this long") \
    X(IF_ABSENT,   "if-absent",   0,   NULL,      "leave a key alone if it exists") \
    X(IF_VERSION,  "if-version",  0,   "N",       "only if the key has this version, as stat shows it") \
    X(ESCAPED,     "escaped",     'e', NULL,      "read and print keys and values with escapes: \\n, \\x00, \\\\") \
    X(NULL_ENDED,  "null",        0,   NULL,      "end each key with a NUL byte, for xargs -0") \
    X(YES,         "yes",         'y', NULL,      "do not ask") \
    X(FORCE,       "force",       0,   NULL,      "remove a node that is dead, and give up what only it has") \
    X(JSON,        "json",        0,   NULL,      "print JSON") \
    X(NODE,        "node",        0,   "NAME",    "only this member of the cluster") \
    X(WATCH,       "watch",       'w', NULL,      "print live rates until interrupted") \
    X(INTERVAL,    "interval",    0,   "TIME",    "with --watch, the time between lines (1s)") \
    X(COUNT,       "count",       0,   "N",       "show this many keys (10); with --watch, stop after this many lines") \
    X(DURATION,    "duration",    0,   "TIME",    "sample for this long (3s)") \
    X(CHECK,       "check",       0,   NULL,      "only verify the dump; needs no kvd")
/* clang-format on */

enum option {
#define AS_ENUM(id, ...) OPTION_##id,
    OPTIONS(AS_ENUM)
#undef AS_ENUM
    /* How many there are. */
    OPTIONS_COUNT
};

struct request {
    const struct command *command;
    const char *options[OPTIONS_COUNT]; /* NULL if not given, and "" for a flag that was */
    char **operands;
    int operand_count;
    kvd_client *client; /* after request_connect(); main() closes it */
};

struct command {
    const char *name;
    int (*run)(struct request *request);
    int least_operands;
    int most_operands;
    unsigned options; /* a bit for each that it takes, beside those that all take */
    const char *usage;
    const char *summary;
    const char *examples;
};

int command_put(struct request *request);
int command_get(struct request *request);
int command_del(struct request *request);
int command_exists(struct request *request);
int command_touch(struct request *request);
int command_incr(struct request *request);
int command_stat(struct request *request);
int command_keys(struct request *request);
int command_clear(struct request *request);
int command_stats(struct request *request);
int command_clients(struct request *request);
int command_hot(struct request *request);
int command_big(struct request *request);
int command_dump(struct request *request);
int command_load(struct request *request);
int command_ping(struct request *request);
int command_cluster(struct request *request);
int command_doctor(struct request *request);
int command_secret(struct request *request);
