/* GPUs: the driver, a real copy to each device and back, and the way from a NIC to it. */
#include "proto/memory/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/kvctl/doctor/doctor.h"
#include "proto/base/units.h"

enum { PROBE_SIZE = 64 << 10 };

static enum status copy_there_and_back(struct gpu *gpu, struct error *err)
{
    uint8_t sent[PROBE_SIZE];
    uint8_t back[PROBE_SIZE] = {0};
    uint64_t device;
    enum status status = gpu_alloc(gpu, PROBE_SIZE, &device, err);

    if (status != STATUS_OK)
        return status;
    for (size_t i = 0; i < PROBE_SIZE; i++)
        sent[i] = (uint8_t)(i + i / UINT8_MAX);
    status = gpu_copy(gpu, device, (uintptr_t)sent, PROBE_SIZE, err);
    if (status == STATUS_OK)
        status = gpu_copy(gpu, (uintptr_t)back, device, PROBE_SIZE, err);
    gpu_free(gpu, device);
    if (status == STATUS_OK && memcmp(sent, back, PROBE_SIZE) != 0)
        return FAIL(err, STATUS_SYSTEM, "bytes came back changed; see nvidia-smi -q -d ECC");
    return status;
}

/* BAR1 is the second line of the device's resource file: start, end and flags. 0 if unknown. */
static uint64_t window_size(const struct gpu_description *description)
{
    char path[2 * GPU_TEXT_SIZE];
    char text[256];
    char *rest;

    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s/resource", description->pci_address);
    if (!doctor_read_file(path, text, sizeof text) || !strchr(text, '\n'))
        return 0;
    uint64_t start = strtoull(strchr(text, '\n'), &rest, 16);
    uint64_t end = strtoull(rest, NULL, 16);
    return end > start ? end - start + 1 : 0;
}

static void check_route(struct doctor *doctor, int ordinal, const struct gpu *gpu,
                        const struct gpu_description *description)
{
    const char *why;
    bool staged = gpu_route(gpu, &why) == GPU_ROUTE_STAGING;
    uint64_t window = window_size(description);
    char size[UNITS_TEXT_SIZE];
    enum verdict verdict = doctor->has_usable_port ? VERDICT_WARNING : VERDICT_NOTE;

    finding(doctor, staged ? verdict : VERDICT_OK, "gpu route", "GPU %d: %s", ordinal, why);
    if (!staged && window > 0 && window < description->total_bytes)
        finding(doctor, verdict, "gpu route",
                "a NIC can map only %s of GPU %d (BAR1), and the rest is staged; turn on Resizable "
                "BAR in the firmware, and check with nvidia-smi -q -d MEMORY",
                units_format_bytes(size, window), ordinal);
}

static void check_gpu(struct doctor *doctor, int ordinal)
{
    struct gpu_description description;
    struct gpu *gpu = NULL;
    struct error err;
    char free_text[UNITS_TEXT_SIZE];
    char total_text[UNITS_TEXT_SIZE];

    if (gpu_open(ordinal, &gpu, &err) == STATUS_OK &&
        gpu_describe(gpu, &description, &err) == STATUS_OK &&
        copy_there_and_back(gpu, &err) == STATUS_OK) {
        finding(doctor, VERDICT_OK, "gpu",
                "GPU %d is %s: %s of %s free, driver for CUDA %d.%d, copies come back whole",
                ordinal, description.name, units_format_bytes(free_text, description.free_bytes),
                units_format_bytes(total_text, description.total_bytes), description.driver_major,
                description.driver_minor);
        check_route(doctor, ordinal, gpu, &description);
        if (doctor->has_usable_port)
            doctor_check_gpu_nics(doctor, gpu, description.pci_address);
    } else {
        finding(doctor, VERDICT_WARNING, "gpu", "GPU %d: %s", ordinal, err.text);
    }
    gpu_close(gpu);
}

/* No address asks for a GPU, so one that cannot be used is no failure. */
void doctor_check_gpus(struct doctor *doctor)
{
    struct error err;
    int count;

    if (gpu_count(&count, &err) != STATUS_OK) {
        bool kernel_has_gpu = access("/dev/nvidiactl", F_OK) == 0;

        finding(doctor, kernel_has_gpu ? VERDICT_WARNING : VERDICT_NOTE, "gpu", "%s", err.text);
        return;
    }
    for (int ordinal = 0; ordinal < count; ordinal++)
        check_gpu(doctor, ordinal);
}
