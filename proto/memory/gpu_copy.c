/* Copies to, from and within GPU memory. */
#include "proto/memory/gpu.h"

#ifdef KVD_CUDA

#include <stdlib.h>

#include "proto/base/bytes.h"
#include "proto/memory/gpu_driver.h"

#define COPYING "copy to or from GPU memory"

struct gpu_stream {
    struct gpu *gpu;
    CUstream handle;
};

/* The bytes from an address to the end of the pinned host range that holds it, or SIZE_MAX. */
static size_t pinned_room(const struct driver *cuda, uint64_t address)
{
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                    CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    unsigned type = 0;
    CUdeviceptr start = 0;
    size_t size = 0;
    void *answers[] = {&type, &start, &size};

    if (cuda->pointer_get(COUNT_OF(wanted), wanted, answers, address) != CUDA_SUCCESS ||
        type != CU_MEMORYTYPE_HOST || address - start >= size)
        return SIZE_MAX;
    return size - (address - start);
}

/* The driver refuses a copy that runs off the end of a pinned range, so cut it there. */
static CUresult enqueue(const struct driver *cuda, CUstream stream, uint64_t to, uint64_t from,
                        size_t size)
{
    for (size_t done = 0; done < size;) {
        size_t step = size - done;
        CUresult result = cuda->copy(to + done, from + done, step, stream);

        if (result == CUDA_ERROR_INVALID_VALUE) {
            size_t to_room = pinned_room(cuda, to + done);
            size_t from_room = pinned_room(cuda, from + done);

            step = MIN(to_room, from_room);
            if (step < size - done)
                result = cuda->copy(to + done, from + done, step, stream);
        }
        if (result != CUDA_SUCCESS)
            return result;
        done += step;
    }
    return CUDA_SUCCESS;
}

static enum status create_stream(struct gpu *gpu, CUstream *stream, struct error *err)
{
    CUresult result = IN_CONTEXT(gpu, gpu->cuda->stream_create(stream, CU_STREAM_NON_BLOCKING));

    return driver_check(gpu->cuda, result, "create a GPU stream", err);
}

enum status gpu_copy_start(struct gpu *gpu, uint64_t to, uint64_t from, size_t size,
                           struct error *err)
{
    CUstream none = NULL;
    CUstream made = NULL;

    if (!gpu->stream) {
        if (create_stream(gpu, &made, err) != STATUS_OK)
            return err->status;
        if (!atomic_compare_exchange_strong(&gpu->stream, &none, made))
            IN_CONTEXT(gpu, gpu->cuda->stream_destroy(made));
    }
    return gpu_stream_copy(&(struct gpu_stream){gpu, gpu->stream}, to, from, size, err);
}

enum status gpu_copy_wait(struct gpu *gpu, struct error *err)
{
    return gpu->stream ? gpu_stream_wait(&(struct gpu_stream){gpu, gpu->stream}, err) : STATUS_OK;
}

/* Not cuMemcpy(), which can return before the bytes are there. */
enum status gpu_copy(struct gpu *gpu, uint64_t to, uint64_t from, size_t size, struct error *err)
{
    enum status started = gpu_copy_start(gpu, to, from, size, err);
    enum status waited = gpu_copy_wait(gpu, err);

    return waited != STATUS_OK ? waited : started;
}

enum status gpu_stream_open(struct gpu *gpu, struct gpu_stream **stream, struct error *err)
{
    struct gpu_stream *opened = malloc(sizeof *opened);

    if (!opened)
        return FAIL(err, STATUS_NO_MEMORY, "cannot create a GPU stream: out of memory");
    opened->gpu = gpu;

    enum status status = create_stream(gpu, &opened->handle, err);
    if (status == STATUS_OK)
        *stream = opened;
    else
        free(opened);
    return status;
}

void gpu_stream_close(struct gpu_stream *stream)
{
    struct error ignored;

    if (!stream)
        return;
    gpu_stream_wait(stream, &ignored);
    IN_CONTEXT(stream->gpu, stream->gpu->cuda->stream_destroy(stream->handle));
    free(stream);
}

enum status gpu_stream_copy(struct gpu_stream *stream, uint64_t to, uint64_t from, size_t size,
                            struct error *err)
{
    const struct driver *cuda = stream->gpu->cuda;
    CUresult result = IN_CONTEXT(stream->gpu, enqueue(cuda, stream->handle, to, from, size));

    return driver_check(cuda, result, COPYING, err);
}

enum status gpu_stream_wait(struct gpu_stream *stream, struct error *err)
{
    const struct driver *cuda = stream->gpu->cuda;
    CUresult result = IN_CONTEXT(stream->gpu, cuda->stream_wait(stream->handle));

    return driver_check(cuda, result, COPYING, err);
}

enum status gpu_stream_poll(struct gpu_stream *stream, struct error *err)
{
    const struct driver *cuda = stream->gpu->cuda;
    CUresult result = IN_CONTEXT(stream->gpu, cuda->stream_query(stream->handle));

    if (result == CUDA_ERROR_NOT_READY)
        return STATUS_PENDING;
    /* The caller is about to reuse the memory, and an error does not say that copying stopped. */
    if (result != CUDA_SUCCESS)
        gpu_stream_wait(stream, err);
    return driver_check(cuda, result, COPYING, err);
}

#endif
