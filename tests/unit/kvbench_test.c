/* The parts of kvbench on which its figures and verdicts rest. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/kvbench/dialect.h"
#include "client/kvbench/draws.h"
#include "client/kvbench/history.h"
#include "client/kvbench/key.h"
#include "client/kvbench/latency.h"
#include "client/kvbench/pattern.h"

#define TEXT(literal) bytes_of(literal, sizeof(literal) - 1)

static uint64_t seed = 1;

static void keys_are_decimal_padded_with_zeros(void **state)
{
    uint64_t random = seed;

    (void)state;
    for (uint64_t i = 0; i < 300000; i++) {
        uint64_t number = i < 20000 ? i : random_next(&random) % key_room(1 + i % 16);
        char expected[KEY_DIGITS + 1];
        uint8_t key[KEY_DIGITS];

        snprintf(expected, sizeof expected, "%016" PRIu64, number);
        key_format(key + KEY_DIGITS, number);
        assert_memory_equal(key, expected, KEY_DIGITS);
    }
}

/* Adds up what the table gives each band, so that no sampling noise hides an error. */
static void assert_zipf_within(uint64_t keys, double theta, double tolerance)
{
    static struct chooser chooser;
    double *shares = calloc(keys, sizeof *shares);
    double total = 0;

    chooser_init(&chooser, keys, theta);
    for (size_t cell = 0; cell < CHOOSER_BANDS; cell++) {
        double own = chooser.thresholds[cell] / 4294967296.0;
        for (size_t side = 0; side < 2; side++) {
            struct band band = chooser.bands[cell][side];
            assert_true((uint64_t)band.first + band.count <= keys);
            for (uint32_t i = 0; i < band.count; i++)
                shares[band.first + i] += (side ? 1 - own : own) / CHOOSER_BANDS / band.count;
        }
    }
    for (uint64_t rank = 0; rank < keys; rank++)
        total += pow((double)rank + 1, -theta);
    for (uint64_t rank = 0; rank < keys; rank++)
        assert_true(fabs(shares[rank] * total / pow((double)rank + 1, -theta) - 1) < tolerance);
    free(shares);
}

static void zipf_gives_every_key_its_probability(void **state)
{
    (void)state;
    assert_zipf_within(1, 0.99, 1e-6);
    assert_zipf_within(500, 0.99, 1e-6);
    assert_zipf_within(100000, 0, 1e-6);
    assert_zipf_within(100000, 1, 0.015);
    assert_zipf_within(8 << 20, 0.99, 0.015);
}

static void zipf_draws_follow_the_table(void **state)
{
    enum { KEYS = 100000, SAMPLES = 2000000 };
    static struct chooser chooser;
    uint64_t random = seed;
    double drawn[32] = {0};
    double weights[32] = {0};
    double total = 0;

    (void)state;
    chooser_init(&chooser, KEYS, 0.99);
    for (int i = 0; i < SAMPLES; i++) {
        uint64_t word = random_next(&random);
        drawn[ilogb((double)band_rank(chooser_band(&chooser, word), word) + 1)]++;
    }
    for (int rank = 1; rank <= KEYS; rank++) {
        weights[ilogb(rank)] += pow(rank, -0.99);
        total += pow(rank, -0.99);
    }
    for (int octave = 0; octave <= ilogb(KEYS); octave++)
        assert_true(fabs(drawn[octave] / SAMPLES * total / weights[octave] - 1) < 0.03);
}

static void uniform_draws_are_even_and_independent_of_the_mix(void **state)
{
    enum { KEYS = 37, BLOCKS = 20000 };
    struct draws draws = {.counter = seed};
    double counts[KEYS][2] = {0};

    (void)state;
    for (int block = 0; block < BLOCKS; block++) {
        draws_refill(&draws, KEYS, NULL, draws_read_below(75));
        for (size_t i = 0; i < DRAWS; i++) {
            assert_int_equal(draws.digits[i], key_eight_digits(draws.numbers[i]));
            counts[draws.numbers[i]][draws.reads[i]]++;
        }
    }
    for (size_t key = 0; key < KEYS; key++) {
        assert_true(fabs(counts[key][0] * KEYS / (0.25 * BLOCKS * DRAWS) - 1) < 0.06);
        assert_true(fabs(counts[key][1] * KEYS / (0.75 * BLOCKS * DRAWS) - 1) < 0.04);
    }
}

