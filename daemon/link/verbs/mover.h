/*
 * What the bulk queue pairs of one NIC share: the store's registrations, the staging slots, and
 * the line of those that wait for either.
 *
 * Threads: the bulk loop, except where noted.
 */
#pragma once

#include "daemon/bulk/staging.h"
#include "daemon/link/verbs/chunks.h"
#include "proto/link/verbs/pinned.h"

enum { MOVER_SLOTS = 32, MOVER_NO_SLOT = MOVER_SLOTS };

/* The context of a CQ on mover->events. */
struct mover_user {
    void (*completed)(struct mover_user *user);
    void (*resume)(struct mover_user *user); /* after mover_wait() */
    struct list waiting;
};

struct mover {
    struct nic *nic;
    struct ibv_comp_channel *events;
    struct watch watch;
    uint32_t users;
    struct list waiting;
    struct chunks host;
    struct chunks device;

    struct staging staging;
    struct pinned slots; /* the staging's memory, then a scratch line */
    uint32_t free_count;
    uint8_t free_slots[MOVER_SLOTS];
};

/* On a helper. Finds or makes the NIC's mover. */
enum status mover_get(struct nic *nic, struct mover **mover, struct error *err);

/* From any thread, once it has no users. Takes NULL too. */
void mover_close(struct mover *mover);

/* A user leaves even if joining failed. */
enum status mover_join(struct mover *mover, struct mover_user *user, struct error *err);
void mover_leave(struct mover *mover, struct mover_user *user);

/* A slot of the staging, or MOVER_NO_SLOT if all are taken. */
uint8_t mover_take_slot(struct mover *mover);
void mover_give_back_slot(struct mover *mover, uint8_t slot);

/* A slot's first bytes, for the NIC. At MOVER_SLOTS lies a line that any READ may overwrite. */
struct ibv_sge mover_slot_piece(const struct mover *mover, uint8_t slot, uint32_t size);

/* Puts a user at the end of the line, unless it is in it. */
void mover_wait(struct mover *mover, struct mover_user *user);

/* Resumes those in the line, in order. */
void mover_resume_all(struct mover *mover);
