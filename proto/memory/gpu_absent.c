/* A build without the CUDA headers. No GPU ever opens, so the calls that take one never run. */
#include "proto/memory/gpu.h"

#ifndef KVD_CUDA

#pragma GCC diagnostic ignored "-Wunused-parameter"

static enum status absent(struct error *err)
{
    return FAIL(err, STATUS_UNSUPPORTED,
                "no GPU: this build of kvd has no GPU support; install the CUDA Toolkit (11.7 or "
                "later) and build again, with CUDA_HOME set if it is not in /usr/local/cuda");
}

/* clang-format off */
enum status gpu_count(int *count, struct error *err) { return absent(err); }
enum status gpu_open(int ordinal, struct gpu **gpu, struct error *err) { return absent(err); }
void gpu_close(struct gpu *gpu) {}
int gpu_ordinal(const struct gpu *gpu) { return -1; }
enum status gpu_describe(struct gpu *gpu, struct gpu_description *description,
                         struct error *err) { return absent(err); }
int gpu_locate(const void *address) { return -1; }
enum status gpu_alloc(struct gpu *gpu, size_t size, uint64_t *address,
                      struct error *err) { return absent(err); }
void gpu_free(struct gpu *gpu, uint64_t address) {}
bool gpu_pin_host(struct gpu *gpu, void *memory, size_t size) { return false; }
void gpu_unpin_host(struct gpu *gpu, void *memory) {}
enum status gpu_copy(struct gpu *gpu, uint64_t to, uint64_t from, size_t size,
                     struct error *err) { return absent(err); }
enum status gpu_copy_start(struct gpu *gpu, uint64_t to, uint64_t from, size_t size,
                           struct error *err) { return absent(err); }
enum status gpu_copy_wait(struct gpu *gpu, struct error *err) { return absent(err); }
enum status gpu_stream_open(struct gpu *gpu, struct gpu_stream **stream,
                            struct error *err) { return absent(err); }
void gpu_stream_close(struct gpu_stream *stream) {}
enum status gpu_stream_copy(struct gpu_stream *stream, uint64_t to, uint64_t from, size_t size,
                            struct error *err) { return absent(err); }
enum status gpu_stream_poll(struct gpu_stream *stream, struct error *err) { return absent(err); }
enum status gpu_stream_wait(struct gpu_stream *stream, struct error *err) { return absent(err); }
enum status gpu_export(struct gpu *gpu, uint64_t address, struct gpu_export *exported,
                       struct error *err) { return absent(err); }
enum status gpu_import(const struct gpu_export *exported, size_t size, struct gpu_import *import,
                       struct error *err) { return absent(err); }
void gpu_import_close(struct gpu_import *import) {}
enum gpu_route gpu_route(const struct gpu *gpu, const char **why) { return GPU_ROUTE_STAGING; }
enum status gpu_export_dmabuf(struct gpu *gpu, uint64_t address, size_t size, int *fd,
                              uint64_t *offset, struct error *err) { return absent(err); }
bool gpu_has_peer_memory(void) { return false; }
bool gpu_is_managed(const struct gpu *gpu, uint64_t address) { return false; }
void gpu_prepare_for_nic(struct gpu *gpu, uint64_t address) {}
bool gpu_orders_nic_writes(const struct gpu *gpu) { return false; }
bool gpu_flush_nic_writes(struct gpu *gpu) { return false; }
/* clang-format on */

#endif
