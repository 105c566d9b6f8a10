#include "daemon/persist/recovery/superseded.h"

#include <stdlib.h>

/* An entry is the key's size, a kind, the key and, if it was touched, expiry, flags and marks. */
enum { AT_KIND = 2, AT_KEY = 3, TOUCH_SIZE = 13, ENTRY_UNIT = 4 };

enum { FIRST_CAPACITY = 1024, FIRST_ARENA = 16 << 10 };

void superseded_free(struct superseded *superseded)
{
    free(superseded->slots);
    free(superseded->arena);
    *superseded = (struct superseded){0};
}

static uint32_t short_hash(const struct lookup *lookup)
{
    return (uint32_t)(lookup->hash ^ lookup->hash >> 32);
}

void superseded_prefetch(const struct superseded *superseded, const struct lookup *lookup)
{
    if (superseded->count > 0)
        __builtin_prefetch(&superseded->slots[short_hash(lookup) & (superseded->capacity - 1)]);
}

static uint8_t *find_entry(const struct superseded *superseded, const struct lookup *lookup)
{
    uint32_t hash = short_hash(lookup);

    for (size_t i = hash; superseded->count > 0; i++) {
        uint64_t slot = superseded->slots[i & (superseded->capacity - 1)];

        if (slot == 0)
            break;
        uint8_t *entry = superseded->arena + ((slot & UINT32_MAX) - 1) * ENTRY_UNIT;
        if (slot >> 32 == hash &&
            bytes_equal(bytes_of(entry + AT_KEY, load_u16(entry)), lookup->key))
            return entry;
    }
    return NULL;
}

enum supersession superseded_find(const struct superseded *superseded, const struct lookup *lookup,
                                  struct item *item)
{
    const uint8_t *entry = find_entry(superseded, lookup);

    if (!entry)
        return SUPERSEDED_NOT;
    if (entry[AT_KIND] == SUPERSEDED_BY_TOUCH) {
        const uint8_t *touch = entry + AT_KEY + lookup->key.size;

        item->expires_at_ms = load_u64(touch);
        item->flags = load_u32(touch + 8);
        item->marks = touch[12];
    }
    return (enum supersession)entry[AT_KIND];
}

static void place(uint64_t *slots, size_t capacity, uint64_t slot)
{
    size_t i = slot >> 32;

    while (slots[i & (capacity - 1)] != 0)
        i++;
    slots[i & (capacity - 1)] = slot;
}

static bool make_room(struct superseded *superseded, size_t entry_size)
{
    if (superseded->count >= superseded->capacity / 4 * 3) {
        size_t capacity = MAX(2 * superseded->capacity, (size_t)FIRST_CAPACITY);
        uint64_t *slots = calloc(capacity, sizeof *slots);

        if (!slots)
            return false;
        for (size_t i = 0; i < superseded->capacity; i++)
            if (superseded->slots[i] != 0)
                place(slots, capacity, superseded->slots[i]);
        free(superseded->slots);
        superseded->slots = slots;
        superseded->capacity = capacity;
    }
    if (superseded->arena_size + entry_size > superseded->arena_capacity) {
        size_t capacity = MAX(2 * superseded->arena_capacity, (size_t)FIRST_ARENA);
        uint8_t *arena = realloc(superseded->arena, capacity);

        if (!arena)
            return false;
        superseded->arena = arena;
        superseded->arena_capacity = capacity;
    }
    return superseded->arena_size / ENTRY_UNIT < UINT32_MAX;
}

enum status superseded_add(struct superseded *superseded, const struct lookup *lookup,
                           const struct item *touch, struct error *err)
{
    size_t size = ROUND_UP(AT_KEY + lookup->key.size + (touch ? TOUCH_SIZE : 0U), ENTRY_UNIT);
    uint8_t *entry = find_entry(superseded, lookup);

    if (entry) {
        if (!touch)
            entry[AT_KIND] = SUPERSEDED_BY_REMOVAL;
        return STATUS_OK;
    }
    if (!make_room(superseded, size))
        return FAIL(err, STATUS_NO_MEMORY,
                    "no memory to remember the journal's deleted keys while it loads; free some");

    entry = superseded->arena + superseded->arena_size;
    store_u16(entry, (uint16_t)lookup->key.size);
    entry[AT_KIND] = touch ? SUPERSEDED_BY_TOUCH : SUPERSEDED_BY_REMOVAL;
    memcpy(entry + AT_KEY, lookup->key.data, lookup->key.size);
    if (touch) {
        uint8_t *fields = entry + AT_KEY + lookup->key.size;

        store_u64(fields, touch->expires_at_ms);
        store_u32(fields + 8, touch->flags);
        fields[12] = touch->marks;
    }
    place(superseded->slots, superseded->capacity,
          (uint64_t)short_hash(lookup) << 32 | (superseded->arena_size / ENTRY_UNIT + 1));
    superseded->arena_size += size;
    superseded->count++;
    return STATUS_OK;
}
