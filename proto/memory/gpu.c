/* Devices and their memory. */
#include "proto/memory/gpu.h"

#ifdef KVD_CUDA

#include <ctype.h>
#include <stdlib.h>

#include "proto/memory/gpu_driver.h"
#include "proto/memory/region.h"

static enum status count_devices(const struct driver **cuda, int *count, struct error *err)
{
    enum status status = driver_start(cuda, err);

    if (status == STATUS_OK)
        status = driver_check(*cuda, (*cuda)->device_count(count), "count the GPUs", err);
    if (status == STATUS_OK && *count == 0)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "no GPU: the NVIDIA driver sees none; check nvidia-smi and "
                    "CUDA_VISIBLE_DEVICES");
    return status;
}

enum status gpu_count(int *count, struct error *err)
{
    const struct driver *cuda;

    return count_devices(&cuda, count, err);
}

/* An older driver does not know a newer attribute, which means that it lacks the feature. */
static int attribute(const struct gpu *gpu, CUdevice_attribute which)
{
    int value;

    return gpu->cuda->device_attribute(&value, which, gpu->device) == CUDA_SUCCESS ? value : 0;
}

static void learn_features(struct gpu *gpu)
{
    int flush_options = attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);

    gpu->has_dmabuf =
        gpu->cuda->dmabuf_export && attribute(gpu, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
    gpu->has_gpudirect = attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED);
    gpu->orders_nic_writes = attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
                             CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    gpu->can_flush =
        gpu->cuda->flush_writes && (flush_options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST);
}

static CUresult attach(struct gpu *gpu)
{
    CUresult result = gpu->cuda->device_get(&gpu->device, gpu->ordinal);

    if (result == CUDA_SUCCESS)
        result = gpu->cuda->device_uuid(&gpu->uuid, gpu->device);
    if (result == CUDA_SUCCESS)
        result = gpu->cuda->context_retain(&gpu->context, gpu->device);
    return result;
}

enum status gpu_open(int ordinal, struct gpu **gpu, struct error *err)
{
    const struct driver *cuda;
    int count;

    enum status status = count_devices(&cuda, &count, err);
    if (status != STATUS_OK)
        return status;
    if (ordinal < 0 || ordinal >= count)
        return FAIL(err, STATUS_UNSUPPORTED, "there is no GPU %d; choose one from 0 to %d", ordinal,
                    count - 1);

    struct gpu *opened = malloc(sizeof *opened);
    if (!opened)
        return FAIL(err, STATUS_NO_MEMORY, "cannot open the GPU: out of memory");
    *opened = (struct gpu){.cuda = cuda, .ordinal = ordinal, .forks = driver_forks()};
    status = driver_check(cuda, attach(opened), "open the GPU", err);
    if (status != STATUS_OK) {
        free(opened);
        return status;
    }
    learn_features(opened);
    *gpu = opened;
    return STATUS_OK;
}

void gpu_close(struct gpu *gpu)
{
    if (gpu && gpu->stream)
        IN_CONTEXT(gpu, gpu->cuda->stream_destroy(gpu->stream));
    if (gpu && gpu->forks == driver_forks())
        gpu->cuda->context_release(gpu->device);
    free(gpu);
}

int gpu_ordinal(const struct gpu *gpu)
{
    return gpu->ordinal;
}

enum status gpu_describe(struct gpu *gpu, struct gpu_description *description, struct error *err)
{
    const struct driver *cuda = gpu->cuda;
    int version = 0;

    *description = (struct gpu_description){0};
    CUresult result = cuda->version(&version);
    if (result == CUDA_SUCCESS)
        result = cuda->device_name(description->name, GPU_TEXT_SIZE - 1, gpu->device);
    if (result == CUDA_SUCCESS)
        result = cuda->device_pci(description->pci_address, GPU_TEXT_SIZE - 1, gpu->device);
    if (result == CUDA_SUCCESS)
        result =
            IN_CONTEXT(gpu, cuda->memory_info(&description->free_bytes, &description->total_bytes));

    for (char *c = description->pci_address; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    description->driver_major = version / 1000;
    description->driver_minor = version % 1000 / 10;
    return driver_check(cuda, result, "describe the GPU", err);
}

/* Never initialises the driver: that would stop a process that has yet to fork from using it. */
int gpu_locate(const void *address)
{
    const struct driver *cuda = driver_if_loaded();
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0;
    int ordinal = -1;
    void *answers[] = {&type, &ordinal};

    if (!cuda ||
        cuda->pointer_get(COUNT_OF(wanted), wanted, answers, address_of(address)) != CUDA_SUCCESS)
        return -1;
    return type == CU_MEMORYTYPE_DEVICE ? ordinal : -1;
}

enum status gpu_alloc(struct gpu *gpu, size_t size, uint64_t *address, struct error *err)
{
    CUdeviceptr allocated = 0;
    CUresult result = IN_CONTEXT(gpu, gpu->cuda->memory_alloc(&allocated, size));

    *address = allocated;
    return driver_check(gpu->cuda, result, "allocate GPU memory", err);
}

void gpu_free(struct gpu *gpu, uint64_t address)
{
    IN_CONTEXT(gpu, gpu->cuda->memory_free(address));
}

bool gpu_pin_host(struct gpu *gpu, void *memory, size_t size)
{
    return IN_CONTEXT(gpu, gpu->cuda->host_register(memory, size, CU_MEMHOSTREGISTER_PORTABLE)) ==
           CUDA_SUCCESS;
}

void gpu_unpin_host(struct gpu *gpu, void *memory)
{
    IN_CONTEXT(gpu, gpu->cuda->host_unregister(memory));
}

#endif
