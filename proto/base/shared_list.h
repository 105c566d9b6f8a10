/*
 * A list of things that all the threads of a process share, each with a count of references. In a
 * child of fork() the list is empty, and the entries that it inherited can only be released.
 */
#pragma once

#include <pthread.h>

#include "proto/base/list.h"

struct shared_list {
    pthread_mutex_t lock;
    struct list entries;
    unsigned forks;
};

struct shared_list_entry {
    struct list listed;
    uint32_t references; /* under the list's lock */
    unsigned forks;
};

/* Defines a list for one file. */
#define SHARED_LIST(name)                                                                          \
    static struct shared_list name;                                                                \
    static void name##_restart(void)                                                               \
    {                                                                                              \
        shared_list_restart(&(name));                                                              \
    }                                                                                              \
    __attribute__((constructor)) static void name##_start(void)                                    \
    {                                                                                              \
        pthread_atfork(NULL, NULL, name##_restart);                                                \
    }                                                                                              \
    static struct shared_list name = {                                                             \
        PTHREAD_MUTEX_INITIALIZER, {&(name).entries, &(name).entries}, 0}

/* Another thread may have held the lock at the fork, so the child trusts nothing of the list. */
static inline void shared_list_restart(struct shared_list *list)
{
    pthread_mutex_init(&list->lock, NULL);
    list_init(&list->entries);
    list->forks++;
}

static inline void shared_list_lock(struct shared_list *list)
{
    pthread_mutex_lock(&list->lock);
}

static inline void shared_list_unlock(struct shared_list *list)
{
    pthread_mutex_unlock(&list->lock);
}

/* With the lock held. The caller has the entry's first reference. */
static inline void shared_list_add(struct shared_list *list, struct shared_list_entry *entry)
{
    *entry = (struct shared_list_entry){.references = 1, .forks = list->forks};
    list_append(&list->entries, &entry->listed);
}

static inline bool shared_list_inherited(const struct shared_list *list,
                                         const struct shared_list_entry *entry)
{
    return entry->forks != list->forks;
}

/* Returns whether that was the last reference. The entry is then the caller's to free. */
static inline bool shared_list_release(struct shared_list *list, struct shared_list_entry *entry)
{
    shared_list_lock(list);
    bool last = --entry->references == 0;
    if (last && !shared_list_inherited(list, entry))
        list_remove(&entry->listed);
    shared_list_unlock(list);
    return last;
}
