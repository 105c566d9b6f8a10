/* Copies, made as late as the real driver's rules allow: code that does not wait sees old bytes. */
#include "tests/fake_cuda/fake.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "proto/memory/region.h"

struct copy {
    struct copy *next;
    CUdeviceptr to;
    CUdeviceptr from;
    size_t size;
    uint64_t to_id;
    uint64_t from_id;
    bool queried;
    uint8_t staged[]; /* where `from` points, if the source was taken at once */
};

struct CUstream_st {
    pthread_mutex_t lock;
    CUcontext context; /* NULL for the default streams */
    bool blocking;     /* it follows the default stream */
    struct copy *first;
    struct copy *last;
};

static struct CUstream_st default_stream = {.lock = PTHREAD_MUTEX_INITIALIZER};
static _Thread_local struct CUstream_st thread_stream = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                                         .blocking = true};

static CUstream resolve(CUstream stream)
{
    if (address_of(stream) <= 1) /* NULL or CU_STREAM_LEGACY */
        return &default_stream;
    if (address_of(stream) == 2) /* CU_STREAM_PER_THREAD */
        return &thread_stream;
    if (stream->context != current_context())
        misuse("a stream was used in another context than its own");
    return stream;
}

static void run_first(CUstream stream)
{
    struct copy *copy = stream->first;
    struct place to;
    struct place from;

    find_place(copy->to, copy->size, &to);
    find_place(copy->from, copy->size, &from);
    if ((copy->to_id && to.buffer_id != copy->to_id) ||
        (copy->from_id && from.buffer_id != copy->from_id))
        misuse("memory was freed or unpinned under a copy");
    memmove(to.bytes, from.bytes, copy->size);
    stream->first = copy->next;
    free(copy);
}

static void run_all(CUstream stream)
{
    pthread_mutex_lock(&stream->lock);
    while (stream->first)
        run_first(stream);
    pthread_mutex_unlock(&stream->lock);
}

void finish_default_stream(void)
{
    run_all(&default_stream);
}

static CUresult enqueue(CUstream stream, CUdeviceptr to, CUdeviceptr from, size_t size, bool stage)
{
    struct place target;
    struct place source;

    if (!to || !from || !find_place(to, size, &target) || !find_place(from, size, &source))
        return CUDA_ERROR_INVALID_VALUE;
    struct copy *copy = malloc(sizeof *copy + (stage ? size : 0));
    if (!copy)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *copy = (struct copy){NULL, to, from, size, target.buffer_id, source.buffer_id, false};
    if (stage)
        copy->from = address_of(memcpy(copy->staged, source.bytes, size));

    /* A test that plays the application sets this around its own copies, which may wait. */
    if (stream->blocking && !getenv("FAKE_CUDA_APPLICATION"))
        misuse("a copy would wait for the kernels on the default stream");
    if (stream->blocking)
        finish_default_stream();
    pthread_mutex_lock(&stream->lock);
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    pthread_mutex_unlock(&stream->lock);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    ADMIT(CONTEXT);
    return enqueue(resolve(stream), to, from, size, false);
}

/* Into device memory it returns early, unless the source is pinned or SYNC_MEMOPS is set. */
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    struct place target;
    struct place source;

    ADMIT(CONTEXT);
    find_place(to, size, &target);
    find_place(from, size, &source);
    bool early = target.kind == DEVICE && source.kind != PINNED && !target.synchronous;
    CUresult result = enqueue(&default_stream, to, from, size, early && source.kind == PAGEABLE);
    if (!early)
        finish_default_stream();
    return result;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    ADMIT(CONTEXT);
    *stream = malloc(sizeof **stream);
    if (!*stream)
        return CUDA_ERROR_OUT_OF_MEMORY;
    **stream = (struct CUstream_st){.lock = PTHREAD_MUTEX_INITIALIZER,
                                    .context = current_context(),
                                    .blocking = !(flags & CU_STREAM_NON_BLOCKING)};
    outstanding++;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
    ADMIT(CONTEXT);
    if (resolve(stream)->first)
        misuse("a stream was destroyed while it copied");
    free(stream);
    outstanding--;
    return CUDA_SUCCESS;
}

/* Each copy takes two queries. */
CUresult cuStreamQuery(CUstream handle)
{
    ADMIT(CONTEXT);
    CUstream stream = resolve(handle);

    pthread_mutex_lock(&stream->lock);
    if (stream->first && stream->first->queried)
        run_first(stream);
    if (stream->first)
        stream->first->queried = true;
    CUresult result = stream->first ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
    pthread_mutex_unlock(&stream->lock);
    return result;
}

/* A failure that it reports is that of a copy, which has stopped. */
CUresult cuStreamSynchronize(CUstream stream)
{
    if (current_context())
        run_all(resolve(stream));
    ADMIT(CONTEXT);
    return CUDA_SUCCESS;
}
