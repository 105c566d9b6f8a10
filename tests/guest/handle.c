/*
 * One handle at $KVD_SERVER, kept across the commands on standard input. Each command is a word
 * and a count, and is answered by a line of JSON that counts the operations by their status.
 *
 *   put N, get N   the keys 0 to N - 1, each of which holds its own name
 *   incr N         adds 1 to "sum", N times
 *   busy N         the same, but it starts no more once one has failed
 *   start 1        starts one such, and leaves it for the next command to finish and count
 *   large N        puts N bytes under "large", and reads them back
 *   device N       the same through a buffer on GPU 0
 *   mixed N        the same through pieces that lie by turns on the host and on that GPU
 *   four N         four more handles, on a thread each, share a pool of N bytes for large values
 */
#include <kvd.h>
#include <pthread.h>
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

/* The CPU cannot touch the GPU's memory, so the bytes go there and back through kvd. */
static void run_on_gpu(size_t size, bool mixed)
{
    enum { PIECES = 4 };
    static void *host;
    static void *device;
    kvd_piece pieces[PIECES];
    char *out = malloc(size);
    char *in = calloc(1, size);
    size_t got = 0;

    for (size_t i = 0; i < size; i++)
        out[i] = (char)(i / 251 + clock_now_ns());
    kvd_status status = device ? KVD_OK : kvd_buffer_alloc_gpu(client, 0, size, &device);
    if (status == KVD_OK && !host)
        status = kvd_buffer_alloc(client, size, &host);
    for (size_t i = 0; i < PIECES; i++)
        pieces[i] = (kvd_piece){(char *)(mixed && i % 2 ? host : device) + i * size / PIECES,
                                size / PIECES};
    if (status == KVD_OK && (status = kvd_put(client, "there", 5, out, size, NULL)) == KVD_OK &&
        (status = kvd_getv(client, "there", 5, pieces, PIECES, &got)) == KVD_OK &&
        (status = kvd_putv(client, "back", 4, pieces, PIECES, NULL)) == KVD_OK)
        status = kvd_get(client, "back", 4, in, size, &got);
    count(status, got == size && memcmp(in, out, size) == 0);
    free(out);
    free(in);
}

enum { SHARERS = 4, SHARER_KEYS = 12, SHARER_VALUE = 20000 };

struct sharer {
    pthread_t thread;
    kvd_client *client;
    char *memory;
    kvd_status status;
};

static void *use_pool(void *argument)
{
    struct sharer *sharer = argument;
    char key[KEY_SIZE];
    size_t got;

    for (int i = 0; i < SHARER_KEYS && sharer->status == KVD_OK; i++) {
        size_t size = snprintf(key, sizeof key, "%p %d", sharer->memory, i);
        memset(sharer->memory, i, SHARER_VALUE);
        sharer->status = kvd_put(sharer->client, key, size, sharer->memory, SHARER_VALUE, NULL);
        memset(sharer->memory, -1, SHARER_VALUE);
        if (sharer->status == KVD_OK)
            sharer->status = kvd_get(sharer->client, key, size, sharer->memory, SHARER_VALUE, &got);
        if (sharer->status == KVD_OK && sharer->memory[SHARER_VALUE - 1] != i)
            sharer->status = KVD_TRANSFER_FAILED;
    }
    return NULL;
}

static void add_staged(void *sum, const char *name, kvd_counter_kind kind, uint64_t value)
{
    (void)kind;
    *(uint64_t *)sum += strcmp(name, "bytes_staged") == 0 ? value : 0;
}

static void run_sharers(size_t size, const kvd_options *options)
{
    struct sharer sharers[SHARERS];
    char *pool = malloc(size);
    uint64_t staged = 0;

    for (struct sharer *at = sharers; at < sharers + SHARERS; at++) {
        at->memory = pool + (at - sharers) * SHARER_VALUE;
        at->status = kvd_connect(NULL, options, &at->client);
        if (at->status == KVD_OK)
            at->status = kvd_buffer_register(at->client, pool, size);
    }
    fputs("handle: the pool is registered\n", stderr);
    for (struct sharer *at = sharers; at < sharers + SHARERS; at++)
        pthread_create(&at->thread, NULL, use_pool, at);
    for (struct sharer *at = sharers; at < sharers + SHARERS; at++) {
        pthread_join(at->thread, NULL);
        if (at->client)
            kvd_client_stats(at->client, add_staged, &staged);
        count(at->status, staged == 0);
        kvd_close(at->client);
    }
    free(pool);
}

static void print_counter(void *context, const char *name, kvd_counter_kind kind, uint64_t value)
{
    (void)context;
    (void)kind;
    printf("\"%s\": %lu, ", name, value);
}

static void report(size_t total, uint64_t start_ns)
{
    kvd_node_info node = {.size = sizeof node};

    kvd_node_describe(client, 0, &node);
    printf("{\"rails\": %u, \"transport\": \"%s\", \"fell_back\": %d, ", node.rails, node.transport,
           node.fallback && node.fallback[0]);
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
        else if (command[0] == 'd' || command[0] == 'm')
            run_on_gpu(total, command[0] == 'm');
        else if (command[0] == 'f')
            run_sharers(total, &options);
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
