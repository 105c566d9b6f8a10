/*
 * How much of a move a worker does in one turn, with the CPU and with a GPU, and how long holds
 * last meanwhile. No thread runs.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>

#include "daemon/bulk/copy.h"
#include "daemon/bulk/holds.h"
#include "daemon/serve/server.h"
#include "daemon/serve/worker_private.h"
#include "tests/support/test_gpu_driver.h"

enum { SIZE = WIRE_MAX_MOVE, GOOD_KEY = 1, MOST_TURNS = 10000 };

static struct server *server;
static struct holder holder;
static uint32_t borrowed;
static struct gpu *clients_gpu;
static uint8_t clients_memory[SIZE];
static uint64_t clients_address;
static struct move *move;
static bool returned;
static struct error err;

static enum status borrow(struct holder *from, const struct piece *piece, struct region *memory)
{
    if (piece->key != GOOD_KEY)
        return STATUS_TRANSFER_FAILED;
    *memory = (struct region){clients_address + piece->address, piece->size, -1, clients_gpu};
    (void)from;
    borrowed++;
    return STATUS_OK;
}

static void give_back(struct holder *from, const struct piece *piece)
{
    (void)piece;
    (void)from;
    borrowed--;
}

static void note_return(struct holder *from)
{
    (void)from;
    assert_int_equal(borrowed, 0);
    returned = true;
}

static void note_start(struct move *started)
{
    move = started;
    copy_start(started);
}

static int open_server(void **state)
{
    static const struct bulk_link link = {
        .start_move = note_start, .borrow = borrow, .give_back = give_back};
    struct server_config config = {
        .memory = 16 << 20, .workers = 1, .members.count = 1, .sessions_memory = 1 << 20};

    (void)state;
    assert_int_equal(server_open(&config, &server, &err), STATUS_OK);
    holder = (struct holder){.bulk = worker_private(server->workers[0])->bulk,
                             .link = &link,
                             .move_returned = note_return};
    clients_address = address_of(clients_memory);
    clients_gpu = NULL;
    return 0;
}

static int close_server(void **state)
{
    (void)state;
    assert_true(holds_close(&holder));
    server_close(server);
    if (clients_gpu)
        gpu_free(clients_gpu, clients_address);
    gpu_close(clients_gpu);
    return 0;
}

static void move_client_to_gpu(void)
{
    if (!load_driver_from("fake_cuda")) {
        print_message("this build has no GPU support\n");
        skip();
    }
    assert_int_equal(gpu_open(0, &clients_gpu, &err), STATUS_OK);
    assert_int_equal(gpu_alloc(clients_gpu, SIZE, &clients_address, &err), STATUS_OK);
}

static void start_move_with(uint32_t pieces, uint32_t last_key)
{
    static uint8_t list[WIRE_MAX_PIECES * PIECE_SIZE];
    struct wire_op op = {.length = SIZE, .value = bytes_of(list, pieces * PIECE_SIZE)};

    for (uint32_t i = 0; i < pieces; i++)
        piece_encode(list + i * PIECE_SIZE, &(struct piece){i * (SIZE / pieces), SIZE / pieces,
                                                            i + 1 < pieces ? GOOD_KEY : last_key});
    returned = false;
    assert_int_equal(holds_reserve(&holder, 0, SIZE, false), STATUS_OK);
    assert_int_equal(holds_start_move(&holder, &op), STATUS_PENDING);
}

static void start_move(uint32_t pieces)
{
    start_move_with(pieces, GOOD_KEY);
}

/* Returns the most bytes that any one turn took on. */
static uint32_t finish_move(void)
{
    uint32_t most = 0;

    for (int turn = 0; !returned; turn++) {
        uint32_t before = move->done;

        assert_true(turn < MOST_TURNS && bulk_step(holder.bulk));
        most = MAX(most, move->done - before);
        loop_run_jobs(&server->workers[0]->loop);
    }
    assert_false(bulk_step(holder.bulk));
    return most;
}

static void a_turn_copies_at_most_256_kib(void **state)
{
    (void)state;
    for (uint32_t pieces = 1; pieces <= WIRE_MAX_PIECES; pieces *= 8) {
        start_move(pieces);
        assert_int_equal(finish_move(), 256 << 10);
        assert_int_equal(move->status, STATUS_OK);
    }
}

static void the_gpu_takes_a_whole_move_once_the_store_is_pinned(void **state)
{
    (void)state;
    move_client_to_gpu();
    start_move(1);
    assert_int_equal(finish_move(), 256 << 10);

    assert_true(loop_run_jobs(&server->slow));
    start_move(1);
    bulk_step(holder.bulk);
    loop_run_jobs(&server->workers[0]->loop);
    assert_int_equal(move->done, SIZE);
    assert_false(returned);
    assert_true(borrowed > 0);
    finish_move();
    assert_int_equal(move->status, STATUS_OK);
}

static void expect_a_bad_key_to_fail_the_move(void)
{
    start_move_with(WIRE_MAX_PIECES, GOOD_KEY + 1);
    finish_move();
    assert_int_equal(move->status, STATUS_TRANSFER_FAILED);
}

static void a_bad_key_fails_the_move_and_frees_the_buffers(void **state)
{
    (void)state;
    expect_a_bad_key_to_fail_the_move();
    move_client_to_gpu();
    expect_a_bad_key_to_fail_the_move();
}

static void a_gpu_without_a_stream_fails_only_that_move(void **state)
{
    (void)state;
    move_client_to_gpu();
    setenv("FAKE_CUDA_FAIL", "cuStreamCreate", 1);
    start_move(1);
    finish_move();
    unsetenv("FAKE_CUDA_FAIL");
    assert_int_equal(move->status, STATUS_TRANSFER_FAILED);
    start_move(1);
    finish_move();
    assert_int_equal(move->status, STATUS_OK);
}

static void pass_seconds(uint64_t seconds)
{
    server->workers[0]->now_ns += seconds * NS_PER_S;
    bulk_expire_holds(holder.bulk);
}

static void holds_last_for_as_long_as_any_move_of_the_session_advances(void **state)
{
    static _Atomic uint64_t moved_ns;
    struct wire_op empty_move = {.hold = 1};
    struct item item;

    (void)state;
    holder.moved_ns = &moved_ns;
    start_move(1);
    assert_int_equal(holds_reserve(&holder, 1, SIZE, false), STATUS_OK);
    for (int i = 0; i < 5; i++) {
        pass_seconds(HOLD_LIFE_S - 1);
        move_note_progress(move, server->workers[0]->now_ns);
    }
    finish_move();
    assert_true(holds_filled(&holder, 0, &item));
    assert_int_equal(holds_start_move(&holder, &empty_move), STATUS_INVALID);

    pass_seconds(HOLD_LIFE_S + 1);
    assert_false(holds_filled(&holder, 0, &item));
    assert_int_equal(holds_start_move(&holder, &empty_move), STATUS_NOT_FOUND);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_server, close_server)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_turn_copies_at_most_256_kib),
        TEST(the_gpu_takes_a_whole_move_once_the_store_is_pinned),
        TEST(a_bad_key_fails_the_move_and_frees_the_buffers),
        TEST(a_gpu_without_a_stream_fails_only_that_move),
        TEST(holds_last_for_as_long_as_any_move_of_the_session_advances),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