static void scrambling_is_a_permutation(void **state)
{
    static const uint64_t sizes[] = {1, 2, 3, 10, 1000, 30030, 65536, 1000003};
    static struct chooser chooser;

    (void)state;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        bool *taken = calloc(sizes[i], sizeof *taken);
        chooser_init(&chooser, sizes[i], 0.99);
        for (uint64_t rank = 0; rank < sizes[i]; rank++) {
            uint64_t key = random_below(chooser_scramble(&chooser, rank), sizes[i]);
            assert_true(key < sizes[i] && !taken[key]);
            taken[key] = true;
        }
        free(taken);
    }
}

static void quantiles_are_within_half_a_percent(void **state)
{
    static struct latency latency;
    uint64_t in_octaves = 0;

    (void)state;
    assert_int_equal(latency_quantile(&latency, 0.5), 0);
    for (uint64_t ns = 1; ns <= 1000000; ns++)
        latency_add(&latency, ns, 2);
    assert_int_equal(latency_quantile(&latency, 0.0001), 100);
    assert_in_range(latency_quantile(&latency, 0.5), 497500, 502500);
    assert_in_range(latency_quantile(&latency, 0.999), 994000, 1000000);
    assert_int_equal(latency_octave(&latency, 10), 2048);
    for (int power = 0; power < 63; power++)
        in_octaves += latency_octave(&latency, power);
    assert_int_equal(in_octaves, latency.count);
    assert_int_equal(latency_bucket(UINT64_MAX), LATENCY_BUCKETS - 1);
}

static void any_changed_byte_breaks_the_pattern(void **state)
{
    uint8_t value[70];

    (void)state;
    for (size_t size = 0; size <= sizeof value; size++) {
        pattern_fill(value, size, TEXT("key"), 42);
        assert_int_equal(pattern_check(bytes_of(value, size), TEXT("key")), size);
        assert_int_equal(pattern_stamp(bytes_of(value, size)), size < 12 ? 0 : 42);
        for (size_t at = 0; at < size; at++) {
            value[at] ^= 0x10;
            assert_true(pattern_check(bytes_of(value, size), TEXT("key")) < size);
            value[at] ^= 0x10;
        }
        if (size > 3) {
            assert_true(pattern_check(bytes_of(value, size), TEXT("other")) < size);
            assert_true(pattern_check(bytes_of(value, size - 1), TEXT("key")) < size - 1);
        }
    }
}

/* An operation that overlaps no other. */
static bool sees(struct history *history, uint64_t own, uint64_t seen)
{
    struct floors before = history_begin(history, 7);

    return history_end(history, 7, &before, own, seen);
}

static void history_catches_each_way_back_in_time(void **state)
{
    const uint64_t a = UINT64_C(1) << 40;
    const uint64_t b = UINT64_C(2) << 40;
    const uint64_t me = UINT64_C(3) << 40;
    struct history *history = history_open(10);

    (void)state;
    assert_true(sees(history, me + 2, a + 4));
    assert_false(sees(history, me + 4, a + 2)); /* the same writer's earlier value */
    assert_true(sees(history, me + 6, b));
    assert_false(sees(history, me + 8, a + 4)); /* a value that another had replaced */
    assert_true(sees(history, me + 10, me + 10));
    assert_false(sees(history, me + 12, b)); /* our own write was lost */
    assert_true(sees(history, me + 14, 0));
    assert_false(sees(history, me + 16, me + 10)); /* back from the dead */
    assert_false(sees(history, me + 18, me + 20)); /* our later write came first */

    struct floors before = history_begin(history, 7);
    assert_true(sees(history, me + 24, me + 24));
    assert_false(history_end(history, 7, &before, me + 26, me + 22)); /* overtook our write */
    history_close(history);
}

/* Operations of several handles on one register begin, take effect and end at random moments. */
static void history_accepts_every_linearizable_run(void **state)
{
    enum { HANDLES = 5, DEPTH = 4 };
    struct {
        uint64_t stamp, begun, applied, ended;
        struct {
            struct floors before;
            uint64_t own, seen;
        } ops[DEPTH];
    } handles[HANDLES] = {0}, *h;
    struct history *history = history_open(1);
    uint64_t random = seed;
    uint64_t value = 0;

    (void)state;
    for (int step = 0; step < 2000000; step++) {
        uint64_t word = random_next(&random);
        h = &handles[random_below(word, HANDLES)];
        if (word % 3 == 0 && h->begun - h->ended < DEPTH) {
            h->ops[h->begun % DEPTH].before = history_begin(history, 0);
            h->ops[h->begun++ % DEPTH].own = h->stamp = history_next_stamp(h->stamp);
        } else if (word % 3 == 1 && h->applied < h->begun) {
            uint64_t choice = word >> 8 & 15;
            value = choice < 5 ? h->ops[h->applied % DEPTH].own : choice == 5 ? 0 : value;
            h->ops[h->applied++ % DEPTH].seen = value;
        } else if (h->ended < h->applied) {
            size_t i = h->ended++ % DEPTH;
            assert_true(history_end(history, 0, &h->ops[i].before, h->ops[i].own, h->ops[i].seen));
        }
    }
    history_close(history);
}

