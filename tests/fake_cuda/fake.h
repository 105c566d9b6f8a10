/*
 * A stand-in for libcuda.so.1, for tests on machines without a GPU. It is stricter than the real
 * driver: a device address faults when the CPU touches it, a copy happens only when something
 * waits for it, and what the real driver leaves undefined aborts. So does a copy on a stream that
 * would wait for the default stream, where a program such as PyTorch runs its kernels.
 *
 * These variables steer it, and are read at each call:
 *
 *   FAKE_CUDA_DEVICES     the number of devices, at most MAX_DEVICES (2)
 *   FAKE_CUDA_MEMORY      the MiB on each (4096)
 *   FAKE_CUDA_DENY        what the devices lack, of dmabuf, peer, ipc, ordering and flush
 *   FAKE_CUDA_FAIL        SYMBOL[:SKIP[:TIMES[:ERROR]]] fails a call after SKIP good ones
 *   FAKE_CUDA_FAIL_WHILE  a path: calls fail only while it exists
 *   FAKE_CUDA_APPLICATION  set: the caller is not kvd, and may copy on a stream that blocks
 */
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>

/* Contexts, allocations, imports, pinned ranges and streams that have not been given back. */
int fake_cuda_outstanding(void);

/* How many calls of cuFlushGPUDirectRDMAWrites() have succeeded. */
int fake_cuda_flushes(void);
#pragma GCC visibility pop

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_DEVICES = 4 };

struct CUctx_st {
    int ordinal;
    atomic_int retained;
};

extern atomic_int outstanding;

/* What a call needs before it may run. */
enum need { NOTHING, INITIALISED, CONTEXT };

CUresult admit(const char *symbol, enum need need);

#define ADMIT(need)                                                                                \
    do {                                                                                           \
        CUresult refusal = admit(__func__, need);                                                  \
        if (refusal != CUDA_SUCCESS)                                                               \
            return refusal;                                                                        \
    } while (0)

long setting(const char *name, long otherwise);
bool denied(const char *feature);
CUcontext current_context(void);
_Noreturn void misuse(const char *what);

/* One end of a copy, as the stand-in's own memcpy() reaches it. */
struct place {
    uint8_t *bytes;
    enum { PAGEABLE, PINNED, DEVICE } kind;
    bool synchronous;   /* CU_POINTER_ATTRIBUTE_SYNC_MEMOPS */
    uint64_t buffer_id; /* 0 for pageable memory */
};

/* False if the range runs off the end of an allocation or of a pinned range. */
bool find_place(CUdeviceptr address, size_t size, struct place *place);

void finish_default_stream(void);
