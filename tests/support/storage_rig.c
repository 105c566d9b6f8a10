#include "tests/support/storage_rig.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "daemon/base/log.h"
#include "proto/base/clock.h"
#include "proto/memory/region.h"

enum { MAX_MEMORY = 256 << 20, HUGE_PAGE = 2 << 20, MAX_WAIT_TURNS = 10000000 };

static uint64_t now_ns = NS_PER_S;

static uint64_t read_clock(void)
{
    return now_ns;
}

uint64_t rig_below(struct rig *rig, uint64_t limit)
{
    rig->random = rig->random * UINT64_C(6364136223846793005) + 1;
    return (rig->random >> 24) % limit;
}

/* Mostly short, and now and then of any length. */
static struct bytes key_text(char text[RIG_KEY_SIZE], uint32_t key)
{
    int width = key % 61 == 60 ? 512 - (int)(key / 61 % 500) : 1 + (int)(key % 20);

    return bytes_of(text, (size_t)snprintf(text, RIG_KEY_SIZE, "%0*u", width, key));
}

static struct rig_worker *look_up(struct rig *rig, uint32_t key, char text[RIG_KEY_SIZE],
                                  struct lookup *lookup)
{
    struct bytes name = key_text(text, key);
    struct rig_worker *worker =
        &rig->workers[placement_worker(placement_hash(name), rig->config.worker_count)];

    store_prefetch_bucket(worker->store, name, lookup);
    return worker;
}

static uint8_t byte_at(uint64_t seed, uint32_t offset)
{
    return (uint8_t)(seed * (offset + 1) * UINT64_C(0x9e3779b97f4a7c15) >> 56);
}

static struct run run_of(const struct item *item, uint32_t offset)
{
    struct run run = item->extent ? extent_run(item->extent, offset)
                                  : (struct run){address_of(item->value), item->size, false};

    run.size = MIN(run.size, item->size - offset);
    return run;
}

static void remember(struct rig *rig, uint32_t key, struct rig_value value, uint64_t mark)
{
    struct rig_key *model = &rig->keys[key];

    model->states = realloc(model->states, (model->count + 1) * sizeof *model->states);
    assert(model->states);
    model->states[model->count++] = (struct rig_state){value, mark, now_ns};
    model->top_version = MAX(model->top_version, value.version);
}

static void forget_before(struct rig_key *model, size_t first)
{
    model->count -= first;
    memmove(model->states, model->states + first, model->count * sizeof *model->states);
}

static bool note_removals(struct change_reader *reader, uint64_t now)
{
    struct rig_worker *worker = CONTAINER_OF(reader, struct rig_worker, evictions);
    struct change_queue *queue = partition_changes(worker->partition);
    bool passed_a_value = false;

    (void)now;
    if (cursor_position(&worker->cursor) < queue->head)
        change_queue_show(queue);
    while (cursor_position(&worker->cursor) < queue->head) {
        enum change_kind kind = change_kind(cursor_change(&worker->cursor));
        char text[RIG_KEY_SIZE] = "";
        struct item item;
        struct bytes key = change_decode(cursor_change(&worker->cursor), &item);

        memcpy(text, key.data, key.size);
        cursor_pass_one(&worker->cursor);
        passed_a_value |= kind == CHANGE_LARGE;
        if (kind == CHANGE_DELETE)
            remember(worker->rig, (uint32_t)strtoul(text, NULL, 10), (struct rig_value){0},
                     cursor_position(&worker->cursor));
    }
    return passed_a_value;
}

static enum status admit_all(struct change_reader *reader, enum change_kind kind, uint64_t size,
                             uint64_t *limit)
{
    (void)reader, (void)kind, (void)size;
    *limit = UINT64_MAX;
    return STATUS_OK;
}

static bool admit_any_eviction(struct change_reader *reader, uint64_t size)
{
    (void)reader, (void)size;
    return true;
}

static uint64_t never(const struct change_reader *reader)
{
    (void)reader;
    return NEVER;
}

static void wake_worker(void *context, uint32_t worker)
{
    ((struct rig *)context)->workers[worker].awake = true;
}

static void wake_writer(void *context, uint32_t worker)
{
    ((struct rig *)context)->workers[worker].writer_awake = true;
}

struct rig *storage_rig_create(uint64_t seed, uint32_t key_count)
{
    struct rig *rig = calloc(1, sizeof *rig);