static void memcached_replies_may_be_split_anywhere(void **state)
{
    struct bytes reply = TEXT("VALUE k 0 7\r\n\r\nEND\r\n\r\nEND\r\n");
    char value[7];
    kvd_op op = {.type = KVD_GET, .key = "k", .key_size = 1, .value = value, .size = sizeof value};
    struct error err;
    size_t used;

    (void)state;
    for (size_t size = 1; size < reply.size; size++)
        assert_int_equal(memcached_dialect.read_reply(bytes_of(reply.data, size), &op, &used, &err),
                         STATUS_AGAIN);
    assert_int_equal(memcached_dialect.read_reply(reply, &op, &used, &err), STATUS_OK);
    assert_int_equal(used, reply.size);
    assert_memory_equal(value, "\r\nEND\r\n", sizeof value);

    assert_int_equal(
        memcached_dialect.read_reply(TEXT("VALUE kk 0 1\r\nx\r\nEND\r\n"), &op, &used, &err),
        STATUS_PROTOCOL);
    assert_int_equal(memcached_dialect.read_reply(TEXT("STORED\r\n"), &op, &used, &err),
                     STATUS_PROTOCOL);
}

static void valkey_replies_may_be_split_anywhere(void **state)
{
    struct bytes reply = TEXT("$7\r\n\r\n$-1\r\n\r\n");
    char value[7];
    kvd_op op = {.type = KVD_GET, .key = "k", .key_size = 1, .value = value, .size = sizeof value};
    struct error err;
    size_t used = 0;

    (void)state;
    for (size_t size = 1; size < reply.size; size++)
        assert_int_equal(valkey_dialect.read_reply(bytes_of(reply.data, size), &op, &used, &err),
                         STATUS_AGAIN);
    assert_int_equal(valkey_dialect.read_reply(reply, &op, &used, &err), STATUS_OK);
    assert_int_equal(used, reply.size);
    assert_memory_equal(value, "\r\n$-1\r\n", sizeof value);

    assert_int_equal(valkey_dialect.read_reply(TEXT("$-1\r\n"), &op, &used, &err), STATUS_OK);
    assert_int_equal(op.status, KVD_NOT_FOUND);
    assert_int_equal(valkey_dialect.read_reply(TEXT("-OOM no\r\n"), &op, &used, &err), STATUS_OK);
    assert_int_equal(op.status, KVD_FULL);
    assert_int_equal(valkey_dialect.read_reply(TEXT("+OK\r\n"), &op, &used, &err), STATUS_PROTOCOL);
}

static void a_put_with_expiry_is_one_valkey_command(void **state)
{
    kvd_op op = {
        .type = KVD_PUT, .key = "k", .key_size = 1, .value = "a b", .size = 3, .ttl_ms = 1500};
    struct bytes wanted =
        TEXT("*5\r\n$3\r\nSET\r\n$1\r\nk\r\n$3\r\na b\r\n$2\r\nPX\r\n$4\r\n1500\r\n");
    uint8_t out[DIALECT_MAX_LINE];

    (void)state;
    assert_int_equal(dialect_of("Valkey://host")->write_command(out, &op, false) - out,
                     wanted.size);
    assert_memory_equal(out, wanted.data, wanted.size);
    assert_null(dialect_of("valkey:7611"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keys_are_decimal_padded_with_zeros),
        cmocka_unit_test(zipf_gives_every_key_its_probability),
        cmocka_unit_test(zipf_draws_follow_the_table),
        cmocka_unit_test(uniform_draws_are_even_and_independent_of_the_mix),
        cmocka_unit_test(scrambling_is_a_permutation),
        cmocka_unit_test(quantiles_are_within_half_a_percent),
        cmocka_unit_test(any_changed_byte_breaks_the_pattern),
        cmocka_unit_test(history_catches_each_way_back_in_time),
        cmocka_unit_test(history_accepts_every_linearizable_run),
        cmocka_unit_test(memcached_replies_may_be_split_anywhere),
        cmocka_unit_test(valkey_replies_may_be_split_anywhere),
        cmocka_unit_test(a_put_with_expiry_is_one_valkey_command),
    };
    const char *given = getenv("KVD_SEED");

    seed = given ? strtoull(given, NULL, 0) : seed;
    printf("KVD_SEED=%" PRIu64 "\n", seed);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
