/* Registrations, and a NIC's way into the stand-in CUDA driver's memory. */
#include "tests/strict_verbs/strict.h"

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_reg_mr

enum { REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE, WRONG_KEY_BITS = 0x55 };

struct device_memory {
    struct list listed;
    struct ibv_mr *mr;
    void *mapping;
    size_t size;
};

static struct list device_memories = {&device_memories, &device_memories};

static struct device_memory *find(const struct ibv_context *context, uint32_t lkey)
{
    LIST_EACH (node, &device_memories) {
        struct device_memory *memory = CONTAINER_OF(node, struct device_memory, listed);

        if (memory->mr->context == context && memory->mr->lkey == lkey)
            return memory;
    }
    return NULL;
}

bool is_device_memory(const struct ibv_context *context, uint32_t lkey)
{
    return find(context, lkey) != NULL;
}

static FILE *open_ranges(const char *mode)
{
    const char *path = getenv("STRICT_VERBS_GPU_RANGES");

    return path ? fopen(path, mode) : NULL;
}

int device_at(uint64_t address)
{
    FILE *file = open_ranges("re");
    uint64_t range[2];
    int found = 0;

    for (int number = 1; file && fread(range, sizeof range, 1, file) == 1; number++)
        found = address - range[0] < range[1] ? number : found;
    if (file)
        fclose(file);
    return found;
}

static void list_range(uint64_t start, uint64_t size)
{
    FILE *file = open_ranges("ae");

    if (file) {
        fwrite((uint64_t[]){start, size}, sizeof(uint64_t), 2, file);
        fclose(file);
    }
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access)
{
    bool is_ring = (access & REMOTE) == IBV_ACCESS_REMOTE_WRITE;
    struct ibv_mr *mr = REAL(ibv_reg_mr_iova2)(pd, addr, length, iova, access);

    REQUIRE(!is_ring || !(access & IBV_ACCESS_RELAXED_ORDERING), "a ring has relaxed ordering");
    check_may_block("register memory");
    if (mr && (access & REMOTE) && getenv("STRICT_VERBS_TELL_KEYS"))
        fprintf(stderr, "strict verbs: made a remote key on %s for %zu bytes\n",
                pd->context->device->name, length);
    if (mr && !(access & REMOTE))
        tell("registered %zu bytes on %s", length, pd->context->device->name);
    if (mr && (access & IBV_ACCESS_REMOTE_READ) && getenv("STRICT_VERBS_BAD_KEYS"))
        mr->rkey ^= WRONG_KEY_BITS;
    return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

/* The stand-in's dma-buf is a file whose position is the start of the exported range. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    if (!getenv("STRICT_VERBS_DMABUF")) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    REQUIRE((offset - iova) % sysconf(_SC_PAGESIZE) == 0, "iova and offset differ within a page");

    struct device_memory *memory = malloc(sizeof *memory);

    memory->size = offset + length;
    memory->mapping =
        mmap(NULL, memory->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, lseek(fd, 0, SEEK_CUR));
    REQUIRE(memory->mapping != MAP_FAILED, "a dma-buf cannot be mapped");
    memory->mr = ibv_reg_mr_iova2(pd, (char *)memory->mapping + offset, length, iova, access);
    REQUIRE(memory->mr, "a dma-buf cannot be registered");
    tell("took a dma-buf on %s", pd->context->device->name);
    if (access & REMOTE)
        list_range(iova, length);

    LOCKED;
    list_append(&device_memories, &memory->listed);
    return memory->mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    LOCKED;
    struct device_memory *memory = find(mr->context, mr->lkey);

    if (memory) {
        list_remove(&memory->listed);
        munmap(memory->mapping, memory->size);
        free(memory);
    }
    return REAL(ibv_dereg_mr)(mr);
}