    assert(rig);
    log_set_level(getenv("KVD_TEST_LOG") ? LOG_LEVEL_DEBUG : LOG_LEVEL_ERROR);
    rig->disk = virtual_disk_create(seed);
    rig->random = seed;
    rig->unix_ms = UINT64_C(1800000000000);
    rig->first_version = 1;
    members_add(&rig->members, "alone", &rig->err);
    rig->config = (struct storage_config){.mode = STORAGE_ALWAYS,
                                          .workers = rig->parts,
                                          .worker_count = 1,
                                          .memory = 64 << 20,
                                          .members = &rig->members,
                                          .now_ns = read_clock,
                                          .buffer_size = 64 << 10,
                                          .slack = 1 << 20,
                                          .wake_worker = wake_worker,
                                          .wake_writer = wake_writer,
                                          .context = rig};
    rig->key_count = key_count;
    rig->keys = calloc(key_count, sizeof *rig->keys);
    rig->memory = mmap(NULL, MAX_MEMORY + HUGE_PAGE, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(rig->keys && rig->memory != MAP_FAILED);
    for (uint32_t key = 0; key < key_count; key++)
        remember(rig, key, (struct rig_value){0}, 0);
    return rig;
}

static void close_all(struct rig *rig)
{
    if (rig->storage)
        storage_close(rig->storage);
    for (uint32_t i = 0; i < rig->config.worker_count; i++) {
        struct store_stats stats;

        if (rig->workers[i].evictions.ops)
            partition_remove_reader(rig->workers[i].partition, &rig->workers[i].evictions);
        store_read_stats(rig->workers[i].store, &stats);
        assert(stats.pins == 0);
        partition_close(rig->workers[i].partition);
    }
    pool_close(rig->pool);
    placement_map_free(rig->map);
    rig->storage = NULL;
    rig->disk->failing = false;
    rig->disk->fail_after = 0;
    assert(rig->disk->open_files == 0);
}

void storage_rig_destroy(struct rig *rig)
{
    if (rig->storage)
        close_all(rig);
    for (uint32_t key = 0; key < rig->key_count; key++)
        free(rig->keys[key].states);
    virtual_disk_destroy(rig->disk);
    munmap(rig->memory, MAX_MEMORY + HUGE_PAGE);
    free(rig->keys);
    free(rig);
}

static void open_stores(struct rig *rig)
{
    struct pool_config pool = {.memory = pointer_to(ROUND_UP(address_of(rig->memory), HUGE_PAGE)),
                               .size = rig->config.memory,
                               .partitions = rig->config.worker_count,
                               .wake = wake_worker,
                               .context = rig};
    enum status status = pool_open(&pool, &rig->pool, &rig->err);
    uint64_t hash_seed = rig_below(rig, UINT32_MAX);

    if (status == STATUS_OK)
        status = placement_map_of_members(&rig->members, 0, &rig->map, &rig->err);
    for (uint32_t i = 0; i < pool.partitions && status == STATUS_OK; i++) {
        struct rig_worker *worker = &rig->workers[i];
        struct partition_config partition = {.pool = rig->pool,
                                             .counters = &worker->counters,
                                             .map = rig->map,
                                             .node = rig->config.node,
                                             .worker = i,
                                             .workers = pool.partitions,
                                             .evict = rig->config.evict,
                                             .hash_seed = hash_seed,
                                             .first_version = rig->first_version};

        *worker = (struct rig_worker){.rig = rig, .awake = true, .writer_awake = true};
        status = partition_open(&partition, &worker->partition, &rig->err);
        assert(status == STATUS_OK);
        worker->store = partition_store_to_fill(worker->partition);
        rig->parts[i] = (struct storage_worker){worker->partition, &worker->counters};
    }
    assert(status == STATUS_OK);
}

enum status storage_rig_open(struct rig *rig)
{
    open_stores(rig);
    rig->died = false;
    rig->config.pool = rig->pool;
    rig->config.disk = &rig->disk->disk;
    rig->config.unix_ms = rig->unix_ms;
    rig->config.random = rig_below(rig, UINT32_MAX);

    enum status status = storage_open(&rig->config, &rig->storage, &rig->err);
    if (status != STATUS_OK || rig->config.mode == STORAGE_SALVAGE) {
        close_all(rig);
        return status;
    }
    for (uint32_t i = 0; i < rig->config.worker_count; i++) {
        static const struct change_reader_ops ops = {admit_all, admit_any_eviction, note_removals,
                                                     never, NULL};
        struct rig_worker *worker = &rig->workers[i];

        worker->evictions = (struct change_reader){.ops = &ops, .cursor = &worker->cursor};
        status = partition_add_reader(worker->partition, &worker->evictions,
                                      rig->config.buffer_size, &rig->err);
        assert(status == STATUS_OK);
    }
    return STATUS_OK;
}

enum status storage_rig_stop(struct rig *rig)
{
    enum status status = storage_stop(rig->storage, &rig->err);

