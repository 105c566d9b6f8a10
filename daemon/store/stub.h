/*
 * Values on disk, as the store sees them. A key whose value has left for the disk tier keeps a
 * stub: a record that says where the value lies. Every call finds such a key as any other, and
 * gives an item with `on_disk` set.
 *
 * Threads: the store's owner.
 */
#pragma once

#include "daemon/store/store.h"

/* Where a value lies in the tier. Places only grow, so one never names a second value. */
struct disk_place {
    uint64_t at; /* 0 for nowhere */
    uint64_t checksum;
};

enum spill_result { SPILL_DONE, SPILL_LATER, SPILL_REFUSED };

/* What the store asks of the tier, on its owner's thread. No call may change a key. */
struct store_disk {
    /*
     * Takes a value that eviction would drop. *place is where it already lies, if anywhere, and
     * after SPILL_DONE where it will be found. The tier pins an extent that it has yet to write.
     */
    enum spill_result (*spill)(struct store_disk *disk, struct bytes key, const struct item *item,
                               struct disk_place *place);

    /* Starts to bring a value back to memory, unless that is under way. */
    void (*fetch)(struct store_disk *disk, struct bytes key, const struct item *item);

    /* Whether any partition has host memory pinned for a write that should end soon. */
    bool (*frees_soon)(const struct store_disk *disk);

    uint32_t min_value; /* above STORE_MAX_SMALL */
};

/* disk may be NULL, and must otherwise last until the next call, and find the store empty. */
void store_set_disk(struct store *store, struct store_disk *disk);

/* For any item. A value in memory has a place if it has been on disk since it was put. */
struct disk_place store_place_of(const struct item *item);
void store_set_place(struct extent *extent, struct disk_place place);

/* Whether half of the host's memory would stay free of pins with this much more pinned. */
bool store_may_load_ahead(const struct store *store, uint32_t size);

/* Adds a key whose value lies on disk, with item's version. As store_put() otherwise. */
enum status store_restore_stub(struct store *store, const struct lookup *lookup, struct item item,
                               struct disk_place place);

/* Notes the checksum of a value that has been written, if its key or its extent still names it. */
void store_note_written(struct store *store, const struct lookup *lookup, struct extent *extent,
                        struct disk_place place);

/*
 * Puts a value that was loaded in the place of its stub, which is no change to the key.
 * STATUS_NOT_FOUND if the key no longer has the value at that place.
 */
enum status store_attach(struct store *store, const struct lookup *lookup, uint64_t at,
                         struct extent *extent);

/* Evicts the key if its stub names that place. False if may_evict() has refused. */
bool store_drop_stub(struct store *store, const struct lookup *lookup, uint64_t at);

/* Has upkeep evict all stubs below a place. A leased one is fetched instead. */
void store_clear_stubs_below(struct store *store, uint64_t floor);
bool store_is_clearing_stubs(const struct store *store);
