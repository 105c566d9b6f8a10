/*
 * Workers share no written cache line on the small path. Each serves gets and overwrites in turn,
 * and all the process's writable memory is compared before and after.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdio.h>
#include <sys/mman.h>

#include "daemon/link/in_process.h"
#include "daemon/serve/server.h"
#include "proto/link/packer.h"

enum { WORKERS = 4, KEYS = 100, MOST_RANGES = 256, MOST_BYTES = 256 << 20 };

#ifndef INSTRUMENTED
#define INSTRUMENTED 0
#endif

/* Lies in a shared mapping, and only private ones are watched. */
struct survey {
    struct bytes ranges[MOST_RANGES];
    size_t range_count;
    uint8_t writers[MOST_BYTES / CACHE_LINE]; /* a bit for each worker */
    uint8_t before[MOST_BYTES];
};

static void find_ranges(struct survey *survey)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    size_t total = 0;

    assert_non_null(maps);
    while (fgets(line, sizeof line, maps)) {
        uint64_t start;
        uint64_t end;

        if (!strstr(line, " rw-p ") || strstr(line, "[stack]"))
            continue;
        assert_int_equal(sscanf(line, "%lx-%lx", &start, &end), 2);
        total += end - start;
        assert_true(total <= MOST_BYTES && survey->range_count < MOST_RANGES);
        survey->ranges[survey->range_count++] = bytes_of(pointer_to(start), end - start);
    }
    fclose(maps);
}

/* Marks the lines that differ from the copy as written by `writers`, and updates the copy. */
static size_t compare(struct survey *survey, uint8_t writers)
{
    size_t line = 0;
    size_t changed = 0;

    for (const struct bytes *range = survey->ranges; range < survey->ranges + survey->range_count;
         range++) {
        for (size_t at = 0; at < range->size; at += CACHE_LINE, line++) {
            if (memcmp(survey->before + line * CACHE_LINE, range->data + at, CACHE_LINE) == 0)
                continue;
            memcpy(survey->before + line * CACHE_LINE, range->data + at, CACHE_LINE);
            survey->writers[line] |= writers;
            changed++;
        }
    }
    return changed;
}

static void send_frame(struct packer *requests, uint32_t worker, uint64_t value)
{
    for (uint64_t key = 0, sent = 0; sent < KEYS; key++) {
        struct wire_op get = {.code = OP_GET, .key = bytes_of(&key, sizeof key)};
        struct wire_op put = {.code = OP_PUT,
                              .options = OP_VALUE,
                              .key = get.key,
                              .value = bytes_of(&value, sizeof value)};

        if (placement_worker(placement_hash(get.key), WORKERS) != worker)
            continue;
        assert_true(packer_append_op(requests, &put, 0) && packer_append_op(requests, &get, 0));
        sent++;
    }
    packer_seal(requests, 0);
    packer_publish(requests, requests->sealed);
}

static void serve(struct worker *worker)
{
    for (int turn = 0; turn < 4; turn++)
        worker_turn(worker, clock_now_ns(), clock_unix_ms());
}

static void stop(struct session *session)
{
    (void)session;
}

static void workers_write_no_line_in_common(void **state)
{
    static const struct session_link link = {.park_ns = 60 * NS_PER_S,
                                             .open_lane = in_process_open_lane,
                                             .stop = stop,
                                             .destroy = in_process_free_lanes};
    static struct session session;
    struct server_config config = {
        .memory = 8 << 20, .workers = WORKERS, .max_sessions = 1, .sessions_memory = 16 << 20};
    struct packer requests[WORKERS];
    struct server *server;
    struct counters sum;
    struct error err;

    (void)state;
    if (INSTRUMENTED) {
        puts("sanitizers and coverage write to shared memory of their own");
        skip();
    }
    assert_int_equal(members_add(&config.members, "node", &err), STATUS_OK);
    assert_int_equal(server_open(&config, &server, &err), STATUS_OK);
    struct session_config client = {
        .link = &link, .owner = &server->control, .frame_size = 4096, .peer = "the test"};
    assert_int_equal(session_start(&session, server, &client, &err), STATUS_OK);
    assert_int_equal(session_open_internal(&session, WIRE_MAX_REPLY_RING, &err), STATUS_OK);
    for (uint32_t i = 0; i < WORKERS; i++) {
        struct lane *lane = session.lanes[i];

        packer_init(&requests[i], &lane->rings.requests, session.id, i, false);
        send_frame(&requests[i], i, 1);
        serve(server->workers[i]);
        send_frame(&requests[i], i, 2);
    }

    struct survey *survey =
        mmap(NULL, sizeof *survey, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(survey != MAP_FAILED);
    find_ranges(survey);
    compare(survey, 0);
    for (uint32_t i = 0; i < WORKERS; i++) {
        serve(server->workers[i]);
        assert_true(compare(survey, (uint8_t)(1 << i)) > KEYS / 2);
    }
    for (size_t line = 0; line < sizeof survey->writers; line++)
        assert_true(__builtin_popcount(survey->writers[line]) <= 1);
    munmap(survey, sizeof *survey);

    server_read_counters(server, &sum);
    assert_int_equal(sum.hits, 2 * WORKERS * KEYS);
    server_end_sessions(server);
    server_close(server);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(workers_write_no_line_in_common)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
