/* Secrets that one thread may replace while others use them. */
#pragma once

#include <pthread.h>

#include "proto/auth/secret.h"

struct keyring {
    pthread_mutex_t lock;
    struct secret_pair secrets;
};

static inline struct keyring keyring_of(struct secret_pair secrets)
{
    return (struct keyring){PTHREAD_MUTEX_INITIALIZER, secrets};
}

static inline struct secret_pair keyring_read(struct keyring *keyring)
{
    pthread_mutex_lock(&keyring->lock);
    struct secret_pair secrets = keyring->secrets;
    pthread_mutex_unlock(&keyring->lock);
    return secrets;
}

static inline void keyring_replace(struct keyring *keyring, struct secret_pair secrets)
{
    pthread_mutex_lock(&keyring->lock);
    keyring->secrets = secrets;
    pthread_mutex_unlock(&keyring->lock);
}
