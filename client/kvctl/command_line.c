#include "client/kvctl/command_line.h"

#include <ctype.h>
#include <limits.h>

#include "client/kvctl/output.h"
#include "proto/base/text.h"

#define TAKES(id) (1U << OPTION_##id)
#define COMMON_OPTIONS                                                                             \
    (TAKES(SERVER) | TAKES(SECRET_FILE) | TAKES(USER) | TAKES(TIMEOUT) | TAKES(QUIET) |            \
     TAKES(HELP) | TAKES(VERSION))

static const struct option_row {
    const char *name;
    char letter;
    const char *argument;
    const char *help;
} option_table[] = {
#define AS_ROW(id, ...) {__VA_ARGS__},
    OPTIONS(AS_ROW)
#undef AS_ROW
};

static const struct command command_table[] = {
    {"put", command_put, 1, 2, TAKES(TTL) | TAKES(IF_ABSENT) | TAKES(IF_VERSION) | TAKES(ESCAPED),
     "KEY [VALUE]", "store VALUE, or standard input (up to 1 GiB)",
     "  kvctl put greeting hello\n"
     "  kvctl put lock:build \"$HOSTNAME\" --ttl 30s --if-absent\n"
     "  kvctl put weights <model.bin\n"},
    {"get", command_get, 1, 1, TAKES(ESCAPED), "KEY",
     "print a value: exact to a pipe or file, escaped on a terminal",
     "  kvctl get greeting\n"
     "  kvctl get weights >copy.bin\n"},
    {"del", command_del, 1, INT_MAX, TAKES(IF_VERSION) | TAKES(ESCAPED), "KEY...",
     "delete keys; status 1 if any was missing", "  kvctl del greeting weights\n"},
    {"exists", command_exists, 1, INT_MAX, TAKES(ESCAPED), "KEY...",
     "status 0 if all the keys exist, else 1", "  kvctl exists -q greeting && echo there\n"},
    {"touch", command_touch, 2, 2, TAKES(IF_VERSION) | TAKES(ESCAPED), "KEY TIME",
     "make a key expire after TIME, or with 0 never", "  kvctl touch greeting 10m\n"},
    {"incr", command_incr, 1, 2, TAKES(TTL) | TAKES(ESCAPED), "KEY [BY]",
     "add BY, or 1, and print the sum; a missing key starts at 0",
     "  kvctl incr visits\n"
     "  kvctl incr stock -5\n"},
    {"stat", command_stat, 1, 1, TAKES(JSON) | TAKES(ESCAPED), "KEY",
     "show a value's size, version and expiry time", "  kvctl stat greeting\n"},
    {"keys", command_keys, 0, 1, TAKES(NULL_ENDED) | TAKES(ESCAPED) | TAKES(NODE), "[PREFIX]",
     "list the keys, or those that start with PREFIX", "  kvctl keys user: | sort\n"},
    {"clear", command_clear, 0, 1, TAKES(YES) | TAKES(ESCAPED), "[PREFIX]",
     "delete those keys, after asking, and print how many", "  kvctl clear cache: --yes\n"},
    {"stats", command_stats, 0, 0,
     TAKES(JSON) | TAKES(NODE) | TAKES(WATCH) | TAKES(INTERVAL) | TAKES(COUNT), "",
     "show the counters, summed over a cluster",
     "  kvctl stats --json\n"
     "  kvctl stats --watch --interval 5s\n"},
    {"clients", command_clients, 0, 0, TAKES(JSON) | TAKES(NODE), "",
     "show who is connected, and how much each has done", "  kvctl clients\n"},
    {"hot", command_hot, 0, 1,
     TAKES(JSON) | TAKES(NODE) | TAKES(COUNT) | TAKES(DURATION) | TAKES(ESCAPED), "[PREFIX]",
     "sample the operations, and show the most used keys",
     "  kvctl hot\n"
     "  kvctl hot session: --duration 10s --count 20\n"},
    {"big", command_big, 0, 1, TAKES(JSON) | TAKES(NODE) | TAKES(COUNT) | TAKES(ESCAPED),
     "[PREFIX]", "go through the keys, and show those with the largest values",
     "  kvctl big --count 3\n"},
    {"dump", command_dump, 0, 0, TAKES(NODE), "", "write the whole store to standard output",
     "  kvctl dump >backup.kvd\n"
     "  kvctl dump --node node2 >node2.kvd\n"
     "  kvctl -s old-host dump | kvctl -s new-host load\n"},
    {"load", command_load, 0, 0, TAKES(IF_ABSENT) | TAKES(CHECK), "",
     "store the keys of a dump from standard input",
     "  kvctl load --check <backup.kvd\n"
     "  kvctl load <backup.kvd\n"},
    {"ping", command_ping, 0, 0, 0, "", "time a round trip to each node", "  kvctl ping\n"},
    {"cluster", command_cluster, 0, 2, TAKES(JSON) | TAKES(FORCE) | TAKES(YES), "[ACTION]",
     "show the members; or wait, remove NODE, replicas N, lease TIME",
     "  kvctl -s registry://localhost/default cluster\n"
     "  kvctl cluster wait --timeout 1m     # return once the cluster is healthy\n"
     "  kvctl cluster remove node4          # move its slots away; its kvd then exits\n"
     "  kvctl cluster remove node5 --force  # give up a dead node, after asking\n"
     "  kvctl cluster replicas 3            # keep 1 to 3 copies of each key\n"
     "  kvctl cluster lease 500ms           # fail over after this long, from 100ms to 1m\n"
     "\nNo command adds a node. It joins when it starts with the cluster's settings.\n"},
    {"doctor", command_doctor, 0, 1, 0, "[ADDRESS]",
     "check this host and the way to kvd, and say what mends a fault",
     "  kvctl doctor\n"
     "  kvctl doctor rdma://node1\n"},
    {"secret", command_secret, 1, 1, 0, "FILE", "write a new shared secret to FILE",
     "  kvctl secret kvd.secret\n"},
};

