/*
 * One handle at $KVD_SERVER, kept across the commands on standard input. Each command is a word
 * and a count, and is answered by a line of JSON that counts the operations by their status.
 *
 *   put N, get N   the keys 0 to N - 1, each of which holds its own name
 *   incr N         adds 1 to "sum", N times
 *   busy N         the same, but it starts no more once one has failed
 *   start 1        starts one such, and leaves it for the next command to finish and count
 *   large N        puts N bytes under "large", and reads them back
 */
#include <kvd.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/base/bytes.h"
#include "proto/base/clock.h"

enum { DEPTH = 64, KEY_SIZE = 24, STATUSES = 32, WRONG = STATUSES - 1 };

struct slot {
    kvd_op op;
    char key[KEY_SIZE];
    char value[KEY_SIZE];
};

static kvd_client *client;
static size_t counts[STATUSES];
static uint64_t last_success_ns;

static void submit(struct slot *slot, kvd_op_type type, size_t number)
{
    kvd_op *op = &slot->op;

    snprintf(slot->key, KEY_SIZE, type == KVD_INCR ? "sum" : "%zu", number);
    *op = (kvd_op){.type = type, .key = slot->key, .key_size = strlen(slot->key), .number = 1};
    if (type != KVD_INCR) {
        op->value = type == KVD_PUT ? slot->key : slot->value;
        op->size = op->key_size;
    }
    kvd_submit(client, &op, 1);
}

static void count(kvd_status status, bool right)
{
    counts[status == KVD_OK && !right ? WRONG : status]++;
    if (status == KVD_OK)
        last_success_ns = clock_now_ns();
}

static void run(kvd_op_type type, size_t total, bool until_failure)
{
    static struct slot slots[DEPTH];
    size_t started = 0;
    kvd_op *op;

    for (; started < MIN(total, (size_t)DEPTH); started++)
        submit(&slots[started], type, started);
    while (kvd_poll(client, &op, 1, -1) == 1) {
        count(op->status, type != KVD_GET || memcmp(op->value, op->key, op->key_size) == 0);
        if (until_failure && op->status != KVD_OK)
            total = 0;
        if (started < total)
            submit(CONTAINER_OF(op, struct slot, op), type, started++);
    }
}

static void start_one(void)
{
    static struct slot slot;

    submit(&slot, KVD_INCR, 0);
    kvd_flush(client);
}

static void run_large(size_t size)
{
    char *out = malloc(size);
    char *in = calloc(1, size);
    size_t got = 0;

    memset(out, 'v', size);
    kvd_status status = kvd_put(client, "large", 5, out, size, NULL);
    if (status == KVD_OK)
        status = kvd_get(client, "large", 5, in, size, &got);
    count(status, got == size && memcmp(in, out, size) == 0);
    free(out);
    free(in);
}

static void print_counter(void *context, const char *name, kvd_counter_kind kind, uint64_t value)
{
    (void)context;
    (void)kind;
    printf("\"%s\": %lu, ", name, value);
}

static void report(size_t total, uint64_t start_ns)
{
    printf("{");
    kvd_client_stats(client, print_counter, NULL);
    printf("\"ok\": %zu, \"missing\": %zu, \"unavailable\": %zu, \"unknown\": %zu, "
           "\"wrong\": %zu, \"count\": %zu, \"ms\": %lu, \"last_ok_ms\": %lu}\n",
           counts[KVD_OK], counts[KVD_NOT_FOUND], counts[KVD_UNAVAILABLE],
           counts[KVD_OUTCOME_UNKNOWN], counts[WRONG], total,
           (clock_now_ns() - start_ns) / NS_PER_MS, (last_success_ns - start_ns) / NS_PER_MS);
}

int main(int argc, char **argv)
{
    kvd_options options = {.size = sizeof options};
    char command[16];
    size_t total;

    if (argc != 2 || !getenv("KVD_SERVER")) {
        fputs("Usage: KVD_SERVER=ADDRESS handle TIMEOUT_MS\n", stderr);
        return 2;
    }
    options.timeout_ms = strtoull(argv[1], NULL, 10);
    if (kvd_connect(NULL, &options, &client) != KVD_OK) {
        fprintf(stderr, "%s\n", kvd_last_error());
        return 1;
    }
    while (scanf("%15s %zu", command, &total) == 2) {
        uint64_t start_ns = last_success_ns = clock_now_ns();

        memset(counts, 0, sizeof counts);
        if (command[0] == 'l')
            run_large(total);
        else if (command[0] == 's')
            start_one();
        else
            run(command[0] == 'p'   ? KVD_PUT
                : command[0] == 'g' ? KVD_GET
                                    : KVD_INCR,
                total, command[0] == 'b');
        report(total, start_ns);
        fflush(stdout);
    }
    kvd_close(client);
    return 0;
}
