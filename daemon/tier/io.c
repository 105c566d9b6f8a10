/*
 * Moves one value between its extent and the files, on a thread that may block. The disk reaches
 * an extent's aligned runs in host memory directly. A tail, and a value on a GPU, go through the
 * thread's buffer.
 */
#include <errno.h>
#include <inttypes.h>

#include "daemon/base/log.h"
#include "daemon/persist/files/value_copy.h"
#include "daemon/tier/private.h"
#include "proto/memory/region.h"

enum { MOST_PARTS = 32 };

/* Bytes of a value that lie in one file, and that one call moves. */
struct stretch_of_file {
    uint32_t start; /* these three are offsets in the value */
    uint32_t buffered;
    uint32_t end; /* padded */
    int count;
    struct iovec parts[MOST_PARTS];
};

static void divide(const struct tier_job *job, struct stretch_of_file *stretch, uint8_t *buffer)
{
    uint32_t at = stretch->start;

    while (at < MIN(stretch->end, job->size) && stretch->count < MOST_PARTS - 1) {
        struct run run = extent_run(job->extent, at);
        uint32_t size = MIN(run.size, stretch->end - at) / DISK_ALIGNMENT * DISK_ALIGNMENT;

        if (run.on_device || run.address % DISK_ALIGNMENT != 0 || size == 0)
            break;
        stretch->parts[stretch->count++] = (struct iovec){pointer_to(run.address), size};
        at += size;
    }
    stretch->buffered = at;
    if (at < stretch->end)
        stretch->parts[stretch->count++] = (struct iovec){buffer, stretch->end - at};
}

static bool copy_buffered(struct gpu *gpu, const struct tier_job *job,
                          const struct stretch_of_file *stretch, uint8_t *buffer)
{
    uint32_t end = MIN(stretch->end, job->size);
    uint32_t size = end - MIN(end, stretch->buffered);
    struct error err;
    enum status status =
        job->direction == TO_DISK
            ? value_copy_out(gpu, job->extent, stretch->buffered, buffer, size, &err)
            : value_copy_in(gpu, job->extent, stretch->buffered, buffer, size, &err);

    if (status != STATUS_OK) {
        log_warning("the disk tier has dropped a value: %s", err.text);
        return false;
    }
    if (job->direction == TO_DISK && end < stretch->end)
        memset(buffer + (end - stretch->buffered), 0, stretch->end - end);
    return true;
}

static int move_stretch(struct disk_tier *tier, const struct tier_job *job,
                        struct stretch_of_file *stretch, uint8_t *buffer, XXH3_state_t *sum)
{
    uint64_t at = job->at + stretch->start;
    struct iovec parts[MOST_PARTS];
    struct disk_file *file;
    int result = files_get(tier, at / tier->file_size, job->direction, &file);

    if (result != 0)
        return result;
    divide(job, stretch, buffer);
    if (job->direction == TO_DISK && !copy_buffered(tier->config.gpu, job, stretch, buffer))
        return RESULT_GPU_FAILED;
    memcpy(parts, stretch->parts, sizeof parts);
    result = tier->config.disk->transfer(file, job->direction, at % tier->file_size, parts,
                                         stretch->count);
    if (result != 0)
        return result;
    for (int i = 0; i < stretch->count; i++)
        XXH3_64bits_update(sum, stretch->parts[i].iov_base, stretch->parts[i].iov_len);
    return job->direction == TO_DISK || copy_buffered(tier->config.gpu, job, stretch, buffer)
               ? 0
               : RESULT_GPU_FAILED;
}

/* A disk that fills before disk.size does gets its room from the oldest file. */
static void give_way(struct disk_tier *tier, uint64_t failed_number)
{
    uint64_t second = tier->first_file + 1;

    if (second < failed_number)
        space_raise_floor(tier, second * tier->file_size);
}

