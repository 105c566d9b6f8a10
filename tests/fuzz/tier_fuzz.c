/*
 * The disk tier's files. An input is the parts of an index and of a file of values. Checksums are
 * made right unless a part's tag says otherwise, so that mutations get past them. Whatever opens is
 * then loaded, saved and opened again.
 */
#include "daemon/tier/index.h"
#include "daemon/tier/private.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/still_server.h"
#include "tests/support/virtual_disk.h"

enum { PART_HEADER, PART_ENTRIES, PART_RAW, PART_VALUES, PART_KINDS };
enum { TIER_SIZE = 1 << 20, FILE_SIZE = 16 << 10, VALUE_SIZE = 5000, MOST_LOADS = 8 };

static _Alignas(DISK_ALIGNMENT) uint8_t buffer[TIER_BUFFER_SIZE];

struct load {
    struct value_wait wait;
    enum status status;
};

struct loads {
    struct partition *partition;
    struct load items[MOST_LOADS];
    size_t count;
};

static void put_files(struct virtual_disk *disk, struct bytes input)
{
    struct encoder index = {.data = buffer, .capacity = TIER_CHUNK_MOST_SIZE};
    uint64_t seed = 0;

    for (struct part part; fuzz_next_part(&input, &part);) {
        uint8_t *start = index.data + index.size;
        size_t offset = index.size;

        if (part.tag % PART_KINDS == PART_VALUES) {
            uint8_t values[FILE_SIZE];

            for (size_t i = 0; i < sizeof values; i++)
                values[i] = part.bytes.size > 0 ? part.bytes.data[i % part.bytes.size] : 0;
            virtual_disk_put(disk, files_name(1).text, values, sizeof values >> (part.tag >> 6));
            continue;
        }
        if (part.tag % PART_KINDS == PART_ENTRIES)
            encode_bytes(&index, (uint8_t[TIER_CHUNK_HEAD_SIZE]){0}, TIER_CHUNK_HEAD_SIZE);
        encode_bytes(&index, part.bytes.data, part.bytes.size);
        if (part.tag % PART_KINDS == PART_HEADER)
            encode_u64(&index, seed = XXH3_64bits(part.bytes.data, part.bytes.size));
        if (part.tag % PART_KINDS == PART_ENTRIES && !index.failed)
            tier_chunk_seal(start, part.bytes.size, seed + offset);
    }
    virtual_disk_put(disk, TIER_INDEX_NAME, index.data, index.size);
}

static void wake_worker(void *context, uint32_t worker)
{
    (void)context;
    (void)worker;
}

static void wake_io(void *context, enum disk_direction direction)
{
    (void)context;
    (void)direction;
}

static struct disk_tier *open_tier(struct server *server, struct virtual_disk *disk)
{
    struct worker *worker = server->workers[0];
    struct tier_config config = {.disk = &disk->disk,
                                 .size = TIER_SIZE,
                                 .memory = STILL_MEMORY,
                                 .partitions =
                                     &(struct tier_partition){worker->partition, &worker->counters},
                                 .partition_count = 1,
                                 .counters = &server->counters,
                                 .now_ns = server->config.now_ns,
                                 .wake_worker = wake_worker,
                                 .wake_io = wake_io};
    struct disk_tier *tier;
    struct error err;

    CHECK(tier_open(&config, &tier, &err) == STATUS_OK);
    CHECK(tier_commit(tier, &err) == STATUS_OK);
    CHECK(!virtual_disk_bytes(disk, TIER_INDEX_NAME, &(size_t){0}));
    return tier;
}

static void end_load(struct value_wait *wait, enum status status, struct extent *extent)
{
    CHECK(status == STATUS_OK ? extent != NULL : status == STATUS_NOT_FOUND);
    CONTAINER_OF(wait, struct load, wait)->status = status;
}

static bool start_load(void *context, struct bytes key, const struct item *item)
{
    struct loads *loads = context;

    CHECK(item->on_disk && item->size > STORE_MAX_SMALL && item->size <= TIER_SIZE);
    if (loads->count == MOST_LOADS)
        return true;

    struct load *load = &loads->items[loads->count++];
    *load = (struct load){.wait.end = end_load, .status = STATUS_PENDING};
    CHECK(partition_load(loads->partition, key, item, &load->wait) == STATUS_OK);
    return true;
}

static uint64_t count_keys(struct server *server)
{
    struct store_stats stats;

    store_read_stats(partition_store(server->workers[0]->partition), &stats);
    return stats.keys;
}

/* Returns the keys that it found. */
static uint64_t run_once(struct virtual_disk *disk, uint64_t *keys_left)
{
    struct server *server = still_open(1, true, false, NULL);
    struct disk_tier *tier = open_tier(server, disk);
    struct loads loads = {.partition = server->workers[0]->partition};
    uint64_t keys = count_keys(server);
    struct error err;

    for (uint64_t cursor = 0; partition_scan_all(loads.partition, &cursor, 64, start_load, &loads);)
        continue;
    do
        still_run(server);
    while (tier_io_step(tier, FROM_DISK, buffer));
    for (size_t i = 0; i < loads.count; i++)
        CHECK(loads.items[i].status != STATUS_PENDING);
    *keys_left = count_keys(server);
    if (tier_save(tier, &err) != STATUS_OK)
        fuzz_check_error(err.status, &err);
    tier_close(tier);
    still_close(server);
    return keys;
}

void fuzz_one(struct bytes input)
{
    struct virtual_disk *disk = virtual_disk_create(1);
    uint64_t left;

    put_files(disk, input);
    run_once(disk, &left);
    CHECK(run_once(disk, &(uint64_t){0}) <= left);
    CHECK(virtual_disk_used(disk) <= TIER_SIZE);
    virtual_disk_destroy(disk);
}

void fuzz_make_seeds(void)
{
    struct tier_header header = {FILE_SIZE, FILE_SIZE, 2 * FILE_SIZE, .next_version = 10};
    uint8_t value[ROUND_UP(VALUE_SIZE, DISK_ALIGNMENT)];
    uint8_t head[TIER_HEADER_SIZE];
    struct encoder entries = {.data = buffer, .capacity = sizeof buffer};

    memset(value, 'v', sizeof value);
    tier_header_encode(head, &header);
    for (uint64_t i = 0; i < 2; i++)
        tier_entry_encode(
            &entries,
            &(struct tier_entry){bytes_of_text(i ? "flagged" : "plain"),
                                 {.size = VALUE_SIZE, .version = 1 + i, .flags = (uint32_t)i},
                                 {FILE_SIZE + i * sizeof value, XXH3_64bits(value, sizeof value)}});
    for (int damaged = 0; damaged < 2; damaged++) {
        seed_part(PART_HEADER, bytes_of(head, sizeof head - sizeof(uint64_t)));
        seed_part(PART_ENTRIES, encoded(&entries));
        seed_part(damaged ? PART_RAW : PART_ENTRIES, bytes_of(value, damaged ? 20 : 0));
        seed_part(PART_VALUES, bytes_of_text(damaged ? "vw" : "v"));
        seed_end();
    }
}
