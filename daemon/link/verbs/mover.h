/*
 * What the rails of one NIC share: the store's registrations, and the staging slots.
 *
 * Threads: the port's bulk thread, except where noted.
 */
#pragma once

#include "daemon/bulk/staging.h"
#include "daemon/link/verbs/chunks.h"
#include "proto/link/verbs/pinned.h"

enum { MOVER_SLOTS = 32, MOVER_NO_SLOT = MOVER_SLOTS };

struct mover {
    struct nic *nic;
    /* The context of a CQ on it is a bool, which is cleared when the CQ is no longer armed. */
    struct ibv_comp_channel *events;
    struct watch watch;
    uint32_t users;
    struct chunks host;
    struct chunks device;

    struct staging staging; /* only the staging thread copies with it */
    struct pinned slots;    /* the staging's memory, then a scratch line */
    uint32_t free_count;
    uint8_t free_slots[MOVER_SLOTS];
};

/* From any thread that may block. Finds or makes the NIC's mover. */
enum status mover_get(struct nic *nic, struct mover **mover, struct error *err);

/* On the main thread, while kvd starts. STATUS_CANCELLED if it is told to stop meanwhile. */
enum status mover_register_store(struct mover *mover);

/* From any thread, once it has no users. Takes NULL too. */
void mover_close(struct mover *mover);

/* A user leaves even if joining failed. */
enum status mover_join(struct mover *mover, struct error *err);
void mover_leave(struct mover *mover);

/* A slot of the staging, or MOVER_NO_SLOT if all are taken. */
uint8_t mover_take_slot(struct mover *mover);
void mover_give_back_slot(struct mover *mover, uint8_t slot);

/* A slot's first bytes, for the NIC. At MOVER_SLOTS lies a line that any READ may overwrite. */
struct ibv_sge mover_slot_piece(const struct mover *mover, uint8_t slot, uint32_t size);