static void print_options(FILE *out, const char *heading, unsigned options)
{
    if (options)
        fprintf(out, "\n%s:\n", heading);
    for (size_t i = 0; i < COUNT_OF(option_table); i++) {
        const struct option_row *row = &option_table[i];
        char form[40];

        if (!(options & 1U << i))
            continue;
        snprintf(form, sizeof form, "--%s %s", row->name, row->argument ? row->argument : "");
        if (row->letter)
            fprintf(out, "  -%c, %-19s %s\n", row->letter, form, row->help);
        else
            fprintf(out, "      %-19s %s\n", form, row->help);
    }
}

static void print_overview(FILE *out)
{
    unsigned own_options = 0;

    fputs("Usage: kvctl [-s ADDRESS] [OPTION]... COMMAND [ARGUMENT]...\n"
          "Read, write and inspect a kvd key-value store.\n\nCommands:\n",
          out);
    for (size_t i = 0; i < COUNT_OF(command_table); i++) {
        const struct command *command = &command_table[i];

        fprintf(out, "  %s %-*s %s\n", command->name, 16 - (int)strlen(command->name),
                command->usage, command->summary);
        own_options |= command->options;
    }
    print_options(out, "Options, before or after the command (-- ends them)", COMMON_OPTIONS);
    print_options(out, "Options of some commands (see kvctl COMMAND --help)", own_options);
    fputs("\nAddresses:\n"
          "  /path/to/kvd.sock               shared memory\n"
          "  rdma://HOST[:PORT]              RDMA; the default port is 7611\n"
          "  tcp://HOST[:PORT]               TCP\n"
          "  tls://HOST[:PORT]               TCP inside TLS; needs a secret\n"
          "  HOST[:PORT]                     RDMA where both ends have it, else TCP\n"
          "  tcp://HOST,HOST,...             any of these nodes; also rdma://, tls:// or bare\n"
          "  registry://HOST[:PORT]/CLUSTER  a cluster, found through memcached\n"
          "\nTimes take ms, s, m, h and d; a bare number is seconds.\n"
          "\nExamples:\n"
          "  kvctl put greeting hello --ttl 1h\n"
          "  kvctl get greeting\n"
          "  kvctl put weights <model.bin\n"
          "  kvctl -s node1 --secret-file kvd.secret stats --watch\n"
          "  kvctl dump >backup.kvd\n"
          "\nExit status: 0 success, 1 a miss or a failed condition, 2 wrong usage, 3 any other "
          "failure.\n",
          out);
}

void command_line_help(FILE *out, const struct command *command)
{
    if (!command) {
        print_overview(out);
        return;
    }
    fprintf(out, "Usage: kvctl [OPTION]... %s%s%s\n%c%s.\n", command->name,
            command->usage[0] ? " " : "", command->usage, toupper(command->summary[0]),
            command->summary + 1);
    print_options(out, "Options", command->options);
    print_options(out, "Options of every command", COMMON_OPTIONS);
    fprintf(out, "\nExamples:\n%s", command->examples);
}

