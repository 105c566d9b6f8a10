/*
 * The product's mappings, by the linker's --wrap. Getting a store's pages from the kernel
 * at each start would take a tenth of a seed, so they are used again with what they held.
 */
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include "tests/sim/sim.h"

enum { MOST_MAPPINGS = 1024, HUGE_PAGE_SIZE = 2 << 20 };

static struct mapping {
    uint8_t *start;
    size_t size;
    bool is_used;
} mappings[MOST_MAPPINGS];

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
void *__real_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset);

void *__wrap_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    struct mapping *mapping = mappings;
    size_t room = ROUND_UP(size, HUGE_PAGE_SIZE);

    /* No other process is there to share a file's pages with. */
    (void)flags;
    (void)fd;
    SIM_CHECK(!address && offset == 0);
    while (mapping->start && (mapping->is_used || mapping->size != room))
        SIM_CHECK(++mapping < mappings + MOST_MAPPINGS);
    if (!mapping->start) {
        uint8_t *whole = __real_mmap(NULL, room + HUGE_PAGE_SIZE, protection,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

        SIM_CHECK(whole != MAP_FAILED);
        mapping->start = whole + (-(uintptr_t)whole & (HUGE_PAGE_SIZE - 1));
        mapping->size = room;
    }
    mapping->is_used = true;
    ASAN_UNPOISON_MEMORY_REGION(mapping->start, size);
    return mapping->start;
}

/* A server also trims its memory to whole huge pages. These are aligned, so only the end goes. */
int __wrap_munmap(void *address, size_t size)
{
    ASAN_POISON_MEMORY_REGION(address, size);
    for (struct mapping *mapping = mappings; mapping->start; mapping++)
        mapping->is_used &= mapping->start != address;
    return 0;
}

/* The daemon only gives hints, and touching pages in advance would take half of a seed. */
int __wrap_madvise(void *address, size_t size, int advice)
{
    (void)address;
    (void)size;
    (void)advice;
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
