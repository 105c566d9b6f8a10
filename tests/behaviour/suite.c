#include "tests/behaviour/suite.h"

#include <inttypes.h>
#include <unistd.h>

#include "tests/behaviour/memory.h"

struct block {
    struct block *next;
    _Alignas(16) uint8_t data[];
};

kvd_client *client;

static char prefix[48];
static struct block *blocks;
static uint64_t random_state;

kvd_client *connect_another(uint64_t timeout_ms)
{
    kvd_options patient = {.size = sizeof patient, .timeout_ms = timeout_ms};
    kvd_client *handle;

    expect_ok(kvd_connect(NULL, &patient, &handle));
    return handle;
}

int begin_test(void **state)
{
    (void)state;
    snprintf(prefix, sizeof prefix, "test-%08x%08x:", getpid(), (unsigned)clock_now_ns());
    random_state = options.seed;
    client = connect_another(PATIENCE_MS);
    return 0;
}

int end_test(void **state)
{
    (void)state;
    /* A failed test may have left operations pending on its stack, so they must not be polled. */
    if (kvd_pending(client) == 0)
        expect_ok(kvd_clear(client, prefix, strlen(prefix), NULL));
    kvd_close(client);
    memory_free_all();
    while (blocks) {
        struct block *next = blocks->next;

        free(blocks);
        blocks = next;
    }
    return 0;
}

void expect_status(int got, kvd_status wanted, const char *call, const char *file, int line)
{
    if (got == (int)wanted)
        return;
    print_error("%s gave \"%s\", not \"%s\"; the last error is: %s\n", call, kvd_strerror(got),
                kvd_strerror(wanted), kvd_last_error());
    _fail(file, line);
}

void expect_error_mentions(const char *text)
{
    if (!strstr(kvd_last_error(), text))
        fail_msg("\"%s\" is not in \"%s\"", text, kvd_last_error());
}

size_t rounds(size_t usual)
{
    return MAX(usual * options.effort / 100, 1);
}

size_t capped(size_t size)
{
    return MIN(size, options.max_size);
}

uint64_t random_below(uint64_t bound)
{
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return (random_state >> 24) % bound;
}

void sleep_ms(unsigned ms)
{
    usleep(ms * 1000);
}

void *scratch(size_t size)
{
    struct block *block = calloc(1, sizeof *block + size);

    if (!block)
        abort();
    block->next = blocks;
    blocks = block;
    return block->data;
}

kvd_key key_of(const char *format, ...)
{
    char name[KVD_MAX_KEY_SIZE];
    va_list args;

    va_start(args, format);
    vsnprintf(name, sizeof name, format, args);
    va_end(args);

    size_t size = strlen(prefix) + strlen(name);
    char *text = scratch(size + 1);
    snprintf(text, size + 1, "%s%s", prefix, name);
    return (kvd_key){text, size};
}

static uint64_t pattern_word(uint64_t seed, size_t offset)
{
    return seed + offset * (2 * seed + 1) * 0x9e3779b97f4a7c15U;
}

/* The sanitizers check the library's accesses; here they would only take most of the time. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined", "thread")))
typedef uint64_t loose_word __attribute__((aligned(1), may_alias));

UNCHECKED void fill_pattern(void *data, size_t size, uint64_t seed)
{
    uint64_t step = pattern_word(seed, 8) - seed;
    loose_word *word = data;

    for (size_t i = 0; i < size / 8; i++, seed += step)
        *word++ = seed;
    memcpy(word, &seed, size % 8);
}

UNCHECKED bool is_pattern(const void *data, size_t size, uint64_t seed)
{
    uint64_t step = pattern_word(seed, 8) - seed;
    const loose_word *word = data;
    uint64_t wrong = 0;

    for (size_t i = 0; i < size / 8; i++, seed += step)
        wrong |= *word++ ^ seed;
    return !wrong && memcmp(word, &seed, size % 8) == 0;
}

bool is_all(const void *data, size_t size, uint8_t byte)
{
    const uint8_t *bytes = data;

    return size == 0 || (bytes[0] == byte && memcmp(bytes, bytes + 1, size - 1) == 0);
}

uint64_t put_pattern(kvd_key key, size_t size, uint64_t seed)
{
    uint64_t version = 0;
    kvd_put_options put = {.size = sizeof put, .version = &version};
    void *value = malloc(size + 1);

    fill_pattern(value, size, seed);
    kvd_status status = kvd_put(client, KEY(key), value, size, &put);
    free(value);
    expect_ok(status);
    return version;
}

void expect_pattern(kvd_key key, size_t size, uint64_t seed)
{
    void *value;
    size_t value_size;

    expect_ok(kvd_get_alloc(client, KEY(key), &value, &value_size, NULL));
    bool right = value_size == size && is_pattern(value, size, seed);
    kvd_free(value);
    if (!right)
        fail_msg("%.*s has %zu bytes, and is not value %" PRIu64 " of %zu bytes", (int)key.size,
                 (const char *)key.data, value_size, seed, size);
}

kvd_info stat_of(kvd_key key)
{
    kvd_info info = {.size = sizeof info};

    expect_ok(kvd_stat(client, KEY(key), &info));
    return info;
}

kvd_op op_on(kvd_op_type type, kvd_key key, void *value, size_t size)
{
    return (kvd_op){
        .type = type, .key = key.data, .key_size = key.size, .value = value, .size = size};
}

void submit_one(kvd_client *handle, kvd_op *op)
{
    kvd_submit(handle, &op, 1);
}

void drain(kvd_client *handle)
{
    kvd_op *done[64];

    while (kvd_pending(handle) > 0)
        assert_true(kvd_poll(handle, done, COUNT_OF(done), -1) > 0);
}

struct wanted_counter {
    const char *name;
    uint64_t sum;
    bool seen;
};

static void add_counter(void *context, const char *name, kvd_counter_kind kind, uint64_t value)
{
    struct wanted_counter *wanted = context;

    (void)kind;
    if (strcmp(name, wanted->name) == 0) {
        wanted->sum += value;
        wanted->seen = true;
    }
}

uint64_t server_counter(const char *name)
{
    struct wanted_counter wanted = {.name = name};

    for (size_t node = 0; node < kvd_node_count(client); node++)
        expect_ok(kvd_node_stats(client, node, add_counter, &wanted));
    assert_true(wanted.seen);
    return wanted.sum;
}

void await_server_counter(const char *name, uint64_t value)
{
    uint64_t deadline_ns = clock_now_ns() + PATIENCE_MS * NS_PER_MS;

    for (uint64_t now; (now = server_counter(name)) != value; sleep_ms(2))
        if (clock_now_ns() > deadline_ns)
            fail_msg("%s stays at %" PRIu64 ", not %" PRIu64, name, now, value);
}

uint64_t client_counter(const char *name)
{
    struct wanted_counter wanted = {.name = name};

    kvd_client_stats(client, add_counter, &wanted);
    assert_true(wanted.seen);
    return wanted.sum;
}

void control_daemon(const char *action)
{
    char answer[16];

    printf("@daemon %s\n", action);
    fflush(stdout);
    assert_non_null(fgets(answer, sizeof answer, stdin));
}
