/*
 * mlx5 pins the memory of each queue and charges it to the memlock limit, and Soft-RoCE does not.
 * So each queue here gets a registration of as many bytes as mlx5 would give it.
 */
#include "tests/strict_verbs/strict.h"

#include <sys/mman.h>
#include <unistd.h>

enum {
    PAGE = 4096,
    BASIC_BLOCK = 64, /* the unit of a send queue, and the size of a completion */
    SEGMENT = 16,
    UD_HEADER = 64,
    CONNECTED_HEADER = 192 /* it has room to bind a memory window */
};

struct charge {
    struct list listed;
    const void *owner;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
};

static struct list charges = {&charges, &charges};

static size_t power_of_two(size_t least)
{
    size_t size = 1;

    while (size < least)
        size *= 2;
    return size;
}

static bool charge(const void *owner, struct ibv_context *context, size_t bytes)
{
    if (geteuid() == 0)
        return true;

    size_t size = ROUND_UP(bytes, PAGE);
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct charge *made = malloc(sizeof *made);

    *made = (struct charge){.owner = owner, .pd = ibv_alloc_pd(context)};
    REQUIRE(memory != MAP_FAILED && made->pd, "a queue cannot be charged");
    made->mr = REAL(ibv_reg_mr_iova2)(made->pd, memory, size, (uintptr_t)memory, 0);
    if (!made->mr) {
        ibv_dealloc_pd(made->pd);
        munmap(memory, size);
        free(made);
        return false;
    }
    LOCKED;
    list_append(&charges, &made->listed);
    return true;
}

bool charge_cq(const void *owner, struct ibv_context *context, int entries)
{
    return charge(owner, context, power_of_two(entries + 1) * BASIC_BLOCK);
}

bool charge_qp(const void *owner, struct ibv_context *context, const struct ibv_qp_init_attr *attr)
{
    const struct ibv_qp_cap *cap = &attr->cap;
    size_t inlined = cap->max_inline_data ? ROUND_UP(4 + cap->max_inline_data, SEGMENT) : 0;
    size_t send = (attr->qp_type == IBV_QPT_UD ? UD_HEADER : CONNECTED_HEADER) +
                  MAX(inlined, (size_t)cap->max_send_sge * SEGMENT);

    return charge(owner, context,
                  power_of_two(cap->max_send_wr * ROUND_UP(send, BASIC_BLOCK)) +
                      power_of_two(cap->max_recv_wr) * power_of_two(cap->max_recv_sge) * SEGMENT);
}

void refund(const void *owner)
{
    LOCKED;

    LIST_EACH (node, &charges) {
        struct charge *made = CONTAINER_OF(node, struct charge, listed);

        if (made->owner != owner)
            continue;
        munmap(made->mr->addr, made->mr->length);
        REAL(ibv_dereg_mr)(made->mr);
        ibv_dealloc_pd(made->pd);
        list_remove(node);
        free(made);
    }
}
