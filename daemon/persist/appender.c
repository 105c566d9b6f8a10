#include "daemon/persist/appender.h"

#include <stdlib.h>

#include "proto/memory/region.h"

enum {
    COPY_SIZE = 64 << 10,
    WRITE_SIZE = 1 << 20,
    BUFFER_SIZE = WRITE_SIZE + ROUND_UP(RECORD_MAX_SIZE, DISK_ALIGNMENT)
};

enum status appender_open(struct appender *appender, struct file_id file,
                          const struct file_header *header, uint64_t size, struct error *err)
{
    struct disk *disk = appender->disk;

    appender->name = file_name_of(file);
    appender->salt = header->salt;
    appender->filled = appender->written = size % DISK_ALIGNMENT;
    appender->base = size - appender->filled;
    appender->buffer = aligned_alloc(DISK_ALIGNMENT, BUFFER_SIZE);
    if (!appender->buffer)
        return FAIL(err, STATUS_NO_MEMORY, "no memory to write %s/%s; free some", disk->path,
                    appender->name.text);

    int result =
        disk->open(disk, appender->name.text, size ? DISK_UPDATE : DISK_CREATE, &appender->file);
    if (result != 0) {
        appender->file = NULL;
        appender_close(appender);
        return disk_check(disk, result, size ? "open" : "create", appender->name.text, err);
    }
    if (size == 0) {
        file_header_encode(appender->buffer, header);
        appender->filled = FILE_HEADER_SIZE;
    }
    return STATUS_OK;
}

void appender_close(struct appender *appender)
{
    if (appender->file)
        appender->disk->close(appender->file);
    free(appender->buffer);
    *appender = (struct appender){
        .disk = appender->disk, .gpu = appender->gpu, .counters = appender->counters};
}

static enum status write_up_to(struct appender *appender, size_t end, struct error *err)
{
    struct disk *disk = appender->disk;
    size_t start = appender->written;

    if (end <= start)
        return STATUS_OK;
    int result =
        disk->write(appender->file, appender->base + start, appender->buffer + start, end - start);
    if (result != 0)
        return disk_check(disk, result, "write", appender->name.text, err);
    counter_add(&appender->counters->journal_bytes, end - start);

    size_t whole = end - end % DISK_ALIGNMENT;
    appender->base += whole;
    appender->filled -= whole;
    appender->written = end - whole;
    memmove(appender->buffer + appender->written, appender->buffer + end,
            appender->filled - appender->written);
    return STATUS_OK;
}

enum status appender_flush(struct appender *appender, struct error *err)
{
    return write_up_to(appender, appender->filled, err);
}

enum status appender_sync(struct appender *appender, struct error *err)
{
    struct disk *disk = appender->disk;
    enum status status = appender_flush(appender, err);

    if (status != STATUS_OK)
        return status;
    return disk_check_sync(disk, disk->sync(appender->file), appender->name.text, err);
}

/* Seals the record that has been laid out at the buffer's end. */
static inline void accept_record(struct appender *appender, size_t size)
{
    record_seal(appender->buffer + appender->filled, size, appender->salt, appender_size(appender));
    appender->filled += size;
}

enum status appender_note_sync(struct appender *appender, struct error *err)
{
    static const uint8_t body[RECORD_SYNCED_SIZE - RECORD_HEAD_SIZE] = {'s', 'y', 'n', 'c'};
    uint8_t *record = appender->buffer + appender->filled;

    record_set_head(record, RECORD_SYNCED, 0, sizeof body);
    memcpy(record + RECORD_HEAD_SIZE, body, sizeof body);
    accept_record(appender, RECORD_SYNCED_SIZE);
    return appender_flush(appender, err);
}

static const uint8_t *record_at(const struct journal_queue *queue, uint64_t position)
{
    return queue->ring + (position & (queue->capacity - 1));
}

static const struct queue_pin *next_pin(const struct journal_queue *queue)
{
    return &queue->pins[atomic_load_explicit(&queue->pins_done, memory_order_relaxed) %
                        QUEUE_MAX_PINS];
}

