/* The CUDA driver's entry points, for the gpu*.c files alone. */
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <stdatomic.h>

#include "proto/memory/gpu.h"

/*
 * Each symbol is named exactly, beside the type of that version: the plain name is often an old
 * ABI, and the newest may take other arguments. An optional one is NULL in an older driver.
 */
/* clang-format off */
#define DRIVER_CALLS(X) \
    X(init,             "cuInit",                        PFN_cuInit_v2000,                         true) \
    X(version,          "cuDriverGetVersion",            PFN_cuDriverGetVersion_v2020,             true) \
    X(error_string,     "cuGetErrorString",              PFN_cuGetErrorString_v6000,               true) \
    X(device_count,     "cuDeviceGetCount",              PFN_cuDeviceGetCount_v2000,               true) \
    X(device_get,       "cuDeviceGet",                   PFN_cuDeviceGet_v2000,                    true) \
    X(device_name,      "cuDeviceGetName",               PFN_cuDeviceGetName_v2000,                true) \
    X(device_uuid,      "cuDeviceGetUuid_v2",            PFN_cuDeviceGetUuid_v11040,               true) \
    X(device_pci,       "cuDeviceGetPCIBusId",           PFN_cuDeviceGetPCIBusId_v4010,            true) \
    X(device_attribute, "cuDeviceGetAttribute",          PFN_cuDeviceGetAttribute_v2000,           true) \
    X(context_retain,   "cuDevicePrimaryCtxRetain",      PFN_cuDevicePrimaryCtxRetain_v7000,       true) \
    X(context_release,  "cuDevicePrimaryCtxRelease_v2",  PFN_cuDevicePrimaryCtxRelease_v11000,     true) \
    X(context_push,     "cuCtxPushCurrent_v2",           PFN_cuCtxPushCurrent_v4000,               true) \
    X(context_pop,      "cuCtxPopCurrent_v2",            PFN_cuCtxPopCurrent_v4000,                true) \
    X(memory_info,      "cuMemGetInfo_v2",               PFN_cuMemGetInfo_v3020,                   true) \
    X(memory_alloc,     "cuMemAlloc_v2",                 PFN_cuMemAlloc_v3020,                     true) \
    X(memory_free,      "cuMemFree_v2",                  PFN_cuMemFree_v3020,                      true) \
    X(memory_range,     "cuMemGetAddressRange_v2",       PFN_cuMemGetAddressRange_v3020,           true) \
    X(host_register,    "cuMemHostRegister_v2",          PFN_cuMemHostRegister_v6050,              true) \
    X(host_unregister,  "cuMemHostUnregister",           PFN_cuMemHostUnregister_v4000,            true) \
    X(pointer_get,      "cuPointerGetAttributes",        PFN_cuPointerGetAttributes_v7000,         true) \
    X(pointer_set,      "cuPointerSetAttribute",         PFN_cuPointerSetAttribute_v6000,          true) \
    X(copy,             "cuMemcpyAsync",                 PFN_cuMemcpyAsync_v4000,                  true) \
    X(stream_create,    "cuStreamCreate",                PFN_cuStreamCreate_v2000,                 true) \
    X(stream_destroy,   "cuStreamDestroy_v2",            PFN_cuStreamDestroy_v4000,                true) \
    X(stream_query,     "cuStreamQuery",                 PFN_cuStreamQuery_v2000,                  true) \
    X(stream_wait,      "cuStreamSynchronize",           PFN_cuStreamSynchronize_v2000,            true) \
    X(ipc_export,       "cuIpcGetMemHandle",             PFN_cuIpcGetMemHandle_v4010,              true) \
    X(ipc_open,         "cuIpcOpenMemHandle_v2",         PFN_cuIpcOpenMemHandle_v11000,            true) \
    X(ipc_close,        "cuIpcCloseMemHandle",           PFN_cuIpcCloseMemHandle_v4010,            true) \
    X(flush_writes,     "cuFlushGPUDirectRDMAWrites",    PFN_cuFlushGPUDirectRDMAWrites_v11030,    false) \
    X(dmabuf_export,    "cuMemGetHandleForAddressRange", PFN_cuMemGetHandleForAddressRange_v11070, false)
/* clang-format on */

struct driver {
#define AS_FIELD(field, symbol, type, required) type field;
    DRIVER_CALLS(AS_FIELD)
#undef AS_FIELD
};

struct gpu {
    const struct driver *cuda;
    int ordinal;
    CUdevice device;
    CUcontext context;
    unsigned forks;           /* driver_forks() when it was opened */
    _Atomic(CUstream) stream; /* of gpu_copy_start(); made at its first use */
    CUuuid uuid;
    bool has_dmabuf;
    bool has_gpudirect;
    bool orders_nic_writes;
    bool can_flush;
};

/* Loads the driver for good, and initialises it. */
enum status driver_start(const struct driver **cuda, struct error *err);

/* The driver if the process has loaded it, perhaps not initialised; else NULL. */
const struct driver *driver_if_loaded(void);

/* Changes in the child of each fork(), where nothing that the parent opened may be used. */
unsigned driver_forks(void);

/* STATUS_OK for CUDA_SUCCESS. Else records "cannot ACTION: CAUSE; REMEDY". */
enum status driver_check(const struct driver *cuda, CUresult result, const char *action,
                         struct error *err);

/* Runs a driver call with the GPU's context current, and yields its result. */
#define IN_CONTEXT(gpu, call)                                                                      \
    __extension__({                                                                                \
        CUresult in_context = gpu_enter(gpu);                                                      \
        if (in_context == CUDA_SUCCESS) {                                                          \
            in_context = (call);                                                                   \
            gpu_leave(gpu);                                                                        \
        }                                                                                          \
        in_context;                                                                                \
    })

static inline CUresult gpu_enter(const struct gpu *gpu)
{
    if (gpu->forks != driver_forks())
        return CUDA_ERROR_NOT_INITIALIZED;
    return gpu->cuda->context_push(gpu->context);
}

static inline void gpu_leave(const struct gpu *gpu)
{
    CUcontext popped;

    gpu->cuda->context_pop(&popped);
}