    if (status != STATUS_OK) {
        storage_rig_kill(rig);
        return status;
    }
    for (uint32_t key = 0; key < rig->key_count; key++)
        forget_before(&rig->keys[key], rig->keys[key].count - 1);
    close_all(rig);
    return STATUS_OK;
}

static bool is_promised(const struct rig *rig, const struct rig_worker *worker,
                        const struct rig_state *state)
{
    if (rig->config.mode == STORAGE_ALWAYS)
        return state->mark <= partition_settled(worker->partition);
    /* A disk that breaks its reservations can hold a change back for longer. */
    return rig->config.mode == STORAGE_SECOND && rig->disk->reserves && !rig->died &&
           state->made_ns + NS_PER_S <= now_ns;
}

void storage_rig_kill(struct rig *rig)
{
    for (uint32_t key = 0; key < rig->key_count; key++) {
        struct rig_key *model = &rig->keys[key];
        char text[RIG_KEY_SIZE];
        struct lookup lookup;
        const struct rig_worker *worker = look_up(rig, key, text, &lookup);
        size_t first = model->count - 1;

        while (first > 0 && !is_promised(rig, worker, &model->states[first]))
            first--;
        forget_before(model, first);
    }
    close_all(rig);
}

bool rig_turn_workers(struct rig *rig)
{
    bool ran = false;

    for (uint32_t i = 0; i < rig->config.worker_count; i++) {
        struct rig_worker *worker = &rig->workers[i];

        if (!worker->awake &&
            partition_next_step_ns(worker->partition, now_ns, rig->unix_ms) > now_ns)
            continue;
        ran = true;
        worker->awake = false;
        store_set_time(worker->store, rig->unix_ms);
        if (partition_step(worker->partition, now_ns))
            worker->awake = true;
    }
    return ran;
}

bool rig_turn_writers(struct rig *rig)
{
    bool ran = false;

    for (uint32_t i = 0; i < rig->config.worker_count && !rig->died; i++) {
        struct rig_worker *worker = &rig->workers[i];

        if (!worker->writer_awake && storage_next_write_ns(rig->storage, i) > now_ns)
            continue;
        ran = true;
        bool worked;
        rig->died = storage_write_step(rig->storage, i, now_ns, &worked, &rig->err) != STATUS_OK;
        worker->writer_awake = worked && !rig->died;
    }
    return ran;
}

static bool turn_all(struct rig *rig)
{
    bool ran = rig_turn_workers(rig);

    return (rig_turn_writers(rig) || ran) && !rig->died;
}

static void tick(struct rig *rig, uint64_t ns)
{
    now_ns += ns;
    rig->unix_ms += ns / NS_PER_MS;
}

void rig_pass(struct rig *rig, uint64_t ns)
{
    for (uint64_t end_ns = now_ns + ns;; tick(rig, MIN(end_ns - now_ns, 50 * NS_PER_MS))) {
        for (int turns = 0; turn_all(rig); turns++)
            assert(turns < MAX_WAIT_TURNS);
        if (now_ns == end_ns)
            return;
    }
}

struct change {
    enum { PUT, TOUCH, DELETE } kind;
    struct lookup lookup;
    struct item item;
    uint64_t seed;
    bool waits_for_store; /* which, unlike the journal, wakes nobody when it has room */
};

static enum status try_change(struct rig_worker *worker, struct change *change)
{
    struct partition *partition = worker->partition;
    struct bytes key = change->lookup.key;
    struct item *item = &change->item;
    struct store_rules none = {0};
    enum status status = STATUS_OK;

    if (change->kind == PUT && item->size > STORE_MAX_SMALL && !item->extent)
        status = store_reserve(worker->store, item->size, &item->extent);
    change->waits_for_store = status == STATUS_AGAIN;
    if (status == STATUS_OK && change->kind == PUT)
        status = partition_prepare(partition, key, item->size);
    if (status != STATUS_OK)
        return status;

