/*
 * A list of things that all the threads of a process share, each with a count of references. In a
 * child of fork() the list is empty, and the entries that it inherited can only be released.
 */
#pragma once

#include <pthread.h>

#include "proto/base/list.h"

struct roll {
    pthread_mutex_t lock;
    struct list entries;
    unsigned forks;
};

struct roll_entry {
    struct list listed;
    uint32_t references; /* under the roll's lock */
    unsigned forks;
};

/* Defines a roll for one file. */
#define ROLL(name)                                                                                 \
    static struct roll name;                                                                       \
    static void name##_restart(void)                                                               \
    {                                                                                              \
        roll_restart(&(name));                                                                     \
    }                                                                                              \
    __attribute__((constructor)) static void name##_start(void)                                    \
    {                                                                                              \
        pthread_atfork(NULL, NULL, name##_restart);                                                \
    }                                                                                              \
    static struct roll name = {PTHREAD_MUTEX_INITIALIZER, {&(name).entries, &(name).entries}, 0}

/* Another thread may have held the lock at the fork, so the child trusts nothing of the list. */
static inline void roll_restart(struct roll *roll)
{
    pthread_mutex_init(&roll->lock, NULL);
    list_init(&roll->entries);
    roll->forks++;
}

static inline void roll_lock(struct roll *roll)
{
    pthread_mutex_lock(&roll->lock);
}

static inline void roll_unlock(struct roll *roll)
{
    pthread_mutex_unlock(&roll->lock);
}

/* With the lock held. The caller has the entry's first reference. */
static inline void roll_add(struct roll *roll, struct roll_entry *entry)
{
    *entry = (struct roll_entry){.references = 1, .forks = roll->forks};
    list_append(&roll->entries, &entry->listed);
}

static inline bool roll_inherited(const struct roll *roll, const struct roll_entry *entry)
{
    return entry->forks != roll->forks;
}

/* Returns whether that was the last reference. The entry is then the caller's to free. */
static inline bool roll_release(struct roll *roll, struct roll_entry *entry)
{
    roll_lock(roll);
    bool last = --entry->references == 0;
    if (last && !roll_inherited(roll, entry))
        list_remove(&entry->listed);
    roll_unlock(roll);
    return last;
}
