#include "proto/link/verbs/pinned.h"

#include <unistd.h>

enum status pinned_open(struct pinned *pinned, struct ibv_pd *pd, size_t size, const char *what,
                        struct error *err)
{
    enum status status;

    *pinned = (struct pinned){0};
    status = region_create_private(&pinned->region, size, err);
    if (status != STATUS_OK)
        return status;
    status = pinned_move(pinned, pd, what, err);
    if (status != STATUS_OK)
        pinned_close(pinned, false);
    return status;
}

enum status pinned_move(struct pinned *pinned, struct ibv_pd *pd, const char *what,
                        struct error *err)
{
    if (pinned->mr)
        ibv_dereg_mr(pinned->mr);
    pinned->mr = ibv_reg_mr(pd, pinned_at(pinned, 0), pinned->region.size, IBV_ACCESS_LOCAL_WRITE);
    return pinned->mr ? STATUS_OK : verbs_fail(err, what);
}

void pinned_close(struct pinned *pinned, bool forked)
{
    if (pinned->mr && !forked)
        ibv_dereg_mr(pinned->mr);
    /* On older kernels a child lacks registered pages, and may have other memory there by now. */
    if (!forked || ibv_is_fork_initialized() == IBV_FORK_UNNEEDED)
        region_unmap(&pinned->region);
    *pinned = (struct pinned){0};
}

static struct ibv_mr *register_range(struct ibv_pd *pd, const struct region *region,
                                     unsigned access)
{
    return ibv_reg_mr_iova2(pd, pointer_to(region->address), region->size, region->address, access);
}

static struct ibv_mr *register_dmabuf(struct ibv_pd *pd, const struct region *region,
                                      unsigned access, struct error *err)
{
    uint64_t offset;
    int fd;

    if (gpu_export_dmabuf(region->gpu, region->address, region->size, &fd, &offset, err) !=
        STATUS_OK)
        return NULL;
    struct ibv_mr *mr =
        ibv_reg_dmabuf_mr(pd, offset, region->size, region->address, fd, (int)access);

    if (!mr)
        error_set(err, STATUS_UNSUPPORTED, "%s takes no dma-buf of the GPU: %m",
                  pd->context->device->name);
    close(fd);
    return mr;
}

static enum status register_on_device(struct ibv_pd *pd, const struct region *region,
                                      unsigned access, struct ibv_mr **mr, const char **route,
                                      struct error *err)
{
    const char *why;

    if (gpu_route(region->gpu, &why) == GPU_ROUTE_STAGING)
        return FAIL(err, STATUS_UNSUPPORTED, "%s", why);
    /* Registering it may succeed, and leave the NIC with a stale copy once its pages move. */
    if (gpu_is_managed(region->gpu, region->address))
        return FAIL(err, STATUS_UNSUPPORTED, "staging: a NIC cannot follow managed memory");
    gpu_prepare_for_nic(region->gpu, region->address);
    *route = "dma-buf";
    *mr = register_dmabuf(pd, region, access, err);
    if (!*mr && gpu_has_peer_memory()) {
        *route = "the peer-memory module";
        *mr = register_range(pd, region, access);
        if (!*mr)
            error_set(err, STATUS_UNSUPPORTED,
                      "%s cannot map GPU memory: %m; see the size of BAR1 in `nvidia-smi -q`",
                      pd->context->device->name);
    }
    if (!*mr)
        err->status = STATUS_UNSUPPORTED;
    return *mr ? STATUS_OK : STATUS_UNSUPPORTED;
}

enum status pinned_register(struct ibv_pd *pd, const struct region *region, unsigned access,
                            struct ibv_mr **mr, const char **route, struct error *err)
{
    /* Bulk bytes are read only after a completion, so they may land in any order. */
    access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
    *mr = NULL;
    *route = NULL;
    if (region->gpu)
        return register_on_device(pd, region, access, mr, route, err);
    *mr = register_range(pd, region, access);
    if (*mr)
        return STATUS_OK;
    if (verbs_fail(err, "pin memory") != STATUS_LIMIT)
        err->status = STATUS_UNSUPPORTED;
    return err->status;
}
