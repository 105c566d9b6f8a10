/*
 * GPU memory, through the CUDA driver loaded at run time. A device address is a number: the CPU
 * never dereferences one. Every call may come from any thread, and leaves that thread's current
 * context as it found it. In a build without the CUDA headers, opening fails and says so.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "proto/base/error.h"

struct gpu;

enum { GPU_IPC_HANDLE_SIZE = 64 };

/* Loads the driver and counts its devices. Fails with STATUS_UNSUPPORTED rather than count 0. */
enum status gpu_count(int *count, struct error *err);

/* Retains a device's primary context. Pair with gpu_close(), which takes NULL too. */
enum status gpu_open(int ordinal, struct gpu **gpu, struct error *err);
void gpu_close(struct gpu *gpu);
int gpu_ordinal(const struct gpu *gpu);

enum { GPU_TEXT_SIZE = 128 };

struct gpu_description {
    char name[GPU_TEXT_SIZE];
    char pci_address[GPU_TEXT_SIZE]; /* as under /sys/bus/pci/devices */
    size_t total_bytes;
    size_t free_bytes;
    int driver_major; /* the CUDA version that the driver supports */
    int driver_minor;
};

enum status gpu_describe(struct gpu *gpu, struct gpu_description *description, struct error *err);

/*
 * The ordinal of the device that holds an address, or -1 for host memory. Answers -1 at once,
 * and loads nothing, in a process that has not loaded the driver.
 */
int gpu_locate(const void *address);

enum status gpu_alloc(struct gpu *gpu, size_t size, uint64_t *address, struct error *err);
void gpu_free(struct gpu *gpu, uint64_t address);

/* Pins host memory for the copy engine. Best effort: copies work either way. */
bool gpu_pin_host(struct gpu *gpu, void *memory, size_t size);
void gpu_unpin_host(struct gpu *gpu, void *memory);

/*
 * Copies between any two of host and device memory, and returns once the bytes are there. No copy
 * here waits for the default stream, on which the program's own kernels may run for seconds.
 */
enum status gpu_copy(struct gpu *gpu, uint64_t to, uint64_t from, size_t size, struct error *err);

/* The same in two steps, so that one wait serves many copies. Wait after a failed start too. */
enum status gpu_copy_start(struct gpu *gpu, uint64_t to, uint64_t from, size_t size,
                           struct error *err);
enum status gpu_copy_wait(struct gpu *gpu, struct error *err);

/* Copies that run in order, beside the CPU. One thread at a time uses a stream. */
struct gpu_stream;

enum status gpu_stream_open(struct gpu *gpu, struct gpu_stream **stream, struct error *err);
void gpu_stream_close(struct gpu_stream *stream); /* waits for its copies; takes NULL */
enum status gpu_stream_copy(struct gpu_stream *stream, uint64_t to, uint64_t from, size_t size,
                            struct error *err);

/* STATUS_PENDING while copies run. After any other status, none does. */
enum status gpu_stream_poll(struct gpu_stream *stream, struct error *err);

/* Returns once no copy runs. */
enum status gpu_stream_wait(struct gpu_stream *stream, struct error *err);

/* Names device memory to another process on this host. */
struct gpu_export {
    uint8_t handle[GPU_IPC_HANDLE_SIZE];
    uint8_t device_uuid[16];
    uint64_t offset; /* of the range within its allocation */
};

/* STATUS_UNSUPPORTED for memory that has no handle. */
enum status gpu_export(struct gpu *gpu, uint64_t address, struct gpu_export *exported,
                       struct error *err);

struct gpu_import {
    struct gpu *gpu; /* the device that holds it */
    uint64_t base;
    uint64_t address;
};

/* Slow. Checks that size bytes at the offset lie within the allocation. */
enum status gpu_import(const struct gpu_export *exported, size_t size, struct gpu_import *import,
                       struct error *err);
void gpu_import_close(struct gpu_import *import);

enum gpu_route { GPU_ROUTE_DMABUF, GPU_ROUTE_PEER_MEMORY, GPU_ROUTE_STAGING };

/*
 * The best way for a NIC to reach this device; a registration that fails falls to the next.
 * With GPU_ROUTE_STAGING, register nothing: the NIC's writes might never be seen by kernels.
 * If why is not NULL, *why is static text that names the route and what keeps it from a better.
 */
enum gpu_route gpu_route(const struct gpu *gpu, const char **why);

/*
 * For a NIC: exports the pages around a range as a dma-buf, in which the range starts at
 * *offset. The caller closes *fd. STATUS_UNSUPPORTED where the device cannot.
 */
enum status gpu_export_dmabuf(struct gpu *gpu, uint64_t address, size_t size, int *fd,
                              uint64_t *offset, struct error *err);

/* Whether the peer-memory module is loaded, so that ibv_reg_mr() takes device addresses. */
bool gpu_has_peer_memory(void);

/* Whether the driver moves the address's pages between host and GPU, which a NIC cannot follow. */
bool gpu_is_managed(const struct gpu *gpu, uint64_t address);

/* Makes copies on the range synchronous, as memory that a NIC also uses needs. */
void gpu_prepare_for_nic(struct gpu *gpu, uint64_t address);

/* Whether kernels see a NIC's completed writes by themselves. If not, the next call makes them. */
bool gpu_orders_nic_writes(const struct gpu *gpu);
bool gpu_flush_nic_writes(struct gpu *gpu);