/* Pairs with queue_drop_pins(). */
static void finish_value(struct journal_queue *queue)
{
    uint64_t done = atomic_load_explicit(&queue->pins_done, memory_order_relaxed);

    queue->in_value = false;
    queue->value_offset = 0;
    atomic_store_explicit(&queue->pins_done, done + 1, memory_order_release);
}

static enum status take_data(struct appender *appender, struct journal_queue *queue,
                             struct error *err)
{
    const struct queue_pin *pin = next_pin(queue);
    uint8_t *record = appender->buffer + appender->filled;
    uint32_t size = MIN(pin->size - queue->value_offset, (uint32_t)RECORD_DATA_SIZE);

    for (uint32_t done = 0; done < size;) {
        struct run run = extent_run(pin->extent, queue->value_offset + done);
        uint32_t part = MIN(run.size, size - done);
        uint8_t *to = record + RECORD_HEAD_SIZE + done;

        if (!run.on_device) {
            memcpy(to, pointer_to(run.address), part);
        } else if (gpu_copy(appender->gpu, address_of(to), run.address, part, err) != STATUS_OK) {
            error_prefix(err, "cannot fetch a value from the GPU for %s", appender->name.text);
            return STATUS_SYSTEM;
        }
        done += part;
    }
    record_set_head(record, RECORD_DATA, 0, size);
    accept_record(appender, RECORD_HEAD_SIZE + size);
    queue->value_offset += size;
    return STATUS_OK;
}

/* Copies a few records, up to head or the start of a large value. Returns the new tail. */
__attribute__((flatten)) static uint64_t
take_records(struct appender *appender, struct journal_queue *queue, uint64_t tail, uint64_t head)
{
    const uint8_t *first = record_at(queue, tail);
    uint8_t *copy = appender->buffer + appender->filled;
    uint64_t offset = appender_size(appender);
    uint64_t salt = appender->salt;
    size_t done = 0;

    /* One copy for all that start within `starts`, since the ring is in another core's cache. */
    size_t starts = MIN(MIN(head - tail, (size_t)(queue->ring + queue->capacity - first)),
                        MIN(WRITE_SIZE - appender->filled, (size_t)COPY_SIZE));
    memcpy(copy, first, MIN(head - tail, starts + RECORD_MAX_CHANGE));

    while (done < starts) {
        size_t size = record_size(copy + done);

        record_seal(copy + done, size, salt, offset + done);
        if (UNLIKELY(record_kind(copy + done) == RECORD_LARGE)) {
            queue->in_value = true;
            appender->filled += size;
            break;
        }
        done += size;
    }
    appender->filled += done;
    return tail + done;
}

enum status appender_take(struct appender *appender, struct journal_queue *queue, uint64_t head,
                          struct error *err)
{
    uint64_t tail = queue_tail(queue);
    size_t filled = appender->filled;
    enum status status = STATUS_OK;

    while (tail < head && appender->filled < WRITE_SIZE && status == STATUS_OK) {
        if (!queue->in_value) {
            tail = take_records(appender, queue, tail, head);
        } else {
            status = take_data(appender, queue, err);
            if (queue->value_offset == next_pin(queue)->size) {
                tail += record_size(record_at(queue, tail));
                finish_value(queue);
            }
        }
    }
    queue->taken_bytes += appender->filled - filled;
    atomic_store_explicit(&queue->tail, tail, memory_order_release);
    if (status != STATUS_OK || appender->filled < WRITE_SIZE)
        return status;
    return write_up_to(appender, WRITE_SIZE, err);
}

void appender_discard(struct journal_queue *queue, uint64_t head)
{
    uint64_t tail = queue_tail(queue);

    for (; tail < head; tail += record_size(record_at(queue, tail)))
        if (record_kind(record_at(queue, tail)) == RECORD_LARGE)
            finish_value(queue);
    atomic_store_explicit(&queue->tail, tail, memory_order_release);
}