    for (uint32_t at = 0; change->kind == PUT && at < item->size;) {
        struct run run = run_of(item, at);

        for (uint32_t i = 0; i < run.size; i++)
            pointer_to(run.address)[i] = byte_at(change->seed, at++);
    }
    status = change->kind == PUT     ? partition_put(partition, &change->lookup, none, item)
             : change->kind == TOUCH ? partition_touch(partition, &change->lookup, none, item)
                                     : partition_delete(partition, &change->lookup, none);
    change->waits_for_store = status == STATUS_AGAIN;
    note_removals(&worker->evictions, now_ns);
    return status;
}

static enum status make_change(struct rig *rig, uint32_t key, int kind, struct rig_value value)
{
    static uint8_t small[STORE_MAX_SMALL];
    char text[RIG_KEY_SIZE];
    struct change change = {.kind = kind,
                            .seed = value.seed,
                            .item = {.value = small,
                                     .size = value.size,
                                     .flags = value.flags,
                                     .marks = value.marks,
                                     .expires_at_ms = value.expires_at_ms}};
    struct rig_worker *worker = look_up(rig, key, text, &change.lookup);
    enum status status = STATUS_AGAIN;

    store_set_time(worker->store, rig->unix_ms);
    worker->awake = true;
    for (int turns = 0; status == STATUS_AGAIN && !rig->died; turns++) {
        assert(turns < MAX_WAIT_TURNS);
        worker->awake |= change.waits_for_store;
        if (worker->awake)
            status = try_change(worker, &change);
        if (status == STATUS_AGAIN && !turn_all(rig) && !worker->awake) {
            tick(rig, 10 * NS_PER_MS);
            turns += MAX_WAIT_TURNS / 1000;
        }
    }
    if (kind == PUT && change.item.extent)
        store_unpin(worker->store, change.item.extent);
    worker->awake = true;
    if (status != STATUS_OK)
        return rig->died ? STATUS_SYSTEM : status;

    value.present = kind != DELETE;
    value.version = change.item.version;
    remember(rig, key, value, partition_mark(worker->partition));
    return STATUS_OK;
}

enum status storage_rig_put(struct rig *rig, uint32_t key, struct rig_value value)
{
    return make_change(rig, key, PUT, value);
}

enum status storage_rig_touch(struct rig *rig, uint32_t key, struct rig_value value)
{
    value.size = rig_latest(rig, key).size;
    value.seed = rig_latest(rig, key).seed;
    return make_change(rig, key, TOUCH, value);
}

enum status storage_rig_delete(struct rig *rig, uint32_t key)
{
    return make_change(rig, key, DELETE, (struct rig_value){0});
}

bool rig_holds(struct rig *rig, uint32_t key, const struct rig_value *expected)
{
    char text[RIG_KEY_SIZE];
    struct lookup lookup;
    struct item item;
    struct rig_worker *worker = look_up(rig, key, text, &lookup);

    store_set_time(worker->store, rig->unix_ms);
    if (!store_peek(worker->store, &lookup, &item))
        return !expected->present ||
               (expected->expires_at_ms != 0 && expected->expires_at_ms <= rig->unix_ms);
    if (!expected->present || item.version != expected->version || item.size != expected->size ||
        item.expires_at_ms != expected->expires_at_ms || item.flags != expected->flags ||
        item.marks != expected->marks)
        return false;
    for (uint32_t at = 0; at < item.size;) {
        struct run run = run_of(&item, at);

        for (uint32_t i = 0; i < run.size; i++)
            if (pointer_to(run.address)[i] != byte_at(expected->seed, at++))
                return false;
    }
    return true;
}

bool rig_recovered(struct rig *rig)
{
    for (uint32_t key = 0; key < rig->key_count; key++) {
        struct rig_key *model = &rig->keys[key];
        char text[RIG_KEY_SIZE];
        struct lookup lookup;

        while (model->count > 0 && !rig_holds(rig, key, &model->states[model->count - 1].value))
            model->count--;
        if (model->count == 0 ||
            store_next_version(look_up(rig, key, text, &lookup)->store) <= model->top_version) {
            snprintf(rig->err.text, sizeof rig->err.text, "key %u %s", key,
                     model->count == 0 ? "lost a change" : "may repeat a version");
            return false;
        }
        /* With "shutdown" nothing syncs what a killed process wrote. */
        if (rig->config.mode != STORAGE_SHUTDOWN)
            forget_before(model, model->count - 1);
    }
    return true;
}

uint64_t rig_count(const struct rig *rig, size_t offset)
{
    uint64_t sum = 0;

    for (uint32_t i = 0; i < rig->config.worker_count; i++)
        sum += counter_of(&rig->workers[i].counters, &(struct counter_row){.offset = offset});
    return sum;
}

const char *rig_file(const struct rig *rig, const char *prefix)
{
    for (size_t i = 0; i < rig->disk->names.count; i++)
        if (strncmp(rig->disk->names.items[i].text, prefix, strlen(prefix)) == 0)
            return rig->disk->names.items[i].text;
    return NULL;
}
