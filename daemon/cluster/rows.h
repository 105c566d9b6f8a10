/* Edits of one slot's row in a map that is to be proposed. They keep unused places zero. */
#pragma once

#include "proto/placement/slots.h"

/* The first copy in this state, or NULL. */
static inline struct slot_copy *row_find(struct slot *slot, enum copy_state state)
{
    for (uint32_t i = 0; i < slot->count; i++)
        if (slot->copies[i].state == state)
            return &slot->copies[i];
    return NULL;
}

static inline void row_remove(struct slot *slot, const struct slot_copy *copy)
{
    size_t place = (size_t)(copy - slot->copies);

    memmove(slot->copies + place, copy + 1, (slot->count - place - 1) * sizeof *copy);
    slot->copies[--slot->count] = (struct slot_copy){0};
}

static inline void row_remove_learner(struct slot *slot)
{
    const struct slot_copy *learner = row_find(slot, COPY_LEARNING);

    if (learner)
        row_remove(slot, learner);
}

static inline void row_remove_witness(struct slot *slot)
{
    slot->has_witness = false;
    slot->witness = 0;
}

/* The member must have a copy. */
static inline void row_make_primary(struct slot *slot, uint32_t member, uint32_t term)
{
    struct slot_copy *copy = slot->copies + (slot_copy_of(slot, member) - slot->copies);
    struct slot_copy primary = {copy->since, copy->member, COPY_IN_SYNC};

    *copy = slot->copies[0];
    slot->copies[0] = primary;
    slot->term = term;
    if (slot->witness == member)
        row_remove_witness(slot);
}