/* A negative number is an operand, and so is a lone dash. */
static bool is_option(const char *word)
{
    return word[0] == '-' && word[1] != '\0' && !isdigit((unsigned char)word[1]);
}

/* *attached is the text after "--name=" or "-x", or NULL. */
static const struct option_row *find_option(const char *word, const char **attached)
{
    size_t length = strcspn(word + 2, "=");

    for (const struct option_row *row = option_table; row < option_table + OPTIONS_COUNT; row++) {
        if (word[1] == row->letter) {
            *attached = word[2] ? word + 2 : NULL;
            return row;
        }
        if (word[1] == '-' && strlen(row->name) == length &&
            strncmp(word + 2, row->name, length) == 0) {
            *attached = word[2 + length] ? word + 3 + length : NULL;
            return row;
        }
    }
    return NULL;
}

/* Returns how many words it took, or 0 after an error. */
static int take_option(char **words, struct request *request)
{
    const char *value;
    const struct option_row *row = find_option(words[0], &value);

    if (!row) {
        report("unknown option \"%s\"; see kvctl --help, or put -- before a key or value that "
               "starts with a dash",
               ESCAPED(words[0]));
        return 0;
    }
    if (!row->argument && value) {
        report("--%s takes no value, as in \"%s\"", row->name, ESCAPED(words[0]));
        return 0;
    }
    if (row->argument && !value && !words[1]) {
        report("--%s needs a value: --%s %s", row->name, row->name, row->argument);
        return 0;
    }
    bool takes_next = row->argument && !value;
    request->options[row - option_table] = takes_next ? words[1] : value ? value : "";
    return takes_next ? 2 : 1;
}

static const struct command *find_command(const char *name)
{
    static const char *const known_elsewhere[][2] = {
        {"set", "put"},      {"delete", "del"},  {"rm", "del"},     {"ls", "keys"},
        {"list", "keys"},    {"scan", "keys"},   {"info", "stats"}, {"status", "stats"},
        {"expire", "touch"}, {"ttl", "stat"},    {"decr", "incr"},  {"flush", "clear"},
        {"backup", "dump"},  {"restore", "load"}};

    for (size_t i = 0; i < COUNT_OF(command_table); i++)
        if (strcmp(name, command_table[i].name) == 0)
            return &command_table[i];
    for (size_t i = 0; i < COUNT_OF(known_elsewhere); i++) {
        if (strcmp(name, known_elsewhere[i][0]) == 0) {
            report("unknown command \"%s\"; did you mean \"%s\"?", name, known_elsewhere[i][1]);
            return NULL;
        }
    }
    report("unknown command \"%s\"; kvctl --help lists them", ESCAPED(name));
    return NULL;
}

static bool fits_command(const struct request *request)
{
    const struct command *command = request->command;

    for (size_t i = 0; i < COUNT_OF(option_table); i++) {
        if (request->options[i] && !((command->options | COMMON_OPTIONS) & 1U << i)) {
            report("%s does not take --%s; see kvctl %s --help", command->name,
                   option_table[i].name, command->name);
            return false;
        }
    }
    if (request->operand_count < command->least_operands)
        report("too few arguments; usage: kvctl %s %s", command->name, command->usage);
    else if (request->operand_count > command->most_operands)
        report("unexpected argument \"%s\"; usage: kvctl %s %s (see kvctl %s --help)",
               ESCAPED(request->operands[command->most_operands]), command->name, command->usage,
               command->name);
    else
        return true;
    return false;
}

static char *shift_operand(struct request *request)
{
    request->operand_count--;
    return *request->operands++;
}

bool command_line_parse(int argc, char **argv, struct request *request)
{
    bool options_ended = false;

    *request = (struct request){.operands = argv + 1};
    for (int at = 1, taken = 1; at < argc; at += taken) {
        taken = 1;
        if (options_ended || !is_option(argv[at]))
            request->operands[request->operand_count++] = argv[at];
        else if (strcmp(argv[at], "--") == 0)
            options_ended = true;
        else
            taken = take_option(argv + at, request);
        if (taken == 0)
            return false;
    }
    if (request->operand_count > 0 && strcmp(request->operands[0], "help") == 0) {
        request->options[OPTION_HELP] = "";
        shift_operand(request);
    }
    bool only_asks = request->options[OPTION_HELP] || request->options[OPTION_VERSION];
    if (request->operand_count == 0) {
        if (!only_asks)
            print_overview(stderr);
        return only_asks;
    }
    request->command = find_command(shift_operand(request));
    return request->command && (only_asks || fits_command(request));
}
