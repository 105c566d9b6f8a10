/* Lets another process or a NIC reach GPU memory. */
#include "proto/memory/gpu.h"

#ifdef KVD_CUDA

#include <fcntl.h>
#include <unistd.h>

#include "proto/memory/gpu_driver.h"
#include "proto/memory/region.h"

_Static_assert(sizeof(CUipcMemHandle) == GPU_IPC_HANDLE_SIZE, "the handle travels whole");

/* Whatever keeps the driver from sharing memory, staging is the answer. */
static enum status check_sharing(const struct gpu *gpu, CUresult result, const char *action,
                                 struct error *err)
{
    if (driver_check(gpu->cuda, result, action, err) == STATUS_OK)
        return STATUS_OK;
    err->status = STATUS_UNSUPPORTED;
    return STATUS_UNSUPPORTED;
}

enum status gpu_export(struct gpu *gpu, uint64_t address, struct gpu_export *exported,
                       struct error *err)
{
    CUdeviceptr base = 0;
    size_t size;
    CUipcMemHandle handle = {0};

    CUresult result = IN_CONTEXT(gpu, gpu->cuda->memory_range(&base, &size, address));
    if (result == CUDA_SUCCESS)
        result = IN_CONTEXT(gpu, gpu->cuda->ipc_export(&handle, base));
    if (result != CUDA_SUCCESS)
        return check_sharing(gpu, result, "share GPU memory with another process", err);

    /* The importer is as blind to this process's unfinished copies as a NIC is. */
    gpu_prepare_for_nic(gpu, base);
    memcpy(exported->handle, &handle, sizeof handle);
    memcpy(exported->device_uuid, &gpu->uuid, sizeof exported->device_uuid);
    exported->offset = address - base;
    return STATUS_OK;
}

/* Ordinals differ between processes, through CUDA_VISIBLE_DEVICES. */
static enum status open_by_uuid(const uint8_t *uuid, struct gpu **gpu, struct error *err)
{
    int count;

    enum status status = gpu_count(&count, err);
    if (status != STATUS_OK)
        return status;

    const struct driver *cuda = driver_if_loaded();
    for (int ordinal = 0; ordinal < count; ordinal++) {
        CUdevice device;
        CUuuid candidate;

        if (cuda->device_get(&device, ordinal) == CUDA_SUCCESS &&
            cuda->device_uuid(&candidate, device) == CUDA_SUCCESS &&
            memcmp(&candidate, uuid, sizeof candidate) == 0)
            return gpu_open(ordinal, gpu, err);
    }
    return FAIL(err, STATUS_UNSUPPORTED,
                "the client's GPU is not visible to kvd; check CUDA_VISIBLE_DEVICES");
}

static enum status map_import(const struct gpu_export *exported, size_t size,
                              struct gpu_import *import, struct error *err)
{
    struct gpu *gpu = import->gpu;
    CUipcMemHandle handle;
    CUdeviceptr mapped = 0;
    CUdeviceptr start = 0;
    size_t extent = 0;

    memcpy(&handle, exported->handle, sizeof handle);
    CUresult result =
        IN_CONTEXT(gpu, gpu->cuda->ipc_open(&mapped, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    if (result == CUDA_SUCCESS) {
        import->base = mapped;
        result = IN_CONTEXT(gpu, gpu->cuda->memory_range(&start, &extent, mapped));
    }
    if (result != CUDA_SUCCESS)
        return check_sharing(gpu, result, "open the client's GPU memory", err);

    struct region allocation = {.address = mapped, .size = extent - (mapped - start)};
    import->address = mapped + exported->offset;
    if (!region_holds(&allocation, import->address, size))
        return FAIL(err, STATUS_INVALID, "the GPU buffer runs past the end of its allocation");
    return STATUS_OK;
}

enum status gpu_import(const struct gpu_export *exported, size_t size, struct gpu_import *import,
                       struct error *err)
{
    *import = (struct gpu_import){0};

    enum status status = open_by_uuid(exported->device_uuid, &import->gpu, err);
    if (status == STATUS_OK)
        status = map_import(exported, size, import, err);
    if (status != STATUS_OK)
        gpu_import_close(import);
    return status;
}

void gpu_import_close(struct gpu_import *import)
{
    if (import->base)
        IN_CONTEXT(import->gpu, import->gpu->cuda->ipc_close(import->base));
    gpu_close(import->gpu);
    *import = (struct gpu_import){0};
}

static enum gpu_route explained(enum gpu_route route, const char *text, const char **why)
{
    if (why)
        *why = text;
    return route;
}

enum gpu_route gpu_route(const struct gpu *gpu, const char **why)
{
    if (!gpu->has_dmabuf && !gpu->has_gpudirect)
        return explained(GPU_ROUTE_STAGING, "staging: the GPU has no GPUDirect RDMA", why);
    if (!gpu->orders_nic_writes && !gpu->can_flush)
        return explained(GPU_ROUTE_STAGING,
                         "staging: the GPU neither orders nor flushes a NIC's writes", why);
    if (gpu->has_dmabuf)
        return explained(GPU_ROUTE_DMABUF, "dma-buf, where the NIC's driver takes it", why);
    if (gpu_has_peer_memory())
        return explained(GPU_ROUTE_PEER_MEMORY, "peer memory: the driver offers no dma-buf", why);
    return explained(GPU_ROUTE_STAGING,
                     "staging: the driver offers no dma-buf; use NVIDIA's open kernel modules, or "
                     "run modprobe nvidia-peermem",
                     why);
}

enum status gpu_export_dmabuf(struct gpu *gpu, uint64_t address, size_t size, int *fd,
                              uint64_t *offset, struct error *err)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    const char *why;

    if (gpu_route(gpu, &why) != GPU_ROUTE_DMABUF)
        return FAIL(err, STATUS_UNSUPPORTED, "a NIC reaches this GPU by %s", why);

    *offset = address % page;
    CUresult result = IN_CONTEXT(
        gpu, gpu->cuda->dmabuf_export(fd, address - *offset, ROUND_UP(*offset + size, page),
                                      CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
    if (result == CUDA_SUCCESS)
        fcntl(*fd, F_SETFD, FD_CLOEXEC);
    return check_sharing(gpu, result, "export GPU memory as a dma-buf", err);
}

bool gpu_has_peer_memory(void)
{
    return access("/sys/module/nvidia_peermem", F_OK) == 0;
}

bool gpu_is_managed(const struct gpu *gpu, uint64_t address)
{
    CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_IS_MANAGED;
    unsigned managed = 0;
    void *answer = &managed;

    return gpu->cuda->pointer_get(1, &wanted, &answer, address) == CUDA_SUCCESS && managed;
}

/* Memory that the application mapped itself, with cuMemMap(), has no such attribute. */
void gpu_prepare_for_nic(struct gpu *gpu, uint64_t address)
{
    unsigned on = 1;

    IN_CONTEXT(gpu, gpu->cuda->pointer_set(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
}

bool gpu_orders_nic_writes(const struct gpu *gpu)
{
    return gpu->orders_nic_writes;
}

bool gpu_flush_nic_writes(struct gpu *gpu)
{
    if (gpu->orders_nic_writes || !gpu->can_flush)
        return gpu->orders_nic_writes;
    return IN_CONTEXT(gpu, gpu->cuda->flush_writes(
                               CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                               CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER)) == CUDA_SUCCESS;
}

#endif
