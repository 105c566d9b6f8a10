#include "daemon/bulk/copier.h"

#include "daemon/base/log.h"

enum status copier_open(struct copier *copier, const struct gpu *gpu, struct error *err)
{
    *copier = (struct copier){0};

    enum status status = gpu_open(gpu_ordinal(gpu), &copier->gpu, err);
    if (status == STATUS_OK)
        status = gpu_stream_open(copier->gpu, &copier->stream, err);
    if (status != STATUS_OK)
        copier_close(copier);
    return status;
}

void copier_close(struct copier *copier)
{
    gpu_stream_close(copier->stream);
    gpu_close(copier->gpu);
    *copier = (struct copier){0};
}

static void note_result(struct copier *copier, enum status status, const struct error *err)
{
    if (status == STATUS_OK)
        return;
    log_warning("%s", err->text);
    copier->failed = true;
}

bool copier_start(struct copier *copier, uint64_t to, uint64_t from, size_t size)
{
    struct error err;

    copier->copying = true;
    note_result(copier, gpu_stream_copy(copier->stream, to, from, size, &err), &err);
    return !copier->failed;
}

static enum status outcome(struct copier *copier,
                           enum status (*ask)(struct gpu_stream *stream, struct error *err))
{
    struct error err;
    enum status status = copier->copying ? ask(copier->stream, &err) : STATUS_OK;

    if (status == STATUS_PENDING)
        return status;
    note_result(copier, status, &err);
    status = copier->failed ? STATUS_TRANSFER_FAILED : STATUS_OK;
    copier->copying = copier->failed = false;
    return status;
}

enum status copier_poll(struct copier *copier)
{
    return outcome(copier, gpu_stream_poll);
}

enum status copier_wait(struct copier *copier)
{
    return outcome(copier, gpu_stream_wait);
}