static void explain(struct disk_tier *tier, const struct tier_job *job, uint64_t at)
{
    struct disk *disk = tier->config.disk;
    struct tier_file_name name = files_name(at / tier->file_size);
    struct error err;

    if (job->result == RESULT_GPU_FAILED)
        return;
    if (job->result == RESULT_DAMAGED) {
        log_warning("the value at offset %" PRIu64 " of %s/%s fails its checksum, and is now a "
                    "miss; check the disk, and that nothing else writes there",
                    at % tier->file_size, disk->path, name.text);
    } else if (job->direction == FROM_DISK) {
        disk_check(disk, job->result, "read", name.text, &err);
        log_warning("a value on disk is now a miss: %s", err.text);
    } else {
        disk_check(disk, job->result, "write", name.text, &err);
        log_warning("the disk tier has dropped a value: %s", err.text);
    }
}

void io_run(struct disk_tier *tier, struct tier_job *job, uint8_t *buffer)
{
    uint64_t size = padded_size(job->size);
    XXH3_state_t sum;

    XXH3_INITSTATE(&sum);
    XXH3_64bits_reset(&sum);
    for (uint64_t done = 0; done < size;) {
        uint64_t at = job->at + done;
        uint64_t most = MIN((uint64_t)TIER_BUFFER_SIZE, tier->file_size - at % tier->file_size);
        struct stretch_of_file stretch = {.start = (uint32_t)done,
                                          .end = (uint32_t)MIN(size, done + most)};

        job->result = move_stretch(tier, job, &stretch, buffer, &sum);
        if (job->result == ENOSPC || job->result == EDQUOT)
            give_way(tier, at / tier->file_size);
        if (job->result != 0) {
            explain(tier, job, at);
            return;
        }
        done = stretch.end;
        tier->moved_ns[job->direction] = job->moved_ns = tier->config.now_ns();
    }
    if (job->direction == TO_DISK) {
        job->checksum = XXH3_64bits_digest(&sum);
    } else if (job->checksum != XXH3_64bits_digest(&sum)) {
        job->result = RESULT_DAMAGED;
        explain(tier, job, job->at);
    }
}

void io_submit(struct tier_job *job)
{
    struct disk_tier *tier = job->worker->tier;

    job->in_io = true;
    job->since_ns = job->worker->now_ns;
    pthread_mutex_lock(&tier->lock);
    list_append(&tier->queues[job->direction], &job->queued);
    pthread_mutex_unlock(&tier->lock);
    tier->config.wake_io(tier->config.context, job->direction);
}

bool io_withdraw(struct tier_job *job)
{
    struct disk_tier *tier = job->worker->tier;

    if (job->is_begun)
        return false;
    pthread_mutex_lock(&tier->lock);
    job->in_io = job->is_begun;
    if (!job->in_io)
        list_remove(&job->queued);
    pthread_mutex_unlock(&tier->lock);
    return !job->in_io;
}

static struct tier_job *take_job(struct disk_tier *tier, enum disk_direction direction)
{
    struct tier_job *job = NULL;

    pthread_mutex_lock(&tier->lock);
    if (!list_is_empty(&tier->queues[direction])) {
        job = LIST_FIRST_OF(&tier->queues[direction], struct tier_job, queued);
        list_remove(&job->queued);
        job->moved_ns = tier->config.now_ns();
        job->is_begun = true;
    }
    pthread_mutex_unlock(&tier->lock);
    return job;
}

bool tier_io_step(struct disk_tier *tier, enum disk_direction direction, uint8_t *buffer)
{
    if (direction == TO_DISK && files_remove_oldest(tier))
        return true;

    struct tier_job *job = take_job(tier, direction);
    if (!job)
        return false;

    struct tier_worker *worker = job->worker;
    io_run(tier, job, buffer);
    pthread_mutex_lock(&tier->lock);
    list_append(&worker->done, &job->queued);
    worker->has_done = true;
    pthread_mutex_unlock(&tier->lock);
    tier->config.wake_worker(tier->config.context, (uint32_t)(worker - tier->workers));
    return true;
}
